"""Signals, held back while acting on them would lose state."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, final


@contextlib.contextmanager
def handling(number: signal.Signals, handler: Callable[..., Any] | int | None) -> Iterator[None]:
    outer = signal.getsignal(number)
    # Only the main thread gets signals, and a handler set from C could not be put back.
    if not _on_main_thread() or outer is None:
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, outer)


@final
class InterruptGuard:
    """Inside `with guard:`, Ctrl-C waits. On JAX a step consumes the state that it replaces."""

    def __init__(self) -> None:
        self._holding = False
        self._held: tuple[Any, ...] | None = None
        self._outer: Any = None

    def watching(self) -> contextlib.AbstractContextManager[None]:
        outer = signal.getsignal(signal.SIGINT)
        if not callable(outer) or outer == self._on_interrupt or not _on_main_thread():
            return contextlib.nullcontext()
        self._outer = outer
        return handling(signal.SIGINT, self._on_interrupt)

    def _on_interrupt(self, *arguments: Any) -> None:
        if self._holding and self._held is None:  # A second one gets through.
            self._held = arguments
        else:
            self._outer(*arguments)

    def __enter__(self) -> None:
        if _on_main_thread():
            self._holding = True

    def __exit__(self, *_: object) -> None:
        if _on_main_thread():
            self._holding, held, self._held = False, self._held, None
            if held:
                self._outer(*held)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
