"""Attention as one kernel. Queries, keys and values are [batch, sequence, heads, head size]."""

from __future__ import annotations

import math

from paddle_pp_passes.ir.traits.call import SizedOp, operand
from paddle_pp_passes.ir.traits.entry import Entries, Extent, Family, OpTraits, Precision
from paddle_pp_passes.ir.values import Operation, TensorType, Value, dtype_name


def attention_flops(call: SizedOp) -> float:
    causal = bool(call.attribute("causal"))
    return flops_for(call.size(0), call.shape(1)[1], causal=causal, is_grad=call.is_grad)


def flops_for(query_elements: float, keys: int, *, causal: bool, is_grad: bool) -> float:
    """Two products forward. The backward makes the scores again, and has four more.

    A causal kernel skips the blocks above the diagonal.
    """
    products = 5 if is_grad else 2
    share = 0.5 if causal else 1.0
    return 2.0 * query_elements * keys * products * share


def _attention_grad_scratch(call: SizedOp) -> int:
    """The queries' gradient is summed in float32, padded to whole blocks. Grouped keys and values
    get a gradient for each query head, and then its sum.
    """
    (batch, length, heads, size), (_, keys, key_heads, _) = call.shape(0), call.shape(1)
    rows = batch * heads * math.ceil(length / 128) * 128
    repeated = 2 * batch * keys * heads * size * (heads != key_heads)
    return 2 * rows * (math.ceil(size / 32) * 32 + 1) + repeated


def _allocated(call: SizedOp, result: Value) -> TensorType | None:
    """Paddle declares the weights even where it does not return them."""
    is_unmade = result.is_same(call.op.result(1)) and not call.attribute("return_softmax")
    return TensorType((0,), dtype_name(result.dtype)) if is_unmade else None


def _result_shapes(op: Operation) -> dict[int, Value | list[Extent]]:
    query = op.operand_source(0)
    return {0: query, 2: [(query, 0), (query, 2), (query, 1)], 3: [2]}


def _is_seeded_or_off(op: Operation) -> bool:
    attributes = op.attrs()
    draws = attributes["dropout"] and not attributes["is_test"]
    return not draws or operand(op, "fixed_seed_offset").initialized()


_FLASH = OpTraits(
    family=Family.ATTENTION,
    is_gpu_only=True,
    is_random=True,
    is_fixed=_is_seeded_or_off,
    host_operands=frozenset({"fixed_seed_offset"}),
    host_results=frozenset({"seed_offset"}),
    flops=attention_flops,
    grad_scratch=_attention_grad_scratch,
    allocated=_allocated,
    result_shapes=_result_shapes,
    precision=Precision.NARROW,
    float32_in_half=frozenset({"softmax_lse"}),
)

ENTRIES: Entries = [("flash_attn", _FLASH), ("flashmask_attention", _FLASH)]
