"""The one validator: every action once, in a legal order, each stage on one rank, no deadlock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from paddle_pp_passes.errors import ScheduleError
from paddle_pp_passes.schedule.actions import (
    COMPUTE,
    END_OF_STEP,
    PER_STAGE,
    SHARDING,
    TRANSFERS,
    Action,
    B,
    F,
    I,
    Kind,
    Schedule,
    W,
    parts,
)
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.stages import check_sizes
from paddle_pp_passes.schedule.timing import earliest_times

Locate = Callable[[int, int], str]  # (rank, index of a cell in its row) -> words for the user

_GRID_CELLS = 12
_GRID_ROWS = 16
# What has run of one stage and micro-batch -> what may come next.
_MAY_FOLLOW: dict[Kind | None, tuple[Kind, ...]] = {None: (F,), F: (B, I), I: (W,), W: (), B: ()}


class _Fault(NamedTuple):
    reason: str
    rank: int
    position: int | None = None  # in the rank's flat actions; None if the whole row is at fault


def validate(schedule: Schedule, locate: Locate | None = None) -> None:
    """Raise a `ScheduleError` that shows the grid and marks the action at fault, if there is one.

    `locate` names a cell's place in the file that the schedule came from.
    """
    if not schedule.rows:
        raise ScheduleError(f"{schedule.name} has no ranks")
    for check in (_placement_faults, _kind_faults, _order_faults, _extra_action_faults):
        if fault := next(check(schedule), None):
            raise _error(schedule, "is not valid", [fault], locate)
    if faults := list(_deadlock_faults(schedule)):
        raise _error(schedule, "would deadlock", faults, locate)


def _placement_faults(schedule: Schedule) -> Iterator[_Fault]:
    # Where a stage is on several ranks, blame the few strays rather than whichever comes second.
    ranks = range(schedule.num_ranks)
    counts = [Counter([action.stage for action in schedule.actions(rank)]) for rank in ranks]
    home: dict[int, int] = {}
    for rank, count in enumerate(counts):
        if not count:
            yield _Fault("the rank has no actions", rank)
        for stage in count:
            if stage not in home or count[stage] > counts[home[stage]][stage]:
                home[stage] = rank
    gap = min(set(range(len(home) + 1)) - set(home))
    for rank, count in enumerate(counts):
        for stage in count:
            if home[stage] != rank:
                reason = f"stage {stage} is on rank {home[stage]}, and can be on one rank only"
            elif not 0 <= stage < gap:
                reason = f"there is a stage {stage}, but no stage {gap}"
            else:
                continue
            yield _Fault(reason, rank, [a.stage for a in schedule.actions(rank)].index(stage))


def _kind_faults(schedule: Schedule) -> Iterator[_Fault]:
    for rank in range(schedule.num_ranks):
        for position, action in enumerate(schedule.actions(rank)):
            if action.kind in END_OF_STEP:
                yield _Fault(f"the compiler adds {action.kind.value} itself", rank, position)


def _order_faults(schedule: Schedule) -> Iterator[_Fault]:
    latest: list[dict[int | None, Kind]] = [{} for _ in schedule.placement]
    for rank in range(schedule.num_ranks):
        for index, action in enumerate(schedule.actions(rank)):
            stage, kind, microbatch = action
            if (kind in PER_STAGE) != (microbatch is None) or (microbatch or 0) < 0:
                yield _Fault(f"{action} has a wrong micro-batch number", rank, index)
            if kind in COMPUTE:
                before = latest[stage].get(microbatch)
                if kind not in _MAY_FOLLOW[before]:
                    yield _Fault(_misplaced(schedule.actions(rank), index, before), rank, index)
                if kind is not F and not schedule.training:
                    yield _Fault(f"{action} is in a forward-only schedule", rank, index)
                latest[stage][microbatch] = kind
    yield from _missing_faults(schedule, latest)


def _misplaced(row: Sequence[Action], index: int, before: Kind | None) -> str:
    action = row[index]
    if action in row[:index]:
        return f"{action} runs twice"
    if before is None or before is F:
        return f"{action} must come after {action._replace(kind=I if action.kind is W else F)}"
    return f"{action} follows {action._replace(kind=before)}; a backward is B, or I and then W"


def _missing_faults(schedule: Schedule, latest: list[dict[int | None, Kind]]) -> Iterator[_Fault]:
    finished = (B, W) if schedule.training else (F,)
    microbatches = schedule.num_microbatches
    for stage, rank in enumerate(schedule.placement):
        for microbatch, kind in latest[stage].items():
            if kind not in finished:
                action = Action(stage, kind, microbatch)
                wanted = " or ".join(str(action._replace(kind=k)) for k in _MAY_FOLLOW[kind])
                reason = f"{wanted} is missing after {action}"
                yield _Fault(reason, rank, schedule.actions(rank).index(action))
    for stage, rank in enumerate(schedule.placement):
        if len(latest[stage]) < microbatches:
            absent = next(m for m in range(microbatches) if m not in latest[stage])
            reason = f"{stage}F{absent} is missing (micro-batches go up to {microbatches - 1})"
            yield _Fault(reason, rank)
    check_sizes(schedule.num_stages, microbatches)


def _extra_action_faults(schedule: Schedule) -> Iterator[_Fault]:
    rows = [schedule.actions(rank) for rank in range(schedule.num_ranks)]
    kinds = {action.kind for row in rows for action in row}
    for rank, row in enumerate(rows):
        if kinds & TRANSFERS:
            yield from _transfer_faults(schedule.placement, rank, row)
        if kinds & SHARDING:
            yield from _sharding_faults(rank, row)
        if Kind.REDUCE_GRAD in kinds:
            yield from _reduction_faults(rank, row, schedule.training)


def transfers_of(placement: Sequence[int]) -> dict[Kind, list[tuple[Kind | None, Kind | None]]]:
    """For each kind of job and stage: the receive it needs before, and the send after."""
    remote = [False, *(a != b for a, b in pairwise(placement)), False]
    stages = range(len(placement))
    forward = [
        (Kind.RECV_F if remote[s] else None, Kind.SEND_F if remote[s + 1] else None) for s in stages
    ]
    backward = [
        (Kind.RECV_B if remote[s + 1] else None, Kind.SEND_B if remote[s] else None) for s in stages
    ]
    return {F: forward, I: backward, B: backward, W: [(None, None) for _ in stages]}


def _transfer_faults(
    placement: Sequence[int], rank: int, row: Sequence[Action]
) -> Iterator[_Fault]:
    unmatched: dict[tuple[int, Kind, int | None], int] = {}
    for index, action in enumerate(row):
        if action.kind in TRANSFERS and unmatched.setdefault(action, index) != index:
            yield _Fault(f"{action} runs twice", rank, index)
    needs = transfers_of(placement)
    for index, action in enumerate(row):
        stage, kind, microbatch = action
        if kind not in COMPUTE:
            continue
        for is_send, transfer in enumerate(needs[kind][stage]):
            if transfer is None:
                continue
            at = unmatched.pop((stage, transfer, microbatch), None)
            if at is None or (at > index) != is_send:
                side = "after" if is_send else "before"
                reason = f"{action} needs {action._replace(kind=transfer)} {side} it"
                yield _Fault(reason, rank, index if at is None else at)
    for index in unmatched.values():
        yield _Fault(f"{row[index]} has no job on another rank to pair with", rank, index)


def _sharding_faults(rank: int, row: Sequence[Action]) -> Iterator[_Fault]:
    sharded = {action.stage for action in row if action.kind in SHARDING}
    gathered: dict[int, int] = {}
    for index, action in enumerate(row):
        stage, kind, _ = action
        if kind is Kind.UNSHARD:
            if gathered.setdefault(stage, index) != index:
                yield _Fault(f"stage {stage} is already unsharded", rank, index)
        elif stage in sharded and (kind in COMPUTE or kind is Kind.RESHARD):
            if stage not in gathered:
                yield _Fault(f"{action} needs {stage}UNSHARD before it", rank, index)
            elif kind is Kind.RESHARD:
                del gathered[stage]
    for stage, index in gathered.items():
        yield _Fault(f"{stage}RESHARD is missing after {row[index]}", rank, index)


def _reduction_faults(rank: int, row: Sequence[Action], training: bool) -> Iterator[_Fault]:
    reduced: dict[int, int] = {}
    for index, action in enumerate(row):
        if action.kind is Kind.REDUCE_GRAD:
            if not training:
                yield _Fault(f"{action} is in a forward-only schedule", rank, index)
            if reduced.setdefault(action.stage, index) != index:
                yield _Fault(f"{action} runs twice", rank, index)
        elif action.kind in COMPUTE and action.stage in reduced:
            early = reduced[action.stage]
            yield _Fault(f"{row[early]} must come after {action}", rank, early)


def _deadlock_faults(schedule: Schedule) -> Iterator[_Fault]:
    times = earliest_times(schedule, Costs.uniform(schedule.num_stages))
    for rank, (jobs, _, ends) in enumerate(times):
        if len(ends) < len(jobs):
            stage, kind, microbatch = stuck = jobs[len(ends)]
            source = stage - 1 if kind is F else stage + 1
            peer = schedule.placement[source]
            options = {Action(source, k, microbatch) for k in ((F,) if kind is F else (B, I))}
            awaited = next(job for job in times[peer].jobs if job in options)
            reason = f"{stuck} waits for {awaited} of rank {peer}"
            yield _Fault(reason, rank, schedule.actions(rank).index(stuck))


def _error(
    schedule: Schedule, verdict: str, faults: list[_Fault], locate: Locate | None
) -> ScheduleError:
    lines, marks = [f"{schedule.name} {verdict}:"], {}
    for reason, rank, index in faults[:_GRID_ROWS]:
        place = f"rank {rank}"
        if index is not None:
            cell_of = [at for at, cell in enumerate(schedule.rows[rank]) for _ in parts(cell)]
            marks[rank] = cell_of[index]
            place += f", cell {marks[rank] + 1}" if locate is None else ""
        if locate is not None:
            place = f"{locate(rank, marks.get(rank, -1))} ({place})"
        lines.append(f"  {place}: {reason}")
    if len(faults) > _GRID_ROWS:
        lines.append(f"  and {len(faults) - _GRID_ROWS} more ranks")
    return ScheduleError("\n".join([*lines, "", *_grid(schedule, faults[0].rank, marks)]))


def _grid(schedule: Schedule, focus: int, marks: dict[int, int]) -> Iterator[str]:
    """The part of each row around its marked cell, with carets under that cell."""
    top = max(0, min(focus - _GRID_ROWS // 2, schedule.num_ranks - _GRID_ROWS))
    for rank in range(top, min(top + _GRID_ROWS, schedule.num_ranks)):
        row = schedule.rows[rank]
        centre = marks.get(rank, marks.get(focus, 0))
        first = max(0, min(centre - _GRID_CELLS // 2, len(row) - _GRID_CELLS))
        line, carets = f"  rank {rank:<3}" + (" ..." if first else ""), ""
        for index, cell in enumerate(row[first : first + _GRID_CELLS], first):
            if marks.get(rank) == index:
                carets = " " * (len(line) + 1) + "^" * len(str(cell))
            line += f" {cell!s:<4}"
        yield line.rstrip() + (" ..." if first + _GRID_CELLS < len(row) else "")
        if carets:
            yield carets
