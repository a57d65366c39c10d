"""Signals, held back while acting on them would lose state. Forked children hold none back."""

# `signal` raises and catches an error to wrap each result, which a small call would notice.
import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, final

#: What schedulers send before they take a job's machines away.
ENDING_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
_FRAMEWORKS = "jax", "keras", "tensorflow"

# `signal.getsignal` misses a handler that was set from C, as by `faulthandler.register`.
_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_undoings: list[Callable[[], None]] = []
_forking = threading.local()
#: What the latest Ctrl-C has raised, until it is known who has caught it.
_interrupts: list[BaseException] = []


@final
class SignalHold:
    """Our handler for a while, in the place of the script's."""

    def __init__(self, number: int, handler: Callable[..., Any]) -> None:
        self._number = number
        self._handler: Callable[..., Any] | None = handler
        self.outer = _signal.getsignal(number)
        self._in_c: int | None = None

    def take(self) -> None:
        _signal.signal(self._number, self)
        self._in_c = _c_handler(self._number)

    def is_in_force(self) -> bool:
        return self._is_pythons() and self._in_c in (None, _c_handler(self._number))

    def _is_pythons(self) -> bool:
        return _signal.getsignal(self._number) is self

    def release(self) -> None:
        """A handler that the script has set meanwhile stays."""
        if self.is_in_force():
            _signal.signal(self._number, self.outer)
        self._handler = None

    def step_aside(self) -> bool:
        """If it was released, and the script has put it back as the handler that it had found."""
        if is_stale := self._handler is None and self._is_pythons():
            _signal.signal(self._number, self.outer)
        return is_stale

    def __call__(self, *arguments: Any) -> None:
        if self._handler:
            self._handler(*arguments)
        elif self.step_aside():
            signal.raise_signal(self._number)
        elif callable(self.outer):
            self.outer(*arguments)


@contextlib.contextmanager
def handling(number: int, handler: Callable[..., Any]) -> Iterator[SignalHold | None]:
    hold = SignalHold(number, handler)
    # Only the main thread gets signals, and a handler set from C could not be put back.
    if not _on_main_thread() or hold.outer is None:
        yield None
        return
    with undone_in_forks(hold.release):
        try:
            hold.take()
            yield hold
        finally:
            hold.release()


def has_default_action(number: int) -> bool:
    """Whether the script neither handles nor ignores the signal. For the main thread."""
    if isinstance(handler := _signal.getsignal(number), SignalHold):
        handler.step_aside()
    return _c_handler(number) is None


@contextlib.contextmanager
def undone_in_forks(undo: Callable[[], None]) -> Iterator[None]:
    _undoings.append(undo)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # In a child, it is gone.
            _undoings.remove(undo)


def _before_fork() -> None:
    """A signal for the child has to wait until the child has the script's handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, *ENDING_SIGNALS))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    try:
        while _undoings:
            _undoings.pop()()
    finally:
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


@final
class InterruptGuard:
    """Inside `with guard:`, Ctrl-C waits. On JAX a step consumes the state that it replaces.

    One that a framework has swallowed, as Keras does while it converts logs, is raised again.
    """

    def __init__(self) -> None:
        self._holding = False
        self._held: tuple[Any, ...] | None = None
        self._outer: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = _signal.getsignal(signal.SIGINT)
        if not callable(outer) or self._outer or not _on_main_thread():
            yield
            return
        try:
            self._outer = outer
            with handling(signal.SIGINT, self._on_interrupt):
                yield
        except BaseException:
            _interrupts.clear()
            raise
        finally:
            self._outer = None
        _raise_swallowed()

    def _on_interrupt(self, *arguments: Any) -> None:
        if self._holding and self._held is None:  # A second one gets through.
            self._held = arguments
            return
        try:
            self._outer(*arguments)
        except BaseException as interrupt:
            _interrupts[:] = [interrupt]
            raise

    def __enter__(self) -> None:
        if _on_main_thread():
            _raise_swallowed()
            self._holding = True

    def __exit__(self, *_: object) -> None:
        if _on_main_thread():
            self._holding, held, self._held = False, self._held, None
            if held:
                self._outer(*held)


def _raise_swallowed() -> None:
    if _interrupts and (trace := (interrupt := _interrupts.pop()).__traceback__):
        catcher = trace.tb_frame.f_globals.get("__name__", "")
        if catcher.partition(".")[0] in _FRAMEWORKS and sys.exception() is not interrupt:
            raise interrupt


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
