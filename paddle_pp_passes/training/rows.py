"""The arrays of a micro-batch of conversations, and the model's arguments that take them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import paddle

from paddle_pp_passes.frontend.signature import BoundedSpec
from paddle_pp_passes.models.registry import IGNORE_INDEX
from paddle_pp_passes.training.data.packing import with_positions
from paddle_pp_passes.training.data.stream import Arrays
from paddle_pp_passes.training.data.survey import Typical

Microbatch = dict[str, np.ndarray]

# A model that shifts its labels itself would have none left in a row of one token.
_SHORTEST = 2


class Column(Enum):
    """A model gets the last three if it has an argument of that name."""

    TOKENS = "tokens"
    LABELS = "labels"
    POSITIONS = "position_ids"
    ENDS = "attn_mask_startend_row_indices"
    """Where each token's conversation ends, as `flashmask_attention` takes it."""
    LABELLED = "labelled"


@dataclass(frozen=True)
class RowFormat:
    arguments: Mapping[Column, str]
    rows: int
    width: int
    """A micro-batch has at most `rows` × `width` tokens."""
    is_fixed: bool
    """Whether it always has just that shape."""
    multiple: int
    """Of which a row's length must be one."""
    typical: Typical
    """The row that the stages are balanced for, and times are predicted for."""

    @property
    def typical_width(self) -> int:
        return self._rounded(max(1, round(self.typical.tokens)))

    def _rounded(self, width: int) -> int:
        return math.ceil(width / self.multiple) * self.multiple

    def specs(self) -> dict[str, paddle.static.InputSpec]:
        return {name: self._spec(column) for column, name in self.arguments.items()}

    def _spec(self, column: Column) -> paddle.static.InputSpec:
        name = column.value if column is Column.LABELS else None
        if column is Column.LABELLED:
            labels = max(1, round(self.rows * self.typical.labels))
            return BoundedSpec([None], "int64", name, [self.rows * self.width], [labels])
        largest, typical = (
            [self.rows, 1, width, 1] if column is Column.ENDS else [self.rows, width]
            for width in (self.width, self.typical_width)
        )
        dtype = "int32" if column is Column.ENDS else "int64"
        if self.is_fixed:
            return paddle.static.InputSpec(largest, dtype, name)
        return BoundedSpec([1 if n == 1 else None for n in largest], dtype, name, largest, typical)

    def microbatch(self, rows: Sequence[Arrays], width: int = 0) -> Microbatch:
        """The rows, padded to the longest, and at least to `width`. There may be none."""
        width = max(width, min(_SHORTEST, self.width), *(len(row[0]) for row in rows))
        shape = max(1, len(rows)), self._rounded(width)
        # Each place that is left is a conversation of its own, so attention skips it.
        tokens, labels, positions = np.zeros(
            (3, *((self.rows, self.width) if self.is_fixed else shape)), np.int64
        )
        labels[:] = IGNORE_INDEX
        for number, row in enumerate(map(with_positions, rows)):
            for whole, part in zip((tokens, labels, positions), row, strict=True):
                whole[number, : len(part)] = part
        labelled = np.flatnonzero(labels != IGNORE_INDEX)
        columns = {
            Column.TOKENS: tokens,
            Column.LABELS: labels,
            Column.POSITIONS: positions,
            Column.ENDS: _ends(positions)[:, None, :, None],
            Column.LABELLED: labelled if len(labelled) else np.zeros(1, np.int64),
        }
        return {name: columns[column] for column, name in self.arguments.items()}

    def fullest(self) -> Microbatch:
        """The one that takes the most memory."""
        return self.microbatch([(np.zeros(self.width, np.int64),) * 2] * self.rows)


def _ends(positions: np.ndarray) -> np.ndarray:
    documents = np.cumsum(positions == 0, axis=1)
    return np.array([np.searchsorted(row, row, "right") for row in documents], np.int32)
