"""The memory that a layout may use: a limit on its tensors, or else all of a device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from paddle_pp_passes.analysis.cost.weight_costs import WeightBytes
from paddle_pp_passes.analysis.memory import MemoryReport
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.hardware import Hardware
from paddle_pp_passes.planner.layout import Layout
from paddle_pp_passes.planner.profile import Profile
from paddle_pp_passes.targets.base import Communicator

# The share of a device that is left for what no estimate counts: fragmentation and workspaces.
HEADROOM = 0.05


@dataclass(frozen=True)
class Room:
    nbytes: int
    counts_reserved: bool = False
    """Whether it must also hold what a GPU adds to the tensors."""

    @classmethod
    def of(cls, limit: int | None, hardware: Hardware) -> Room:
        if limit is not None:
            return cls(limit)
        if hardware.memory_bytes is None:
            raise ConfigError(
                f"the description of {hardware.name} has no memory_bytes; add that, or give each "
                "device's memory, as in --memory-limit 70GiB"
            )
        return cls(int((1 - HEADROOM) * hardware.memory_bytes), counts_reserved=True)

    def needed(self, memory: MemoryReport) -> int:
        return memory.reserved_bytes if self.counts_reserved else memory.peak_bytes

    def added(self, profile: Profile, layout: Layout, weights: WeightBytes) -> Any:
        """A forecast of what it must hold beyond the tensors, on ranks with these weights."""
        hardware = profile.cost_model.hardware
        if not (self.counts_reserved and hardware.target.has_streams):
            return 0.0
        communicators = _communicators(layout, hardware.devices_per_node or math.inf)
        libraries = hardware.target.library_bytes(communicators, hardware.compute_capability)
        # What ZeRO gathers and scatters passes through the pools of their streams.
        sharding = weights.read + weights.gradients / layout.sharding_degree
        queued = hardware.target.launch_queue * profile.exchanged_bytes * layout.micro_batch_size
        return sum(libraries.values()) + sharding * bool(layout.sharding_stage) + queued


def _communicators(layout: Layout, node: float) -> list[Communicator]:
    """Those of a rank in the middle of the pipeline."""
    dp, pp, mp, shards = (
        layout.dp_degree,
        layout.pp_degree,
        layout.mp_degree,
        layout.sharding_degree,
    )
    ep, apart = layout.ep_degree, layout.mesh.data.stride
    # Members, and the distance between their ranks: all, a layer's, ZeRO's two, and replicas.
    rings = [(dp * pp * mp, 1), (mp, 1), *[(shards, apart)] * 2, (dp // shards, shards * apart)]
    if ep > 1:  # The experts' replicas have rings of their own.
        rings += [(dp * mp // ep, ep)] * (2 if layout.sharding_stage else 1)
    links = [(2, layout.mesh.pipeline.stride)] * min(4, 2 * (pp - 1))
    return [
        Communicator(members, int(min(members, max(1, node / stride))), *kind)
        for kind, group in (
            ((False, False), rings),
            ((True, False), links),
            ((True, True), [(ep, 1)]),
        )
        for members, stride in group
        if members > 1
    ]
