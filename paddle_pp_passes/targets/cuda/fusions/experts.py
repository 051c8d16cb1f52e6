"""Sorting rows by expert and multiplying them, without draining the GPU."""

from __future__ import annotations

from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, grouped, labels, ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.labels import Label, Mark
from paddle_pp_passes.ir.replacement import replace_op
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value, ValueId, dtype_name, value_id
from paddle_pp_passes.paddle_internals.private import _C_ops
from paddle_pp_passes.passes.base import Pass, register_pass

_EXACT_IN_FLOAT16 = 2048


@register_pass
class AvoidDrains(Pass):
    """Downloads the experts' counts once for all their products, and sorts a vector as a matrix.

    CUDA's `argsort` gives a single row to Thrust, whose `cudaFree` waits for every open send
    (phi/kernels/gpu/argsort_kernel.cu). So does `cumsum`, which only waits for the compute stream;
    among the experts' indices that would stop the host several times a layer.
    """

    name: ClassVar[str] = "pp_avoid_drains"
    requires = (Fact.MODEL, Fact.ROLES)
    conflicts = (Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        on_host: dict[ValueId, Value] = {}
        all_ops = ops.ops_of(unit.program)
        has_experts = any(op.has_attr(grouped.KEYS_BELOW) for op in all_ops)
        for op in all_ops:
            if op.name() == "pd_op.argsort" and _sorts_one_row(op):
                replace_op(op, _sorted_twice)
            elif has_experts and op.name() == "pd_op.cumsum" and _sums_indices(op):
                replace_op(op, _summed_twice)
            elif op.name() in (grouped.PRODUCT, grouped.TRANSPOSED):
                counts = op.operand_source(2)
                if value_id(counts) not in on_host:
                    on_host[value_id(counts)] = _downloaded(counts)
                op.operand(2).set_source(on_host[value_id(counts)])


def _downloaded(counts: Value) -> Value:
    """At once, so that the device gathers the rows while the host launches their products."""
    if streams.is_downloaded(counts):
        return counts
    producer = counts.get_defining_op()
    with builder.inserting(Label.of(producer), after=producer):
        return streams.download(counts)


def _sorts_one_row(op: Operation) -> bool:
    shape = op.operand_source(0).shape
    return bool(shape) and all(
        size == 1 for axis, size in enumerate(shape) if axis != op.attrs()["axis"] % len(shape)
    )


def _sorted_twice(op: Operation) -> list[Value | None]:
    keys, attributes = op.operand_source(0), op.attrs()
    axis = attributes["axis"] % keys.ndim + 1
    is_narrow = attributes.get(grouped.KEYS_BELOW, _EXACT_IN_FLOAT16 + 1) <= _EXACT_IN_FLOAT16
    twice = paddle.stack([keys, keys])
    if is_narrow and op.result(0).use_empty():  # A radix sort's time grows with the bits.
        twice = twice.astype("float16")
    with builder.seen_as_float32([twice]):
        values, order = _C_ops.argsort(twice, axis, attributes["descending"], attributes["stable"])
    builder.retype(values, dtype_name(twice.dtype))
    first = order[0]
    if op.has_attr(grouped.KEYS_BELOW):
        labels.mark(first.get_defining_op(), Mark.PERMUTATION)
    return [None if op.result(0).use_empty() else values[0], first]


def _sums_indices(op: Operation) -> bool:
    numbers, attributes = op.operand_source(0), op.attrs()
    is_plain = not (attributes["exclusive"] or attributes["reverse"])
    return is_plain and numbers.ndim == 1 and dtype_name(numbers.dtype) == "int64"


def _summed_twice(op: Operation) -> list[Value]:
    return [paddle.cumsum(paddle.stack([op.operand_source(0)] * 2), 1)[0]]
