"""What a fit trains and validates on."""

from typing import Any

import keras
import numpy as np

from ... import keras_api
from ...arrays import Mapped, array_digest, arrays_in, short_digest
from ...data import Feed
from ...inspection import random_states
from ...keras_api import shuffle
from ...model import config_of
from .. import _digests
from ..source import Source, tf_data_seeds
from ._configuration import of_layers
from ._own_code import text_of

Input = dict[str, Any]


def of_input(feed: Feed | None, source: Source, shuffles: bool, read_in_full: set[str]) -> Input:
    if feed and source.is_arrays:
        return _of_arrays(feed, shuffles, read_in_full)
    return _of_stream(source) | {"size": feed and shuffle.length_of(feed.epochs.data_adapter)}


def _of_arrays(feed: Feed, shuffles: bool, read_in_full: set[str]) -> Input:
    """What is under `incidental` makes no difference to a model that starts unseeded."""
    adapter = feed.epochs.data_adapter
    # As Keras has cast them, so that it makes no difference whether the script does.
    table = feed.table()
    table = keras_api.array_inputs(adapter) if table is None else table
    arrays = arrays_in(table)
    shapes = [[tuple(np.shape(a))[1:] for a in arrays_in(part)] for part in _as_parts(table)]
    found = {"size": f"{keras_api.array_rows(adapter)} rows"}
    if samples := [array_digest(a.sample()) for a in arrays if isinstance(a, Mapped)]:
        others = [_digests.of_rows([a])[0] for a in arrays if not isinstance(a, Mapped)]
        found["sample"] = short_digest(samples, others, shapes)
        if found["size"] not in read_in_full:
            return found
    ordered, unordered = _digests.of_rows(arrays)
    content = short_digest(unordered if shuffles else ordered, shapes)
    return found | {"content": content, "incidental": ordered}


def _as_parts(table: Any) -> tuple[Any, ...]:
    return tuple(keras.utils.unpack_x_y_sample_weight(table))


def _of_stream(source: Source) -> Input:
    """A stream whose batches differ from run to run is told by what makes them."""
    reach = source.reach
    held = sorted(_digests.of_collection(value) for value in reach.data.values() if _is_bulk(value))
    found: Input = {"content": short_digest(held), "is_random": source.is_unseeded}
    if source.draws:
        small = [_digests.of_collection(v) for v in reach.data.values() if not _is_bulk(v)]
        seeded = [g for g in reach.generators.values() if not random_states.is_unseeded(g)]
        states = [
            random_states.digest_of(random_states.state_of(generator)) for generator in seeded
        ]
        layers = [part for part in reach.parts.values() if isinstance(part, keras.Layer)]
        settings = [sorted(of_layers(layer).items()) for layer in layers]
        literals = (
            text for code in reach.code for text in code.attributes if not text.isidentifier()
        )
        texts = _digests.of_collection([*reach.texts, *literals])
        found["code"] = short_digest(text_of(reach), texts, small, states, settings)
        # Keras's loaders draw a seed for `tf.data` if they are given none.
        given = [g for layer in layers for g in keras_api.seed_generators_of(layer)]
        seeds = [config_of(g)["seed"] for g in given], tf_data_seeds(reach)
        found["incidental"] = short_digest(seeds)
    return found


def _is_bulk(value: Any) -> bool:
    return tuple(getattr(value, "shape", (1,))) != ()
