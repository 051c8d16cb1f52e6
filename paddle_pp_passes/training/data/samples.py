"""Arrays of tokens as datasets. A sample is tokens, and for each the next one as its label."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.registry import IGNORE_INDEX


class TokenWindows:
    """Consecutive stretches of `length` tokens, of one named array after the other."""

    def __init__(self, arrays: Mapping[str, np.ndarray], length: int, vocab_size: int | None):
        self._arrays = list(arrays.items())
        self._length = length
        self._vocab_size = vocab_size
        counts = (max(0, len(tokens) - 1) // length for tokens in arrays.values())
        self._starts = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        number = bisect.bisect(self._starts, index) - 1
        start = (index - self._starts[number]) * self._length
        window = self.read(number, start, self._length + 1).astype(np.int64)
        return window[:-1], window[1:]

    unpadded = __getitem__

    def lengths(self, indices: Sequence[int]) -> np.ndarray:
        return np.full(len(indices), self._length, np.int64)

    def read(self, number: int, start: int, count: int) -> np.ndarray:
        """Part of an array, checked: a large corpus cannot be searched before the job starts."""
        name, tokens = self._arrays[number]
        part, limit = tokens[start : start + count], self._vocab_size or 2**63
        if part.size and not 0 <= int(part.min()) <= int(part.max()) < limit:
            offset = next(i for i, token in enumerate(part.tolist()) if not 0 <= token < limit)
            raise DataError(
                f"{name} holds the token {part[offset]} at position {start + offset}, beyond the "
                f"model's vocabulary{f' of {limit}' if self._vocab_size else ''}; raise "
                "Model.vocab_size, or tokenize the corpus with the model's own tokenizer"
            )
        return part


class Conversations:
    """One conversation to a sample, padded at its end. Only the assistant's tokens are labels."""

    def __init__(self, tokens: np.ndarray, ends: np.ndarray, length: int) -> None:
        self._tokens = tokens
        self._ends = ends
        self._length = length

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        stored = self._stored(index)
        return _sample(np.pad(stored, (0, self._length + 1 - len(stored)), constant_values=~0))

    def unpadded(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return _sample(self._stored(index))

    def lengths(self, indices: Sequence[int]) -> np.ndarray:
        """Of the unpadded samples. No token is read."""
        at = np.asarray(indices, np.int64)
        return np.asarray(self._ends[at] - np.where(at > 0, self._ends[at - 1], 0) - 1)

    def _stored(self, index: int) -> np.ndarray:
        return self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]]


def _sample(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.where(stored < 0, ~stored, stored).astype(np.int64)
    return tokens[:-1], np.where(stored < 0, IGNORE_INDEX, tokens)[1:]
