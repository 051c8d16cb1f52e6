"""The memory limit that a search works under, and the placements that can meet it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from paddle_pp_passes.errors import ScheduleMemoryError
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.stages import StagePlacement, stages_by_rank


def least_memory(placement: Sequence[int], costs: Costs) -> list[float]:
    """Each rank's least peak: a micro-batch is on every stage before its backward starts."""
    return [math.fsum(costs.act[stage] for stage in mine) for mine in stages_by_rank(placement)]


def one_f_one_b_peak(ranks: int, microbatches: int, costs: Costs) -> float:
    """The peak of 1F1B on the same model, with each rank holding a run of adjacent stages."""
    adjacent = [stage * ranks // costs.num_stages for stage in range(costs.num_stages)]
    held = least_memory(adjacent, costs)
    return max(min(microbatches, ranks - rank) * act for rank, act in enumerate(held))


def with_default_limit(
    costs: Costs, placements: Sequence[StagePlacement], microbatches: int
) -> Costs:
    """Without a limit, allow 1F1B's peak, or one micro-batch if even that needs more."""
    if costs.memory_limit is not None:
        return costs
    usual = one_f_one_b_peak(max(placements[0]) + 1, microbatches, costs)
    least = min(max(least_memory(placement, costs)) for placement in placements)
    return replace(costs, memory_limit=max(usual, least))


def placements_that_fit(placements: Sequence[StagePlacement], costs: Costs) -> list[StagePlacement]:
    """The placements with room for one micro-batch. If none has, raise with the least limit."""
    ranks = max(placements[0]) + 1
    needs = {placement: least_memory(placement, costs) for placement in placements}
    capacity = costs.capacities(ranks)

    def shortfall(placement: StagePlacement) -> float:
        return max(need - room for need, room in zip(needs[placement], capacity, strict=True))

    if fitting := [placement for placement in placements if shortfall(placement) <= 0]:
        return fitting
    least = needs[min(placements, key=shortfall)]
    rank = max(range(ranks), key=lambda r: least[r] - capacity[r])
    per_rank = isinstance(costs.memory_limit, tuple)
    enough = ", ".join(f"{need:.15g}" for need in (least if per_rank else [max(least)]))
    raise ScheduleMemoryError(
        f"no schedule fits: one micro-batch alone holds {least[rank]:.15g} on rank {rank}, whose "
        f"limit is {costs.limits(ranks)[rank]:.15g}; the least memory_limit that works is "
        + (f"[{enough}]" if per_rank else enough),
        least,
    )
