"""Summing an embedding's gradient in float32."""

from __future__ import annotations

from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.replacement import Replacement, replace_ops
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import HALVES, Operation, Value, dtype_name, users
from paddle_pp_passes.paddle_internals.private import _C_ops
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.targets.cuda.fusions.weight_gradients import is_accumulator


@register_pass
class AddEmbeddingRows(Pass):
    """Each token's gradient is added straight to its row of the accumulator.

    CUDA's `embedding_grad` rounds after each token, so that in bfloat16 a frequent row stops
    growing. It also gives the padding row a gradient (phi/kernels/gpu/embedding_grad_kernel.cu).
    """

    name: ClassVar[str] = "pp_add_embedding_rows"
    requires = (Fact.GRADIENTS, Fact.ACCUMULATORS)
    conflicts = (Fact.SPLIT_BACKWARD, Fact.SCHEDULE)

    in_place: bool = True
    """Off where sharding will take the accumulators away."""

    def run(self, unit: Unit) -> None:
        found = [op for op in ops.ops_of(unit.program) if op.name() == "pd_op.embedding_grad"]
        for op in found:
            self._replace(unit, op)
        if found:
            ops.remove_dead_ops(unit.program)

    def _replace(self, unit: Unit, op: Operation) -> None:
        term = op.result(0)
        own = dtype_name(term.dtype)
        wide = "float32" if own in HALVES else own
        if cast := _only_user(term, "pd_op.cast"):
            term = cast.result(0)
        addition = _only_user(term, "pd_op.add_")
        if self.in_place and addition and dtype_name(term.dtype) == wide:
            accumulator = addition.operand_source(0)
            if is_accumulator(unit, accumulator):
                replace_ops(
                    Replacement(
                        op,
                        lambda: [_C_ops.index_add_(accumulator, *_rows(op, wide), 0)],
                        (),
                        addition,
                    )
                )
                addition.erase()
                return

        def insert() -> list[Value]:
            table = op.operand_source(1)
            if min(table.shape) < 0:
                zeros = builder.in_any_dtype(paddle.zeros_like, table).astype(wide)
            else:
                zeros = paddle.zeros(table.shape, wide)
            sums = _C_ops.index_add(zeros, *_rows(op, wide), 0)
            return [sums if sums.dtype == term.dtype else sums.astype(term.dtype)]

        replace_ops(Replacement(op, insert, [term]))


def _only_user(value: Value, name: str) -> Operation | None:
    found = users(value)
    return found[0] if [each.name() for each in found] == [name] else None


def _rows(op: Operation, dtype: str) -> tuple[Value, Value]:
    """The tokens' ids, and their gradients."""
    ids, _, gradient = op.operands_source()
    ids = ids.astype("int64").reshape([-1])
    rows = gradient.astype(dtype)
    rows = rows.flatten(0, -2) if rows.ndim > 1 else rows.unsqueeze(0)
    if (padding := op.attrs()["padding_idx"]) >= 0:
        rows = rows * (ids != padding).astype(dtype).unsqueeze(-1)
    return ids, rows
