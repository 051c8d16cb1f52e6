"""`auto` for a compiled job, whose memory is in bytes and whose jobs have peaks of their own.

The search knows only activations that an F takes and a backward frees. A real I may keep more for
its W than it frees, as after recomputation, so its orders are mended against the real figures.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_pp_passes.schedule.actions import Action, B, F, I, Kind, Schedule, W
from paddle_pp_passes.schedule.auto.bound import lower_bound
from paddle_pp_passes.schedule.auto.limits import least_memory
from paddle_pp_passes.schedule.auto.portfolio import search
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.stages import StagePlacement, stages_by_rank
from paddle_pp_passes.schedule.timing import earliest_times

# Another search must be able to gain this share of the step.
_WORTH_A_SEARCH = 0.003


class JobCost(NamedTuple):
    """A job's time and memory. The bytes count from what was allocated when it began."""

    seconds: float = 0.0
    peak_bytes: float = 0.0
    left_bytes: float = 0.0


class StageCost(NamedTuple):
    f: JobCost
    i: JobCost
    w: JobCost
    b: JobCost

    def of(self, kind: Kind) -> JobCost:
        return self[(F, I, W, B).index(kind)]

    @property
    def transient_bytes(self) -> float:
        """The most that its F or B needs beyond the activations."""
        return max(0.0, self.f.peak_bytes - self.f.left_bytes, self.b.peak_bytes)


@dataclass(frozen=True)
class Workload:
    """The scheduling problem of a compiled model: its stages' costs, and the micro-batches."""

    stages: tuple[StageCost, ...]
    hop_seconds: float
    microbatches: int
    may_split: bool = True

    @functools.cached_property
    def costs(self) -> Costs:
        stages = self.stages
        act = [max(1.0, stage.f.left_bytes) for stage in stages]
        return Costs(
            f=[stage.f.seconds for stage in stages],
            i=[stage.i.seconds for stage in stages],
            w=[stage.w.seconds for stage in stages],
            b=[stage.b.seconds for stage in stages],
            act=act,
            c=self.hop_seconds,
            w_keep=[min(1, max(0, -s.w.left_bytes / a)) for s, a in zip(stages, act, strict=True)],
        )

    def peak_of(self, row: Iterable[Action]) -> float:
        held = peak = 0.0
        for stage, kind, _ in row:
            job = self.stages[stage].of(kind)
            peak, held = max(peak, held + job.peak_bytes), held + job.left_bytes
        return peak

    def peak_with(self, stages: Sequence[int], in_flight: int) -> float:
        """The peak with `in_flight` micro-batches on `stages`, and whole backwards."""
        forwards = [Action(stage, F, 0) for stage in stages]
        backwards = [Action(stage, B, 0) for stage in reversed(stages)]
        return self.peak_of(forwards * min(in_flight, self.microbatches) + backwards)


class Option(NamedTuple):
    """A placement, and the bytes that each rank then has for its jobs."""

    placement: StagePlacement
    room: tuple[float, ...]
    extra_seconds: float = 0.0
    """What the placement costs beyond its jobs, such as a sum over the copies of a weight."""


class Fitted(NamedTuple):
    """The best schedule that was found for a workload."""

    schedule: Schedule
    makespan: float
    peaks: tuple[float, ...]
    """Of each rank's jobs. Above the room only if not even one micro-batch fits there."""


class _Attempt(NamedTuple):
    shortfall: float
    bound: float
    option: Option
    costs: Costs
    is_split: bool


def least_makespan(workload: Workload, options: Sequence[Option]) -> float:
    """A lower bound on the makespan that `fit` finds."""
    return _attempts(workload, options)[0].bound


@functools.lru_cache(maxsize=4)
def fit(workload: Workload, options: tuple[Option, ...], effort: float) -> Fitted:
    """The shortest step within one of the options, or else the one that comes nearest to it."""
    found: list[tuple[float, Fitted]] = []
    for attempt in _attempts(workload, options):
        if all(attempt.bound < (1 - _WORTH_A_SEARCH) * seconds for seconds, _ in found):
            fitted = _search(workload, attempt, effort)
            found.append((fitted.makespan + attempt.option.extra_seconds, fitted))
    return min(found, key=lambda each: each[0])[1]


def _attempts(workload: Workload, options: Sequence[Option]) -> list[_Attempt]:
    """The searches worth running, by placement and by split or whole backward; the best first."""
    attempts, split = [], workload.costs
    whole = Costs(split.f, split.durations()[B], 0.0, split.act, split.c, w_keep=0.0)
    for option in options:
        placement, by_rank = option.placement, stages_by_rank(option.placement)
        least = [workload.peak_with(stages, 1) for stages in by_rank]
        shortfall = max(0.0, *(need - room for need, room in zip(least, option.room, strict=True)))
        limits = tuple(
            max(one, room - max(workload.stages[stage].transient_bytes for stage in stages))
            for one, room, stages in zip(
                least_memory(placement, split), option.room, by_rank, strict=True
            )
        )
        for is_split in (False, True) if workload.may_split else (False,):
            costs = replace(split if is_split else whole, memory_limit=limits)
            bound = lower_bound(placement, workload.microbatches, costs) + option.extra_seconds
            attempts.append(_Attempt(shortfall, bound, option, costs, is_split))
    attempts.sort(key=lambda attempt: attempt[:2])
    return [attempt for attempt in attempts if attempt.shortfall == attempts[0].shortfall]


def _search(workload: Workload, attempt: _Attempt, effort: float) -> Fitted:
    placement, rooms, _ = attempt.option
    found = search(
        len(rooms), workload.microbatches, attempt.costs, placement=placement, effort=effort
    ).schedule
    rows = [
        list(_mended(row, workload, room) if attempt.is_split else _unsplit(row))
        for row, room in zip(map(found.actions, range(len(rooms))), rooms, strict=True)
    ]
    schedule = found.with_rows(rows)
    makespan = max(rank.ends[-1] for rank in earliest_times(schedule, workload.costs))
    return Fitted(schedule, makespan, tuple(map(workload.peak_of, rows)))


def _unsplit(row: Iterable[Action]) -> Iterator[Action]:
    return (a._replace(kind=B) if a.kind is I else a for a in row if a.kind is not W)


def _mended(row: Iterable[Action], workload: Workload, room: float) -> Iterator[Action]:
    """Repair a row that overruns `room`: run a W early, or a B in place of an I and its W.

    Neither can deadlock, since no other rank waits for a W.
    """
    held = 0.0
    waiting: dict[Action, None] = {}
    w_peak = 0.0

    def cost(action: Action) -> JobCost:
        return workload.stages[action.stage].of(action.kind)

    def has_room(action: Action) -> bool:
        job = cost(action)
        own_w = workload.stages[action.stage].w.peak_bytes if action.kind is I else 0.0
        for_w = max(own_w, w_peak if waiting else 0.0)
        return held + max(job.peak_bytes, job.left_bytes + for_w) <= room

    for action in row:
        if action.kind is W and action not in waiting:
            continue
        while action.kind is not W and waiting and not has_room(action):
            del waiting[early := next(iter(waiting))]
            held += cost(early).left_bytes
            yield early
        if action.kind is W:
            del waiting[action]
        elif action.kind is I and has_room(action):
            waiting[late := action._replace(kind=W)] = None
            w_peak = max(w_peak, cost(late).peak_bytes)
        elif action.kind is I:
            action = action._replace(kind=B)
        held += cost(action).left_bytes
        yield action
