"""Passes over batches that an earlier run has trained on, without making them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from ..context_vars import setting
from ..contract import Tree
from ._feed import WHOLE_BATCHES

T = TypeVar("T")

#: Whether the batches being asked for are dropped, and making them would change nothing.
#: A thread that reads ahead never sees it set, so no step gets a stand-in.
is_seeking = ContextVar("is_seeking", default=False)
seeking = functools.partial(setting, is_seeking)


def with_stand_ins(make: Callable[[T], Tree], indices: Iterable[T]) -> Iterator[Tree]:
    """While seeking, the latest batch stands in for the next."""
    batch = None
    for position, index in enumerate(indices):
        if position < WHOLE_BATCHES or not is_seeking.get():
            batch = make(index)
        yield batch
