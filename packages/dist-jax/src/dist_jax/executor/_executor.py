"""Runs a model's stateless step under `jax.jit`: one batch, or a compiled loop over a block."""

import collections
import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, final

import jax
import jax.numpy as jnp
from dist_common.arrays import first_array, signature
from dist_common.contract import (
    Block,
    FrugalExecutor,
    LocalBatch,
    Mode,
    Model,
    Need,
    Recipe,
    Topology,
    Tree,
)
from dist_common.keras_api import build_for, unbuilt_parts
from dist_common.memory.stages import CannotSplitError
from dist_common.proof.randomness import PythonDraws

from .. import keras_api, memory, rewrites
from .._transfers import parked, to_host
from ..keras_api import State
from ..sharding import DataSharding, Spreading, split_like
from . import _compiler, _lanes, _recipes
from ._loops import Step, over_block, until_nan

# With 32 programs queued on several CPU devices, XLA's threads wait for each other for good.
_MAX_QUEUED = 8
# With a block in reserve, no lane waits for the others or for the host.
_BLOCKS_IN_LANES = 2
# Nothing tells how cuDNN's attention and LSTM treat their rows, so they cannot be cut.
_PORTABLE_KERNELS = "portable kernels"


@final
class JaxExecutor(FrugalExecutor):
    knows_need = True
    dispatch_seconds = 1e-4

    def __init__(
        self,
        model: Model,
        mode: Mode,
        topology: Topology,
        sharding: DataSharding,
        spreading: Spreading,
    ) -> None:
        super().__init__(model, mode, topology)
        self._sharding, self._spreading = sharding, spreading
        self._variables: list[list[Any]] = []
        self._steps: dict[tuple[str, ...], Step] = {}
        self._programs: dict[tuple[Recipe, int], Any] = {}
        self._draws: dict[object, PythonDraws] = collections.defaultdict(PythonDraws)
        self._has_run = False
        self._lanes: dict[Recipe, _lanes.Lanes] = {}
        #: One array from the result of each step that may still be running.
        self._queued: collections.deque[Any] = collections.deque()
        self._left: list[weakref.ref[Any]] = []
        #: Unfinished blocks, oldest first, each with the place for its result.
        self._in_lanes: collections.deque[tuple[_lanes.Finish, Future[Any]]] = collections.deque()

    @property
    def compilations(self) -> int:  # type: ignore[override]
        return _compiler.compilations.count

    def is_busy(self) -> bool:
        if self._in_lanes:
            return any(lanes.is_busy() for lanes in self._lanes.values())
        latest: Any = self._queued[-1] if self._queued else None
        return hasattr(latest, "is_ready") and not latest.is_ready()

    def begin(self, peek: Callable[[], Tree]) -> None:
        if self._is_as_left():
            return
        self._topology.place(self._model)
        if any(unbuilt_parts(self._model, self._mode)):
            batch = peek()
            with self._computing(()):
                build_for(self._model, self._mode, batch)
            self._topology.place(self._model)
        variables = keras_api.state_variables(self._model, self._mode)
        if _identities(variables) != _identities(self._variables):
            self._variables, self._left = variables, []
            self._steps, self._programs, self._lanes = {}, {}, {}
            self._draws.clear()

    def _is_as_left(self) -> bool:
        """Whether the model has the very arrays that the last prediction left in it."""
        if not self._left:
            return False
        variables = keras_api.state_variables(self._model, self._mode)
        return _identities(variables) == _identities(self._variables) and all(
            keras_api.array_of(variable) is left()
            for variable, left in zip(itertools.chain(*variables), self._left, strict=True)
        )

    def _program(self, recipe: Recipe) -> Any:
        if (key := (recipe, self._spreading.version)) not in self._programs:
            step, shardings = self._shared_step(recipe), None
            loop = functools.partial(over_block, step, self._mode == "predict")
            loop = functools.partial(until_nan, step) if recipe.stops_at_nan else loop
            run: Callable[..., Any] = loop if recipe.fused else step
            if self._sharding.replicated is not None:
                layouts = self._spreading.shardings(self._variables, recipe.way.spread)
                # One process reads predictions part by part, so no device has to hold them all.
                if in_parts := self._mode == "predict" and self._topology.group.size == 1:
                    run = functools.partial(self._in_parts, run, int(recipe.fused))
                shardings = None if in_parts else self._sharding.replicated, layouts
            self._programs[key] = jax.jit(
                run,
                donate_argnums=0,
                out_shardings=shardings,
                compiler_options=_recipes.compiler_options(recipe),
            )
        return self._programs[key]

    def _in_parts(self, run: Callable[..., Any], row_axis: int, *arguments: Any) -> Any:
        results, state = run(*arguments)
        return self._sharding.in_parts(results, row_axis), state

    def _shared_step(self, recipe: Recipe) -> Step:
        """A jit of its own, so that the programs share one trace of the model."""
        names, way = _recipes.rewrites_of(recipe), recipe.way
        if way.rows and self._topology.placement.device_type != "cpu":
            names = (*names, _PORTABLE_KERNELS)
        if names not in self._steps:
            traced = jax.jit(functools.partial(self._traced_step, names))
            self._steps[names] = lambda s, batch: traced(s, self._sharding.split(batch))
        if not (way.rows or way.recomputes):
            return self._steps[names]
        replicas = self._topology.num_replicas
        return functools.partial(memory.in_pieces, self._steps[names], way, replicas)

    def _traced_step(self, names: Sequence[str], state: State, batch: Tree) -> Any:
        draws = self._draws[signature(batch)]
        with self.while_tracing(), draws.tracing(), split_like(batch, self._sharding):
            return self._step(names, state, batch)

    @contextlib.contextmanager
    def _computing(self, names: Sequence[str]) -> Iterator[None]:
        device_type = "cpu" if _PORTABLE_KERNELS in names else self._topology.placement.device_type
        kernels = rewrites.kernels_for(device_type)
        with self._topology.scope(), rewrites.in_force(names), kernels:
            yield

    def _step(self, names: Sequence[str], state: State, batch: Tree) -> tuple[Tree, State]:
        with self._computing(names):
            result, new_state = getattr(self._model, f"{self._mode}_step")(state, batch)
        if self._mode == "predict":
            new_state = state[0], new_state
        return result, tuple(list(part) for part in new_state)

    def other_recipes(self, batch: Tree) -> list[Recipe]:
        if not self.stock_recipe().xla:
            return []
        device_type = self._topology.placement.device_type
        is_one_device = not self._sharding.replicated
        return _recipes.candidates(self._model, self._mode, device_type, is_one_device)

    def fingerprint(self, batch: Tree | LocalBatch) -> str | None:
        if not self.stock_recipe().xla:
            return None
        return _compiler.digest(self._traced(batch))

    def has_outdated_trace(self, batch: Tree) -> bool:
        if not self._has_run:
            return False
        in_use, traces = self.fingerprint(batch), (self._steps, self._programs)
        self._steps, self._programs = {}, {}
        try:
            return self.fingerprint(batch) != in_use
        finally:
            self._steps, self._programs = traces

    def _traced(self, batch: Tree | LocalBatch) -> Any:
        return self._program(self.stock_recipe()).trace(self._state(), self._send(batch))

    def most_bytes(self, batch: Tree | LocalBatch) -> int | None:
        return (
            memory.most_bytes(self._traced(batch).jaxpr.jaxpr) if self.stock_recipe().xla else None
        )

    def need(self, batch: Tree | LocalBatch, recipe: Recipe) -> Need | None:
        state: Any = self._state()
        if self._sharding.replicated:
            shardings = self._spreading.shardings(self._variables, recipe.way.spread)
            state = jax.tree.map(_placed, state, shardings)
        try:
            traced = self._program(recipe).trace(state, self._send(batch))
        except CannotSplitError:
            return None
        return _compiler.need_of(traced, memory.work_of(traced.jaxpr.jaxpr))

    def spreads(self) -> Sequence[int]:
        return self._spreading.levels()

    def spread(self, level: int) -> None:
        if level:
            self.sync()
            self._spreading.spread(level)

    def making_spread_slots(self) -> contextlib.AbstractContextManager[None]:
        return self._spreading.making_slots()

    def result_bytes(self, batch: Tree) -> int:
        results = jax.tree.leaves(self._traced(batch).out_info[0])
        return sum(math.prod(result.shape) * result.dtype.itemsize for result in results)

    def has_side_effects(self, batch: Tree) -> bool:
        return bool(self._traced(batch).jaxpr.effects)

    @contextlib.contextmanager
    def rehearsal(self, batch: Tree) -> Iterator[None]:
        # An accelerator may have no room for a second state.
        on_host = self._topology.device_stats()[0].peak_bytes is not None
        saved = (_park if on_host else _copy)(self._state())
        try:
            yield
        finally:
            self._in_lanes.clear()
            if on_host:
                away, saved = saved, self._known_state()
                for arrays, fetchers in zip(saved, away, strict=True):
                    for index, fetch in enumerate(fetchers):  # Each frees the one it replaces.
                        arrays[index] = fetch()
            keras_api.hold_state(self._model, self._mode, saved)

    def run_batch(self, batch: Tree | LocalBatch, recipe: Recipe) -> Any:
        if recipe.xla:
            return self._run(self._program(recipe), self._send(batch))
        return self._run(
            functools.partial(self._step, ()), jax.tree.map(jnp.asarray, self._send(batch))
        )

    def run_block(self, block: Block, recipe: Recipe) -> Any:
        data, rows = block.data, None
        if block.rows is None:
            data = self._send(data, 1)
        else:
            rows = self._send(block.rows, 1)
        if _lanes.NAME in recipe.rewrites:
            data, rows = jax.device_put((data, rows))  # Once for all lanes, while they are busy.
            if finish := self._lanes_for(recipe).start(
                self._known_state(), data, rows, block.count
            ):
                self._in_lanes.append((finish, Future()))
                self._wait_for_lanes(leaving=_BLOCKS_IN_LANES)
                return self._in_lanes[-1][1]
        return self._run(self._program(recipe), data, rows, 0, block.count)

    def _lanes_for(self, recipe: Recipe) -> _lanes.Lanes:
        if recipe not in self._lanes:
            step = functools.partial(self._traced_step, _recipes.rewrites_of(recipe))
            options = _recipes.compiler_options(recipe)
            self._lanes[recipe] = _lanes.Lanes(self._model, self._mode, step, options)
        return self._lanes[recipe]

    def _wait_for_lanes(self, leaving: int = 0) -> None:
        while len(self._in_lanes) > leaving:
            finish, result = self._in_lanes.popleft()
            result.set_result(self._keep(*finish(self._known_state())))

    def _send(self, tree: Tree, row_axis: int = 0) -> Tree:
        if isinstance(tree, LocalBatch):
            return self._sharding.send_part(keras_api.keep_64_bits(tree.batch), row_axis)
        return self._sharding.send(keras_api.keep_64_bits(tree), row_axis)

    def _state(self) -> State:
        self._wait_for_lanes()
        return self._known_state()

    def _known_state(self) -> State:
        if held := keras_api.held_state(self._model, self._mode):
            return held
        keras_api.unshare(itertools.chain(*self._variables))
        return tuple(list(map(keras_api.array_of, part)) for part in self._variables)

    def _run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        result = self._keep(*program(self._state(), *arguments))
        self._queued.append(first_array(result))
        if len(self._queued) > _MAX_QUEUED:
            jax.block_until_ready(self._queued.popleft())
        return result

    def _keep(self, result: Tree, state: State) -> Tree:
        self._has_run = True
        keras_api.hold_state(self._model, self._mode, state)
        return result

    def fetch(self, result: Any) -> Tree:
        if isinstance(result, Future):
            while not result.done() and self._in_lanes:
                self._wait_for_lanes(leaving=len(self._in_lanes) - 1)
            result = result.result(timeout=0)()
        return jax.tree.map(to_host, result)

    def sync(self) -> None:
        try:
            self._wait_for_lanes()
        finally:
            self._queued.clear()
            self._in_lanes.clear()
            keras_api.release_state(self._model, self._mode, self._variables)
        if self._mode == "predict":
            variables = itertools.chain(*self._variables)
            self._left = [weakref.ref(keras_api.array_of(variable)) for variable in variables]


@jax.jit
def _copy(state: State) -> State:
    """As one program, where each shape would compile its own."""
    copied: State = jax.tree.map(jnp.copy, state)
    return copied


def _placed(array: Any, sharding: Any) -> Any:
    """An array that is there already stays, so that the step is not compiled a second time."""
    if sharding is None or array.sharding == sharding:
        return array
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _park(state: State) -> State:
    return tuple(list(map(parked, part)) for part in state)


def _identities(variables: list[list[Any]]) -> list[list[int]]:
    return [[id(variable) for variable in part] for part in variables]
