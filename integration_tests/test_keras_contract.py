"""The private names that the packages rely on still exist. A failure names the one that moved."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from dist_common import keras_api, loop

from .harness import ON_TENSORFLOW, compiled, fit, network, run_code

BACKEND_PACKAGE = importlib.import_module("dist_tf" if ON_TENSORFLOW else "dist_jax")
ROOTS = Path(keras_api.__file__).parents[1], Path(BACKEND_PACKAGE.__file__).parent
SOURCES = {path: root.parent for root in ROOTS for path in sorted(root.rglob("*.py"))}


def is_seam(path):
    return path.name == "keras_api.py" or "keras_api" in path.relative_to(SOURCES[path]).parts


def module_at(path):
    return importlib.import_module(".".join(path.relative_to(SOURCES[path]).with_suffix("").parts))


SEAMS = [module_at(path) for path in SOURCES if is_seam(path) and path.stem != "__init__"]


def private_attributes(path):
    """`owner._name` wherever the owner is not one of our own objects."""
    return {
        (ast.unparse(node.value), node.attr)
        for node in ast.walk(ast.parse(Path(path).read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Load)
        and re.match("_[^_]", node.attr)
        and ast.unparse(node.value) not in ("self", "os")
        and ast.unparse(node) != "sys._current_frames"  # Documented, as `os._exit` is.
    }


class Indexed(keras.utils.PyDataset):
    num_batches = 1


@pytest.fixture(scope="module")
def specimens():
    """One real object for each name that the seams give to such objects."""
    model = compiled(network())
    fit(model)
    variable = model.weights[0]
    found = {
        "model": model,
        "layer": model.layers[0],
        "output": model.outputs[0],
        "optimizer": model.optimizer,
        "variable": variable,
        "metric": keras.metrics.MeanMetricWrapper(len),
        "adapter": keras_api.Epochs(x=np.ones((2, 2)), shuffle=True).data_adapter,
        "stream": keras_api.Epochs(x=(batch for batch in [(np.ones((2, 2)),)])).data_adapter,
        "indexed": keras_api.Epochs(x=Indexed()).data_adapter,
        "functional": keras.Model(model.inputs[0], model.outputs[0]),
        "callback": keras.callbacks.TensorBoard(),
        "backup": keras.callbacks.BackupAndRestore("unused"),
    }
    if ON_TENSORFLOW:
        import tensorflow as tf

        with tf.distribute.MirroredStrategy().scope():
            found |= {"value": tf.Variable(1.0), "old": variable.value}
        found["new"] = found["value"].values[0]
        found["graph"] = tf.Graph()
        found["function"] = tf.function(lambda: None).get_concrete_function()
        found["operation"] = found["graph"].create_op("NoOp", [])
        found["wrapper"] = tf.function(lambda: None)
        found["kind"] = tf.distribute.MirroredStrategy
    else:
        model._jax_state = None
    return found


@pytest.mark.parametrize("seam", SEAMS, ids=lambda seam: seam.__name__)
def test_private_names_exist(seam, specimens):
    used = private_attributes(seam.__file__)
    missing = [
        f"{o}.{name}" for o, name in used if not hasattr(eval(o, vars(seam) | specimens), name)
    ]
    assert not missing


def test_private_names_appear_only_in_the_seams():
    assert private_attributes(keras_api._models.__file__)
    for path in (path for path in SOURCES if not is_seam(path)):
        assert not re.search(r"keras\.src|jax\._src|tensorflow\.python", path.read_text()), path
        assert not private_attributes(path), path


def test_every_writer_takes_its_path_second():
    for path in keras_api.saving.WRITERS + keras_api.saving.FOLDER_WRITERS:
        if ":" not in path:
            assert list(inspect.signature(pkgutil.resolve_name(path)).parameters)[1] == "filepath"


def test_importing_patches_nothing_and_every_patch_can_be_undone():
    """It looks at every function of Keras and the framework, so it sees a bare assignment too."""
    run_code(f"""
        import dist_facade, importlib, inspect, keras, pkgutil, sys
        import numpy as np

        def functions():
            roots = "keras", "jax", "jaxlib", "tensorflow"
            modules = [m for n, m in list(sys.modules.items()) if n.split(".")[0] in roots]
            classes = [c for m in modules for c in vars(m).values() if issubclass(type(c), type)]
            return {{
                (id(owner), name): value
                for owner in modules + classes
                for name, value in vars(owner).items()
                if type(value) is type(functions) and name != "__new__"
                if value.__globals__.get("__name__", "").startswith("dist_")
            }}

        for package in "dist_common", "{BACKEND_PACKAGE.__name__}":
            path = importlib.import_module(package).__path__
            for module in pkgutil.walk_packages(path, package + "."):
                importlib.import_module(module.name)
        assert not functions()

        from dist_common import keras_api
        from dist_common.ranks import ProcessGroup
        from dist_facade._backend import manager
        from {BACKEND_PACKAGE.__name__} import _patches

        stock = keras.Model.fit, keras.Layer.__init__
        described = list(map(inspect.getfullargspec, stock))
        manager().bind_everything({{}})
        if {ON_TENSORFLOW}:
            keras_api.install(_patches.OF_PARAMETER_SERVERS)
        else:
            keras_api.install(_patches.BEFORE_JOINING)
            keras_api.install(_patches.of_several_processes(ProcessGroup()))
        assert len(functions()) > 50
        assert inspect.getfullargspec(keras.Layer.__init__) == described[1]
        keras_api.uninstall()
        assert not functions()
        assert (keras.Model.fit, keras.Layer.__init__) == stock
        if {ON_TENSORFLOW}:
            sys.modules["tensorflow"].distribute.MirroredStrategy(["CPU:0"])
    """)


def test_all_that_a_release_lacks_is_named_in_one_error():
    finished = run_code(
        """
        import dist_facade as dist, keras
        from keras.src.trainers.data_adapters import array_slicing
        from keras.src.utils import file_utils

        del array_slicing.train_validation_split, file_utils.makedirs
        del keras.layers.BatchNormalization._moments, keras.layers.LSTM.inner_loop
        del keras.layers.RNN.inner_loop
        stock = keras.Layer.__init__
        try:
            dist.scope().__enter__()
        finally:
            assert keras.Layer.__init__ is stock
        """,
        check=False,
    )
    error = finished.stderr.splitlines()[-1]
    of_backend = "_moments" if ON_TENSORFLOW else "LSTM.inner_loop"
    for words in "RuntimeError", "train_validation_split", "makedirs", of_backend, "3.13 to 3.16":
        assert words in error


@pytest.mark.parametrize(
    "name", ["fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"]
)
def test_our_loop_takes_the_arguments_of_keras(name):
    def arguments(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ][1:]

    assert arguments(getattr(loop, name)) == arguments(getattr(keras.Model, name))
