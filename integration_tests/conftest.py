"""One suite for every backend and topology; the options below choose the topology."""

import dataclasses
import functools
import importlib.util
import os
import random
import tempfile
import threading

import dist_facade as dist
import keras
import numpy as np
import pytest
from dist_common import keras_api
from dist_common.checkpoints import _runs
from dist_common.contract import Recipe, Way
from dist_common.data import _own_rows
from dist_common.memory import _planner
from dist_common.tuning import _tuner
from hypothesis import HealthCheck, Phase, settings

RECIPES = {
    "plain": lambda recipe, stock: False,
    "fused": lambda recipe, stock: recipe.fused and recipe.xla == stock.xla and not recipe.rewrites,
    "xla": lambda recipe, stock: recipe == Recipe(False, True),
    "fused-xla": lambda recipe, stock: recipe == Recipe(True, True),
    "rewritten": lambda recipe, stock: recipe.rewrites and not recipe.fused,
    "fused-rewritten": lambda recipe, stock: recipe.rewrites and recipe.fused,  # Lanes included.
}
WAYS = {
    "pieces": Way(rows=3),
    "recomputed": Way(recomputes=2),
    "both": Way(rows=3, recomputes=1),
    "spread": Way(rows=4, spread=2),
}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu")
    parser.addoption("--num-devices", type=int)
    parser.addoption("--shard", action="store_true")
    parser.addoption("--recipe", choices=RECIPES, help="force this recipe wherever it is allowed")
    parser.addoption("--way", choices=WAYS, help="save memory in this way wherever it can be taken")
    parser.addoption("--own-rows", action="store_true", help="ranks divide small batches too")
    parser.addoption("--collectives", choices=["gpu", "tpu"], help="for TensorFlow's virtual CPUs")
    parser.addoption("--examples", type=int, default=6, help="cases per property test")
    parser.addoption("--programs", default="", help="to launch: names with commas, or `all`")
    parser.addoption("--exhaustive", action="store_true", help="also the tests marked so")
    parser.addoption("--storage", choices=["s3", "gs"], help="for the chaos test, not a disk")
    parser.addoption("--faults", type=int, default=4, help="how many the chaos test sends")


