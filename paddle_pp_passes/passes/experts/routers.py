"""Keeping a router's scores out of half precision."""

from __future__ import annotations

from paddle_pp_passes.ir import grouped, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.values import Operation, Program, Value, is_float, is_tensor


def keep_precision(program: Program) -> None:
    """Rounded scores tie or swap, and then a token goes to other experts than in the model."""
    for op in ops.ops_of(program):
        if op.has_attr(grouped.KEYS_BELOW):
            for product in _scoring(op, op.int_attr(grouped.KEYS_BELOW)):
                Label(keeps_precision=True).apply(product)


def _scoring(sort: Operation, experts: int) -> list[Operation]:
    """The last products before the choice. What is wider than the scores is no part of it."""

    def is_narrow(value: Value) -> bool:
        return not (is_tensor(value) and is_float(value)) or list(value.shape[-1:]) <= [experts]

    found, waiting, seen = list[Operation](), [sort], {sort.id()}
    while waiting:
        for value in filter(is_narrow, tensor_inputs(waiting.pop())):
            op = value.get_defining_op()
            if op.id() not in seen and ops.short_name(op) not in ("shape", "shape64"):
                seen.add(op.id())
                (found if traits_of(op).is_product else waiting).append(op)
    return found
