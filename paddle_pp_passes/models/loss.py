"""The loss of the built-in language models."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_pp_passes.models.registry import IGNORE_INDEX


def at_labels(
    x: Tensor, labels: Tensor | None, labelled: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Those rows of `x` that the head must predict from, and their labels.

    `labelled` has the indices of the positions that have a label, counted through the whole batch.
    """
    if labels is None or labelled is None:
        return x, labels
    return paddle.gather(x.flatten(0, 1), labelled), paddle.gather(labels.flatten(), labelled)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Over the labels other than `IGNORE_INDEX`, and their number."""
    losses = F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="none")
    count = (labels != IGNORE_INDEX).astype("float32").sum()
    return losses.sum(), count


def mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """0 if there is no label."""
    total, count = summed_cross_entropy(logits, labels)
    return total / count.clip(min=1).astype(total.dtype)
