"""Accounts for every moment of a `fit`, `evaluate` or `predict` call, on the calling thread."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, final

from ..context_vars import setting
from ..contract import Mode

Activity: TypeAlias = Literal["compiling", "tuning", "running", "input", "saving", "other"]


@dataclass
class Tally:
    #: By the pass that was under way, if any.
    seconds: defaultdict[tuple[Mode | None, Activity], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    #: Rows trained on.
    examples: int = 0
    #: Whether the chief has read a stream for all ranks.
    has_one_reader: bool = False
    choices: dict[Mode, str] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        for key, seconds in other.seconds.items():
            self.seconds[key] += seconds
        self.examples += other.examples
        self.has_one_reader |= other.has_one_reader
        self.choices |= other.choices


@final
class Meter:
    def __init__(self) -> None:
        self.tally = Tally()
        self._mode: Mode | None = None
        self._activity: Activity = "other"
        self._since = time.perf_counter()

    def charge(self, activity: Activity) -> None:
        """Puts the time since the last charge down to this."""
        now = time.perf_counter()
        self.tally.seconds[self._mode, activity] += now - self._since
        self._since = now

    @contextlib.contextmanager
    def doing(self, activity: Activity, mode: Mode | None = None) -> Iterator[None]:
        """Time inside that is charged to nothing else goes to this."""
        self.charge(self._activity)
        outer = self._mode, self._activity
        self._mode, self._activity = mode or self._mode, activity
        try:
            yield
        finally:
            self.charge(activity)
            self._mode, self._activity = outer


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


def meter() -> Meter:
    """That of the call in progress. Outside any, one that nobody reads."""
    return _current.get() or Meter()


@contextlib.contextmanager
def measured(total: Tally) -> Iterator[None]:
    """A call inside another, such as validation or a callback's `predict`, is a part of it."""
    if _current.get():
        yield
        return
    own = Meter()
    try:
        with setting(_current, own):
            yield
    finally:
        own.charge("other")
        total.add(own.tally)
