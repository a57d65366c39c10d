"""This process's runtimes: detect, decide and apply, once per distinct plan."""

import dataclasses
from typing import final

from ._contract import Backend, Topology
from ._hardware import Hardware, detect_hardware
from ._log import logger
from ._plan import Layout, Plan, decide
from ._request import Request
from ._runtime import Runtime, open_scope


@final
class Process:
    def __init__(self, backend: Backend, hardware: Hardware | None = None) -> None:
        self.backend = backend
        self.hardware = hardware or detect_hardware()
        self._topologies: dict[Layout, Topology] = {}
        self._runtimes: dict[tuple[Plan, Topology], Runtime] = {}
        self._latest: Runtime | None = None
        self._said: set[str] = set()

    def plan(self, request: Request) -> Plan:
        plan = decide(request, self.hardware, self.backend.start(request, self.hardware))
        for notice in plan.notices:
            if notice not in self._said:
                self._said.add(notice)
                logger.warning(notice)
        return plan

    def runtime_for(self, request: Request) -> Runtime:
        if scope := open_scope.get():
            return self._nested(request, scope.runtime)
        plan = self.plan(request)
        if native := self.backend.native_topology(adopt=True):
            _check_agrees(request, native.layout)
            self._latest = self._runtime(dataclasses.replace(plan, layout=native.layout), native)
        else:
            self._latest = self._apply(plan)
        return self._latest

    def current(self) -> Runtime:
        """The runtime of the open scope, else the latest, else the best hardware here."""
        return self.in_use() or self.runtime_for(Request())

    def in_use(self) -> Runtime | None:
        return self.ambient() or self._latest

    def ambient(self) -> Runtime | None:
        """The runtime that a model binds to at this point of the program, if any."""
        scope = open_scope.get()
        runtime = scope.runtime if scope else None
        topology = self.backend.native_topology(adopt=runtime is not None)
        if topology is None or (runtime and runtime.topology is topology):
            return runtime
        plan = runtime.plan if runtime else Plan(topology.layout)
        return self._runtime(dataclasses.replace(plan, layout=topology.layout), topology)

    def adopt(self, strategy: object) -> None:
        """From now on, models bind under this strategy of the user's own making."""
        self.backend.adopt(strategy)
        self._hook_keras()

    def _hook_keras(self) -> None:
        from .training import install  # Imports Keras, which detection must not.

        install(self.ambient)

    def _nested(self, request: Request, outer: Runtime) -> Runtime:
        """Options that an inner scope leaves at their defaults are the outer scope's."""
        layout = outer.plan.layout
        inherited = dataclasses.replace(
            request,
            device=layout.device_type if request.device == "auto" else request.device,
            precision=request.precision or outer.plan.policy,
            tune=request.tune and outer.plan.tune,
            shard=request.shard or layout.shard,
        )
        if inherited.device == layout.device_type and request.num_devices in (
            None,
            layout.num_devices,
        ):
            inherited = dataclasses.replace(
                inherited, num_devices=layout.num_devices, mirror_one_device=layout.distributed
            )
        plan = self.plan(inherited)
        return outer if plan == outer.plan else self._apply(plan)

    def _apply(self, plan: Plan) -> Runtime:
        if plan.layout not in self._topologies:
            self._topologies[plan.layout] = self.backend.topology(plan.layout)
        return self._runtime(plan, self._topologies[plan.layout])

    def _runtime(self, plan: Plan, topology: Topology) -> Runtime:
        if (plan, topology) not in self._runtimes:
            self._hook_keras()
            self._runtimes[plan, topology] = Runtime(self.backend, plan, topology)
        return self._runtimes[plan, topology]


def _check_agrees(request: Request, layout: Layout) -> None:
    if (
        request.device not in ("auto", layout.device_type)
        or request.num_devices not in (None, layout.num_devices)
        or (request.shard and not layout.shard)
    ):
        raise RuntimeError(
            f"device={request.device!r}, num_devices={request.num_devices} and "
            f"shard={request.shard} were requested, but a strategy or distribution over "
            f"{layout.num_devices} {layout.device_type.upper()} devices is already in force. "
            "Leave that one's scope first, or leave these options out."
        )
