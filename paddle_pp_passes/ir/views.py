"""Tensors that live in another tensor's memory, which is freed with the last of them."""

from __future__ import annotations

import math

import paddle

from paddle_pp_passes.ir.values import ITEM_BYTES, Value, dtype_name
from paddle_pp_passes.paddle_internals.private import _C_ops

BIND = "pd_op.set_"
"""Its result has, in place of its first operand's buffer, a part of the second's. Reads neither."""
SAME_VARIABLE = "pd_op.share_var"
"""Runs nothing: it has the executor keep its operands in the first one's variable."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_elements(alignment: int, dtype: str) -> int:
    """The elements whose multiples are offsets of a whole number of `alignment` bytes."""
    return max(1, alignment // ITEM_BYTES[dtype])


def view(source: Value, shape: tuple[int, ...], offset: int) -> Value:
    """The elements of `source`, which must be no view itself, from `offset` on."""
    return _point(_placeholder(source), source, shape, offset)


def bind(state: Value, source: Value, shape: tuple[int, ...], offset: int = 0) -> None:
    """Make `state` such a view, for this job and all later ones."""
    # The executor would give the result of an in-place op a variable of its own.
    _C_ops.share_var([state, _point(state, source, shape, offset)])


def release(state: Value) -> None:
    """Let go of the memory that `state` was bound to."""
    bind(state, _placeholder(state), (1,))


def _point(target: Value, source: Value, shape: tuple[int, ...], offset: int) -> Value:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    start = offset * ITEM_BYTES[dtype_name(source.dtype)]
    return _C_ops.set_(target, source, list(shape), strides, start)


def _placeholder(like: Value) -> Value:
    # The kernel does not rebind a tensor that has no elements, or to one.
    return paddle.full([1], 0, like.dtype)
