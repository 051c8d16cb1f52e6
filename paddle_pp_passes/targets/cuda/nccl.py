"""A plan's NCCL communicators."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import paddle

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.ir.split import SubProgram
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.values import FREE, Operation, type_of
from paddle_pp_passes.schedule import Kind

# Clear of the ids of Paddle's own groups.
_FIRST_ID = 1 << 21
# Paddle keeps communicators by id for good, while two pipelines may mean different rings by one
# id. Every rank records every ring, its own or not, which makes the ids agree.
_ids: dict[tuple[str, tuple[tuple[int, ...], ...]], int] = {}


def communicator_ids(rings: Sequence[Ring]) -> dict[int, int]:
    return {
        ring.id: _ids.setdefault((ring.name, ring.groups), _FIRST_ID + len(_ids)) for ring in rings
    }


def warm_up(plan: RankPlan, *, links: bool = True, algorithms: bool = False) -> RankPlan | None:
    """A plan that has NCCL connect now what `plan` needs, since the host waits for that.

    With `links` it uses each ring once. With `algorithms` it runs each distinct collective, for an
    NCCL that connects each algorithm at its first use, and picks one by size and dtype.
    """
    uses: dict[tuple[object, ...], Operation] = {}
    for subprogram in plan.programs.values():
        for op in ops.deep_ops(subprogram.program):
            row = collectives.collective(op.name())
            if row.repeat and (algorithms or row.connects_pairs):
                uses[(collectives.ring_id(op), *_algorithm_key(op))] = op
            elif links and op.name() in collectives.COMMUNICATION:
                uses[(collectives.ring_id(op),)] = op
    if not uses:
        return None
    program = builder.new_program()
    with builder.editing(program):
        # In one order on all ranks, and one at a time.
        for key, use in sorted(uses.items()):
            if key[1:] and (repeat := collectives.collective(use.name()).repeat):
                repeat(use, paddle.zeros([key[2]], key[3]))
            else:
                _link(use)
            call = ops.ops_of(program)[-1]
            streams.keep_in_place(call)
            for op in (call, *streams.sync()):
                if use.name() in collectives.TRANSFERS:
                    streams.set_stream(op, streams.stream(use), streams.priority(use))
    job = Job(0, Kind.TOTALS, None, "warm_up")
    return RankPlan(plan.pipeline_rank, {job.program: SubProgram.of(program)}, (job,))


def connects_pairs(plan: RankPlan) -> bool:
    """Whether it has a collective that NCCL runs as sends and receives."""
    names = {op.name() for each in plan.programs.values() for op in ops.ops_of(each.program)}
    return any(collectives.collective(name).connects_pairs for name in names)


def _link(use: Operation) -> None:
    token, ring = paddle.zeros([1], "float32"), collectives.ring_id(use)
    streams.sync()
    if use.name() == collectives.SEND:
        collectives.send(token, ring)
    elif use.name() == collectives.RECEIVE:
        collectives.receive(token, ring)
    else:
        collectives.all_reduce(token, ring)


def _algorithm_key(op: Operation) -> tuple[str, int, str, int]:
    """A free size is small here. In such a plan no send is open while the host waits."""
    operand, degree = type_of(op.operand_source(0)), collectives.degree_of(op)
    count = math.prod(degree if size == FREE else max(size, 1) for size in operand.shape)
    return op.name().removesuffix("_"), count, operand.dtype, collectives.reduce_type(op)


def bound(plan: RankPlan, ids: Mapping[int, int]) -> RankPlan:
    """A copy of `plan` for this process's communicators."""
    plan = plan.cloned()
    all_ops = [op for each in plan.programs.values() for op in ops.deep_ops(each.program)]
    # A stream stays with the first communicator that uses it, so it needs a new name too.
    renamed = {}
    for op in (op for op in all_ops if op.has_attr("ring_id")):
        communicator, stream = ids[collectives.ring_id(op)], streams.stream(op)
        op.set_int_attr("ring_id", communicator)
        renamed[stream] = f"{stream}@{communicator}"
    for op in all_ops:
        if stream := streams.stream(op):
            streams.set_stream(op, renamed.get(stream, stream))
    return plan


def queues_needed(plan: RankPlan) -> int:
    """How many streams and communicators must make progress independently.

    0 for a plan in which no send stays open while other work runs.
    """
    all_ops = [op for each in plan.programs.values() for op in ops.ops_of(each.program)]
    transfers = (op for op in all_ops if op.name() in collectives.TRANSFERS)
    if not any(streams.awaited_events(op) or streams.recorded_event(op) for op in transfers):
        return 0
    rings = {ring for op in all_ops for ring in collectives.rings_used(op)}
    return len(set(map(streams.stream, all_ops))) + len(rings)
