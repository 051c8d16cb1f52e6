"""Choosing the order of each rank's jobs."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from paddle_pp_passes.analysis.cost.phases import hides_exchanges
from paddle_pp_passes.analysis.cost.stage_costs import stage_costs
from paddle_pp_passes.errors import CompileError, ScheduleError
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.options import Text
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.imported.gradient_merge import MICROBATCHES
from paddle_pp_passes.schedule import (
    Action,
    Costs,
    Kind,
    Schedule,
    add_reduce_grad,
    add_send_recv,
    build_schedule,
    canonical_name,
    compute_only,
    forward_only,
    least_memory,
    one_f_one_b_peak,
)

_COST_AWARE = ("auto", "ZBVPP")
_Time = NonNegativeFloat


@register_pass
class BuildSchedule(Pass):
    """Builds a named schedule or reads a file, and adds its sends, receives and reductions."""

    name: ClassVar[str] = "pp_schedule"
    requires: ClassVar[tuple[str, ...]] = (Fact.STAGES,)
    optionally_requires: ClassVar[tuple[str, ...]] = (Fact.MODEL, Fact.SPLIT_BACKWARD, MICROBATCHES)
    provides: ClassVar[tuple[str, ...]] = (Fact.SCHEDULE,)

    schedule_mode: Text = "1F1B"
    accumulate_steps: PositiveInt | None = None
    """By default that of `pp_merge_gradients`, or 1."""
    placement: tuple[int, ...] | None = None
    """The rank of each stage, where that is not the schedule's to choose."""
    split_backward: bool = False
    """Run each B as I and W, so that its gradient is sent before its weights' are computed."""
    program_runtimes: tuple[_Time, _Time, _Time, _Time, _Time] | None = None
    """The times of a stage's F, I and W, of the loss, and of a hop; by default from the ops."""
    memory_limit_times: PositiveFloat | None = None
    """What a searched schedule may hold in activations, as a multiple of 1F1B's peak."""

    def run(self, unit: Unit) -> None:
        ranks, steps = unit.mesh.pp_degree, self._microbatches(unit)
        if not unit.training and self.placement:
            schedule = forward_only(self.placement, steps)
        else:
            costs = self.costs(unit) if self._is_cost_aware else None
            sizes = ranks, steps, unit.num_stages // ranks
            schedule = self._build(sizes, costs, self.placement)
        if unit.training and not schedule.training:
            raise CompileError(f"{self.schedule_mode} has no backward, so it cannot train")
        if self.split_backward:
            schedule = _with_split_backward(schedule)
        if _has_split_backward(schedule) and not unit.has(Fact.SPLIT_BACKWARD):
            raise CompileError(f"{schedule.name} has I and W jobs; run pp_split_backward first")
        keeps_pairs = bool(schedule.pairs) and hides_exchanges(unit)
        unit.schedule = add_send_recv(add_reduce_grad(schedule), keeps_pairs=keeps_pairs)

    def needs_split_backward(self, ranks: int, stages_per_rank: int) -> bool:
        """Whether the schedule has I and W jobs. Raises if there is no such schedule."""
        if self._is_cost_aware:
            return True
        sizes = ranks, self.accumulate_steps or 1, stages_per_rank
        return _has_split_backward(self._build(sizes, None, None)) or self.split_backward

    def _build(
        self, sizes: tuple[int, int, int], costs: Costs | None, placement: tuple[int, ...] | None
    ) -> Schedule:
        if canonical_name(self.schedule_mode) and costs is None and placement is None:
            return _generated(self.schedule_mode, *sizes)
        return build_schedule(self.schedule_mode, *sizes, costs, placement=placement)

    def costs(self, unit: Unit) -> Costs:
        """The jobs' times and memory, which `auto` and ZBVPP order them by."""
        if self.program_runtimes is None:
            costs = stage_costs(unit)
        else:
            f, i, w, loss, hop = self.program_runtimes
            costs = Costs([f] * (unit.num_stages - 1) + [f + loss], i, w, c=hop)
        if self.memory_limit_times is None or not self._is_cost_aware:
            return costs
        usual = one_f_one_b_peak(unit.mesh.pp_degree, self._microbatches(unit), costs)
        least = max(least_memory(self.placement, costs)) / usual if self.placement else 0
        if self.memory_limit_times < least:
            raise ScheduleError(
                f"memory_limit_times={self.memory_limit_times:g} leaves no room for one "
                f"micro-batch; the least that works is {least:g}"
            )
        return replace(costs, memory_limit=usual * self.memory_limit_times)

    def _microbatches(self, unit: Unit) -> int:
        summed = unit.get(MICROBATCHES) if unit.has(MICROBATCHES) else None
        if summed and self.accumulate_steps not in (None, summed):
            raise CompileError(
                f"{self.name} has accumulate_steps={self.accumulate_steps}, and "
                f"pp_merge_gradients or pp_accumulate had {summed}"
            )
        return self.accumulate_steps or summed or 1

    @property
    def _is_cost_aware(self) -> bool:
        return canonical_name(self.schedule_mode) in _COST_AWARE


# A compile asks twice, and a schedule may have tens of thousands of actions.
_generated = functools.lru_cache(maxsize=1)(build_schedule)


def _has_split_backward(schedule: Schedule) -> bool:
    return any(
        a.kind is Kind.I for rank in range(schedule.num_ranks) for a in schedule.actions(rank)
    )


def _with_split_backward(schedule: Schedule) -> Schedule:
    def halves(action: Action) -> list[Action]:
        kinds = (Kind.I, Kind.W) if action.kind is Kind.B else (action.kind,)
        return [action._replace(kind=kind) for kind in kinds]

    bare = compute_only(schedule)
    return bare.with_rows(
        (half for action in bare.actions(rank) for half in halves(action))
        for rank in range(bare.num_ranks)
    )
