"""Which of a folder's runs a fit continues, and which of its own short ones a process lets go."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, final

from ..contract import Model
from ..log import logger
from ..model import with_layer_names
from . import _legacy
from .identity import differences
from .storage import Store, Summary

# A finished fit that took less is cheap to do again.
_SHORT_SECONDS = 5.0
# How many of those are kept: of a model that a later fit has trained on, and of all others.
_KEPT_CONTINUED, _KEPT_OTHERS = 24, 100
_SHOWN_DIFFERENCES = 3
_FIRST_WITH_IDENTITY = 3


@dataclass
class _Ledger:
    """What this process has done in a folder. Only the chief's is consulted."""

    #: Each run serves one call, so that a second call like it gets a run of its own.
    taken: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)
    mentioned: set[str] = field(default_factory=set)
    #: The last epoch of each fit that has finished.
    ends: list[int] = field(default_factory=list)
    #: The short runs that it has made, oldest first, and whether their model trained on.
    short: dict[str, bool] = field(default_factory=dict)
    latest: weakref.WeakKeyDictionary[Model, str] = field(default_factory=weakref.WeakKeyDictionary)


ledgers: defaultdict[str, _Ledger] = defaultdict(_Ledger)


@final
class Runs:
    """For one fit. Every rank makes every call, and the chief decides."""

    def __init__(self, store: Store, location: str, model: Model, epochs: int) -> None:
        self._store, self._location, self._model, self._epochs = store, location, model, epochs
        self._ledger = ledgers[location]
        found = store.runs()
        continued = {run.facts.get("continues") for run in found}
        self._found = [run for run in found if run.name not in continued]
        self._is_new = False
        self.name = ""
        #: The run of an earlier format from which this one goes on.
        self.continues: str | None = None

    @property
    def _free(self) -> list[Summary]:
        return [run for run in self._found if run.name not in self._ledger.taken]

    def _differences(self, run: Summary, identity: Mapping[str, Any], is_final: bool) -> list[str]:
        found = list(differences(run.facts["identity"], identity, is_final))
        return found + self._is_too_far(run)

    def _is_too_far(self, run: Summary) -> list[str]:
        epoch = run.facts["epoch"] + 1
        if epoch <= self._epochs:
            return []
        return [f"it has reached epoch {epoch}, but epochs is {self._epochs}"]

    def _current(self) -> Iterable[Summary]:
        return (run for run in self._free if run.version >= _FIRST_WITH_IDENTITY)

    def read_in_full(self) -> set[str]:
        """The sizes of the inputs that the folder knows by all their rows, and not by a sample."""

        def look() -> set[str]:
            inputs = (
                i for run in self._current() for i in run.facts["identity"]["inputs"].values()
            )
            return {part["size"] for parts in inputs for part in parts if "sample" not in part}

        return self._store.on_chief(look)

    def has_candidate(self, identity: Mapping[str, Any]) -> bool:
        def look() -> bool:
            return any(
                not any(differences(run.facts["identity"], identity, is_final=False))
                for run in self._current()
            )

        return self._store.on_chief(look)

    def take(
        self,
        identity: Mapping[str, Any],
        has_candidate: bool,
        old_identity: Callable[[int | None], dict[str, Any]],
    ) -> str | None:
        """Names this fit's run. Returns the one to load, if there is any."""
        ends = self._ledger.ends

        def choose() -> tuple[str | None, bool]:
            candidates = self._current() if has_candidate else ()
            same = [run for run in candidates if not self._differences(run, identity, True)]
            # Calls that differ in nothing take such runs in the order in which they were made.
            same.sort(
                key=lambda run: (run.facts["epochs"] != self._epochs, len(run.name), run.name)
            )
            if same:
                return same[0].name, False
            reasons = {
                run.name: self._differences(run, identity, has_candidate)
                for run in self._current()
                if run.facts["phase"] != "finished" and run.name not in self._ledger.mentioned
            }
            for run in self._free:
                if run.damaged:  # It may be this fit's. Loading it says what is wrong.
                    return run.name, False
                if run.name == _legacy.run_name(len(ends)):
                    now = old_identity(ends[-1] if ends else None)
                    found = [
                        *_legacy.differences(run.facts["identity"], now),
                        *self._is_too_far(run),
                    ]
                    if not found:
                        return run.name, True
                    reasons |= {run.name: found} if run.facts["phase"] != "finished" else {}
            self._mention(reasons)
            return None, False

        with self._ledger.lock:  # Fits on several threads must not take one run.
            source, is_old = self._store.on_chief(choose)
            self._is_new, self.continues = source is None, source if is_old else None
            self.name = source if source and not is_old else self._store.new_name()
            self._ledger.taken |= {self.name, source or self.name}
        return source

    def _mention(self, reasons: dict[str, list[str]]) -> None:
        if not reasons:
            return
        self._ledger.mentioned |= set(reasons)
        name = min(reasons, key=lambda name: len(reasons[name]))
        found = with_layer_names("; ".join(reasons[name][:_SHOWN_DIFFERENCES]), self._model)
        others = f" Nor are {len(reasons) - 1} more." if len(reasons) > 1 else ""
        logger.warning(
            "%s trains from its own start. The unfinished %s in %s is other work, and is not "
            "used: %s.%s",
            *(self._model.name, name, self._location, found, others),
        )

    def release(self) -> None:
        """The same work may be taken up again in this process."""
        self._ledger.taken -= {self.name, self.continues}

    def note_end(self, epoch: int | None, seconds: float) -> None:
        """`epoch` is None for a fit that has failed. This is no collective."""
        ledger = self._ledger
        ledger.ends += [] if epoch is None else [epoch]
        if (before := ledger.latest.get(self._model)) in ledger.short:
            ledger.short[before] = True
        ledger.latest[self._model] = self.name
        if self._is_new and seconds < _SHORT_SECONDS and self.name in ledger.taken:
            ledger.short[self.name] = False

    def drop_old_short_ones(self) -> None:
        short = self._ledger.short

        def surplus() -> list[str]:
            continued = [name for name in short if short[name]]
            others = [name for name in short if not short[name]]
            return [*continued[:-_KEPT_CONTINUED], *others[:-_KEPT_OTHERS]]

        for name in self._store.on_chief(surplus):
            self._store.remove(name)
            short.pop(name, None)
            self._ledger.taken.discard(name)
