"""Several sources as one stream."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from paddle_pp_passes.training.data.stream import SampleStream


class Joined:
    """The samples of some streams, one stream's after the other's."""

    def __init__(self, streams: Sequence[SampleStream]) -> None:
        self._streams = streams
        self.starts = list(itertools.accumulate((len(each.part) for each in streams), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        dataset, index = self._find(index)
        return dataset[index]

    def unpadded(self, index: int) -> Any:
        dataset, index = self._find(index)
        return dataset.unpadded(index)

    def lengths(self, indices: Sequence[int]) -> np.ndarray:
        found = map(self._find, indices)
        return np.array([dataset.lengths([index])[0] for dataset, index in found], np.int64)

    def _find(self, index: int) -> tuple[Any, int]:
        number = bisect.bisect(self.starts, index) - 1
        stream = self._streams[number]
        return stream.dataset, stream.part[index - self.starts[number]]


class Blend(SampleStream):
    """Draws from each stream in turn, by its weight. Each goes through epochs of its own.

    Which stream has a position, and how far that one has come, is computed from the position
    alone. So a checkpoint keeps no more than for one source.
    """

    dataset: Joined

    def __init__(
        self, streams: Sequence[SampleStream], weights: Sequence[float], epoch: int | str | None
    ) -> None:
        joined = Joined(streams)
        super().__init__(joined, range(len(joined)), seed=0)
        self._streams = streams
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares_of_rest = [each / sum(exact[n:]) for n, each in enumerate(exact)]
        if isinstance(epoch, str):
            ends = (len(s.part) * sum(exact) / w for s, w in zip(streams, exact, strict=True))
            epoch = math.ceil(min(ends) if epoch == "first_exhausted" else max(ends))
        self.epoch_length = epoch or len(joined)

    def _index_at(self, position: int) -> int:
        """Each stream takes its share, evenly spaced, of the positions that those before leave."""
        for number, share in enumerate(self._shares_of_rest):
            taken = math.floor(position * share + Fraction(1, 2))
            if math.floor((position + 1) * share + Fraction(1, 2)) > taken:
                stream = self._streams[number]
                return self.dataset.starts[number] + stream.part.index(stream._index_at(taken))
            position -= taken
        raise AssertionError("the last stream takes all that is left")
