"""Finds out what a user's model can be given, by whether that changes its loss."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from paddle_pp_passes.models.registry import IGNORE_INDEX
from paddle_pp_passes.training.data.packing import joined
from paddle_pp_passes.training.data.stream import Arrays
from paddle_pp_passes.training.rows import Microbatch, RowFormat

# Few labels, so that an error in one does not vanish in their mean.
_LABELS = 8
# What a token does not see changes nothing at all. Another place or shape changes the rounding.
_UNSEEN, _ROUNDING, _HALF_ROUNDING = 1e-7, 2e-5, 3e-3


class Probe:
    def __init__(
        self,
        rows: RowFormat,
        loss_of: Callable[[Microbatch], float],
        tokens: np.ndarray,
        half: bool,
    ) -> None:
        """`tokens` are some that the model knows. `half`: it computes in half precision."""
        self._rows, self._loss_of = rows, loss_of
        self._rounding = _HALF_ROUNDING if half else _ROUNDING
        length = max(1, min(_LABELS, rows.width // 2))
        known = np.unique(np.append(tokens, [0, 1]))
        own = np.resize(known[::-1], length + 1)
        self._sample = own[:-1], own[1:]
        # Two conversations without labels, which differ in every token.
        ignored = np.full(min(4 * length, rows.width - length), IGNORE_INDEX)
        self._others = [(np.resize(np.roll(known, n), len(ignored)), ignored) for n in (0, 1)]

    def ignores_padding(self) -> bool:
        """Whether the loss is the same without the padding, and with other tokens in its place."""
        longer = (tuple(map(np.append, self._sample, other)) for other in self._others)
        first, second = map(self._loss, longer)
        return _agree(first, second, _UNSEEN) and self._is_as_alone(self._loss(self._sample))

    def counts_padding(self, last_count: Callable[[], float | None]) -> bool:
        """Whether the count that the loss is divided by stays the same with twice the labels."""
        counts = []
        for row in (self._sample, joined([self._sample] * 2)):
            self._loss(row, self._rows.width)
            counts.append(last_count())
        return counts[0] is not None and counts[0] == counts[1]

    def failure_to_keep_apart(self) -> str | None:
        first, second = (self._loss(joined([other, self._sample])) for other in self._others)
        if not _agree(first, second, _UNSEEN):
            return "a conversation's loss depends on the tokens of the one before it"
        if not self._is_as_alone(first):
            return "a conversation's loss depends on its place in the row"
        first, second = (self._loss(joined([self._sample, other])) for other in self._others)
        if not _agree(first, second, _UNSEEN):
            return "a conversation's loss depends on the tokens of the one after it"
        return None

    def _is_as_alone(self, loss: float) -> bool:
        return _agree(loss, self._loss(self._sample, self._rows.width), self._rounding)

    def _loss(self, row: Arrays, width: int = 0) -> float:
        return self._loss_of(self._rows.microbatch([row], width))


def _agree(first: float, second: float, tolerance: float) -> bool:
    return math.isclose(first, second, rel_tol=tolerance)
