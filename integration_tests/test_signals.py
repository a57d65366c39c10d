"""Promise 3: a signal saves the work, and leaves the script's own handlers and children alone."""

import faulthandler
import logging
import multiprocessing
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from keras import callbacks

from .harness import assert_close, compiled, fit, table
from .reruns import assert_preempted
from .stalls import SAVED, finish, interrupt

pytestmark = [
    pytest.mark.fresh_process,
    pytest.mark.filterwarnings("ignore:.*fork"),
]
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


@pytest.fixture(autouse=True)
def _default_handlers(caplog):
    caplog.set_level(logging.INFO, "keras_dist")
    before = handlers()
    for number in SIGNALS[1:]:  # Under nohup, one is ignored.
        signal.signal(number, signal.SIG_DFL)
    yield
    for number, handler in zip(SIGNALS, before, strict=True):
        signal.signal(number, handler)


def in_hook(hook, work, turn=None):
    def call(index=None, logs=None):
        if turn in (None, index):
            work()

    return [callbacks.LambdaCallback(**{hook: call})]


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def test_forked_children_have_the_scripts_handlers(run):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    scripts = handlers()

    def fork(work, number=0):
        if not (child := os.fork()):
            os._exit(work())
        os.kill(child, number)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def differs():
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        return handlers() != scripts or signal.set_wakeup_fd(-1) != -1 or bool(blocked)

    def check():
        assert fork(differs) == 0
        for _ in range(3):
            assert fork(lambda: time.sleep(5) or 0, signal.SIGTERM) == -signal.SIGTERM

    def use_children():
        check()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check).result()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1]) == [1]

    hook = in_hook("on_train_batch_end", use_children, 0)
    run(lambda: fit(compiled(), epochs=1, callbacks=hook))
    assert handlers() == scripts


def test_each_of_the_signals_saves_even_before_the_first_step(run, caplog):
    def script(hooks=()):
        return fit(compiled(), callbacks=hooks)

    for number in SIGNALS[2:]:
        hook = in_hook("on_train_begin", send(number))
        assert_preempted(run, lambda hook=hook: script(hook))
        assert f"Stopped by {number.name}. {SAVED}" in caplog.text
    assert_close(run(script), run(script, None), tolerance=0)


def test_signals_that_the_script_handles_or_ignores_stay_its_own(run, tmp_path):
    seen = []

    def take_over():
        signal.signal(signal.SIGUSR2, lambda number, _: seen.append(number))
        send(signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)()

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            run(lambda: fit(compiled(), callbacks=in_hook("on_epoch_begin", take_over, 1)))
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    signal.raise_signal(signal.SIGUSR2)
    assert seen == [signal.SIGUSR2] * 2
    assert "take_over" in (tmp_path / "stacks").read_text()


def test_an_event_loop_still_hears_of_its_signals(run):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        reader.settimeout(5)
        signal.set_wakeup_fd(writer.fileno())
        try:
            run(lambda: fit(compiled(), callbacks=in_hook("on_train_begin", send(signal.SIGUSR1))))
        finally:
            assert signal.set_wakeup_fd(-1) == writer.fileno()
        assert reader.recv(8) == bytes([signal.SIGUSR1])


def test_a_signal_is_not_lost_with_an_error_that_the_script_catches(run):
    seen = []
    signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    prune = in_hook("on_epoch_begin", lambda: [signal.raise_signal(signal.SIGTERM), 1 / 0])
    with pytest.raises(ZeroDivisionError):
        run(lambda: fit(compiled(), callbacks=prune))
    assert seen == [signal.SIGTERM]


def test_a_signal_in_a_nested_fit_saves_the_outer_one(run, caplog):
    inner_logs = []

    def probe():
        hook = in_hook("on_epoch_begin", send(signal.SIGTERM))
        inner_logs.append(fit(compiled(), validation_data=table(), callbacks=hook)["history"])

    def script(work):
        return fit(compiled(), epochs=3, callbacks=in_hook("on_epoch_end", work, 0))

    assert_preempted(run, lambda: script(probe))
    assert caplog.text.count("Stopped by") == 1
    assert len((first := inner_logs.pop())["val_loss"]) == 2  # A new process has an empty list.
    resumed = run(lambda: script(probe))
    assert inner_logs == [first]
    assert "Resuming from run-0001" in caplog.text
    assert "run-0002" not in caplog.text
    assert_close(resumed, run(lambda: script(lambda: None), None), tolerance=0)


def test_a_save_that_failed_is_not_claimed(run, caplog):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        signal.raise_signal(signal.SIGTERM)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    hook = in_hook("on_train_batch_end", fill_the_disk)
    try:
        assert_preempted(run, lambda: fit(compiled(), callbacks=hook))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Stopped by SIGTERM. The work could not be saved" in caplog.text
    assert SAVED not in caplog.text


def test_one_ranks_input_stalls_inside_a_group_of_steps(tmp_path):
    """SLURM's warning reaches the launcher and the ranks. sweep_stalls.py has more cases."""
    job = 2, "--per-process --steps-per-execution 4 --watched"
    assert SAVED in interrupt(tmp_path, "train:14:1", *job, signal.SIGUSR1, to_all=True)
    # The two batches that were read for the next execution have not been trained on.
    assert "epoch 2, after step 4" in finish(tmp_path, *job)
