"""The head's product, writing the float32 logits that its loss reads."""

from __future__ import annotations

import math
from typing import ClassVar

from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcome, FusionOutcomes
from paddle_pp_passes.analysis.places import PLACES
from paddle_pp_passes.ir import builder, kernel_ops, labels, ops
from paddle_pp_passes.ir.replacement import Replacement, replace_ops
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import HALVES, Operation, TensorType, Value, dtype_name, type_of
from paddle_pp_passes.passes.base import Pass, register_pass

# The tokens become an operand's last axis, which tensor cores read 16 bytes at a time.
_ALIGNED_TOKENS = 8


@register_pass
class WidenLogits(Pass):
    """The logits are never rounded to half precision, and so need no cast.

    Only the kernel for weights' gradients has half-precision factors and a float32 result. It
    multiplies by its first factor's transpose, which is a small copy beside the logits.
    """

    name: ClassVar[str] = "pp_widen_logits"
    requires = (Fact.JOBS,)
    optionally_requires = (Fact.MODEL, Fact.GATHERS)
    conflicts = (PLACES, Fact.STREAMS, Fact.SKIP_GC)

    def run(self, unit: Unit) -> None:
        outcomes = unit.put(self.report, FusionOutcomes())
        plans = unit.plans.values() if unit.has(Fact.MODEL) else ()
        for program in (each.program for plan in plans for each in plan.programs.values()):
            for loss in ops.ops_of(program):
                is_loss = loss.name() == "pd_op.cross_entropy_with_softmax"
                if is_loss and (chain := _makers(loss.operand_source(0))):
                    outcomes.append(FusionOutcome("float32 logits", labels.layer(chain[-1])))
                    with builder.editing(program):
                        _widen(chain)


def _makers(logits: Value) -> list[Operation]:
    """The casts and reshapes, and last the product, if nothing else reads their results."""
    chain, value = list[Operation](), logits
    while (op := value.get_defining_op()) is not None and value.has_one_use():
        chain.append(op)
        if op.name() not in ("pd_op.cast", "pd_op.reshape") or not type_of(value).is_float:
            is_wide = dtype_name(logits.dtype) == "float32" and min(logits.shape) > 0
            return chain if is_wide and _pays(op) else []
        value = op.operand_source(0)
    return []


def _pays(op: Operation) -> bool:
    if op.name() != "pd_op.matmul" or op.attrs()["transpose_x"] or op.attrs()["transpose_y"]:
        return False
    x, weight = op.operands_source()
    if dtype_name(x.dtype) not in HALVES or weight.ndim != 2 or min(*x.shape, *weight.shape) < 1:
        return False
    return math.prod(x.shape[:-1]) % _ALIGNED_TOKENS == 0 and weight.shape[1] > weight.shape[0]


def _widen(chain: list[Operation]) -> None:
    logits, product = chain[0].result(0), chain[-1]
    x, weight = product.operands_source()
    tokens, (width, classes) = math.prod(x.shape[:-1]), weight.shape

    def insert() -> list[Value]:
        order = [x.ndim - 1, *range(x.ndim - 1)]
        columns = builder.in_any_dtype(lambda rows: rows.transpose(order), x)
        wide = kernel_ops.insert(
            "fused_linear_param_grad_add",
            [builder.reshaped(columns, (width, tokens)), weight, None, None],
            [TensorType((tokens, classes), "float32"), None],
            multi_precision=True,
            has_bias=False,
        )
        return [builder.reshaped(wide.result(0), logits.shape)]

    replace_ops(Replacement(product, insert, [logits]))
    for op in chain:
        op.erase()
