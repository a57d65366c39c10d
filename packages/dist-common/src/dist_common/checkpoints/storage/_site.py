"""What this process keeps per folder, so that a `fit` pays for none of it again."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import final

from ._bucket import Bucket
from ._catalog import Catalog, Summary
from ._claim import Claim
from ._disk import Disk
from ._folder import Folder
from ._frozen import FrozenFiles


@final
class Site:
    def __init__(self, location: str) -> None:
        self.folder = open_folder(location)
        self.claim = Claim(self.folder)
        self.catalog = Catalog(self.folder)
        self.frozen = FrozenFiles(self.folder)
        #: Whether all ranks of this process's job reach the folder, once that is known.
        self.is_shared: bool | None = None


_sites: dict[str, Site] = {}


def open_folder(location: str) -> Folder:
    return Bucket(location) if "://" in location else Disk(location)


def runs_in(location: str) -> list[Summary] | None:
    """Changes nothing, and works while a job is writing. None if there is no such folder."""
    folder = open_folder(location)
    return None if folder.entries() is None else Catalog(folder).summaries()


def site_at(location: str) -> Site:
    if location not in _sites:
        _sites[location] = Site(location)
    return _sites[location]


@functools.cache
def writer() -> ThreadPoolExecutor:
    """One thread, so that all ranks go through their saves in the same order."""
    return ThreadPoolExecutor(1, thread_name_prefix="keras-dist-checkpoint")


def _start_afresh() -> None:
    """A forked data loader may outlive its job, and must not keep the job's claims alive."""
    for site in _sites.values():
        site.claim.close()
    _sites.clear()
    writer.cache_clear()


os.register_at_fork(after_in_child=_start_afresh)
