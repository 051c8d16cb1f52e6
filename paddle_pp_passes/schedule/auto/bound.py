"""A makespan that no schedule on a given placement can beat."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from paddle_pp_passes.schedule.actions import B
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.stages import count_ranks, stages_by_rank

ROUNDING = 1e-9  # the relative error of a sum of job times


class _Task(NamedTuple):
    """A job of a lone micro-batch: its earliest start, and the least time left after its end."""

    head: float
    time: float
    tail: float


class _Stage(NamedTuple):
    f: _Task
    i: _Task
    w: _Task
    act: float
    w_keep: float

    @property
    def round_trip(self) -> float:
        """The least time from the start of F to the end of I."""
        return self.i.head + self.i.time - self.f.head


def lower_bound(placement: Sequence[int], microbatches: int, costs: Costs) -> float:
    """The largest of several bounds, each from one rank's work or memory."""
    ranks = count_ranks(placement)
    costs.check_sizes(ranks, len(placement))
    stages = _lone_microbatch(placement, costs)
    bounds: list[float] = []
    for numbers, room in zip(stages_by_rank(placement), costs.capacities(ranks), strict=True):
        mine = [stages[number] for number in numbers]
        bounds += _work_bounds(mine, microbatches)
        if 0 < room < microbatches * sum(stage.act for stage in mine):
            bounds += _memory_bounds(mine, microbatches, room)
    return max(bounds)


def _lone_microbatch(placement: Sequence[int], costs: Costs) -> list[_Stage]:
    # Where B is cheaper than I plus W, pretend that the split backward is that cheap too.
    whole = [min(b, i + w) for b, i, w in zip(costs.durations()[B], costs.i, costs.w, strict=True)]
    i = list(map(min, costs.i, whole))
    w = [total - first for total, first in zip(whole, i, strict=True)]
    hops = costs.hops(placement)
    # One path: down through every F, then up through every I. The Ws branch off it.
    times, gaps = [*costs.f, *reversed(i)], [*hops, *reversed(hops[:-1]), 0.0]
    heads = [0.0, *accumulate(time + gap for time, gap in zip(times, gaps, strict=True))]
    stages, finish = [], 0.0
    for stage in range(len(placement)):
        i_start = heads[len(times) - 1 - stage]
        i_end = i_start + i[stage]
        finish = max(finish, i_end + w[stage])
        stages.append((_Task(i_start, i[stage], finish - i_end), _Task(i_end, w[stage], 0.0)))
    return [
        _Stage(_Task(head, f, finish - head - f), *backward, act, keep)
        for head, f, backward, act, keep in zip(
            heads, costs.f, stages, costs.act, costs.w_keep, strict=False
        )
    ]


def _work_bounds(stages: list[_Stage], microbatches: int) -> Iterator[float]:
    """A rank runs any set of its jobs one at a time, between their least head and least tail."""
    jobs = [job for stage in stages for job in (stage.f, stage.i, stage.w)]
    jobs.sort(key=lambda job: -job.tail)
    for head in {job.head for job in jobs}:
        work = 0.0
        for job in jobs:
            if job.head >= head:
                work += microbatches * job.time
                yield head + work + job.tail


def _memory_bounds(stages: list[_Stage], microbatches: int, room: float) -> Iterator[float]:
    """Bounds for a rank that cannot hold every micro-batch at once."""
    first, last = stages[0], stages[-1]
    # Memory × time: each micro-batch holds its activations for at least a round trip.
    area = sum(stage.act * (stage.round_trip + stage.w_keep * stage.w.time) for stage in stages)
    yield first.f.head + microbatches * area / room

    # A stage with room for k micro-batches needs a round trip for every k of them.
    for stage in stages:
        if 0 < stage.act <= room < microbatches * stage.act:
            trips, rest = divmod(microbatches - 1, int(room / stage.act))
            yield stage.f.head + trips * stage.round_trip + (rest + 1) * stage.f.time + stage.f.tail

    # Until the first gradient comes, the rank can only fill its memory. After its last forward,
    # which is later, it can only empty it. It idles for the rest of both periods.
    filling = room * max(_ratio(stage.f.time, stage.act) for stage in stages)
    if smallest := min(stage.act for stage in stages):
        filling = min(filling, room // smallest * max(stage.f.time for stage in stages))
    emptying = room * max(
        max(_ratio(s.i.time + s.w.time, s.act), _ratio(s.w.time, s.w_keep * s.act)) for s in stages
    )
    work = microbatches * sum(stage.f.time + stage.i.time + stage.w.time for stage in stages)
    yield max(first.f.head, last.i.head - filling) + work + max(0.0, last.f.tail - emptying)


def _ratio(time: float, memory: float) -> float:
    return time / memory if memory else math.inf


def gap(makespan: float, bound: float) -> float:
    """How far a makespan is above a bound, as a share of the bound; 0 if only by rounding."""
    return makespan / bound - 1 if bound and makespan > bound * (1 + ROUNDING) else 0.0
