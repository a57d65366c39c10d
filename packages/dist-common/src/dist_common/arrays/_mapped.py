"""Large arrays on disk, of which only the rows that are asked for are read."""

import mmap
import sys
from typing import Any, Self, final

import numpy as np

# A smaller one is treated as an array in memory.
_MIN_BYTES = 64 << 20
_SAMPLE_ROWS, _SAMPLE_BYTES = 256, 8 << 20


@final
class Mapped:
    """A memory map, or an HDF5 dataset that lies in its file as one would."""

    def __init__(self, rows: np.ndarray[Any, Any]) -> None:
        self._rows = rows
        self.shape, self.nbytes = rows.shape, rows.nbytes
        #: What rows are cast to as they are read.
        self.dtype = rows.dtype

    @classmethod
    def of(cls, array: Any) -> Self | None:
        h5py = sys.modules.get("h5py")
        is_hdf5 = h5py is not None and isinstance(array, h5py.Dataset)
        if not (is_hdf5 or isinstance(array, np.ndarray)) or array.nbytes <= _MIN_BYTES:
            return None
        owner = rows = _map_of(array) if is_hdf5 else array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        return cls(rows) if isinstance(owner, mmap.mmap) and rows.dtype.kind in "biuf" else None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> np.ndarray[Any, Any]:
        return np.asarray(self._rows[rows], self.dtype)

    def sample(self) -> np.ndarray[Any, Any]:
        """Evenly spaced rows, by which it is told from another. Stored runs depend on which."""
        count = min(_SAMPLE_ROWS, max(2, _SAMPLE_BYTES * len(self) // self.nbytes))
        return self[np.linspace(0, len(self) - 1, count).astype(np.int64)]


def _map_of(dataset: Any) -> Any:
    """None if it is chunked, or if its file may yet be written."""
    file, offset = dataset.file, dataset.id.get_offset()
    if offset is None or file.driver != "sec2" or file.mode != "r" or dataset.dtype.hasobject:
        return None
    with open(file.id.get_vfd_handle(), "rb", closefd=False) as opened:
        return np.memmap(opened, dataset.dtype, "r", offset, dataset.shape)
