"""Running plans on the CPU."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.paddle_internals.prompt_frees import prompt_frees
from paddle_pp_passes.runtime.device import Connection, Device
from paddle_pp_passes.runtime.transport.base import Transport
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.schedule.actions import RECEIVES
from paddle_pp_passes.targets.cpu import python_ops
from paddle_pp_passes.targets.cpu.communication import CommunicationOps


class CPUDevice(Device):
    def place(self) -> Any:
        return core.CPUPlace()

    def connect(
        self, unit: Unit, peers: Peers, transports: Mapping[int, Transport]
    ) -> dict[int, Connection]:
        if peers.size > 1:
            # An imported program knows only its own rank's rings, and gloo needs everyone's.
            own = {ring.name: ring.groups for ring in unit.rings.all()}
            groups = {name: found for each in peers.gather(own) for name, found in each.items()}
            peers.transport.connect(
                [Ring(0, name, tuple(map(tuple, groups[name]))) for name in groups]
            )
        return {rank: _Connection(unit, rank, transport) for rank, transport in transports.items()}

    def new_event(self) -> _HostEvent:
        return _HostEvent()

    def allocated_bytes(self) -> int:
        return int(core.host_memory_stat_current_value("Allocated", 0))

    def take_peak_bytes(self) -> int:
        peak = int(core.host_memory_stat_peak_value("Allocated", 0))
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        return peak


class _HostEvent:
    def record(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: _HostEvent) -> float:
        return 1000 * (end_event._seconds - self._seconds)


class _Connection:
    def __init__(self, unit: Unit, pipeline_rank: int, transport: Transport) -> None:
        self.plan = unit.cpu_plans[pipeline_rank]
        self._transport, self._rings = transport, unit.rings
        # An imported optimizer's messages are not announced: a collective may precede them.
        plan = unit.plans[pipeline_rank]
        between_stages = tuple(job for job in plan.jobs if job.kind in RECEIVES)
        self._receives = replace(plan, jobs=between_stages).receives()

    def run(self, positions: range, launch: Callable[[int], None]) -> None:
        for ring, count in self._receives.items() if positions.start == 0 else ():
            self._transport.expect(self._rings.by_id(ring), count)
        communication = CommunicationOps(self._transport, self._rings)
        with python_ops.handled_by(communication), prompt_frees():
            for position in positions:
                launch(position)
        communication.drain()
