"""Flat buckets of weights, of which each replica of a sharding group owns an equal slice."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from paddle_pp_passes.ir import ops, views
from paddle_pp_passes.ir.distributed.topology import MeshAxis, Ring, Rings
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.traits.work import is_product
from paddle_pp_passes.ir.values import (
    ITEM_BYTES,
    Operation,
    Program,
    TensorType,
    Value,
    ValueId,
    value_id,
)

_SHARD_SLOT = "shard"
_KINDS = {
    None: StateKind.WEIGHT,
    state.WORKING_SLOT: StateKind.WORKING_COPY,
    state.GRADIENT_SLOT: StateKind.GRADIENT,
}


class Form(NamedTuple):
    """What a bucket is filled with: its weights, their working copies or their gradients."""

    slot: str | None
    dtype: str

    def name(self, stem: str) -> str:
        return state.slot_name(stem, self.slot) if self.slot else stem


@dataclass(frozen=True, eq=False)
class Bucket:
    """Weights laid end to end, and padded so that each is aligned and the degree divides them."""

    weights: tuple[State, ...]
    stages: tuple[int, ...]
    read_as: tuple[Form, ...]
    """The forms that training's forward and backward read."""
    is_trained: bool
    across: MeshAxis
    """Along it, replicas own the same slice."""
    group: MeshAxis
    """Along it, replicas share out the bucket."""
    owner: int
    """This replica's index in `group`."""
    alignment: int = 1
    """Each weight and each shard starts at a multiple of this many elements."""

    @property
    def degree(self) -> int:
        return self.group.size

    @cached_property
    def offsets(self) -> dict[str, int]:
        offsets, start = {}, 0
        for weight in self.weights:
            offsets[weight.name] = start
            start += views.round_up(weight.type.numel, self.alignment)
        return offsets

    @cached_property
    def shard_size(self) -> int:
        end = self.offsets[self.weights[-1].name] + self.weights[-1].type.numel
        return views.round_up(end, self.degree * self.alignment) // self.degree

    @property
    def master(self) -> FlatBucket:
        return FlatBucket(self, Form(None, self.weights[0].type.dtype))

    @property
    def gradient(self) -> FlatBucket:
        return FlatBucket(self, Form(state.GRADIENT_SLOT, self.weights[0].type.dtype))

    @property
    def read(self) -> list[FlatBucket]:
        return [FlatBucket(self, form) for form in self.read_as]


class FlatBucket(NamedTuple):
    """A bucket in one form."""

    bucket: Bucket
    form: Form

    @property
    def type(self) -> TensorType:
        return TensorType((self.bucket.shard_size * self.bucket.degree,), self.form.dtype)

    @property
    def name(self) -> str:
        return self.form.name(f"@flat:{self.bucket.weights[0].name}")

    @property
    def shard_name(self) -> str:
        return state.slot_name(self.name, _SHARD_SLOT)

    def piece_name(self, key: str) -> str:
        return self.form.name(state.slot_name(key, _SHARD_SLOT))

    def members(self) -> Iterator[State]:
        """Its whole tensors, as views of it."""
        for weight in self.bucket.weights:
            yield replace(
                weight.gradient() if self.form.slot == state.GRADIENT_SLOT else weight,
                name=self.form.name(weight.name),
                kind=_KINDS[self.form.slot],
                type=replace(weight.type, dtype=self.form.dtype),
                slot=self.form.slot,
                view=(self.name, self.bucket.offsets[weight.name]),
            )

    def states(self, *, whole: bool) -> Iterator[State]:
        """What a replica keeps: its shard, its pieces of the members, and perhaps all the rest."""
        size = self.bucket.shard_size
        start = self.bucket.owner * size
        shard = State(self.shard_name, StateKind.BUCKET, TensorType((size,), self.form.dtype))
        if whole:
            yield State(self.name, StateKind.BUCKET, self.type)
            yield from self.members()
            shard = replace(shard, kind=StateKind.SHARD, view=(self.name, start))
        yield shard
        for member, offset in zip(self.members(), self.bucket.offsets.values(), strict=True):
            first, last = max(start - offset, 0), min(start + size - offset, member.type.numel)
            if first < last:
                yield replace(
                    member,
                    name=self.piece_name(str(member.key)),
                    kind=StateKind.SHARD if whole else member.kind,
                    type=TensorType((last - first,), self.form.dtype),
                    span=(first, last),
                    view=(shard.name, offset + first - start),
                )


