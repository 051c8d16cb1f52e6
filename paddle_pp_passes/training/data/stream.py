"""A dataset, and the order in which a job sees its samples."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.factories import seed_global_generators

Arrays = tuple[np.ndarray, ...]

# The order of more samples than this takes too long, and too much memory, to list.
MOST_LISTED = 2**18
_FEISTEL_ROUNDS = 6


class Dataset(Protocol):
    """What a dataset factory returns. A sample holds one value for each argument of the model."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Source(NamedTuple):
    """An opened dataset."""

    dataset: Dataset
    kind: Literal["factory", "text", "documents", "chats", "tokenized"]
    identity: str
    """Tells it from other data, wherever its files lie."""
    warnings: Sequence[str] = ()


class SampleStream:
    """Endless epochs over part of a dataset, each in its own order.

    The sample at a position depends on the seed alone, so every layout sees the same data, and a
    position is all that a checkpoint has to keep. So an order must never change: text and factories
    have a `listed` one at any size, because checkpoints hold positions in it.
    """

    def __init__(self, dataset: Dataset, part: range, seed: int, *, listed: bool = True) -> None:
        self.dataset = dataset
        self.part = part
        self.epoch_length = len(part)
        self._seed = seed
        self._listed = listed or len(part) <= MOST_LISTED
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def indices(self, position: int, count: int) -> list[int]:
        """Into `dataset`, of the samples from `position` on."""
        return [self._index_at(position + offset) for offset in range(count)]

    def batch(self, position: int, size: int) -> Arrays:
        """The `size` samples from `position` on, stacked along a new first axis."""
        indices = self.indices(position, size)
        samples = []
        for place, index in enumerate(indices, position):
            seed_global_generators(self._seed, place)  # a dataset may augment at random
            samples.append(as_arrays(self.dataset[index]))
        shapes = [[array.shape for array in sample] for sample in samples]
        for index, shape in zip(indices, shapes, strict=True):
            if shape != shapes[0]:
                raise DataError(
                    f"sample {index} of the dataset has the shapes {shape}, but sample "
                    f"{indices[0]} has {shapes[0]}; pad all samples to one size"
                )
        return tuple(np.stack(column) for column in zip(*samples, strict=True))

    def _index_at(self, position: int) -> int:
        count = len(self.part)
        epoch, offset = divmod(position, count)
        if not self._listed:
            return self.part[shuffled_index(offset, count, f"{self._seed},{epoch}")]
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.arange(count, dtype=np.min_scalar_type(count))
            # RandomState, unlike Generator, gives the same order in every NumPy release.
            np.random.RandomState(np.random.MT19937([self._seed, epoch])).shuffle(self._order)
        return self.part[self._order[offset]]


def shuffled_index(index: int, count: int, key: str) -> int:
    """One entry of a random permutation of `range(count)`, in constant time and memory.

    A Feistel network permutes the least square that holds the range, and is applied again until
    the result lies within the range.
    """
    side = math.isqrt(count - 1) + 1
    while True:
        left, right = divmod(index, side)
        for turn in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2s(f"{key},{turn},{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) % side
        if (index := left * side + right) < count:
            return index


def as_arrays(sample: Any) -> Arrays:
    values = sample if isinstance(sample, tuple | list) else (sample,)
    arrays = []
    for value in values:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise DataError(
                f"a sample of the dataset holds a {type(value).__name__}; make each sample a "
                "tuple of numbers or numeric arrays, one for each argument of the model"
            )
        # Python's floats have no dtype of their own, and Paddle's default is float32.
        is_python_float = array.dtype.kind == "f" and not hasattr(value, "dtype")
        arrays.append(array.astype(np.float32) if is_python_float else array)
    return tuple(arrays)
