"""The run report says where the time went, and the profile holds the backend's trace."""

import dataclasses
import json
import logging
import time

import dist_facade as dist
import keras
import pytest

from .harness import compiled, fit, table

X, Y = table()
PAUSE = 0.05


class Slow(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(PAUSE)
        return X[:12], Y[:12]


@pytest.mark.parametrize("recipe", ["plain", "fused"])
def test_the_parts_add_up_and_every_row_is_counted(recipe, scope, force, replicas, tmp_path):
    force(recipe)
    with scope(checkpoint_dir=tmp_path) as runtime:
        model, started = compiled(), time.perf_counter()
        fit(model, epochs=3, validation_data=(X, Y))
        model.predict(X, verbose=0)
        elapsed = time.perf_counter() - started
    report = runtime.report
    parts = dataclasses.asdict(report.seconds)
    assert isinstance(report, dist.Report)
    assert parts.pop("total") == pytest.approx(sum(parts.values()))
    assert report.seconds.total <= elapsed
    assert all(parts[name] > 0 for name in parts if name != "tuning")
    assert report.examples == 3 * 103
    assert report.examples_per_second > report.examples / elapsed
    assert report.num_replicas_in_sync == len(report.devices) == replicas
    assert report.peak_host_bytes > 10**8
    assert list(report.choices) == ["fit", "evaluate", "predict"]
    assert ("many steps" in report.choices["fit"]) == (recipe == "fused")
    assert json.loads(report.to_json())["seconds"] == dataclasses.asdict(report.seconds)
    with scope(checkpoint_dir=tmp_path) as runtime:
        assert runtime.report.seconds.total == 0


@pytest.mark.one_topology
def test_a_second_call_compiles_nothing_and_trials_count_as_tuning(scope):
    with scope() as runtime:
        model = compiled()
        fit(model, *table(800), batch_size=8)
        first = runtime.report
    with scope() as runtime:
        model.fit(X[:24], Y[:24], batch_size=8, verbose=0)
    assert first.seconds.tuning > 0
    assert first.examples == 1600
    assert runtime.report.seconds.compiling < first.seconds.compiling / 10


@pytest.mark.one_topology
def test_slow_input_is_named(scope, caplog):
    with scope() as runtime:
        compiled().fit(Slow(), epochs=3, verbose=2)
    assert runtime.report.seconds.input > 16 * PAUSE
    assert runtime.report.hints[0].startswith("Input is the limit")
    assert "Input is the limit" in caplog.text


@pytest.mark.one_topology
def test_a_slow_callback_is_not_blamed_on_the_input(scope):
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(3 * PAUSE))
    with scope() as runtime:
        fit(compiled(), callbacks=[slow])
    assert runtime.report.seconds.other > 8 * 3 * PAUSE
    assert [hint.split()[0] for hint in runtime.report.hints] == ["Callbacks"]


@pytest.mark.one_topology
def test_the_summary_can_be_silenced(scope, caplog):
    with scope():
        model = compiled()
    fit(model, verbose=0)
    with caplog.at_level(logging.ERROR, "keras_dist"):
        fit(model, verbose=2)
    assert not caplog.text
    fit(model, verbose=2)
    assert "over 206 examples" in caplog.text


def test_a_notebook_gets_text_as_text(scope):
    with scope() as runtime:
        page = dataclasses.replace(runtime.report, devices=("<b>",))._repr_html_()
    assert "&lt;b&gt;" in page


def test_a_profile_holds_a_few_steps(scope, tmp_path, caplog):
    with scope(profile_dir=tmp_path):
        fit(compiled(), batch_size=4, validation_data=(X, Y))
    traces = [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.xplane.pb")]
    assert sorted(traces) == ["test", "train"]
    assert caplog.text.count("Wrote a trace") == 2
