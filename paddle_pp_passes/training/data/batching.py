"""Shares out a step's samples, which differ in length, among the micro-batches of all replicas."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from paddle_pp_passes.training.data.packing import fill_rows

RowIndices = list[list[int]]
"""A micro-batch: for each of its rows, the indices of the samples in it."""


class Arrangement(Enum):
    """How a model and its compiled attention can take the samples."""

    ONE_ROW = auto()
    """End to end, however long the row gets."""
    SHARED_ROWS = auto()
    """End to end in rows that are no longer than a sample may be, since scores are stored."""
    TRIMMED = auto()
    """One to a row, with those of similar length together."""
    PADDED = auto()
    """One to a row of the full length."""


def share_out(
    lengths: Sequence[int], arrangement: Arrangement, count: int, rows: int, width: int
) -> list[RowIndices]:
    """`count` micro-batches of at most `rows` × `width` tokens, the fullest first."""
    if arrangement is Arrangement.ONE_ROW:
        return [[row] if row else [] for row in _evenly(lengths, count, rows * width)]
    if arrangement is Arrangement.SHARED_ROWS and rows > 1:
        filled = fill_rows(lengths, max(lengths))
    else:
        filled = [[index] for index in range(len(lengths))]
    filled.sort(key=lambda row: -sum(lengths[index] for index in row))
    # The parts that get a row more are the last, whose rows are the shortest.
    parts = np.array_split(np.arange(len(filled))[::-1], count)
    found = [[filled[number] for number in part] for part in parts]
    return sorted(found, key=lambda each: -tokens_in(each, lengths))


def tokens_in(rows: RowIndices, lengths: Sequence[int]) -> int:
    """With the padding."""
    return len(rows) * max((sum(lengths[index] for index in row) for row in rows), default=0)


def _evenly(lengths: Sequence[int], count: int, most: int) -> RowIndices:
    """The longest sample goes first, each to the emptiest row, which therefore has room for it."""
    heap: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        total, number, row = heap[0]
        assert total + lengths[index] <= most
        heapq.heapreplace(heap, (total + lengths[index], number, [*row, index]))
    return [row for _, _, row in sorted(heap, reverse=True)]


def own_share(microbatches: Sequence[RowIndices], replica: int, replicas: int) -> list[RowIndices]:
    """Dealt to and fro, so that the replicas get about equally many tokens."""
    turns = [*range(replicas), *reversed(range(replicas))]
    return [each for n, each in enumerate(microbatches) if turns[n % len(turns)] == replica]
