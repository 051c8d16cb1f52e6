"""Timing a schedule in which each pair runs as one: it needs both inputs, and sends at its end."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from paddle_pp_passes.schedule.actions import (
    COMPUTE,
    Action,
    Cell,
    F,
    Overlap,
    Schedule,
    W,
    parts,
)
from paddle_pp_passes.schedule.costs import Costs

Saving = Callable[[Overlap], float]
"""By how much a pair is shorter than its two jobs."""


def without_deadlocks(schedule: Schedule) -> Schedule:
    """Part each pair of a valid schedule whose second job can only start after its first."""
    return _Run(schedule, Costs.uniform(schedule.num_stages), None).schedule


def with_gainful_pairs(schedule: Schedule, costs: Costs, saving: Saving) -> tuple[Schedule, float]:
    """Also part those that would end later than their jobs do apart. Returns the makespan too."""
    run = _Run(schedule, costs, saving)
    return run.schedule, max(run.clocks)


class _Run:
    def __init__(self, schedule: Schedule, costs: Costs, saving: Saving | None) -> None:
        self._placement, self._saving = schedule.placement, saving
        self._durations, self._hops = costs.durations(), costs.hops(schedule.placement)
        self._arrivals: dict[tuple[int, bool, int | None], float] = {}
        self._todo = [deque(row) for row in schedule.rows]
        self._done: list[list[Cell]] = [[] for _ in schedule.rows]
        self._runnable = set(range(schedule.num_ranks))
        self.clocks = [0.0] * schedule.num_ranks
        while any(self._todo):
            self._advance(self._runnable.pop() if self._runnable else self._part_a_stuck_pair())
        self.schedule = schedule.with_rows(self._done)

    def _part_a_stuck_pair(self) -> int:
        """The flat rows have no deadlock, so some rank's first job could run."""
        firsts = ((rank, parts(todo[0])[0]) for rank, todo in enumerate(self._todo) if todo)
        rank = next(rank for rank, first in firsts if self._arrival(first) < math.inf)
        self._part(rank)
        return rank

    def _part(self, rank: int) -> None:
        self._todo[rank].extendleft(reversed(parts(self._todo[rank].popleft())))

    def _advance(self, rank: int) -> None:
        todo = self._todo[rank]
        while todo:
            actions = parts(cell := todo[0])
            starts = [max(self.clocks[rank], self._arrival(action)) for action in actions]
            if math.inf in starts:
                return
            times = [self._durations[a.kind][a.stage] for a in actions if a.kind in COMPUTE]
            end = max(starts) + sum(times)
            if isinstance(cell, Overlap) and self._saving:
                if (saved := self._saving(cell)) <= min(times[0], max(starts) - starts[0]):
                    self._part(rank)
                    continue
                end -= saved
            self.clocks[rank] = end
            self._done[rank].append(todo.popleft())
            for action in actions:
                self._send(action, end)

    def _arrival(self, action: Action) -> float:
        stage, kind, microbatch = action
        if kind is W or kind not in COMPUTE or (kind is F and stage == 0):
            return 0.0
        return self._arrivals.get((stage, kind is F, microbatch), math.inf)

    def _send(self, action: Action, end: float) -> None:
        stage, kind, microbatch = action
        if kind is W or kind not in COMPUTE:
            return
        target = stage + 1 if kind is F else stage - 1
        if target == len(self._placement):
            self._arrivals[stage, False, microbatch] = end
        elif target >= 0:
            self._arrivals[target, kind is F, microbatch] = end + self._hops[min(stage, target)]
            self._runnable.add(self._placement[target])
