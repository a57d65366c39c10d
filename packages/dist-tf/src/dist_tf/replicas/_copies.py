"""Copies one traced step to every replica, each with its own variables and real exchanges."""

import functools
from collections.abc import Sequence
from typing import Any, final

import tensorflow as tf
from dist_common.contract import Tree
from dist_common.memory.graph import Node

from .. import keras_api
from ..tracing import graphs
from . import _sums
from ._copier import Copier, Setting
from ._program import Program
from ._splitter import Splitter

_READING_THE_BATCH = ("Shape", "Slice")


@final
class Copies:
    """Of a function of a batch and the replica's number."""

    def __init__(
        self, function: Any, splitter: Splitter, program: Program, topology: Any, pieces: int
    ) -> None:
        self.function = function
        self._graph = graph = function.graph
        self._program, self._pieces, self._parts = program, pieces, splitter.rows.replicas
        self._strategy, self._processes = topology.strategy, topology.group.size
        self._on_tpu = isinstance(self._strategy, tf.distribute.TPUStrategy)
        self._is_alone = topology.num_replicas == 1 and not self._on_tpu
        self._arguments = graph.inputs[: len(graph.inputs) - len(graph.captures)]
        self._operations = program.operations
        # Done where the batch is, so that a device is sent only what it needs.
        batch = {tensor.name for tensor in self._arguments[:-1]}
        readers = (op for op in self._operations if op.type in _READING_THE_BATCH)
        readers = (op for op in readers if op.inputs[0].name in batch)
        self._readers = [op for op in readers if pieces == 1 and self._is_of_arguments(op)]

        everything, effects = graph.get_operations(), graphs.Effects(function)
        split = {op for span in splitter.regions for op in everything[span.start : span.stop]}
        #: Draws, Python calls and prints outside the split, whose one result all replicas share.
        self._once = {op for op in self._operations if op not in split and effects.of(op)}
        self._written = {id(v.handle): v for v in graphs.written_variables(function)}
        self._shadows: dict[tuple[int, int], Any] = {}

    @property
    def obstacle(self) -> str | None:
        """Why the copies would not stay equal."""
        for op in self._once:
            if op.type in ("Case", "If", "StatefulPartitionedCall", "While") and any(
                id(self._outer(tensor)) in self._written
                for tensor in keras_api.written_resources(op)
            ):
                return "a loop or tf.cond both changes variables and uses tf.random or Python"
        for handle, variable in self._written.items():
            mirrored = self._mirrored(variable.handle)
            if mirrored is not None and id(keras_api.components(mirrored)[0].handle) != handle:
                return "a function that was traced earlier changes each copy of a variable"
        return None

    def _outer(self, tensor: Any) -> Any:
        return next((outer for outer, inner in self._graph.captures if inner is tensor), None)

    def _mirrored(self, handle: Any) -> Any | None:
        container = keras_api.container_of(handle)
        is_ours = getattr(container, "distribute_strategy", None) is self._strategy
        return container if is_ours else None

    def _is_of_arguments(self, op: Any) -> bool:
        """Whether it needs no variable, no exchange and no other reading of the batch's values."""
        arguments, waiting = {t.op for t in self._arguments}, [t.op for t in op.inputs]
        simple = ("AddV2", "Const", "FloorDiv", "Mul", "Pack", "Shape", "StridedSlice", "Sub")
        while waiting:
            if (source := waiting.pop()) not in arguments:
                if source.type not in simple:
                    return False
                waiting += [tensor.op for tensor in source.inputs]
        return not op.control_inputs

    def run(self, batch: Tree, xla: bool, exchanges: bool = True) -> Tree:
        """Inside a trace. Gives the first replica's results, which all share."""
        keras_api.add_inner_functions(self._graph)
        given = keras_api.flat_tensors(batch)
        made_once: dict[Any, Any] = {}
        prelude = [Node(op, []) for op in self._program.leading_to(self._readers)]
        total = functools.partial(
            _sums.over_replicas, on_tpu=self._on_tpu, in_one=self._processes > 1
        )

        def copy(nodes: Sequence[Node], replica: Any, ready: dict[str, Any], xla: bool) -> Any:
            def copy_one(op: Any, inputs: list[Any], after: list[Any]) -> tuple[Any, Sequence[Any]]:
                made = made_once.get(op) or keras_api.copy_operation(op, inputs, after)
                if op in self._once:
                    made_once[op] = made
                    if exchanges and (self._processes > 1 or self._on_tpu):
                        return made, [self._chiefs(output, replica) for output in made.outputs]
                return made, made.outputs

            values = {a.name: g for a, g in zip(self._arguments, [*given, replica], strict=True)}
            over_replicas = None if self._is_alone else total if exchanges else list
            setting = self._arguments[-1].name, self._parts, self._pieces, xla, over_replicas
            Copier(self._program, Setting(*setting, copy_one)).copy(nodes, values := values | ready)
            return values

        def read(number: int) -> Any:
            values = copy(prelude, replica := tf.constant(number), {}, xla=False)
            return replica, {op.outputs[0].name: values[op.outputs[0].name] for op in self._readers}

        def replica_step(replica: Any, ready: dict[str, Any]) -> list[Any]:
            handles = {inner.name: self._own(outer) for outer, inner in self._graph.captures}
            values = copy(self._program.nodes, replica, ready | handles, xla)
            return [values[output.name] for output in self._graph.outputs]

        if self._is_alone:
            return keras_api.packed_like(self._graph.structured_outputs, replica_step(*read(0)))
        inputs = self._strategy.experimental_distribute_values_from_function(
            lambda context: read(context.replica_id_in_sync_group)
        )
        results = self._strategy.run(tf.autograph.experimental.do_not_convert(replica_step), inputs)
        firsts = [self._strategy.experimental_local_results(result)[0] for result in results]
        return keras_api.packed_like(self._graph.structured_outputs, firsts)

    def _own(self, captured: Any) -> Any:
        """This replica's handle of a variable. One that is not mirrored is copied if it changes."""
        if self._is_alone:
            return captured
        if (mirrored := self._mirrored(captured)) is not None:
            return (
                mirrored.handle if self._on_tpu else keras_api.components(mirrored)[_index()].handle
            )
        variable = self._written.get(id(captured))
        if variable is None or self._on_tpu or not _index():
            return captured
        return self._shadows[id(captured), _index()].handle

    def refresh_shadows(self) -> None:
        """Inside a trace, ahead of `run`."""
        devices = (
            () if self._on_tpu or self._is_alone else self._strategy.extended.worker_devices[1:]
        )
        for handle, variable in self._written.items():
            for index, device in enumerate(
                devices if self._mirrored(variable.handle) is None else ()
            ):
                if (key := (handle, index + 1)) not in self._shadows:
                    with tf.init_scope(), keras_api.outside_strategy_scope(), tf.device(device):
                        self._shadows[key] = tf.Variable(variable.numpy(), shape=variable.shape)
                self._shadows[key].assign(variable)

    def _chiefs(self, value: Any, replica: Any) -> Any:
        if not (value.dtype.is_numeric or value.dtype.is_bool):
            return value
        own = tf.where(tf.equal(replica, 0), value, tf.zeros_like(value))
        return _sums.over_replicas([own], self._on_tpu)[0]


def _index() -> int:
    """Of the current replica, among this process's."""
    devices = tf.distribute.get_strategy().extended.worker_devices
    return keras_api.replica_number() % len(devices)
