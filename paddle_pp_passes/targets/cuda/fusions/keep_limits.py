"""Other forms for the ordinary ops whose CUDA kernels cannot take what a model gives them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.replacement import replace_op
from paddle_pp_passes.ir.traits.gpu_limits import AMPERE, Launch, broken_limit
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value, type_of, value_id
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class KeepLimits(Pass):
    """Takes a large cross-entropy in pieces, and gives a wide layer norm float32 weights."""

    name: ClassVar[str] = "pp_keep_limits"
    requires = (Fact.MODEL, Fact.ROLES)
    conflicts = (Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        for op in ops.ops_of(unit.program):
            other_form = _OTHER_FORMS.get(op.name())
            if other_form and broken_limit(Launch.of(op, AMPERE)):
                replace_op(op, other_form)


def _with_float32_weights(norm: Operation) -> Sequence[Value]:
    weights = (value for value in norm.operands_source()[1:] if value.initialized())
    wide = {value_id(value): value.astype("float32") for value in weights}
    return builder.clone(norm, lambda value: wide.get(value_id(value), value)).results()


def _in_pieces(loss: Operation) -> Sequence[Value | None]:
    logits, targets = loss.operands_source()
    classes = loss.attrs()["axis"] % logits.ndim
    axis = max(set(range(logits.ndim)) - {classes}, key=lambda each: logits.shape[each])
    launch, length = Launch.of(loss, AMPERE), logits.shape[axis]

    def resized(value: Value, size: int) -> tuple[int, ...]:
        return (*value.shape[:axis], size, *value.shape[axis + 1 :])

    def fits(size: int) -> bool:
        piece = replace(type_of(logits), shape=resized(logits, size))
        return size == 1 or not broken_limit(replace(launch, operands={"input": piece}))

    most = next(filter(fits, (math.ceil(length / count) for count in itertools.count(2))))
    sizes = [min(most, length - start) for start in range(0, length, most)]
    pieces = []
    parts = (paddle.split(value, sizes, axis) for value in (logits, targets))
    for size, *operands in zip(sizes, *parts, strict=True):
        piece = builder.clone(loss)
        for slot, value in enumerate(operands):
            piece.operand(slot).set_source(value)
        for result in piece.results():
            builder.reshape_type(result, resized(result, size))
        pieces.append(piece.results())
    return [
        None if whole.use_empty() else paddle.concat(list(results), axis)
        for whole, *results in zip(loss.results(), *pieces, strict=True)
    ]


_OTHER_FORMS = {
    "pd_op.layer_norm": _with_float32_weights,
    "pd_op.cross_entropy_with_softmax": _in_pieces,
}
