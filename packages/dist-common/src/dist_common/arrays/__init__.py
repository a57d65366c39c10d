"""Nests of arrays: their shapes, sizes and digests."""

from ._digests import array_digest, bytes_of, digest, row_digests, short_digest
from ._mapped import Mapped
from ._trees import (
    arrays_in,
    checksum,
    first_array,
    is_dense,
    map_arrays,
    row_count,
    signature,
    size_in_bytes,
)
