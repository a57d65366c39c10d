"""For the tests that stop a script and run it again."""

import itertools
import signal

import pytest
from keras import callbacks


def terminate(hook, turn):
    """Sends this process SIGTERM on that call of the hook."""
    calls = itertools.count(1)

    def maybe_terminate(*args, **kwargs):
        if next(calls) == turn:
            signal.raise_signal(signal.SIGTERM)

    return callbacks.LambdaCallback(**{hook: maybe_terminate})


def assert_preempted(run, script, **options):
    with pytest.raises(SystemExit, match="143"):
        run(script, **options)


def was_resumed(caplog):
    return "Resuming from" in caplog.text or "is not trained again" in caplog.text
