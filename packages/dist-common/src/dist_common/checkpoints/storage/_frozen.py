"""Values that do not change, stored once for all checkpoints and runs, under their digest."""

import hashlib
from collections.abc import Mapping
from typing import final

import numpy as np

from . import _names
from ._archive import Array, as_damage, read_array, write_array
from ._folder import Damage, Entry, Folder

#: Below this many bytes, a file of its own costs a variable more than it saves.
SMALLEST = 1 << 16


def file_for(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return _names.frozen_file(digest.hexdigest()[:40])


@final
class FrozenFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        #: The files that this process has written or checked. The entry is None until next listed.
        self._whole: dict[str, Entry | None] = {}

    def keep(self, arrays: Mapping[str, Array]) -> None:
        """Writes those that are not there yet, or are damaged."""
        present = self._folder.entries(_names.FROZEN) or {}
        for name, array in arrays.items():
            if name not in present or not self._is_whole(name, present[name], array.dtype.name):
                with self._folder.writing(name) as file:
                    write_array(file, array)
                self._whole[name] = None

    def _is_whole(self, name: str, entry: Entry, dtype: str) -> bool:
        if name not in self._whole or self._whole[name] not in (None, entry):
            try:
                self.read(name, dtype)
            except Damage:
                return False
        self._whole[name] = entry
        return True

    def read(self, name: str, dtype: str) -> Array:
        self._whole.pop(name, None)
        with self._folder.reading(name) as file, as_damage(name):
            array = read_array(file, dtype)
        if file_for(array) != name:
            raise Damage(f"{name} fails its digest")
        self._whole[name] = None
        return array
