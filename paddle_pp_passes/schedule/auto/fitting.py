"""`auto` for a compiled job, whose memory is in bytes and whose jobs have peaks of their own.

The search knows only activations that an F takes and a backward frees. A real I may keep more for
its W than it frees, as after recomputation, so its orders are mended against the real figures.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise, starmap
from typing import NamedTuple

from paddle_pp_passes.schedule import generators
from paddle_pp_passes.schedule.actions import Action, B, Cell, F, I, Overlap, Schedule, W
from paddle_pp_passes.schedule.auto.bound import lower_bound
from paddle_pp_passes.schedule.auto.limits import least_memory
from paddle_pp_passes.schedule.auto.portfolio import passes_for, search
from paddle_pp_passes.schedule.auto.workload import Workload
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.pairs import with_gainful_pairs
from paddle_pp_passes.schedule.stages import (
    StagePlacement,
    looped_placement,
    stages_by_rank,
    v_placement,
)
from paddle_pp_passes.schedule.timing import earliest_times

# Another search must be able to gain this share of the step.
_WORTH_A_SEARCH = 0.003
# With more forwards, each search first gets this share of the effort. Only those that then come
# this near to the best go on.
_QUICK_FORWARDS, _FIRST_SHARE, _WITHIN_REACH = 200, 0.1, 0.02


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
    found = [
        (fitted.makespan + option.extra_seconds, fitted)
        for option in (options if workload.phases else ())
        for schedule in paired_starts(workload, option.placement)
        for fitted in _paired(workload, schedule, option)
    ]

    def tried(attempt: _Attempt, effort: float) -> float:
        if any(attempt.bound >= (1 - _WORTH_A_SEARCH) * seconds for seconds, _ in found):
            return math.inf
        tries = [fitted := _search(workload, attempt, effort)]
        if workload.phases:
            tries += _paired(workload, _neighbours_paired(fitted.schedule), attempt.option)
        found.extend((each.makespan + attempt.option.extra_seconds, each) for each in tries)
        return min(seconds for seconds, _ in found[-len(tries) :])

    attempts = _attempts(workload, options)
    if effort and len(workload.stages) * workload.microbatches > _QUICK_FORWARDS:
        first = [(tried(attempt, effort * _FIRST_SHARE), attempt) for attempt in attempts]
        best = min(seconds for seconds, _ in found)
        attempts = [attempt for seconds, attempt in first if seconds <= best * (1 + _WITHIN_REACH)]
        passes = functools.partial(passes_for, options[0].placement, workload.microbatches)
        spent, effort = passes(effort * _FIRST_SHARE), effort / max(1, len(attempts))
        if passes(effort) <= spent:  # A huge problem gets the least budget at either effort.
            attempts = []
    for attempt in attempts:
        tried(attempt, effort)
    return min(found, key=lambda each: each[0])[1]


def paired_starts(workload: Workload, placement: StagePlacement) -> Iterator[Schedule]:
    """Orders with enough micro-batches in flight that both inputs of each pair come in time."""
    ranks = max(placement) + 1
    sizes = ranks, workload.microbatches, len(placement) // ranks
    if placement == looped_placement(ranks, sizes[2]):
        yield generators.generate("auto", generators.paired, *sizes)
    if placement == v_placement(ranks, 2):
        schedule = generators.generate("auto", generators.dual_pipe_v, *sizes)
        yield schedule.with_rows(map(_unsplit, schedule.rows))
        if workload.may_split:
            yield schedule


def _neighbours_paired(schedule: Schedule) -> Schedule:
    neighbours = (pairwise(schedule.actions(rank)) for rank in range(schedule.num_ranks))
    pairs = starmap(Overlap, chain(*neighbours))
    return schedule.with_pairs(p for p in pairs if {a.kind for a in p} in ({F, B}, {F, I}))


def _paired(workload: Workload, schedule: Schedule, option: Option) -> list[Fitted]:
    """`schedule` with those of its pairs that gain time, if it has any and then fits."""
    schedule, makespan = with_gainful_pairs(schedule, workload.costs, workload.saving)
    peaks = tuple(map(workload.peak_of, schedule.rows))
    fits = all(peak <= room for peak, room in zip(peaks, option.room, strict=True))
    return [Fitted(schedule, makespan, peaks)] if fits and schedule.pairs else []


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


def _unsplit(row: Iterable[Cell]) -> Iterator[Cell]:
    """A pair must have a whole backward already."""
    for cell in row:
        if isinstance(cell, Overlap) or cell.kind in (F, B):
            yield cell
        elif cell.kind is I:
            yield cell._replace(kind=B)


def _mended(row: Iterable[Action], workload: Workload, room: float) -> Iterator[Action]:
    """Repair a row that overruns `room`: run a W early, or a B in place of an I and its W.

    Neither can deadlock, since no other rank waits for a W.
    """
    held = 0.0
    waiting: dict[Action, None] = {}
    w_peak, cost = 0.0, workload.cost_of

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
