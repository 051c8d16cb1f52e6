"""Rows that hold several documents. One begins wherever `position_ids` is 0."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_pp_passes.models.registry import IGNORE_INDEX


def positions_of(tokens: Tensor, position_ids: Tensor | None) -> Tensor:
    """[batch, sequence], or [sequence] where each row is one document."""
    if position_ids is None:
        return paddle.arange(tokens.shape[1])
    return position_ids.reshape(tokens.shape)  # This tells the compiler that their sizes are one.


def kept_apart(mask: Tensor, positions: Tensor, hidden: float) -> Tensor:
    """`mask`, which is added to attention's scores, with the other documents' keys hidden too."""
    if positions.ndim == 1:
        return mask
    documents = (positions == 0).astype("int64").cumsum(-1)
    is_other = documents.unsqueeze([1, 3]) != documents.unsqueeze([1, 2])
    return mask + paddle.zeros_like(is_other, mask.dtype).masked_fill(is_other, hidden)


def is_no_padding(labels: Tensor, positions: Tensor) -> Tensor:
    """Padding follows a row's last label, or else is a document of one token that has no label."""
    has_label = (labels != IGNORE_INDEX).astype("int64")
    if positions.ndim == 1:
        return has_label.cumsum(1) - has_label < has_label.sum(1, keepdim=True)
    return has_label.reshape(positions.shape) + positions + positions.roll(-1, 1) > 0