def pytest_configure(config):
    if importlib.util.find_spec("tensorflow"):  # Keras would import it in a test, even on JAX,
        importlib.import_module("tensorflow")  # and the variables that it sets would be a leak.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["KERAS_DIST_CACHE_DIR"] = cache.name
    if not keras_api.since(3, 16):  # Stock Keras gives these by itself there.
        for words in "Your input ran out of data", "__array__ implementation", "Layer InputLayer":
            config.addinivalue_line("filterwarnings", f"ignore:{words}")
    settings.register_profile(
        "seeded",
        max_examples=config.getoption("examples"),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking would compile hundreds of models.
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    if config.getoption("device") != "cpu":
        multiply_in_float32()
    elif keras.backend.backend() == "jax":
        # Half of a small test's time is compiling. The processes that tests start keep the default.
        importlib.import_module("jax").config.update("jax_disable_most_optimizations", True)
    if device := config.getoption("collectives"):
        from .tf_stand_ins import take_collectives_of

        take_collectives_of(device)
    if config.getoption("own_rows"):
        _own_rows._MIN_BYTES = 0
    # The first scope fixes the virtual devices, so it comes before any test makes a tensor.
    with open_scope(config)() as runtime:
        config.replicas, config.processes = runtime.num_replicas_in_sync, runtime.world_size


def multiply_in_float32():
    """Accelerators round a product's inputs to fewer bits, which would hide small differences."""
    if keras.backend.backend() == "jax":
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # For the tests' processes.
        importlib.import_module("jax").config.update("jax_default_matmul_precision", "highest")
    else:
        tf = importlib.import_module("tensorflow")
        tf.config.experimental.enable_tensor_float_32_execution(False)


def open_scope(config):
    return functools.partial(
        dist.scope,
        config.getoption("device"),
        num_devices=config.getoption("num_devices"),
        shard=config.getoption("shard"),
    )


def pytest_collection_modifyitems(config, items):
    def applies(item):
        backend = item.get_closest_marker("backend")
        if backend and backend.args[0] != keras.backend.backend():
            return False
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            return False
        if config.processes == 1 and item.get_closest_marker("several_processes"):
            return False
        return config.replicas > 1 or not item.get_closest_marker("several_devices")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def scope(request):
    """`dist.scope`, with the topology under test filled in."""
    return open_scope(request.config)


@pytest.fixture(scope="session")
def replicas(request):
    return request.config.replicas


@pytest.fixture
def run(scope, tmp_path):
    """Runs a script as a new process would, with its checkpoints in one folder."""

    def run_script(script, folder=tmp_path / "run", seed=7, **options):
        _runs.ledgers.clear()
        if seed is None:
            keras.utils.clear_session(free_memory=False)  # It forgets the seed.
        with scope(checkpoint_dir=folder, **options):
            if seed is None:
                random.seed()
                np.random.seed()
            else:
                keras.utils.set_random_seed(seed)
            return script()

    return run_script


@pytest.fixture
def force(monkeypatch):
    """Makes the tuner pick the named recipe, however little work there is."""

    def force_recipe(name):
        def verdict(self, feed, sample, candidates, capacity):
            wanted = RECIPES[name]
            matches = [i for i, recipe in enumerate(candidates) if wanted(recipe, candidates[0])]
            return _tuner.Verdict(matches[-1] if matches else 0, complete=True)

        monkeypatch.setattr(_tuner, "_MIN_STEPS", 0)
        monkeypatch.setattr(_tuner, "_MIN_STEPS_PER_PASS", 0)
        monkeypatch.setattr(_tuner.Tuner, "_verdict", verdict)

    return force_recipe


@pytest.fixture
def force_way(monkeypatch):
    """Makes every step take the named way. Small models would save no memory by it."""

    def force_named(name):
        def best(search, spreads, trains, pinned):
            way = dataclasses.replace(WAYS[name], spread=min(WAYS[name].spread, spreads[-1]))
            search._look(Way())
            taken.append(way if search._look(way) else Way())
            return taken[-1]

        taken = []
        monkeypatch.setattr(_planner, "_ROOMY", 0)
        monkeypatch.setattr(_planner.Search, "best", best)
        return taken

    return force_named


@pytest.fixture
def dispatches(scope, monkeypatch):
    """The recipe and the step count of each dispatch."""
    with scope() as runtime:
        executor = type(runtime.topology.executor(keras.Sequential(), "train"))
    seen, run_batch, run_block = [], executor.run_batch, executor.run_block

    def batch(self, batch, recipe):
        seen.append((recipe, 1))
        return run_batch(self, batch, recipe)

    def block(self, block, recipe):
        seen.append((recipe, block.count))
        return run_block(self, block, recipe)

    monkeypatch.setattr(executor, "run_batch", batch)
    monkeypatch.setattr(executor, "run_block", block)
    return seen


@pytest.fixture(autouse=True)
def _forced_recipe(request, force, force_way):
    taken = force_way(name) if (name := request.config.getoption("way")) else []
    if name := request.config.getoption("recipe"):
        force(name)
    yield
    # A sweep in which the way was never taken would show nothing.
    request.node.user_properties += [("way", way != Way()) for way in taken]


def pytest_terminal_summary(terminalreporter):
    reports = (report for report in terminalreporter.stats.get("", ()) if report.when == "teardown")
    if taken := [is_taken for report in reports for _, is_taken in report.user_properties]:
        terminalreporter.write_line(f"{sum(taken)} of {len(taken)} steps took the way.")


@pytest.fixture(autouse=True)
def _no_leaks():
    def global_state():
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        threads = {t.name for t in threading.enumerate() if t.name.startswith("Worker_")}
        policy = keras.config.dtype_policy().name
        return environment, threads, policy, keras.distribution.distribution()

    before = global_state()
    yield
    assert global_state() == before
