"""Between a whole tensor of the model and the parts of it that ranks hold. Needs no Paddle."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import accumulate, pairwise, product
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, PlainSerializer

from paddle_pp_passes.ir.distributed.placement import Split

if TYPE_CHECKING:
    from paddle_pp_passes.ir.step.state import State

_Index = tuple[slice, ...]


def _named(fields: object) -> object:
    if isinstance(fields, (list, tuple)):
        return dict(zip(("axis", "sections"), fields, strict=True))
    return fields


class Cut(NamedTuple):
    """One split of a placement, as one rank has it."""

    mesh_axis: str
    degree: int
    position: int
    split: Annotated[Split, BeforeValidator(_named), PlainSerializer(astuple)]
    """In JSON a list, like the tuples around it."""


class Part(NamedTuple):
    """Ranks that hold equal parts hold equal contents. The fields are those of a `State`."""

    key: str
    slot: str | None
    cuts: tuple[Cut, ...]
    span: tuple[int, int] | None

    @classmethod
    def of(cls, state: State, rank: int) -> Part:
        splits = state.placement.splits if state.span else ()
        cuts = tuple(Cut(axis.name, axis.size, axis.index(rank), split) for axis, split in splits)
        return cls(str(state.key), state.slot, cuts, state.span)

    def cut(self, whole: np.ndarray) -> np.ndarray:
        """This part's elements, flat."""
        return _local(self.cuts, whole).reshape(-1)[slice(*self.span)] if self.span else whole


class Copy(NamedTuple):
    """Consecutive elements: where they start in one flat array and in another, and how many."""

    source: int
    target: int
    length: int


def overlap(source: Part, target: Part, shape: Sequence[int]) -> Iterator[Copy]:
    """The elements that two parts of a tensor have in common, whatever their placements."""
    if [(c.degree, c.split) for c in source.cuts] == [(c.degree, c.split) for c in target.cuts]:
        if [cut.position for cut in source.cuts] != [cut.position for cut in target.cuts]:
            return
        # Their spans can be compared as they are.
        source, target = source._replace(cuts=()), target._replace(cuts=())
    sources, targets = _copies(source, shape), _copies(target, shape)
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


def assemble(parts: Iterable[tuple[Part, np.ndarray]], shape: Sequence[int]) -> np.ndarray:
    """A whole tensor from all its parts, given the shape of its weight."""
    pieces: dict[tuple[Cut, ...], list[np.ndarray]] = defaultdict(list)
    for part, contents in sorted(parts, key=lambda item: item[0].span or ()):
        if part.span is None:
            return contents
        pieces[part.cuts].append(contents.reshape(-1))
    whole = np.empty(shape, contents.dtype)
    for cuts, arrays in pieces.items():
        local_shape, runs = _held(cuts, shape)
        local = np.concatenate(arrays).reshape(local_shape)
        for own, there in _blocks(runs):
            whole[there] = local[own]
    return whole


def _held(cuts: Sequence[Cut], shape: Sequence[int]) -> tuple[Sequence[int], list[list[range]]]:
    """The shape that `cuts` leave, and each axis's runs within the whole. Padding follows those."""
    runs = [[range(size)] for size in shape]
    for _, degree, position, split in cuts:
        earlier = runs[split.axis]
        runs[split.axis] = [
            run[max(start - own.start, 0) : max(stop - own.start, 0)]
            for start, stop in split.runs(shape[split.axis], degree, position)
            for run, own in zip(earlier, _end_to_end(earlier), strict=True)
        ]
        shape = split.local_shape(shape, degree)
    return shape, runs


def _end_to_end(runs: Sequence[range]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(map(len, runs), initial=0))]


def _blocks(runs: Sequence[Sequence[range]]) -> Iterator[tuple[_Index, _Index]]:
    """Each block that the runs span: where it is in a rank's tensor, and in the whole."""
    there = ([slice(run.start, run.stop) for run in each] for each in runs)
    return zip(product(*map(_end_to_end, runs)), product(*there), strict=True)


def _local(cuts: Sequence[Cut], whole: np.ndarray) -> np.ndarray:
    if not cuts:
        return whole
    shape, runs = _held(cuts, whole.shape)
    local = np.zeros(shape, whole.dtype)
    for own, there in _blocks(runs):
        local[own] = whole[there]
    return local


def _copies(part: Part, shape: Sequence[int]) -> Iterator[Copy]:
    """What would copy the part out of the whole tensor, in order. Padding is left out."""
    first, end = part.span or (0, 0)
    if not part.cuts:
        yield Copy(first, 0, end - first)
        return
    axis = max(cut.split.axis for cut in part.cuts)
    local_shape, runs = _held(part.cuts, shape)
    inner, width = math.prod(shape[axis + 1 :]), math.prod(local_shape[axis:])
    # A row is all that follows an index of the axes before. They count from 1, so padding is 0.
    numbers = np.arange(1, 1 + math.prod(shape[:axis])).reshape(shape[:axis])
    rows = _local([cut for cut in part.cuts if cut.split.axis < axis], numbers).reshape(-1)
    for row in range(first // width, -(-end // width)):
        position, before = row * width, (int(rows[row]) - 1) * shape[axis]
        for run in runs[axis] if before >= 0 else ():
            low, high = max(position, first), min(position + len(run) * inner, end)
            if low < high:
                yield Copy((before + run.start) * inner + low - position, low - first, high - low)
            position += len(run) * inner
