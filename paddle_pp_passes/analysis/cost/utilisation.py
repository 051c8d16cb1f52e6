"""Model FLOPs utilisation (MFU): the share of the devices' peak rate that a step puts to use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.distributed.sharding import state_values
from paddle_pp_passes.ir.labels import Mark, Role
from paddle_pp_passes.ir.traits import Family, traits_of
from paddle_pp_passes.ir.traits.families.attention import skips_half
from paddle_pp_passes.ir.traits.work import work_of
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Value, ValueId, value_id

# The forward, and as much again for each of the two gradients of a product.
_PASSES = 3


class StepFlops(NamedTuple):
    """The figures are for all devices together."""

    model_flops: float
    """Three times the forward's products, or twice with a frozen weight. Not recomputation."""
    peak_flops_per_second: float
    """At the dtype of most of that arithmetic: a router in float32 does not lower it."""
    skipped_flops: float
    """Of `model_flops`, the scores that causal attention kernels skip."""

    def mfu(self, step_seconds: float) -> float:
        return self.model_flops / (self.peak_flops_per_second * step_seconds)

    def causal_mfu(self, step_seconds: float) -> float:
        return (self.model_flops - self.skipped_flops) / (self.peak_flops_per_second * step_seconds)


def step_flops(unit: Unit, sizes: PlanSizes | None = None) -> StepFlops:
    """Of a compiled training step. It walks all plans, so keep the result."""
    model = CostModel(unit, sizes or PlanSizes(unit), imbalance=1)
    by_rate: dict[float, float] = defaultdict(float)
    spared = skipped = 0.0
    # Of one micro-batch: others may run the same ops in other parts.
    jobs = ((p, job) for p in unit.plans.values() for job in p.jobs if job.microbatch == 0)
    for program in (plan.programs[job.program].program for plan, job in jobs):
        states = state_values(program, unit.states).items()
        frozen = {
            value for value, each in states if each.key and not unit.optimizer.trains(each.key)
        }
        for op in ops.ops_of(program):
            may_count = traits_of(op).flops or op.num_regions()
            is_forward = may_count and (
                labels.role(op) is Role.FORWARD or labels.has_mark(op, Mark.PUT_OFF)
            )
            if is_forward and (own := work_of(op, model.shape_of).flops):
                # By convention all scores count, though a causal kernel skips half of them.
                if traits_of(op).family is Family.ATTENTION and skips_half(op):
                    skipped += own
                    own *= 2
                if frozen and traits_of(op).family is Family.MATMUL:
                    spared += own * _frozen_share(op.operand_source(1), frozen)
                by_rate[model.peak_flops_per_second(op)] += own
    flops, lowest = sum(by_rate.values()), min(model.hardware.flops_per_second.values())
    peak = max(by_rate, key=by_rate.__getitem__, default=lowest)
    runs = unit.schedule.num_microbatches * unit.mesh.without(unit.mesh.pipeline).size
    total = (_PASSES * flops - spared) * runs
    return StepFlops(total, peak * unit.mesh.size, _PASSES * skipped * runs)


def _frozen_share(weight: Value, frozen: Container[ValueId]) -> float:
    """Packed products join several weights."""
    maker = weight.get_defining_op()
    if maker is None or maker.name() != "pd_op.concat":
        return float(value_id(weight) in frozen)
    parts = maker.operand_source(0).get_defining_op().operands_source()
    return sum(part.shape[-1] for part in parts if value_id(part) in frozen) / weight.shape[-1]
