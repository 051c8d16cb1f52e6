"""Rows that are filled with whole conversations, or with documents."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_pp_passes.models.registry import IGNORE_INDEX
from paddle_pp_passes.training.data.stream import Arrays

# So many conversations are packed together. Checkpoints hold positions among the rows, so neither
# this number nor `fill_rows` may change.
_POOL = 512


def fill_rows(lengths: Sequence[int], width: int) -> list[list[int]]:
    """The indices that each row gets. The longest goes first, each to the fullest row with room."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # Sorted pairs of a row's free places and its number.
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        place = bisect.bisect_left(room, (lengths[index], 0))
        free, row = room.pop(place) if place < len(room) else (width, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        bisect.insort(room, (free - lengths[index], row))
    return rows


def with_positions(sample: Arrays) -> Arrays:
    """Tokens, labels and each token's position in its conversation, which a packed row has."""
    return sample if len(sample) == 3 else (*sample, np.arange(len(sample[0])))


def joined(samples: Sequence[Arrays]) -> Arrays:
    return tuple(map(np.concatenate, zip(*map(with_positions, samples), strict=True)))


class PackedRows:
    """A dataset of rows, which together hold each conversation of `part` once.

    Only the number of rows of each pool is kept, so memory does not grow with the data. A pool
    takes its conversations from all over the data, whose order may follow their length or subject.
    """

    def __init__(self, conversations: Any, part: range, width: int) -> None:
        self._conversations, self._width = conversations, width
        count = -(-len(part) // _POOL)
        self._pools = [part[first::count] for first in range(count)]
        self._rows_of = functools.lru_cache(maxsize=16)(self._pack)
        self._row = functools.lru_cache(maxsize=4096)(self._find)
        counts = (len(self._rows_of(pool)) for pool in range(count))
        self._starts = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Arrays:
        """Tokens and labels, padded like a conversation's. It is `unpadded` that is trained on."""
        tokens, labels, _ = self.unpadded(index)
        rest = (0, self._width - len(tokens))
        return np.pad(tokens, rest), np.pad(labels, rest, constant_values=IGNORE_INDEX)

    def unpadded(self, index: int) -> Arrays:
        return joined([self._conversations.unpadded(each) for each in self._row(index)])

    def lengths(self, indices: Sequence[int]) -> np.ndarray:
        return np.array([self._conversations.lengths(self._row(i)).sum() for i in indices])

    def _find(self, index: int) -> list[int]:
        pool = bisect.bisect(self._starts, index) - 1
        row = self._rows_of(pool)[index - self._starts[pool]]
        return [self._pools[pool][each] for each in row]

    def _pack(self, pool: int) -> list[list[int]]:
        return fill_rows(self._conversations.lengths(self._pools[pool]).tolist(), self._width)


class SeparateDocuments:
    """Windows of text, in which a document begins after each `end_token`."""

    def __init__(self, windows: Any, end_token: int) -> None:
        self._windows, self._end_token = windows, end_token
        self.lengths = windows.lengths

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Any:
        return self._windows[index]

    def unpadded(self, index: int) -> Arrays:
        tokens, labels = self._windows[index]
        places = np.arange(len(tokens))
        begins = np.append(True, tokens[:-1] == self._end_token)
        return tokens, labels, places - np.maximum.accumulate(places * begins)
