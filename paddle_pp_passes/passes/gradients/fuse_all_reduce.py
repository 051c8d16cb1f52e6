"""Replacing many small all-reduces by one per bucket."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, labels, ops, views
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, TensorType, Value, is_tensor, type_of, value_id
from paddle_pp_passes.options import DEFAULT_BUCKET_BYTES, Bytes
from paddle_pp_passes.passes.base import Pass, register_pass


@dataclass
class _Bucket:
    """All-reduces to fuse. The fused op may go before any op from `earliest` to `latest`."""

    kind: Hashable
    members: list[Operation]
    nbytes: int
    earliest: int
    latest: int
    last_member: int

    def absorb(self, other: _Bucket, budget: int) -> bool:
        earliest, latest = max(self.earliest, other.earliest), min(self.latest, other.latest)
        if other.kind != self.kind or earliest > latest or self.nbytes + other.nbytes > budget:
            return False
        self.members += other.members
        self.nbytes += other.nbytes
        self.earliest, self.latest, self.last_member = earliest, latest, other.last_member
        return True


@register_pass
class FuseAllReduce(Pass):
    """Replaces neighbouring all-reduces on one ring by one per bucket, in any PIR program.

    The unit's own accumulators become views of the bucket, so a step copies nothing. Other tensors
    are copied in and out.
    """

    name: ClassVar[str] = "pp_fuse_all_reduce"
    optionally_requires = (Fact.REDUCTIONS,)

    max_memory_size: Bytes = DEFAULT_BUCKET_BYTES
    """The most bytes in one bucket; 0 fuses nothing."""

    def run(self, unit: Unit) -> None:
        all_ops = ops.ops_of(unit.program)
        if not self.max_memory_size or not any(map(_may_fuse, all_ops)):
            return
        buckets = [b for b in self._buckets(all_ops, unit.target.alignment) if len(b.members) > 1]
        # An accumulator that is reduced twice becomes a view of its first bucket, the replicas'.
        for bucket in sorted(buckets, key=lambda each: each.last_member):
            first = bucket.members[0]
            before = all_ops[min(bucket.last_member, bucket.latest)]
            with builder.inserting(Label.of(first), before=before):
                states = _own_accumulators(unit, bucket.members)
                results = _reduce_views(unit, first, states) if states else _reduce_copies(bucket)
            for member, result in zip(bucket.members, results, strict=True):
                member.result(0).replace_all_uses_with(result)
        for bucket in buckets:
            for member in bucket.members:
                member.erase()

    def _buckets(self, all_ops: Sequence[Operation], alignment: int) -> Iterator[_Bucket]:
        accesses = _Accesses(all_ops)
        open_buckets: dict[int, _Bucket] = {}  # By ring.
        for index, op in enumerate(all_ops):
            for ring in collectives.rings_used(op):
                previous = open_buckets.pop(ring, None)
                alone = _Bucket(None, [op], 0, index, index, index)
                own = _bucket_of(op, index, accesses, alignment) if _may_fuse(op) else alone
                if previous and own.kind and previous.absorb(own, self.max_memory_size):
                    own = previous
                elif previous:
                    yield previous
                open_buckets[ring] = own
        yield from open_buckets.values()


def _may_fuse(op: Operation) -> bool:
    if op.name() not in collectives.ALL_REDUCES or collectives.stays_alone(op):
        return False
    value = op.operand_source(0)
    return is_tensor(value) and type_of(value).is_static and type_of(value).numel > 0


def _bucket_of(op: Operation, index: int, accesses: _Accesses, alignment: int) -> _Bucket:
    tensor = type_of(op.operand_source(0))
    place = labels.role(op), labels.stage(op), labels.job(op), streams.stream(op)
    kind = collectives.reduce_type(op), tensor.dtype, place
    nbytes = views.round_up(tensor.nbytes, alignment)
    return _Bucket(kind, [op], nbytes, *accesses.window(op, index), index)


class _Accesses:
    """Where each buffer is read and written, which bounds how far an op can move."""

    def __init__(self, all_ops: Sequence[Operation]) -> None:
        self._ops = all_ops
        self._roots = ops.alias_roots(all_ops)
        self._writes: dict[Hashable, list[int]] = defaultdict(list)
        self._uses: dict[Hashable, list[int]] = defaultdict(list)
        for index, op in enumerate(all_ops):
            written = [] if ops.state_name(op) else [*ops.outputs(op), *ops.mutated(op)]
            for value in written:
                self._writes[self._buffer(value)].append(index)
            for value in (*written, *tensor_inputs(op)):
                self._uses[self._buffer(value)].append(index)

    def _buffer(self, value: Value) -> Hashable:
        root: Value = self._roots.get(value_id(value), value)
        return ops.state_of(root) or value_id(root)

    def window(self, op: Operation, index: int) -> tuple[int, int]:
        operand, result = self._buffer(op.operand_source(0)), self._buffer(op.result(0))
        conflicts = [self._writes[operand], self._uses[result]]
        before = max(
            (at[bisect_left(at, index) - 1] for at in conflicts if at and at[0] < index), default=-1
        )
        after = min(
            (at[bisect_right(at, index)] for at in conflicts if at and at[-1] > index), default=None
        )
        # Another all-reduce may itself move, so leave it all the room between the two.
        earliest = index if before >= 0 and _may_fuse(self._ops[before]) else before + 1
        if after is None:
            return earliest, len(self._ops)
        return earliest, index if _may_fuse(self._ops[after]) else after


def _own_accumulators(unit: Unit, members: Sequence[Operation]) -> list[State]:
    """The members' states, if each is reduced in place and is ours to lay out; else nothing."""
    states = []
    for op in members:
        state = unit.states.get(ops.state_of(op.operand_source(0)) or "")
        if not ops.aliases(op) or not state or state.kind is not StateKind.GRADIENT or state.view:
            return []
        states.append(state)
    return states


def _reduce_views(unit: Unit, like: Operation, states: Sequence[State]) -> list[Value]:
    name, offset = f"@bucket:{states[0].name}", 0
    alignment = views.aligned_elements(unit.target.alignment, states[0].type.dtype)
    for state in states:
        unit.states[state.name] = replace(state, view=(name, offset))
        offset += views.round_up(state.type.numel, alignment)
    bucket = State(name, StateKind.BUCKET, TensorType((offset,), states[0].type.dtype))
    collectives.all_reduce_like(like, unit.declare(bucket))
    return [state.refer() for state in states]


def _reduce_copies(bucket: _Bucket) -> list[Value]:
    operands = [_visible(op.operand_source(0)) for op in bucket.members]
    flat = paddle.concat([value.reshape([-1]) for value in operands])
    reduced = collectives.all_reduce_like(bucket.members[0], flat)
    parts = paddle.split(reduced, [math.prod(value.shape) for value in operands])
    results = []
    for op, operand, part in zip(bucket.members, operands, parts, strict=True):
        result = part.reshape(operand.shape)
        results.append(builder.overwrite(operand, result) if ops.aliases(op) else result)
    return results


def _visible(value: Value) -> Value:
    """`value`, through a new reference if it is a state: the old one may come after the bucket."""
    producer = value.get_defining_op()
    is_state = producer is not None and ops.state_name(producer)
    return builder.clone(producer).result(0) if is_state else value
