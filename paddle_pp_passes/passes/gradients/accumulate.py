"""Adding up the micro-batches' losses and gradients."""

from __future__ import annotations

from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.step import reached, state, totals
from paddle_pp_passes.ir.step.state import State
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class Accumulate(Pass):
    """Replaces each micro-batch's loss and gradient outputs by in-place additions to states."""

    name: ClassVar[str] = "pp_accumulate"
    requires = (Fact.MODEL, Fact.ROLES, Fact.STAGES)
    provides = (Fact.ACCUMULATORS,)

    def run(self, unit: Unit) -> None:
        outputs = {name: op for op in ops.ops_of(unit.program) if (name := ops.output_name(op))}
        if state.LOSS_SUM not in outputs:  # A prediction.
            return
        metrics = (f"{state.METRIC}{position}" for position in range(len(unit.metrics)))
        terms = [outputs.pop(name) for name in (state.LOSS_SUM, state.LOSS_COUNT, *metrics)]
        with builder.inserting(Label.of(terms[-1]), before=terms[-1]):
            vector = paddle.stack([op.operand_source(0) for op in terms])
            builder.add_in_place(unit.declare(totals.running(unit.metrics)), vector)
        for op in terms:
            op.erase()
        for name, op in outputs.items():
            if op.has_attr(state.GRADIENT_OF):
                _accumulate(unit, op, unit.states[op.str_attr(state.GRADIENT_OF)].gradient())
            elif reached.is_flag(name):
                _accumulate(unit, op, reached.running(name))
            elif reached.is_visits(name):
                with builder.inserting(Label.of(op), before=op):
                    # A micro-batch that only fills a slot visits nobody.
                    samples = builder.feed(state.SAMPLE_WEIGHT, state.SCALAR)
                    flags = op.operand_source(0).astype("float64") * samples
                op.operand(0).set_source(flags)
                _accumulate(unit, op, reached.running_visits(name, flags.shape[0]))


def _accumulate(unit: Unit, output: Operation, accumulator: State) -> None:
    with builder.inserting(Label.of(output), before=output):
        term = builder.cast(output.operand_source(0), accumulator.type.dtype)
        builder.add_in_place(unit.declare(accumulator), term)
    output.erase()
