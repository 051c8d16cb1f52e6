"""Copying to the GPU the host's values that a rank communicates."""

from __future__ import annotations

from typing import ClassVar

import paddle

from paddle_pp_passes.analysis.places import PLACES, Places
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class UploadMessages(Pass):
    """A send or a collective runs where its operand is, and NCCL takes only device memory.

    Adding a zero of the device makes the executor copy the value there, without waiting.
    """

    name: ClassVar[str] = "pp_upload_messages"
    requires = (Fact.JOBS,)
    optionally_requires = (Fact.GATHERS,)
    provides = (PLACES,)
    conflicts = (Fact.STREAMS, Fact.SKIP_GC)

    def run(self, unit: Unit) -> None:
        unit.put(PLACES, {rank: _upload(plan) for rank, plan in unit.plans.items()})


def _upload(plan: RankPlan) -> Places:
    """Returns where the plan's values are afterwards."""
    places, has_changed = Places(plan), False
    for program in (each.program for each in plan.programs.values()):
        for op in filter(places.communicates_from_host, ops.ops_of(program)):
            value, has_changed = op.operand_source(0), True
            with builder.editing(program), builder.inserting(Label.of(op), before=op):
                op.operand(0).set_source(value + paddle.zeros([], value.dtype))
    return Places(plan) if has_changed else places
