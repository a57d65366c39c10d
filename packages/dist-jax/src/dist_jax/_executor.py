"""Runs a model's stateless step under `jax.jit`: one batch, or a compiled loop over a block."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import jax
import jax.extend
import jax.numpy as jnp
import keras
import numpy as np
from dist_common import Block, Mode, Model, Part, Recipe, Topology, Tree, TunableExecutor
from dist_common.training import MAX_REHEARSAL_BYTES, state_bytes

from . import _keras
from ._keras import State
from ._sharding import DataSharding
from ._transfers import to_host


@final
class JaxExecutor(TunableExecutor):
    def __init__(
        self, model: Model, mode: Mode, topology: Topology, sharding: DataSharding
    ) -> None:
        self._model = model
        self._mode: Mode = mode
        self._topology = topology
        self._sharding = sharding
        self._variables: list[list[Any]] = []

    def begin(self, peek: Callable[[], Tree]) -> None:
        self._topology.place(self._model)
        if _keras.needs_building(self._model, self._mode):
            batch = peek()
            with self._topology.scope(), _keras.in_bound_step():
                _keras.build(self._model, self._mode, batch)
            self._topology.place(self._model)
        variables = _keras.state_variables(self._model, self._mode)
        if _identities(variables) != _identities(self._variables):
            self._variables = variables
            self._compile()

    def build(self, batch: Tree) -> None:
        """`begin` has done that: a stateless step can make no variable."""

    def _compile(self) -> None:
        shardings = None
        if self._sharding.replicated is not None:
            layouts = tuple([_keras.sharding_of(v) for v in part] for part in self._variables)
            shardings = self._sharding.replicated, layouts
        # A jit of its own, so that every program below reuses one trace of the model.
        self._traced_step = jax.jit(lambda state, batch: self._step(state, batch))
        self._one = jax.jit(self._split_step, donate_argnums=0, out_shardings=shardings)
        self._many = jax.jit(self._loop, donate_argnums=0, out_shardings=shardings)

    def _step(self, state: State, batch: Tree) -> tuple[Tree, State]:
        with self._topology.scope(), _keras.in_bound_step():
            result, new_state = getattr(self._model, f"{self._mode}_step")(state, batch)
        if self._mode == "predict":
            new_state = state[0], new_state
        return result, tuple(list(part) for part in new_state)

    def _split_step(self, state: State, batch: Tree) -> Any:
        return self._traced_step(state, self._sharding.split(batch))

    def _loop(self, state: State, data: Tree, rows: Any, count: Any) -> Any:
        """The count is an argument, not a constant, so one program serves blocks of any length."""

        def step(index: Any, state: State) -> Any:
            batch = jax.tree.map(lambda a: a[index] if rows is None else a[rows[index]], data)
            return self._split_step(state, batch)

        def advance(index: Any, carry: Any) -> Any:
            result, state = step(index, carry[1])
            if self._mode == "predict":
                result = jax.tree.map(lambda stack, new: stack.at[index].set(new), carry[0], result)
            return result, state

        capacity = len(jax.tree.leaves(data)[0] if rows is None else rows)
        stacked = (capacity,) if self._mode == "predict" else ()
        shapes = jax.eval_shape(step, 0, state)[0]
        empty = jax.tree.map(lambda s: jnp.zeros(stacked + s.shape, s.dtype), shapes)
        return jax.lax.fori_loop(0, count, advance, (empty, state))

    def stock_recipe(self) -> Recipe:
        return Recipe(fused=False, xla=self._model.jit_compile and not self._model.run_eagerly)

    def other_recipes(self, batch: Tree) -> list[Recipe]:
        return [Recipe(fused=True, xla=True)] if self.stock_recipe().xla else []

    def fingerprint(self, batch: Tree) -> str | None:
        if state_bytes(keras.tree.flatten(self._variables)) > MAX_REHEARSAL_BYTES:
            return None
        program = self._one.trace(self._state(), self._send(batch)).jaxpr
        if program.effects:
            return None
        return hashlib.sha256(" ".join(_operations(program.jaxpr)).encode()).hexdigest()

    @contextlib.contextmanager
    def rehearsal(self, batch: Tree) -> Iterator[None]:
        saved = jax.tree.map(jnp.copy, self._state())
        try:
            yield
        finally:
            _keras.hold_state(self._model, self._mode, saved)

    def run_batch(self, batch: Tree | Part, recipe: Recipe) -> Any:
        if recipe.xla:
            return self._run(self._one, self._send(batch))
        return self._run(self._step, jax.tree.map(jnp.asarray, self._send(batch)))

    def run_block(self, block: Block, recipe: Recipe) -> Any:
        if block.rows is None:
            return self._run(self._many, self._send(block.data, 1), None, block.count)
        return self._run(self._many, block.data, self._send(block.rows, 1), block.count)

    def _send(self, tree: Tree, row_axis: int = 0) -> Tree:
        if isinstance(tree, Part):
            return self._sharding.send_part(_keras.keep_64_bits(tree.batch))
        return self._sharding.send(_keras.keep_64_bits(tree), row_axis)

    def _state(self) -> State:
        if held := _keras.held_state(self._model, self._mode):
            return held
        seen: set[int] = set()

        def own_copy(value: Any) -> Any:
            # After `a.assign(b)`, as with EMA, both hold one array, which can be donated once.
            shared = id(value) in seen
            seen.add(id(value))
            return jnp.copy(value) if shared else value

        return tuple([own_copy(variable.value) for variable in part] for part in self._variables)

    def _run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        result, state = program(self._state(), *arguments)
        _keras.hold_state(self._model, self._mode, state)
        return result

    def fetch(self, result: Any) -> Tree:
        return jax.tree.map(to_host, result)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        # A scalar output has no rows to join: one batch gives it as it is, several a vector.
        return np.concatenate(parts) if np.ndim(parts[0]) else np.squeeze(np.stack(parts))

    def sync(self) -> None:
        _keras.release_state(self._model, self._mode, self._variables)


def _identities(variables: list[list[Any]]) -> list[list[int]]:
    return [[id(variable) for variable in part] for part in variables]


def _operations(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield f"{equation.primitive.name}{[str(output.aval) for output in equation.outvars]}"
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _operations(inner)
