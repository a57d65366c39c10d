"""Writes and reads one `fit` call's checkpoints, for all ranks together."""

import functools
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, cast, final

import numpy as np

from .._checkpoint_files import CheckpointFiles
from .._contract import Topology
from .._log import logger
from .._meter import meter

T = TypeVar("T")
Content = dict[str, Any]

_writer = ThreadPoolExecutor(1, thread_name_prefix="keras-dist-checkpoint")


@final
class CheckpointStore:
    """The chief handles the file. Sharded variables go beside it, if all ranks reach the folder."""

    def __init__(self, folder: Path, index: int, topology: Topology) -> None:
        self._folder = folder
        self._files = CheckpointFiles(folder, index)
        self._topology = topology
        self._group = topology.group
        self._writing: Future[None] | None = None
        #: Why the latest save failed, on the chief.
        self.failure: str | None = None
        #: When the latest save was complete, and how long it took. None while one is under way.
        self.latest: tuple[float, float] | None = time.monotonic(), 0.0

    def newest(self) -> Content | None:
        """The newest checkpoint that is whole."""
        while (saved := self._on_chief(self._files.open)) and saved.get("shards"):
            if (damage := self._fill_in_shards(saved)) is None:
                break
            self._on_chief(functools.partial(self._files.pass_over, damage))
        return saved

    def _fill_in_shards(self, saved: Content) -> str | None:
        if not self._is_shared:
            raise RuntimeError(
                f"The checkpoint in {self._folder} is in shards, but not every rank can reach "
                "that folder. Mount it on all hosts."
            )
        name, places, stored = saved["shards"]
        store, arrays, damage = self._topology.shard_store(), [], None
        try:
            arrays = store.read(self._folder / name, stored)
        except Exception as error:  # Each library under the store has errors of its own.
            damage = f"{name} cannot be read: {str(error)[:200]}"
        damage = next(filter(None, self._group.gather(damage, "a checkpoint")), None)
        if damage is None and not store.are_whole(arrays, stored):
            damage = f"{name} fails its checksums"
        for place, array in zip(places, arrays, strict=False):
            saved["variables"][place] = array
        return damage

    def save(self, variables: Sequence[Any], describe: Callable[[], Content]) -> None:
        """Returns once the values are copied. `describe` gives the chief all else to be saved."""
        self.wait()
        started, is_chief = time.monotonic(), not self._group.rank
        places = [i for i, v in enumerate(variables) if self._topology.share_of(v) < 1]
        shards, wait_for_shards = None, lambda: None
        if places and self._is_shared:
            folder = self._folder / self._on_chief(lambda: self._files.next_shard_folder().name)
            store = self._topology.shard_store()
            stored, wait_for_shards = store.write(folder, [variables[place] for place in places])
            shards = folder.name, places, stored
        in_shards = set(places if shards else ())
        # Reading may be a collective, so every rank reads, but only the chief keeps the values.
        read = (None if i in in_shards else np.asarray(v.numpy()) for i, v in enumerate(variables))
        values = [value if is_chief else None for value in read]
        content = describe() | {"variables": values, "shards": shards} if is_chief else None
        self.latest = None
        self._writing = _writer.submit(self._write, wait_for_shards, content, started)

    def _write(self, wait: Callable[[], None], content: Content | None, started: float) -> None:
        self.failure = None
        try:
            wait()
            if content:
                self._files.write(content)
        except (OSError, ValueError) as error:  # TensorStore words a full disk as a ValueError.
            self.failure = str(error)
            logger.error(
                "Could not save to %s (%s); earlier checkpoints stand.", self._folder, error
            )
        finally:
            self.latest = (now := time.monotonic()), now - started

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with meter().doing("saving"):
                writing.result()

    @functools.cached_property
    def _is_shared(self) -> bool:
        if self._group.size == 1:
            return True
        probe = self._folder / self._on_chief(lambda: f"keras-dist.{secrets.token_hex(8)}.probe")
        self._on_chief(probe.touch)
        seen = self._group.gather(probe.exists(), "a checkpoint")
        self._on_chief(probe.unlink)
        return all(seen)

    def _on_chief(self, work: Callable[[], T]) -> T:
        """Its result, or its error, on every rank."""
        result = error = None
        if not self._group.rank:
            try:
                result = work()
            except (OSError, RuntimeError) as raised:
                error = raised
        result, failure = self._group.broadcast((result, error and _plain(error)), "a checkpoint")
        if failure:
            raise error or _error_from(*failure)
        return cast(T, result)


def _plain(error: Exception) -> tuple[Any, ...]:
    if isinstance(error, OSError) and error.errno:
        return True, error.errno, error.strerror, error.filename and str(error.filename)
    return isinstance(error, OSError), str(error)


def _error_from(is_os_error: bool, *arguments: Any) -> Exception:
    return (OSError if is_os_error else RuntimeError)(*arguments)
