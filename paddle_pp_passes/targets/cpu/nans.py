"""Making NaN logits give a NaN loss."""

from __future__ import annotations

import math
from typing import ClassVar

import paddle

from paddle_pp_passes.analysis.patterns.attention import is_of_attention
from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.replacement import replace_op
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import FREE, Operation, Value, dtype_name
from paddle_pp_passes.passes.base import Pass, register_pass

_CROSS_ENTROPY = "pd_op.cross_entropy_with_softmax"


@register_pass
class KeepNaNs(Pass):
    """Paddle's float32 softmax on the CPU turns a row with NaN or infinity into a uniform one.

    That would hide that a run has diverged. A product with ones finds such rows, in a few percent
    of the softmax's time. Attention is left alone: its NaNs show in the gradients.
    """

    name: ClassVar[str] = "pp_keep_nans"
    requires = (Fact.MODEL, Fact.ROLES)
    conflicts = (Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        constants = Constants()
        for op in [each for each in ops.deep_ops(unit.program) if loses_nans(each, constants)]:
            replace_op(op, _with_nans)


def loses_nans(op: Operation, constants: Constants) -> bool:
    if op.name() == _CROSS_ENTROPY:
        is_softmax = op.attrs()["use_softmax"]
    else:
        is_softmax = op.name() == "pd_op.softmax" and not is_of_attention(op, constants)
    x = op.operand_source(0) if is_softmax else None
    return x is not None and x.ndim > 0 and dtype_name(x.dtype) == "float32"


def _with_nans(op: Operation) -> list[Value]:
    """A copy of `op`, whose last result, and so its gradient too, is NaN in those rows."""
    factor = one_or_nan(op)
    *others, result = builder.clone(op).results()
    return [*others, result * factor]


def one_or_nan(op: Operation) -> Value:
    """Insert a number for each row of `op`: NaN where the row should give that."""
    attributes = op.attrs()
    with paddle.no_grad():
        # Minus infinity is a masked class.
        is_fine = _sums(op.operand_source(0), attributes["axis"]) < math.inf
        if op.name() == _CROSS_ENTROPY and not attributes["soft_label"]:
            labels = op.operand_source(1)
            labels = labels if labels.ndim == is_fine.ndim else labels.unsqueeze(attributes["axis"])
            is_fine = is_fine | (labels == attributes["ignore_index"])
        one_or_zero = is_fine.astype("float32")
        return one_or_zero / one_or_zero


def _sums(x: Value, axis: int) -> Value:
    if axis % x.ndim != x.ndim - 1 or x.shape[-1] == FREE:
        return x.sum(axis, keepdim=True)
    return paddle.matmul(x, paddle.ones([x.shape[-1], 1], "float32"))
