"""Ops that name, pack, steer or measure values, and the optimizers' updates."""

from __future__ import annotations

from paddle_pp_passes.ir.traits.entry import (
    Entries,
    Family,
    InPlace,
    OpTraits,
    Precision,
    each,
    like_first_operand,
)

_STATEFUL = OpTraits(is_repeatable=False)
_MEASURES = frozenset({"out", "size"})


def _reading(*operands: str) -> OpTraits:
    return OpTraits(is_repeatable=False, host_operands=frozenset(operands))


ENTRIES: Entries = [
    *each("builtin.combine builtin.split builtin.slice", OpTraits()),
    *each("builtin.parameter builtin.constant builtin.shadow_output data", _STATEFUL),
    *each("cf.yield cf.stack_create cf.tuple_pop cf.has_elements", _STATEFUL),
    ("cf.tuple_push", OpTraits(is_repeatable=False, has_side_effect=True)),
    *each("if while assert", _reading("cond")),
    *each("array_read array_write", _reading("i")),
    ("array_length", OpTraits(is_repeatable=False, host_results=_MEASURES)),
    *each("shape shape64", OpTraits(host_results=_MEASURES, precision=Precision.ANY)),
    *each("numel is_empty", OpTraits(host_results=_MEASURES)),
    ("full", OpTraits(family=Family.CONSTANT)),
    ("full_int_array", OpTraits(family=Family.CONSTANT, host_results=_MEASURES)),
    *each("full_like full_batch_size_like", OpTraits(family=Family.CONSTANT)),
    ("full_with_tensor", OpTraits(family=Family.CONSTANT, host_operands=frozenset({"value"}))),
    *each("assign_value eye tril_indices triu_indices ones ones_like zeros zeros_like", OpTraits()),
    *each("arange range_v2", OpTraits(host_operands=frozenset({"start", "end", "step"}))),
    ("linspace", OpTraits(host_operands=frozenset({"start", "stop", "number"}))),
    ("logspace", OpTraits(host_operands=frozenset({"start", "stop", "num", "base"}))),
    (
        "share_data",
        OpTraits(in_place=InPlace(), precision=Precision.FOLLOWS, result_shapes=like_first_operand),
    ),
    ("fetch", OpTraits(is_repeatable=False, drains=True, host_results=_MEASURES)),
    ("memcpy_d2h", OpTraits(host_results=_MEASURES, result_shapes=like_first_operand)),
    *each("print check_numerics", OpTraits(is_repeatable=False, drains=True)),
    *each("adam adamw lamb fused_adam", _reading("skip_update")),
]
