"""A scheduling problem on a fixed placement, in the form that the search works on.

Micro-batches are interchangeable, so nothing is lost by taking them in order. The jobs of one
stage and kind then form a *stream*, and job number `stream * microbatches + m` is its m-th.
Everything is in flat lists by job number, because the search's loops visit millions of jobs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from paddle_pp_passes.schedule.actions import Action, B, F, I, Kind, Schedule, W
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.stages import StagePlacement

Rows = list[list[int]]


class Timed(NamedTuple):
    """Rows with the earliest end of every job."""

    rows: Rows
    ends: list[float]
    makespan: float


class Links(NamedTuple):
    """Each job's predecessors, or its successors. `Problem.size` stands for none."""

    path: list[int]  # along the micro-batch's path: down through the Fs, up through the Is
    latency: list[float]  # between the job and that one
    branch: list[int]  # between an I and its W


@dataclass(frozen=True)
class Problem:
    """Streams are numbered along a micro-batch's path, the Fs and then the Is; the Ws come last.

    A B is an I that does all the work, and a W that does nothing.
    """

    placement: StagePlacement
    microbatches: int
    costs: Costs
    capacity: list[float]
    streams: list[tuple[int, Kind]]
    rank: list[int]
    duration: list[float]
    growth: list[float]
    before: Links
    after: Links
    whole: frozenset[int] = frozenset()  # the Is that stand for a B
    direction: int = 1  # -1 in the mirror

    @classmethod
    def of(cls, placement: StagePlacement, microbatches: int, costs: Costs) -> Problem:
        """The problem with every backward split."""
        stages = range(len(placement))
        streams = [(s, F) for s in stages] + [(s, k) for k in (I, W) for s in reversed(stages)]
        size, path_end = len(streams) * microbatches, 2 * len(stages) * microbatches
        rank = [placement[stage] for stage, _ in streams for _ in range(microbatches)]
        before, after = (Links([size] * size, [0.0] * size, [size] * size) for _ in range(2))
        for job in range(microbatches, path_end):
            source = job - microbatches
            before.path[job], after.path[source] = source, job
            if rank[source] != rank[job]:
                before.latency[job] = after.latency[source] = costs.c
        for job in range(path_end, size):
            source = job - len(stages) * microbatches
            before.branch[job], after.branch[source] = source, job

        ranks = max(placement) + 1
        # Half of the simulator's room for rounding, since the two add up in different orders.
        rooms = zip(costs.limits(ranks), costs.capacities(ranks), strict=True)
        capacity = [(limit + most) / 2 for limit, most in rooms]
        duration, growth = (
            [table[kind][stage] for stage, kind in streams for _ in range(microbatches)]
            for table in (costs.durations(), costs.growth())
        )
        return cls(
            placement, microbatches, costs, capacity, streams, rank, duration, growth, before, after
        )

    def with_backwards(self, pairs: Iterable[tuple[int, int]], split: bool) -> Problem:
        """Run these (stage, micro-batch) pairs as I and W, or else as B where that is cheaper."""
        cheaper = set(self.costs.stages_with_cheaper_b())
        if not cheaper:
            return self
        times, changes = self.costs.durations(), self.costs.growth()
        duration, growth, whole = self.duration.copy(), self.growth.copy(), set(self.whole)
        for stage, microbatch in pairs:
            if stage in cheaper:
                job = (2 * len(self.placement) - 1 - stage) * self.microbatches + microbatch
                kind, weights = I if split else B, self.after.branch[job]
                duration[job], growth[job] = times[kind][stage], changes[kind][stage]
                duration[weights] = times[W][stage] if split else 0.0
                growth[weights] = changes[W][stage] if split else 0.0
                (whole.discard if split else whole.add)(job)
        return replace(self, duration=duration, growth=growth, whole=frozenset(whole))

    @cached_property
    def mirror(self) -> Problem:
        """The same problem with time reversed. Reversed rows have the same makespan and peak."""
        growth = [-change for change in self.growth]
        return replace(self, growth=growth, before=self.after, after=self.before, direction=-1)

    @cached_property
    def streams_by_rank(self) -> list[list[int]]:
        streams: list[list[int]] = [[] for _ in self.capacity]
        for stream, (stage, _) in enumerate(self.streams):
            streams[self.placement[stage]].append(stream)
        return streams

    @cached_property
    def mean_duration(self) -> float:
        return math.fsum(self.duration) / self.size

    @property
    def size(self) -> int:
        return len(self.rank)

    def fits(self, rows: Rows) -> bool:
        peaks = (max(accumulate(map(self.growth.__getitem__, row))) for row in rows)
        return all(peak <= room for peak, room in zip(peaks, self.capacity, strict=True))

    def time(self, rows: Rows) -> Timed:
        """Run each job as early as it can. Rows that deadlock get an infinite makespan."""
        duration, (path, latency, _), unknown = self.duration, self.before, math.inf
        ends = [unknown] * self.size + [0.0]
        cursors, clocks = [0] * len(rows), [0.0] * len(rows)
        waiting: dict[int, int] = {}  # a job -> the rank that stands still until it ends
        runnable = list(range(len(rows)))
        while runnable:
            rank = runnable.pop()
            row, clock = rows[rank], clocks[rank]
            cursor = len(row)
            for index in range(cursors[rank], cursor):
                job = row[index]
                ready = ends[path[job]] + latency[job]
                if ready > clock:
                    if ready == unknown:
                        waiting[path[job]], cursor = rank, index
                        break
                    clock = ready
                ends[job] = clock = clock + duration[job]
                if job in waiting:
                    runnable.append(waiting.pop(job))
            cursors[rank], clocks[rank] = cursor, clock
        return Timed(rows, ends, math.inf if waiting else max(clocks))

    def rows_of(self, schedule: Schedule) -> Rows:
        """A schedule's order, with each B as an I and a W, and the micro-batches renumbered."""
        count = self.microbatches
        jobs = {key: iter(range(n * count, (n + 1) * count)) for n, key in enumerate(self.streams)}
        kinds = {F: [F], I: [I], W: [W], B: [I, W]}
        return [
            [next(jobs[a.stage, kind]) for a in schedule.actions(rank) for kind in kinds[a.kind]]
            for rank in range(schedule.num_ranks)
        ]

    def actions_of(self, row: Iterable[int]) -> list[Action]:
        actions = []
        for job in row:
            stream, microbatch = divmod(job, self.microbatches)
            stage, kind = self.streams[stream]
            if self.before.branch[job] not in self.whole:
                actions.append(Action(stage, B if job in self.whole else kind, microbatch))
        return actions
