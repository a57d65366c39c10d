"""This process's runtimes: detect, decide and apply, once per distinct plan."""

import dataclasses
from collections.abc import Mapping
from typing import Any, final

from ..contract import Backend, Strategies, Topology
from ..detection import Hardware, detect_cluster, detect_hardware
from ..log import logger
from ..loop import default_checkpoint_dir
from ..model import policy_scope, restore_policy, set_policy
from ..planning import Placement, Plan, Request, decide
from ..ranks import with_address
from ._patches import install
from ._runtime import Runtime, open_on_another_thread, open_scope


@final
class RuntimeManager:
    def __init__(self, backend: Backend, hardware: Hardware | None = None) -> None:
        self.backend = backend
        self.hardware = hardware or detect_hardware()
        self._topologies: dict[Placement, Topology] = {}
        self._runtimes: dict[tuple[Plan, Topology], Runtime] = {}
        self._latest: Runtime | None = None
        self._said: set[str] = set()
        self._launch_options: Mapping[str, Any] | None = None
        self._launched: Runtime | None = None
        self._overriding = False
        self._starting = False
        install(self)

    def bind_everything(self, options: Mapping[str, Any], overriding: bool = False) -> None:
        """For the launcher: from now on the whole program is in a scope with these options.

        The scope opens at the last moment, so that the script can still configure the framework
        or open a scope of its own. If that asks for other values, it raises or is overridden.
        """
        self._launch_options, self._overriding = options, overriding
        self.backend.before_first_use(self._launched_runtime)

    def _launched_runtime(self) -> Runtime | None:
        if self._launch_options is not None and self._launched is None and not self._starting:
            latest = self._latest
            self._launched = self.runtime_for(Request())
            self._latest = latest or self._launched
            if not open_scope.get():
                set_policy(self._launched.plan.policy)
            self.restore_global_state()
        return self._launched

    def restore_global_state(self) -> None:
        """Sets what a scope keeps in Keras's global state, which `clear_session` wipes."""
        if scope := open_scope.get():
            for restore in scope.restorers:
                restore()
        elif self._launched:
            self._launched.topology.make_default()
            restore_policy(self._launched.plan.policy)

    def _with_launch_options(self, request: Request) -> Request:
        default, options = Request(), self._launch_options or {}
        for name, value in options.items():
            agrees = getattr(request, name) in (getattr(default, name), value)
            if not agrees and not self._overriding:
                raise ValueError(
                    f"The script asks for {name}={getattr(request, name)!r}, but it was launched "
                    f"with {value!r}. Remove one of the two."
                )
        return dataclasses.replace(request, **options)

    def plan(self, request: Request) -> Plan:
        cluster = request.cluster or with_address(detect_cluster())
        if not request.checkpoint_dir and (folder := default_checkpoint_dir()):
            request = dataclasses.replace(request, checkpoint_dir=folder)
        inventory = self.backend.start(request, self.hardware, cluster)
        if cluster.obstacle and inventory.world_size == 1:
            raise ValueError(cluster.obstacle)
        plan = decide(request, self.hardware, inventory)
        for notice in plan.notices:
            if notice not in self._said:
                self._said.add(notice)
                logger.warning(notice)
        return plan

    def runtime_for(self, request: Request) -> Runtime:
        self._starting = True
        try:
            return self._runtime_for(self._with_launch_options(request))
        finally:
            self._starting = False

    def _runtime_for(self, request: Request) -> Runtime:
        if scope := open_scope.get():
            return self._nested(request, scope.runtime)
        plan = self.plan(request)
        if native := self.backend.native_topology(adopt=True):
            _check_agrees(request, native.placement)
            self._latest = self._runtime(
                dataclasses.replace(plan, placement=native.placement), native
            )
        else:
            self._latest = self._apply(plan)
        return self._latest

    def current(self) -> Runtime:
        """The runtime of the open scope, else the latest, else the best hardware here."""
        return self.in_use() or self.runtime_for(Request())

    def in_use(self) -> Runtime | None:
        return self.ambient(launched=False) or self._latest or self.ambient()

    def ambient(self, launched: bool = True, any_thread: bool = False) -> Runtime | None:
        """The runtime that a model binds to at this point of the program, if any.

        Without `launched`, the launcher's scope around the whole script does not count. With
        `any_thread`, a scope that is open on another thread does.
        """
        scope = open_scope.get()
        runtime = scope.runtime if scope else open_on_another_thread() if any_thread else None
        runtime = runtime or (self._launched_runtime() if launched else None)
        topology = self.backend.native_topology(adopt=runtime is not None)
        if topology is None or (runtime and runtime.topology is topology):
            return runtime
        # A strategy chooses the devices; the other options are still the launcher's.
        outer = runtime or self._launched
        plan = outer.plan if outer else Plan(topology.placement)
        return self._runtime(dataclasses.replace(plan, placement=topology.placement), topology)

    def adopt(self, strategy: object) -> None:
        """From now on, models bind under this strategy of the user's own making."""
        if isinstance(self.backend, Strategies):
            self.backend.adopt(strategy)

    def _nested(self, request: Request, outer: Runtime) -> Runtime:
        """Options that an inner scope leaves at their defaults are the outer scope's."""
        placement = outer.plan.placement
        inherited = dataclasses.replace(
            request,
            device=placement.device_type if request.device == "auto" else request.device,
            precision=request.precision or outer.plan.policy,
            tune=request.tune and outer.plan.tune,
            shard=request.shard or placement.shard,
            checkpoint_dir=request.checkpoint_dir or outer.plan.checkpoint_dir,
            profile_dir=request.profile_dir or outer.plan.profile_dir,
            memory_limit=request.memory_limit or outer.plan.memory_limit,
        )
        if request.checkpoint_every == Request.checkpoint_every:
            inherited = dataclasses.replace(inherited, checkpoint_every=outer.plan.checkpoint_every)
        if inherited.device == placement.device_type and request.num_devices in (
            None,
            placement.num_devices,
        ):
            inherited = dataclasses.replace(
                inherited,
                num_devices=placement.num_devices,
                mirror_one_device=placement.distributed,
                multi_worker=placement.multi_worker,
            )
        plan = self.plan(inherited)
        return outer if plan == outer.plan else self._apply(plan)

    def _apply(self, plan: Plan) -> Runtime:
        if plan.placement not in self._topologies:
            self._topologies[plan.placement] = self.backend.topology(plan.placement)
        return self._runtime(plan, self._topologies[plan.placement])

    def _runtime(self, plan: Plan, topology: Topology) -> Runtime:
        if (plan, topology) not in self._runtimes:
            self._runtimes[plan, topology] = Runtime(self.backend, plan, topology, policy_scope)
        return self._runtimes[plan, topology]


def _check_agrees(request: Request, placement: Placement) -> None:
    if (
        request.device not in ("auto", placement.device_type)
        or request.num_devices not in (None, placement.num_devices)
        or (request.shard and not placement.shard)
    ):
        raise RuntimeError(
            f"device={request.device!r}, num_devices={request.num_devices} and "
            f"shard={request.shard} were requested, but a strategy or distribution over "
            f"{placement.num_devices} {placement.device_type.upper()} devices is already in force. "
            "Leave that one's scope first, or leave these options out."
        )
