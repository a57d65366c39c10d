"""Rewrites a traced step to need less memory. What it computes is read from its primitives."""

from ._graph import most_bytes, work_of
from ._pieces import in_pieces
from ._recomputed import recomputed
