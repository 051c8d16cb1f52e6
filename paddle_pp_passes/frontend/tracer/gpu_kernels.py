"""Paddle's fused ops that have only a GPU kernel, where a model calls them itself.

A target with those kernels keeps each op, even when compiled on a CPU build. Any other gets the
op's definition, which works in dynamic mode too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_pp_passes.frontend.tracer.numbers import shape_of
from paddle_pp_passes.ir import kernel_ops
from paddle_pp_passes.ir.values import FREE, TensorType, Value, dtype_name, type_of
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import _C_ops, _convert_into_value, framework, sdpa

_ATTENTION_ATTRIBUTES = ("dropout", "causal", "return_softmax", "is_test", "rng_name")
_ATTENTION_FLAGS = {"FLAGS_cudnn_deterministic": False, "FLAGS_flash_attn_version": 2}


def definitions() -> list[Patch]:
    return [
        (_C_ops, "fused_rms_norm_ext", _rms_norm),
        (_C_ops, "flash_attn", _flash_attention),
        (_C_ops, "flashmask_attention", _flashmask_attention),
        *_flags(),
    ]


def kept(*, narrowed: bool) -> list[Patch]:
    """Flash attention takes only half precision; `narrowed` says that it will get that."""

    def attention(name: str, definition: Callable[..., Any]) -> Patch:
        def insert(query: Value, *rest: Any) -> Any:
            if narrowed or dtype_name(query.dtype) in ("float16", "bfloat16"):
                return _kept_attention(name, (query, *rest))
            return definition(query, *rest)

        return _C_ops, name, insert

    return [
        (_C_ops, "fused_rms_norm_ext", _kept_rms_norm),
        attention("flash_attn", _flash_attention),
        attention("flashmask_attention", _flashmask_attention),
        # Paddle picks these by its build and the current device. The fusion passes pick again.
        (sdpa, "select_sdp_for_sdpa", lambda _: "math"),
        (paddle.incubate, "softmax_mask_fuse_upper_triangle", _causal_softmax),
        (_C_ops, "linear_v2", _linear),
        *_flags(),
    ]


def _flags() -> list[Patch]:
    """Paddle's `flashmask_attention` chooses its op by flags that a CPU build lacks."""
    original = paddle.get_flags

    def get_flags(names: Any) -> dict[str, Any]:
        if isinstance(names, list) and len(names) == 1 and names[0] in _ATTENTION_FLAGS:
            return {names[0]: _ATTENTION_FLAGS[names[0]]}
        return original(names)

    return [(owner, "get_flags", get_flags) for owner in (paddle, framework)]


def _causal_softmax(x: Any) -> Any:
    return F.softmax(x + paddle.triu(paddle.full_like(x, -math.inf), 1))


def _linear(x: Any, weight: Any, bias: Any, transpose_weight: bool = False) -> Any:
    return paddle.matmul(x, weight, transpose_y=transpose_weight) + bias


def _rms_norm(x: Any, scale: Any, epsilon: float) -> tuple[Any, Any]:
    wide = x if x.dtype == paddle.float64 else x.astype("float32")
    inverse = paddle.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (wide * inverse).astype(scale.dtype) * scale, inverse.squeeze(-1)


def _flash_attention(query: Any, key: Any, value: Any, _: Any, mask: Any, *options: Any) -> Any:
    return _attention(query, key, value, mask, None, *options)


def _flashmask_attention(query: Any, key: Any, value: Any, rows: Any, _: Any, *options: Any) -> Any:
    """For each key, `rows` has the bounds of one or two runs of queries that do not see it."""
    row = paddle.arange(shape_of(query)[1], dtype="int32").unsqueeze(-1)
    bounds = [each.unsqueeze(2) for each in paddle.unbind(rows, -1)]
    hidden, causal = row >= bounds[0], options[1]
    if len(bounds) == 4:
        hidden = (hidden & (row < bounds[1])) | ((row >= bounds[2]) & (row < bounds[3]))
    elif len(bounds) == 2:
        hidden = hidden & (row < bounds[1]) if causal else hidden | (row < bounds[1])
    if rows.shape[1] not in (1, FREE, query.shape[2]):
        hidden = _for_each_head(hidden.astype("int32"), query).astype("bool")
    return _attention(query, key, value, None, hidden, *options)


def _attention(
    query: Any, key: Any, value: Any, bias: Any, hidden: Any, *options: Any
) -> tuple[Any, None, Any, None]:
    """Returns what the kernels do: the output, no weights, the log of the sums, and no seed."""
    dropout, causal, _, is_test, _ = options
    (_, queries, _, size), keys = shape_of(query), shape_of(key)[1]
    key, value = (_for_each_head(each.transpose([0, 2, 1, 3]), query) for each in (key, value))
    scores = paddle.matmul(query.transpose([0, 2, 1, 3]), key, transpose_y=True) / math.sqrt(size)
    if bias is not None:
        scores = scores + bias
    if causal:  # Query i sees keys 0 to i, however many there are.
        later = paddle.arange(keys) > paddle.arange(queries).unsqueeze(-1)
        masked = later if hidden is None else hidden | later
    else:
        masked = hidden
    if masked is not None:
        scores = scores + masked.astype(scores.dtype) * paddle.finfo(scores.dtype).min
    weights = F.softmax(scores)
    if hidden is not None:  # A query that sees no key gets zeros.
        weights = weights * (~masked).astype(scores.dtype)
    mixed = paddle.matmul(F.dropout(weights, dropout, training=not is_test), value)
    return mixed.transpose([0, 2, 1, 3]), None, paddle.logsumexp(scores, -1), None


def _for_each_head(grouped: Any, query: Any) -> Any:
    """Repeat the heads on axis 1, which several of the query's heads share."""
    heads, own = shape_of(query)[2], shape_of(grouped)[1]
    if not (isinstance(heads, int) and isinstance(own, int)):
        return paddle.index_select(grouped, paddle.arange(heads) // (heads // own), axis=1)
    if own in (1, heads):
        return grouped
    # Tensor parallelism can split this form by heads.
    repeated = grouped.unsqueeze(2).expand([-1, -1, heads // own, *[-1] * (grouped.ndim - 2)])
    return repeated.flatten(1, 2)


def _kept_rms_norm(x: Value, scale: Value, epsilon: float) -> list[Value]:
    shape = tuple(x.shape)
    results = [TensorType(shape, dtype_name(scale.dtype)), TensorType(shape[:-1], "float32")]
    return _insert("fused_rms_norm_ext", [x, scale], results, epsilon=np.float32(epsilon))


def _kept_attention(name: str, arguments: Sequence[Any]) -> list[Value]:
    operands, query = arguments[:5], arguments[0]
    attributes = dict(zip(_ATTENTION_ATTRIBUTES, arguments[5:], strict=True))
    attributes["dropout"] = np.float32(attributes["dropout"])
    batch, length, heads, _ = query.shape
    results = [
        type_of(query),
        TensorType((0,), dtype_name(query.dtype)),
        TensorType((batch, heads, length), "float32"),
        TensorType((2,), "int64"),
    ]
    return _insert(name, operands, results, **attributes)


def _insert(
    name: str, operands: Sequence[Any], results: list[TensorType], **attributes: Any
) -> list[Value]:
    op = kernel_ops.insert(name, list(map(_convert_into_value, operands)), results, **attributes)
    # Only an op that Paddle builds itself learns the model's line.
    if (built := paddle.zeros([]).get_defining_op()).has_attr("op_callstack"):
        op.callstack = built.callstack
    if not paddle.is_grad_enabled():
        op.result(0).stop_gradient = True
    return op.results()
