"""Notices how the script ends, and leaves `sys.excepthook` to the script."""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable

from ..detection import ray_train

_POLL_SECONDS = 0.1
# Less than the launcher gives a failed job to end by itself.
_HOOK_SECONDS = 3.0

_exit: SystemExit | None = None


def watch_script(on_failure: Callable[[BaseException], object], on_end: Callable[[], None]) -> None:
    # Ray Train runs the script on a thread, and kills the process some time after that has ended.
    script = threading.current_thread() if ray_train.context() else None

    def watch() -> None:
        if script:
            script.join()
            on_end()
        # Python gets to `atexit` only once the script's threads have ended, which may be never.
        while (error := _uncaught()) is None:
            time.sleep(_POLL_SECONDS)
        on_failure(error)

    def at_exit() -> None:
        if (error := _uncaught()) is not None:
            on_failure(error)
        on_end()

    threading.Thread(target=watch, name="keras-dist-watch", daemon=True).start()
    atexit.register(at_exit)


def note_failing_exit(exit_: SystemExit) -> None:
    """For a launcher, since Python keeps no record of `sys.exit`."""
    global _exit
    _exit = exit_


def _uncaught() -> BaseException | None:
    """Python records it before it calls the hook. So do pytest and notebooks, which carry on."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    if error is None or trace is None or trace.tb_frame.f_back:
        return _exit
    return error if trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy") else _exit


def let_excepthook_run(error: BaseException | None) -> None:
    """Before the process is ended by force: for `error`, or for one that it is handling now."""
    if _uncaught() is not None:
        handler = threading.main_thread()
    elif error is None or isinstance(error, SystemExit):
        return
    else:
        details = type(error), error, error.__traceback__
        handler = threading.Thread(target=sys.excepthook, args=details, daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread starts at interpreter exit.
            handler.start()
    if handler.is_alive() and handler is not threading.current_thread():
        handler.join(_HOOK_SECONDS)
