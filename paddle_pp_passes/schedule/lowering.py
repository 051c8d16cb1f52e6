"""From compute actions to everything that a rank does. Each lowering takes a valid schedule."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from paddle_pp_passes.schedule.actions import (
    COMPUTE,
    RECEIVES,
    SENDS,
    SHARDING,
    TRANSFERS,
    Action,
    B,
    Cell,
    I,
    Kind,
    Overlap,
    Schedule,
    W,
    parts,
)
from paddle_pp_passes.schedule.pairs import without_deadlocks
from paddle_pp_passes.schedule.stages import check_count
from paddle_pp_passes.schedule.validation import transfers_of, validate

# A transfer's kind -> the kind at the other end, and the step to that end's stage.
_OTHER_END = {
    Kind.SEND_F: (Kind.RECV_F, 1),
    Kind.RECV_F: (Kind.SEND_F, -1),
    Kind.SEND_B: (Kind.RECV_B, -1),
    Kind.RECV_B: (Kind.SEND_B, 1),
}


def lower(schedule: Schedule) -> Schedule:
    """Add the gradient reductions, sends and receives that the schedule does not have yet."""
    validate(schedule)
    return add_send_recv(add_reduce_grad(schedule))


def other_end(transfer: Action) -> Action:
    """The receive of a send, or the send of a receive."""
    kind, step = _OTHER_END[transfer.kind]
    return Action(transfer.stage + step, kind, transfer.microbatch)


def compute_only(schedule: Schedule) -> Schedule:
    """Keep F, I, W and B, and drop everything that a lowering adds."""
    return _without(schedule, set(Kind) - COMPUTE)


def merge_backward(schedule: Schedule) -> Schedule:
    """Turn each I that its own W follows at once into a B."""
    rows = []
    for row in schedule.rows:
        merged: list[Cell] = []
        for cell in row:
            if isinstance(cell, Action) and cell.kind is W and merged[-1] == cell._replace(kind=I):
                merged[-1] = cell._replace(kind=B)
            else:
                merged.append(cell)
        rows.append(merged)
    return schedule.with_rows(rows)


def add_reduce_grad(schedule: Schedule) -> Schedule:
    """Reduce each stage's gradients after its last backward, and after that backward's send."""
    if not schedule.training:
        return schedule
    rows = []
    for rank, row in enumerate(schedule.rows):
        pending = {stage for stage, owner in enumerate(schedule.placement) if owner == rank}
        pending -= {a.stage for a in schedule.actions(rank) if a.kind is Kind.REDUCE_GRAD}
        cells = list(row)
        for index in reversed(range(len(row))):
            for stage, kind, _ in parts(row[index]) if pending else ():
                if kind in COMPUTE and stage in pending:
                    pending.remove(stage)
                    cells.insert(_skip(cells, index + 1, SENDS), Action(stage, Kind.REDUCE_GRAD))
        rows.append(cells)
    return schedule.with_rows(rows)


def add_unshard_reshard(schedule: Schedule, max_active_stages: int = 3) -> Schedule:
    """Keep the weights of the next `max_active_stages` stages that a rank needs gathered.

    A schedule that has its own UNSHARD actions keeps them. Overlapped pairs come apart.
    """
    check_count("max_active_stages", max_active_stages)
    rows = [schedule.actions(rank) for rank in range(schedule.num_ranks)]
    return schedule.with_rows(_gather_ahead(row, max_active_stages) for row in rows)


def _gather_ahead(row: Sequence[Action], max_active: int) -> list[Action]:
    managed = {action.stage for action in row if action.kind in SHARDING}
    jobs = [at for at, action in enumerate(row) if action.kind in COMPUTE]
    wanted: list[list[int]] = [[]]  # at each job, last job first: the next stages to be used
    for at in reversed(jobs):
        stage = row[at].stage
        wanted.append([stage, *(s for s in wanted[-1] if s != stage)][:max_active])
    # Weights change hands between jobs, once a job's sends and reduction are on their way.
    cuts = [0, *(_skip(row, at + 1, SENDS | {Kind.REDUCE_GRAD}) for at in jobs), len(row)]
    result: list[Action] = []
    active: list[int] = []
    for start, stop, stages in zip(cuts[:-1], cuts[1:], reversed(wanted), strict=True):
        needed = [stage for stage in stages if stage not in managed]
        result += [Action(stage, Kind.RESHARD) for stage in active if stage not in needed]
        result += [Action(stage, Kind.UNSHARD) for stage in needed if stage not in active]
        result += row[start:stop]
        active = needed
    return result


def add_send_recv(schedule: Schedule, *, keeps_pairs: bool = False) -> Schedule:
    """Add transfers for one untagged first-in-first-out channel per ordered pair of ranks.

    A send follows its producer at once, so overlapped pairs come apart. A receive comes just
    before its consumer, or before the consumer of a later message on its channel. It therefore
    blocks only on what the next job needs anyway, and adds neither a wait nor a deadlock.
    Transfers that the schedule already has are kept if such channels can carry them.

    With `keeps_pairs` a pair counts as one job, with the receives of both before it and their sends
    after it. Only one that would then deadlock comes apart.
    """
    ranks, placement = range(schedule.num_ranks), schedule.placement
    if schedule.pairs:
        schedule = without_deadlocks(schedule) if keeps_pairs else schedule.with_pairs(())
    if any(action.kind in TRANSFERS for action in schedule.actions(0)):
        if _runs_on_fifo_channels(schedule):
            return schedule
        schedule = _without(schedule, TRANSFERS)
    needs = transfers_of(placement)

    channels: dict[tuple[int, int], deque[Action]] = defaultdict(deque)
    for rank in ranks:
        for stage, kind, microbatch in schedule.actions(rank):
            if kind in COMPUTE and (send := needs[kind][stage][1]):
                arrives_as, step = _OTHER_END[send]
                message = Action(stage + step, arrives_as, microbatch)
                channels[rank, placement[stage + step]].append(message)

    rows: list[list[Cell]] = [[] for _ in ranks]
    for rank, row in enumerate(rows):
        received: set[tuple[int, Kind, int | None]] = set()
        for cell in schedule.rows[rank]:
            sends = []
            for stage, kind, microbatch in parts(cell):
                receive, send = needs[kind][stage] if kind in COMPUTE else (None, None)
                if receive:
                    channel = channels[placement[stage + _OTHER_END[receive][1]], rank]
                    while (stage, receive, microbatch) not in received:
                        received.add(channel[0])
                        row.append(channel.popleft())
                if send:
                    sends.append(Action(stage, send, microbatch))
            row += [cell, *sends]
    return schedule.with_rows(rows)


def _runs_on_fifo_channels(schedule: Schedule) -> bool:
    """Whether each send follows its producer, and blocking receives meet them all in order."""
    placement = schedule.placement
    channels: dict[tuple[int, int], deque[Action]] = defaultdict(deque)
    cursor = [0] * schedule.num_ranks
    runnable = set(range(schedule.num_ranks))
    while runnable:
        rank = runnable.pop()
        row = schedule.actions(rank)
        while cursor[rank] < len(row):
            action = row[cursor[rank]]
            if action.kind in SENDS:
                job, message = row[cursor[rank] - 1], other_end(action)
                if job.kind not in COMPUTE or job._replace(kind=action.kind) != action:
                    return False
                channels[rank, placement[message.stage]].append(message)
                runnable.add(placement[message.stage])
            elif action.kind in RECEIVES:
                channel = channels[placement[other_end(action).stage], rank]
                if not channel:
                    break
                if channel.popleft() != action:
                    return False
            cursor[rank] += 1
    return all(at == len(schedule.actions(rank)) for rank, at in enumerate(cursor))


def _without(schedule: Schedule, kinds: Collection[Kind]) -> Schedule:
    return schedule.with_rows(
        (cell for cell in row if isinstance(cell, Overlap) or cell.kind not in kinds)
        for row in schedule.rows
    )


def _skip(row: Sequence[Cell], index: int, kinds: Collection[Kind]) -> int:
    """The first index from `index` on whose cell is none of `kinds`."""
    while index < len(row) and parts(row[index])[0].kind in kinds:
        index += 1
    return index
