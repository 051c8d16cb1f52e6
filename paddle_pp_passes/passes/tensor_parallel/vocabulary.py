"""A lookup and a cross-entropy in which each rank has a run of the vocabulary."""

from __future__ import annotations

import math

import paddle

from paddle_pp_passes.ir import builder, labels
from paddle_pp_passes.ir.values import ITEM_BYTES, Value, dtype_name
from paddle_pp_passes.paddle_internals.private import _C_ops
from paddle_pp_passes.passes.tensor_parallel.ranks import Ranks


def lookup(ranks: Ranks, ids: Value, table: Value, size: int, padding_id: int) -> Value:
    """This rank's term: the rows that it has, and zeros for the others."""
    own_ids, is_own = _own_ids(ranks, ids, size)
    if padding_id >= 0:
        is_own = paddle.logical_and(is_own, ids != padding_id)
    with builder.seen_as_float32([table]):
        rows = _C_ops.embedding(own_ids, table, -1, False)
        mask = is_own.astype("float32").unsqueeze(-1)
        term = rows * mask
    dtype = dtype_name(table.dtype)
    builder.set_dtype_attribute(mask.get_defining_op().operand_source(0).get_defining_op(), dtype)
    for value in (rows, mask, term):
        builder.retype(value, dtype)
    labels.mark(
        rows.get_defining_op(), labels.Mark.MADE_AGAIN
    )  # Only the mask's gradient op reads it.
    return term


def cross_entropy(ranks: Ranks, logits: Value, targets: Value, size: int, ignored: int) -> Value:
    """Each position's loss. The ranks exchange three numbers for it, and never their logits."""
    dtype, width = logits.dtype, logits.shape[-1]
    if ITEM_BYTES[dtype_name(dtype)] < 4:
        logits = logits.astype("float32")
    if size % ranks.degree:
        is_padding = paddle.arange(width) >= size - ranks.rank * width
        zeros = paddle.zeros([width], logits.dtype)
        logits = logits + paddle.where(is_padding, paddle.full_like(zeros, -math.inf), zeros)
    counts = paddle.not_equal(targets, paddle.full([], ignored, targets.dtype))
    own_ids, is_own = _own_ids(ranks, targets * counts.astype(targets.dtype), size)
    largest = ranks.maximum(logits.detach().max(-1, keepdim=True))
    largest.stop_gradient = True
    shifted = logits - largest
    target = paddle.take_along_axis(shifted, own_ids, len(logits.shape) - 1, broadcast=False)
    # Not a product with the mask: another rank's stand-in may be minus infinity.
    target = ranks.sum(paddle.where(is_own, target, paddle.zeros_like(target)))
    losses = ranks.sum(shifted.exp().sum(-1, keepdim=True)).log() - target
    return paddle.where(counts, losses, paddle.zeros_like(losses)).astype(dtype)


def _own_ids(ranks: Ranks, ids: Value, size: int) -> tuple[Value, Value]:
    """Positions within this rank's run, and whether the ids lie in it.

    An id outside the vocabulary lands outside the run, so that the kernel still refuses it.
    """
    length = -(-size // ranks.degree)
    shifted = ids - ranks.rank * length
    inside = shifted.clip(0, length - 1)
    return inside + (ids - ids.clip(0, size - 1)) * (2 * length), paddle.equal(inside, shifted)
