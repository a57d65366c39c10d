"""Every patch that dist-jax needs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
from dist_common.keras_api import Patch, saving, targets
from dist_common.ranks import ProcessGroup
from dist_common.runtime.binding import bound_topology

from . import _generation, keras_api, rewrites
from .cluster import place_value, read_whole, start_gloo_as_batch, write_own_copy
from .sharding import split_draw


def _in_own_scope(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with topology.scope() if (topology := bound_topology(model)) else nullcontext():
        return stock(model, *args, **kwargs)


_DRAWS = "normal", "randint", "truncated_normal", "uniform"
PATCHES = [
    Patch(
        keras_api.CUDNN_LSTM,
        rewrites.cudnn_lstm,
        "It has no partitioning rule, and fails on a CPU or 16 bits too late for Keras's fallback.",
        until="not fixed in JAX 0.10.2",
    ),
    Patch(
        keras_api.LSTM,
        rewrites.lstm_in_order,
        "With cuDNN and go_backwards, Keras returns the sequence in the opposite order.",
        until="not fixed in Keras 3.16",
    ),
    Patch(
        keras_api.ATTENTION,
        rewrites.attention,
        "Keras gives Splash a causal mask and no scale or bias; cuDNN refuses some shardings.",
        until="not fixed in Keras 3.16",
    ),
    *(
        Patch(target, partial(rewrites.fourier, axes), "XLA gathers all rows for an FFT.")
        for target, axes in keras_api.FOURIER.items()
    ),
    Patch(
        keras_api.CONVOLUTIONS,
        rewrites.convolution,
        "For a sharded kernel's gradient, XLA gathers all rows.",
    ),
    Patch(keras_api.EQUALIZE_TILES, rewrites.each_image, "It indexes one table of all rows."),
    Patch([f"{targets.RANDOM}.{name}" for name in _DRAWS], split_draw, "Noise is split as rows."),
    Patch("keras.layers.RNN.get_initial_state", split_draw, "Else it is split as the weights are."),
    Patch("keras.Model.quantize", _in_own_scope, "The new weights are sharded, after a scope too."),
    Patch(
        "keras.Variable.assign",
        keras_api.assign_in_shards,
        "Keras takes a value from the host to its shards through one device, which it may not fit.",
        until="not fixed in Keras 3.16",
    ),
    Patch(
        f"{keras_api.CAUSAL_LM}.generate",
        _generation.generate,
        "KerasHub cuts the prompts by the open distribution, and fails unless they divide evenly.",
        until="not fixed in KerasHub 0.34",
    ),
    Patch(
        f"{keras_api.CAUSAL_LM}.make_generate_function",
        _generation.make_generate_function,
        "Text is generated on the devices that the model is bound to.",
    ),
    *(
        Patch(target, partial(rewrites.choose, rewrite.name, replacement), rewrite.name)
        for rewrite in rewrites.REWRITES
        for target, replacement in rewrite.replacements.items()
    ),
]
BEFORE_JOINING = [
    Patch(
        keras_api.START_PREEMPTION,
        lambda stock, state: None,
        "JAX's preemption service swallows SIGTERM, and there is no setting to leave it out.",
        until="JAX 0.8.2",
    )
]


def of_several_processes(group: ProcessGroup) -> list[Patch]:
    return [
        Patch(
            keras_api.START_GLOO,
            lambda stock, **options: stock(**options, hostname=group.hosts[group.rank]),
            "JAX gives Gloo no address, so it listens wherever the host's name resolves.",
            until="not fixed in JAX 0.11.1",
        ),
        Patch(
            keras_api.START_GLOO,
            start_gloo_as_batch,
            "Gloo's thread preempts the one whose lock it needs, and spins for a time slice.",
            until="not fixed in JAX 0.12.2",
        ),
        Patch(keras_api.PLACE_VALUE, place_value, "Each process places its part of a value."),
        Patch(keras_api.READ_ARRAY, partial(read_whole, group), "Shards are gathered."),
        Patch(
            [*saving.WRITERS, *saving.FOLDER_WRITERS],
            write_own_copy,
            "The chief writes alone, but a program over all accelerators waits for every rank.",
        ),
    ]


def of_launcher(callback: Callable[[], object]) -> list[Patch]:
    def start(stock: Callable[[], object]) -> object:
        # JAX starts inside a cached lookup of devices, which refuses to be entered again.
        jax.clear_caches()
        callback()
        return stock()

    return [Patch(keras_api.START, start, "The scope opens at the last moment.", once=True)]
