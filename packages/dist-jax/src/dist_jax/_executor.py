"""Runs a model's stateless step under `jax.jit`: one batch, or a compiled loop over a block."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from dist_common import Block, Mode, Model, Part, Recipe, Topology, Tree, TunableExecutor
from dist_common.training import layers_of

from . import _keras, _lowerings
from ._keras import State
from ._sharding import DataSharding
from ._transfers import to_host

# XLA's CPU backend hands convolutions' gradients to YNNPACK, which is often the slower choice.
_PLAIN_KERNELS = "XLA's own CPU kernels"
_PLAIN_KERNELS_PROMISE = 0.3
_WITHOUT_YNNPACK: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}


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
        self._steps: dict[tuple[str, ...], Callable[..., Any]] = {}
        self._programs: dict[Recipe, Any] = {}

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
            self._steps, self._programs = {}, {}

    def build(self, batch: Tree) -> None:
        """`begin` has done that: a stateless step can make no variable."""

    def _program(self, recipe: Recipe) -> Any:
        if recipe not in self._programs:
            shardings = None
            if self._sharding.replicated is not None:
                layouts = tuple([_keras.sharding_of(v) for v in part] for part in self._variables)
                shardings = self._sharding.replicated, layouts
            lowerings = tuple(name for name in recipe.rewrites if name != _PLAIN_KERNELS)
            if lowerings not in self._steps:
                # A jit of its own, so that the programs share one trace of the model.
                traced = jax.jit(functools.partial(self._step, lowerings))
                self._steps[lowerings] = lambda s, batch: traced(s, self._sharding.split(batch))
            step = self._steps[lowerings]
            self._programs[recipe] = jax.jit(
                functools.partial(self._loop, step) if recipe.fused else step,
                donate_argnums=0,
                out_shardings=shardings,
                compiler_options=_WITHOUT_YNNPACK if _PLAIN_KERNELS in recipe.rewrites else None,
            )
        return self._programs[recipe]

    def _step(self, lowerings: Sequence[str], state: State, batch: Tree) -> tuple[Tree, State]:
        with self._topology.scope(), _keras.in_bound_step(), _lowerings.in_force(lowerings):
            result, new_state = getattr(self._model, f"{self._mode}_step")(state, batch)
        if self._mode == "predict":
            new_state = state[0], new_state
        return result, tuple(list(part) for part in new_state)

    def _loop(
        self, run: Callable[..., Any], state: State, data: Tree, rows: Any, count: Any
    ) -> Any:
        """The count is an argument, not a constant, so one program serves blocks of any length."""

        def step(index: Any, state: State) -> Any:
            batch = jax.tree.map(lambda a: a[index] if rows is None else a[rows[index]], data)
            return run(state, batch)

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
        if not self.stock_recipe().xla:
            return []
        device_type = self._topology.layout.device_type
        lowerings = _lowerings.applicable(self._model, self._mode, device_type)
        names = tuple(lowering.name for lowering in lowerings)
        promise = max((lowering.promise for lowering in lowerings), default=0.0)
        recipes = [Recipe(False, True, names, promise)] if names else []
        convolves = any(isinstance(layer, _keras.CONVOLUTION) for layer in layers_of(self._model))
        if convolves and device_type == "cpu" and self._mode == "train":
            recipes.append(Recipe(False, True, (*names, _PLAIN_KERNELS), _PLAIN_KERNELS_PROMISE))
        # Stock's own computation comes first in case the user has asked for many steps.
        return recipes + [Recipe(True, True, rewrites) for rewrites in dict.fromkeys([(), names])]

    def fingerprint(self, batch: Tree) -> None:
        """Every recipe suits any program, so a later run need trace only the winner."""

    def _traced(self, batch: Tree) -> Any:
        return self._program(self.stock_recipe()).trace(self._state(), self._send(batch))

    def result_bytes(self, batch: Tree) -> int:
        results = jax.tree.leaves(self._traced(batch).out_info[0])
        return sum(math.prod(result.shape) * result.dtype.itemsize for result in results)

    def has_side_effects(self, batch: Tree) -> bool:
        return bool(self._traced(batch).jaxpr.effects)

    @contextlib.contextmanager
    def rehearsal(self, batch: Tree) -> Iterator[None]:
        saved = jax.tree.map(jnp.copy, self._state())
        try:
            yield
        finally:
            _keras.hold_state(self._model, self._mode, saved)

    def run_batch(self, batch: Tree | Part, recipe: Recipe) -> Any:
        if recipe.xla:
            return self._run(self._program(recipe), self._send(batch))
        return self._run(
            functools.partial(self._step, ()), jax.tree.map(jnp.asarray, self._send(batch))
        )

    def run_block(self, block: Block, recipe: Recipe) -> Any:
        if block.rows is None:
            return self._run(self._program(recipe), self._send(block.data, 1), None, block.count)
        return self._run(self._program(recipe), block.data, self._send(block.rows, 1), block.count)

    def _send(self, tree: Tree, row_axis: int = 0) -> Tree:
        if isinstance(tree, Part):
            return self._sharding.send_part(_keras.keep_64_bits(tree.batch))
        return self._sharding.send(_keras.keep_64_bits(tree), row_axis)

    def _state(self) -> State:
        if held := _keras.held_state(self._model, self._mode):
            return held
        _keras.unshare(itertools.chain(*self._variables))
        return tuple([variable.value for variable in part] for part in self._variables)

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
