"""The pass that places all copies to and from host memory."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.offload.activations import RankOffloads
from paddle_pp_passes.passes.offload.states import pin, streamed, update_only_buffers


@register_pass
class Offload(Pass):
    """Lets what `unit.offload` names wait in pinned host memory.

    An activation leaves during the rest of its forward and returns during its backward, if both
    copies are hidden. A state that only the update needs passes through the device in pieces.
    """

    name: ClassVar[str] = "pp_offload"
    requires = (Fact.MODEL, Fact.SCHEDULE, Fact.JOBS)
    optionally_requires = (Fact.GATHERS,)
    conflicts = (Fact.STREAMS, Fact.SKIP_GC)

    pinned: frozenset[str] = frozenset()
    """For evaluation: the states that training keeps in host memory."""

    def run(self, unit: Unit) -> None:
        if unit.training and "activations" in unit.offload:
            model = CostModel(unit, PlanSizes(unit))
            # All choose before any changes its ops, since sizes follow from the other ranks'.
            ranks = {rank: RankOffloads(unit, plan, model) for rank, plan in unit.plans.items()}
            unit.plans = {rank: each.offloaded() for rank, each in ranks.items()}
        if "optimizer" in unit.offload:
            pinned = pin(unit, update_only_buffers(unit) if unit.training else self.pinned)
            for rank, plan in unit.plans.items():
                programs = {
                    name: streamed(each, pinned, writes=unit.training)
                    for name, each in plan.programs.items()
                }
                unit.plans[rank] = replace(plan, programs=programs)
