"""Which positions of a sequence each rank holds, and the ops that move values between them.

A sequence is cut into two chunks for each rank, and rank r holds the r-th from the start and the
r-th from the end. So all have the same causal work. Beyond its end, the last position stands in
again: it computes finite numbers, and gets no gradient, since sums and gathers leave it out.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import paddle

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.ir.sizes import FeedAxis, Size, Sizes
from paddle_pp_passes.ir.sizes.formulas import Symbol, of, symbols_in, terms_of
from paddle_pp_passes.ir.values import FREE, Value, dtype_name
from paddle_pp_passes.passes.graph.key_ends import size_of
from paddle_pp_passes.passes.tensor_parallel.ranks import Ranks, unflatten

Number = int | Value


@dataclass(frozen=True)
class Positions(Split):
    """The axis has `outer` sequences of `length` positions, with `inner` entries for each."""

    length: Size = 0
    own: int = FREE
    """How many positions a rank holds."""
    outer: Size = 1
    inner: Size = 1
    spare: int = 0
    """Entries after those, which every rank has."""

    def local_shape(self, shape: Sequence[int], degree: int) -> tuple[int, ...]:
        size, local = shape[self.axis], FREE
        if size != FREE and isinstance(self.length, int):
            local = (size - self.spare) // self.length * self.own + self.spare
        return (*shape[: self.axis], local, *shape[self.axis + 1 :])

    @property
    def is_plain(self) -> bool:
        return self.outer == self.inner == 1


def follows_from_feeds(size: Size) -> bool:
    return all(isinstance(symbol, FeedAxis) for symbol in symbols_in(size))


def number_of(sizes: Sizes, size: Size) -> Number:
    """Insert a size that follows from the feeds. Every stage can compute it."""

    def length(symbol: Symbol) -> Value:
        found = sizes.feed_axis(of(symbol))
        assert found is not None
        return paddle.shape(found[0])[found[1]]

    terms = ((sorted(symbols, key=str), factor) for symbols, factor in terms_of(size))
    in_order = sorted(terms, key=str)  # Which must be the same on all ranks.
    return functools.reduce(operator.add, (product(*map(length, s), n) for s, n in in_order))


def product(*factors: Number) -> Number:
    kept = [each for each in factors if not isinstance(each, int) or each != 1]
    return functools.reduce(operator.mul, kept or [1])


@dataclass
class Lengths:
    """The lengths of the sequences that are split."""

    degree: int
    multiple: int = 1
    """Of a chunk's length."""
    rooms: dict[Size, Size] = field(default_factory=dict)
    """By length: the one whose chunks it has. A sequence that loses its end keeps its chunks."""

    def split(self, axis: int, length: Size, outer: Size = 1) -> Positions:
        room = self.rooms.setdefault(length, length)
        own = -(-room // self.step) * 2 * self.multiple if isinstance(room, int) else FREE
        return Positions(axis, length=length, own=own, outer=outer)

    @property
    def step(self) -> int:
        """A sequence is padded to a multiple of this."""
        return 2 * self.degree * self.multiple

    def can_shorten(self, length: Size, shorter: Size) -> bool:
        return self.rooms.setdefault(shorter, self.rooms[length]) == self.rooms[length]

    def is_padded(self, split: Positions) -> bool:
        return split.own == FREE or split.own * self.degree != split.length


@dataclass(frozen=True)
class Indices:
    """For one length."""

    every: Value
    """The positions of one rank after the other."""
    own: Value
    is_real: Value
    """For each of this rank's, whether it lies before the end."""
    places: Value
    """Where in `every` each position is."""
    stretch: Value
    """The padded length over the real one."""

    @classmethod
    def insert(cls, length: Number, room: Number, lengths: Lengths, rank: int) -> Indices:
        """With the same ops on every rank, which must all cut and order their programs alike.

        No size is computed, since a GPU's host would wait for it.
        """
        degree, step = lengths.degree, lengths.step
        slots = (paddle.arange(0, room, step).unsqueeze(1) + paddle.arange(step)).flatten()
        positions = paddle.arange(length)
        total, last = slots.max() + 1, positions.max()
        chunk = total // (2 * degree)
        holders = slots // (2 * chunk)
        within = slots - holders * 2 * chunk
        padded = paddle.where(within < chunk, holders, 2 * degree - 2 - holders) * chunk + within
        every = paddle.minimum(padded, last)
        own, unclipped = (each.reshape([degree, -1])[rank] for each in (every, padded))
        chunks = positions // chunk
        moves = paddle.where(chunks < degree, chunks, 4 * degree - 1 - 3 * chunks)
        stretch = total.astype("float64") / (last + 1).astype("float64")
        return cls(every, own, paddle.equal(own, unclipped), positions + moves * chunk, stretch)

    def count(self) -> Number:
        """How many positions a rank has."""
        return size_of(self.own, 0)


@dataclass(frozen=True)
class SequenceRanks(Ranks):
    """It takes `Positions` too, beside the plain splits of attention's heads."""

    sizes: Sizes
    indices: Mapping[Size, Indices]

    def part(self, whole: Value, split: Split) -> Value:
        if not isinstance(split, Positions):
            return super().part(whole, split)
        length, own = number_of(self.sizes, split.length), self.indices[split.length].own
        if split.is_plain and whole.shape[split.axis] == FREE:
            # It may turn out to be 1. Any other length fails, as the model itself would.
            own = paddle.gather(paddle.arange(size_of(whole, split.axis)).expand([length]), own)
        opened, axis = self._opened(whole, split, length)
        return self._typed(_closed(_take(opened, own, axis), split), whole, split)

    def gather(self, part: Value, split: Split, shape: Sequence[int], *, shared: bool) -> Value:
        if dtype_name(part.dtype) == "bool":  # No collective carries those.
            return self.gather(part.astype("int32"), split, shape, shared=shared).astype("bool")
        if not isinstance(split, Positions):
            return super().gather(part, split, shape, shared=shared)
        indices = self.indices[split.length]
        opened, axis = self._opened(part, split, indices.count())
        by_rank = super().gather(
            opened, Split(axis), self._joined_shape(opened, axis), shared=shared
        )
        whole = _closed(_take(by_rank, indices.places, axis), split)
        builder.reshape_type(whole, tuple(shape))
        return whole

    def exchange(self, part: Value, split: Split, wanted: Split) -> Value:
        """From all heads at this rank's positions to its heads at all positions, or back."""
        shape = wanted.local_shape(self._joined_shape(part, split.axis), self.degree)
        if isinstance(wanted, Positions):
            part, wanted = (
                _take(part, self.indices[wanted.length].every, wanted.axis),
                Split(wanted.axis),
            )
        stacked = collectives.all_to_all(self._by_rank(part, wanted), self.ring, self.degree)
        joined = self._join(stacked, split, shape)
        if isinstance(split, Positions):
            return _take(joined, self.indices[split.length].places, split.axis)
        return joined

    def own_length(self, split: Positions, outer: Size, inner: Size = 1) -> Number:
        return product(number_of(self.sizes, outer * inner), self.indices[split.length].count())

    def real_entries(self, split: Positions, dtype: str) -> Value:
        """Along the split axis: 0 for padding, and else 1."""
        real = self.indices[split.length].is_real.astype(dtype)
        if split.is_plain:
            return real
        outer, inner = (number_of(self.sizes, each) for each in (split.outer, split.inner))
        return paddle.expand(real.unsqueeze([0, 2]), [outer, -1, inner]).flatten()

    def without_end(self, part: Value, split: Positions) -> Value:
        """This rank's last real position stands in for those that the model has cut off.

        They may hold what later ops cannot take, and 0 times infinity is no 0.
        """
        seen = paddle.cumsum(self.real_entries(split, "int64"), 0)
        index = paddle.maximum(seen - 1, paddle.zeros_like(seen))
        builder.reshape_type(index, (part.shape[split.axis],))
        return _take(part, index, split.axis)

    def _joined_shape(self, part: Value, axis: int) -> list[int]:
        return [n * self.degree if at == axis and n > 0 else n for at, n in enumerate(part.shape)]

    def _opened(self, value: Value, split: Positions, length: Number) -> tuple[Value, int]:
        """With the positions on an axis of their own, and that axis."""
        outer = [] if split.outer == 1 else [-1]
        inner = [] if split.inner == 1 else [number_of(self.sizes, split.inner)]
        if outer or inner:
            value = unflatten(value, split.axis, [*outer, length, *inner])
        return value, split.axis + len(outer)


def _closed(opened: Value, split: Positions) -> Value:
    added = (split.outer != 1) + (split.inner != 1)
    return opened.flatten(split.axis, split.axis + added) if added else opened


def _take(value: Value, index: Value, axis: int) -> Value:
    taken = builder.in_any_dtype(lambda x: paddle.gather(x, index, axis), value)
    builder.reshape_type(taken, (*value.shape[:axis], *index.shape, *value.shape[axis + 1 :]))
    taken.stop_gradient = value.stop_gradient
    return taken
