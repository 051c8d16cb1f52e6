"""A stage's choices of what to recompute, as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_pp_passes.analysis.activations.reading import RegionOps, StageOps, read_stages
from paddle_pp_passes.analysis.activations.region import Ways, ways_of
from paddle_pp_passes.analysis.cost.balance import Floats
from paddle_pp_passes.analysis.cost.offload import MOST_SHARE
from paddle_pp_passes.analysis.cost.stage_costs import StageProfiler
from paddle_pp_passes.ir import labels
from paddle_pp_passes.ir.split import is_copied_to_users
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.schedule.auto.workload import StageCost

LEVELLED = (Kind.F, Kind.I, Kind.B)
"""The jobs that recomputing changes. A W finds the same values, since its I has made them."""


class Frontier(NamedTuple):
    """For one micro-batch: the kept bytes that can go, and the least seconds that this adds."""

    saved_bytes: Floats
    seconds: Floats


@dataclass(frozen=True, eq=False)
class StageActivations:
    cost: StageCost
    """With nothing recomputed."""
    levels: Floats
    """A micro-batch's bytes at each of its ops, in a row for each of `LEVELLED`; else -inf."""
    regions: Sequence[tuple[Ways, Sequence[int]]]
    """Each with the columns of `levels` at which its moments lie."""
    offloaded_bytes: float = 0.0
    """What would wait in host memory at no cost in time. `cost` and `levels` still count it."""
    reloading_bytes: float = 0.0
    """Of that, what is on its way back at any time."""
    staying_bytes: float = math.inf
    """What would stay on the device if the link had time to spare."""

    def offloaded_beside(self, saved_bytes: float) -> float:
        """The link takes other values in place of recomputed ones, as long as there are any."""
        kept = self.cost.f.left_bytes
        share = max(MOST_SHARE, self.offloaded_bytes / max(1.0, kept))
        left = kept - saved_bytes
        return min(self.offloaded_bytes, max(share * left, left - self.staying_bytes))

    @classmethod
    def of(
        cls,
        cost: StageCost,
        stage: StageOps,
        regions: Sequence[RegionOps],
        profiler: StageProfiler,
        number: int,
    ) -> StageActivations:
        levels = np.full((len(LEVELLED), len(stage.ops) + 1), -np.inf)
        wait = len(profiler.ops_of(number, Kind.F))
        levels[0, :wait] = profiler.levels(number, Kind.F)
        levels[0, wait] = levels[1:, wait] = cost.f.left_bytes
        levels[2, wait + 1 : -1] = np.add(profiler.levels(number, Kind.B), cost.f.left_bytes)
        if not profiler.ops_of(number, Kind.W):
            levels[1] = levels[2]
        else:
            # What a W reads is made again in I, at the place that it has among the backward's ops.
            in_i = (op is not None and _is_in_i(op) for op in stage.ops[wait + 1 :])
            own = profiler.levels(number, Kind.I)
            kept = [n for n, op in enumerate(profiler.ops_of(number, Kind.I)) if _is_in_i(op)]
            steps = np.array([0.0, *(own[n] for n in kept)])[np.cumsum(list(in_i), dtype=int)]
            levels[1, wait + 1 : -1] = steps + cost.f.left_bytes
        return cls(cost, levels, [(ways_of(each.region), each.positions) for each in regions])

    @classmethod
    def of_layers(cls, cost: StageCost, layers: Sequence[Frontier]) -> StageActivations:
        """A forecast, for layers of equal size that each recompute all of theirs at once."""
        count, kept = len(layers), cost.f.left_bytes
        done = np.linspace(0.0, 1.0, count, endpoint=False)
        levels = np.full((len(LEVELLED), 2 * count + 2), -np.inf)
        levels[0, : count + 1] = [*(cost.f.peak_bytes - kept * done[::-1]), kept]
        for row, job in ((1, cost.i), (2, cost.b)):
            start = kept + job.peak_bytes - max(0.0, job.left_bytes)
            levels[row, count : 2 * count + 1] = [kept, *(start + job.left_bytes * done)]
        regions = [
            (Ways(saved, seconds, np.outer(saved, [0, -1, 0]), ()), (n + 1, 2 * count - n))
            for n, (saved, seconds) in enumerate(layers)
        ]
        return cls(cost, levels, regions)


def _is_in_i(op: Operation) -> bool:
    return labels.job(op) is Kind.I and not is_copied_to_users(op)


def stage_frontiers(unit: Unit) -> list[Frontier]:
    """For a unit that is compiled up to its schedule. Each is convex, and begins at zero."""
    return [
        _merged([ways_of(each.region) for each in stage.regions()])
        for stage in read_stages(unit, StageProfiler(unit, offloads=False))
    ]


def _merged(regions: Sequence[Ways]) -> Frontier:
    steps = [(0.0, 0.0, 0.0)]
    for saved, seconds, *_ in regions:
        at = 0
        while at < len(saved) - 1:
            prices = (seconds[at + 1 :] - seconds[at]) / (saved[at + 1 :] - saved[at])
            last, at = at, at + 1 + int(prices.argmin())
            steps.append((prices.min(), saved[at] - saved[last], seconds[at] - seconds[last]))
    return Frontier(*np.cumsum(sorted(steps), axis=0).T[1:])
