"""`nll_loss` as its terms and their sum, in either mode.

When Paddle's CPU kernel reduces, it writes outside its result for each ignored label. Written out,
the mean also shows what it is over.
"""

from __future__ import annotations

from typing import Any

import paddle

from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import _C_ops


def patches() -> list[Patch]:
    kernel = _C_ops.nll_loss

    def nll_loss(x: Any, labels: Any, weights: Any, ignored: int, reduction: str) -> Any:
        losses, _ = kernel(x, labels, weights, ignored, "none")
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum(), None
        labels = labels.flatten()
        counts = (labels != ignored).astype(labels.dtype)
        own = 1 if weights is None else paddle.gather(weights.detach(), labels * counts)
        total = (counts.astype(x.dtype) * own).sum()
        return losses.sum() / (total + (total == 0).astype(x.dtype)), None

    return [(_C_ops, "nll_loss", nll_loss)]
