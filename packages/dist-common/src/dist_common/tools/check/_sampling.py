"""The first global batches that a call of `fit` would train on."""

import copy
import itertools
from typing import Any

from ... import keras_api
from ...arrays import map_arrays
from ...contract import LocalBatch, Model, Tree
from ...data import join_parts, no_data, open_feed, split_validation
from ...ranks import transport
from ...runtime.binding import context_of


def first_batches(model: Model, count: int, fit_arguments: dict[str, Any]) -> list[Tree]:
    """If an epoch of arrays ends with a short batch, the last one here is as short."""
    topology, given = context_of(model).topology, fit_arguments.get
    data = given("x"), given("y"), given("sample_weight")
    if given("validation_split") and given("validation_data") is None:
        data = split_validation(data, fit_arguments["validation_split"])[0]
    options = {name: given(name) for name in ("batch_size", "steps_per_epoch", "class_weight")}
    feed = open_feed(topology, 1, data, False, False, shuffle=given("shuffle", True), **options)
    # A generator may reuse its buffers.
    batches = [copy.deepcopy(feed.batch(i)) for i in itertools.islice(feed.epochs.open(), count)]
    if not batches:
        raise no_data()
    for index, batch in enumerate(batches):
        if isinstance(batch, LocalBatch):
            batches[index] = join_parts(transport.gather(topology.group, batch.batch, "a batch"))
    adapter = feed.epochs.data_adapter
    if len(batches) > 1 and (rows := keras_api.array_rows(adapter)):
        short = rows % adapter.batch_size or None
        batches[-1] = map_arrays(lambda array: array[:short], batches[-1])
    return batches
