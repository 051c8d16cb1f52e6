"""The order in which micro-batches of unequal cost get through a schedule fastest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from paddle_pp_passes.schedule.actions import B, F, Schedule, W
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.timing import earliest_times

# The search times at most this many jobs, each for many orders at once: some 50 ms in all.
_MOST_JOBS, _MOST_ORDERS = 10_000, 512


class OrderSearch:
    """Supposes that the stages are equal, and that F, I and W take equally long."""

    def __init__(self, schedule: Schedule) -> None:
        times = earliest_times(schedule, Costs.uniform(schedule.num_stages))
        timed = (
            (start, rank, job)
            for rank, own in enumerate(times)
            for job, start in zip(own.jobs, own.starts, strict=True)
        )
        # Each job comes after those that it waits for.
        self._jobs = [job for _, _, job in sorted(timed, key=lambda each: each[:2])]
        self._placement = schedule.placement
        slots = range(schedule.num_microbatches)
        pairs = ((first, first + gap) for gap in slots[1:] for first in slots[:-gap])
        changes = (each for pair in pairs for each in _changed(slots, *pair))
        self._changes = np.array([slots, *itertools.islice(changes, _MOST_ORDERS)])

    def best(self, costs: Sequence[float]) -> list[int]:
        """The indices of `costs`. It takes the best small change for as long as one helps."""
        rising = np.argsort(costs, kind="stable")
        # Small ones first and last, since the pipeline fills and drains with those.
        order = np.concatenate([rising[::2], rising[1::2][::-1]])
        for _ in range(_MOST_JOBS // len(self._jobs) if len(set(self._placement)) > 1 else 0):
            orders = order[self._changes]
            if not (best := self.makespans(np.asarray(costs, float)[orders]).argmin()):
                break
            order = orders[best]
        return [int(index) for index in order]

    def makespans(self, costs: np.ndarray) -> np.ndarray:
        """For each row of `costs`, which has a number for each micro-batch."""
        clocks = np.zeros((max(self._placement) + 1, len(costs)))
        ends: dict[tuple[int, bool, int | None], np.ndarray] = {}
        for stage, kind, microbatch in self._jobs:
            rank, source = self._placement[stage], stage - 1 if kind is F else stage + 1
            arrival = 0.0 if kind is W else ends.get((source, kind is F, microbatch), 0.0)
            end = np.maximum(clocks[rank], arrival) + costs[:, microbatch] * (1 + (kind is B))
            clocks[rank] = end
            if kind is not W:
                ends[stage, kind is F, microbatch] = end
        return np.asarray(clocks.max(axis=0))


def _changed(slots: range, first: int, last: int) -> list[list[int]]:
    """With two swapped, and with either moved to the other's place."""
    before, between, after = slots[:first], slots[first + 1 : last], slots[last + 1 :]
    middles = [last, *between, first], [*between, last, first], [last, first, *between]
    return [[*before, *middle, *after] for middle in middles[: 3 if between else 1]]