class Read(NamedTuple):
    """An op's use of a weight that its rank does not keep whole."""

    value: Value
    weight: State
    flat: FlatBucket
    needs_contents: bool


@dataclass
class Sharding:
    """How a unit is sharded. Everything but the buckets' `owner` is the same on all replicas."""

    level: int = 0
    """The ZeRO level: 1 shards the optimizer's state, 2 also the gradients, 3 also the weights."""
    buckets: list[Bucket] = field(default_factory=list)
    budget: int = 0
    """The most bytes of gathered weights that a rank may hold."""
    room: dict[int, int] = field(default_factory=dict)
    """By stage: what its jobs have left of the budget, beside what is kept gathered."""

    @cached_property
    def bucket_of(self) -> dict[str, Bucket]:
        return {weight.name: bucket for bucket in self.buckets for weight in bucket.weights}

    @cached_property
    def typical_bytes(self) -> int:
        """The size of the bucket that the median gathered byte is in."""
        sizes = sorted(flat.type.nbytes for bucket in self.buckets for flat in bucket.read)
        return sizes[bisect_left(list(accumulate(sizes)), sum(sizes) / 2)] if sizes else 0

    @property
    def lookahead_bytes(self) -> int:
        """What a job wants beside its op's own buckets: one on its way, and one for later ops."""
        return 2 * self.typical_bytes

    def gather_rings(self, rings: Rings) -> list[Ring]:
        return [rings.gather(group) for group in dict.fromkeys(b.group for b in self.buckets)]

    def is_whole(self, flat: FlatBucket) -> bool:
        """Whether every replica keeps all of `flat`."""
        if flat.form.slot == state.GRADIENT_SLOT:
            return self.level == 1
        return self.level < 3 and flat.form in flat.bucket.read_as

    def missing(self, weight: State) -> FlatBucket | None:
        """Where to gather `weight` from, if it is a whole tensor that no replica keeps."""
        bucket, form = self.bucket_of.get(str(weight.key)), Form(weight.slot, weight.type.dtype)
        if bucket is None or weight.name != form.name(str(weight.key)) or form.slot not in _KINDS:
            return None
        return None if self.is_whole(FlatBucket(bucket, form)) else FlatBucket(bucket, form)

    def reads(
        self, program: Program, states: Mapping[str, State]
    ) -> Iterator[tuple[Operation, list[Read]]]:
        """Each op that uses missing weights, with those uses."""
        weights = {
            key: (each, flat)
            for key, each in state_values(program, states).items()
            if each.kind is not StateKind.GRADIENT and (flat := self.missing(each))
        }
        for op in ops.ops_of(program) if weights else ():
            values = [] if is_copied_to_users(op) else tensor_inputs(op)
            used = {key: value for value in values if (key := value_id(value)) in weights}
            if used:
                yield (
                    op,
                    [Read(v, *weights[key], _needs_contents(op, v)) for key, v in used.items()],
                )


def flats_needed(reads: Iterable[Read]) -> list[FlatBucket]:
    return list(dict.fromkeys(read.flat for read in reads if read.needs_contents))


def state_values(program: Program, states: Mapping[str, State]) -> dict[ValueId, State]:
    """The states that `program` refers to or takes, by their values' ids."""
    named = list(ops.arguments_of(program).items())
    named += [(name, op.result(0)) for op in ops.ops_of(program) if (name := ops.state_name(op))]
    return {value_id(value): states[name] for name, value in named if name in states}


def _needs_contents(op: Operation, value: Value) -> bool:
    slots = [index for index, each in enumerate(op.operands_source()) if each.is_same(value)]
    # The gradient of one factor does not depend on that factor, so W jobs gather next to nothing.
    is_bilinear = is_product(op) and op.name().endswith("_grad") and op.num_results() == 2
    if is_bilinear and slots in ([0], [1]) and not op.result(1 - slots[0]).initialized():
        return False
    return ops.needs_buffer(op, value)


def bucket_runs(
    weights: Sequence[State], limit: int, degree: int = 1, alignment: int = 1
) -> Iterator[tuple[State, ...]]:
    """Split `weights` into consecutive buckets of at most `limit` bytes, with their padding."""
    run: list[State] = []
    offset = 0
    for weight in weights:
        size = views.round_up(offset + weight.type.numel, degree * alignment)
        if run and size * ITEM_BYTES[weight.type.dtype] > limit:
            yield tuple(run)
            run, offset = [], 0
        run.append(weight)
        offset += views.round_up(weight.type.numel, alignment)
    if run:
        yield tuple(run)
