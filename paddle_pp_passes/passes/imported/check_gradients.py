"""Telling, before the update, whether a rank's gradients are finite."""

from __future__ import annotations

from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Kind

SQUARES = State("@gradient_squares", StateKind.CONTROL, state.SCALAR)


@register_pass
class CheckGradients(Pass):
    """Adds a TOTALS job, which leaves the sum of the accumulators' squares in `@gradient_squares`.

    Whoever runs the plan can then leave out the update.
    """

    name: ClassVar[str] = "pp_check_gradients"
    requires = (Fact.STAGES, Fact.ACCUMULATORS, Fact.SCHEDULE)
    conflicts = (Fact.MODEL, Fact.JOBS)

    def run(self, unit: Unit) -> None:
        all_ops = ops.ops_of(unit.program)
        first = next((op for op in all_ops if _updates(op)), None)
        if first is None:
            return
        stage = unit.first_stage(unit.schedule.placement[labels.stage_of(first)])
        gradients = [each for each in unit.states.values() if each.kind is StateKind.GRADIENT]
        with builder.inserting(Label(Role.OPTIMIZE, stage, Kind.TOTALS), before=first):
            squares = [builder.squared_norm(each.refer()).astype("float64") for each in gradients]
            total = paddle.concat(squares).sum() if squares else paddle.zeros([], "float64")
            builder.overwrite(unit.declare(SQUARES), total)


def _updates(op: Operation) -> bool:
    return labels.job(op) is Kind.OPTIMIZE and labels.stage(op) is not None
