"""Between a whole tensor of the model and the parts of it that ranks hold. Needs no Paddle."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from paddle_pp_passes.ir.distributed.tensor_split import Split

if TYPE_CHECKING:
    from paddle_pp_passes.frontend.model import Model
    from paddle_pp_passes.ir.step.state import State
    from paddle_pp_passes.ir.unit import Unit


class Part(NamedTuple):
    """Ranks that hold equal parts hold equal contents. The fields are those of a `State`."""

    key: str
    slot: str | None
    mp_rank: int
    span: tuple[int, int] | None

    @classmethod
    def of(cls, state: State, unit: Unit) -> Part:
        model, mp_rank = unit.model, unit.index(unit.mesh.tensor)
        key = str(state.key)
        is_split = state.span is not None and key in model.splits
        return cls(key, state.slot, mp_rank if is_split else 0, state.span)

    def cut(self, whole: np.ndarray, model: Model) -> np.ndarray:
        """This part's elements, flat."""
        if self.span is None:
            return whole
        split = model.splits.get(self.key)
        local = split.cut(whole, model.mp_degree, self.mp_rank) if split else whole
        return local.reshape(-1)[slice(*self.span)]


class Shares(NamedTuple):
    """How tensor parallelism divides a tensor, and among how many ranks."""

    split: Split = Split(0)
    degree: int = 1

    @classmethod
    def of(cls, split: Split | None, degree: int) -> Shares:
        return cls() if split is None or degree == 1 else cls(split, degree)


class Copy(NamedTuple):
    """Consecutive elements: where they start in one flat array and in another, and how many."""

    source: int
    target: int
    length: int


def overlap(
    source: Part, source_split: Shares, target: Part, target_split: Shares, shape: Sequence[int]
) -> Iterator[Copy]:
    """The elements that two parts of a tensor have in common, whatever their layouts."""
    if source_split == target_split:
        if source.mp_rank != target.mp_rank:
            return
        source_split = target_split = Shares()  # so their spans can be compared as they are
    sources, targets = _runs(source, source_split, shape), _runs(target, target_split, shape)
    one, other = next(sources, None), next(targets, None)
    while one and other:
        one_end, other_end = one.source + one.length, other.source + other.length
        start, end = max(one.source, other.source), min(one_end, other_end)
        if start < end:
            yield Copy(
                one.target + start - one.source, other.target + start - other.source, end - start
            )
        if one_end <= other_end:
            one = next(sources, None)
        else:
            other = next(targets, None)


def _runs(part: Part, shares: Shares, shape: Sequence[int]) -> Iterator[Copy]:
    """What would copy the part out of the whole tensor, in order. Padding is left out."""
    first, end = part.span or (0, 0)
    split, degree = shares
    if degree == 1:
        yield Copy(first, 0, end - first)
        return
    size, inner = shape[split.axis], math.prod(shape[split.axis + 1 :])
    width = -(-size // degree) * inner
    runs = split.runs(size, degree, part.mp_rank)
    for row in range(first // width, -(-end // width)):
        position = row * width
        for start, stop in runs:
            low, high = max(position, first), min(position + (stop - start) * inner, end)
            if low < high:
                yield Copy((row * size + start) * inner + low - position, low - first, high - low)
            position += (stop - start) * inner


def assemble(
    parts: Iterable[tuple[Part, np.ndarray]], shape: Sequence[int], split: Split | None
) -> np.ndarray:
    """A whole tensor from all its parts, given the shape and the split of its weight."""
    ordered = sorted(parts, key=lambda item: (item[0].mp_rank, item[0].span))
    last, contents = ordered[-1]
    if last.span is None:
        return contents
    flat = np.concatenate([array.reshape(-1) for _, array in ordered])
    if split is None:
        return flat.reshape(shape)
    degree = last.mp_rank + 1
    return split.join(
        list(flat.reshape(degree, *split.local_shape(shape, degree))), shape[split.axis]
    )
