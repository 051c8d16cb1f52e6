"""Python numbers as operands. A static op rounds them to float32, where dynamic mode does not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir.values import Value, dtype_name
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import _C_ops

_SCALE, _CLIP = _C_ops.scale, _C_ops.clip
_FULL_LIKE, _FLOOR_DIVIDE = _C_ops.full_like, _C_ops.floor_divide
_LARGEST = float(np.finfo(np.float32).max)


def patches() -> Iterator[Patch]:
    yield _C_ops, "scale", _scale
    yield _C_ops, "clip", _clip
    yield _C_ops, "full_like", _full_like
    yield _C_ops, "floor_divide", _floor_divide


def is_rounded(number: Any, dtype: Any) -> bool:
    """Whether float32 would lose some of it, which a tensor of `dtype` keeps."""
    if not has_type(number, (int, float, np.number)) or has_type(number, np.complexfloating):
        return False
    name = dtype_name(dtype)
    is_wide = name == "float64" or ("int" in name and abs(number) >= 2**24)
    return is_wide and abs(number) < _LARGEST and float(np.float32(number)) != number


def exactly(number: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Value:
    if "int" not in dtype_name(dtype):
        return paddle.full(shape, number, dtype)
    limits = np.iinfo(np.int64)
    whole = min(max(int(number), limits.min), limits.max)
    if abs(whole) <= 2**53:  # `full` keeps its value as a double.
        return paddle.full(shape, whole, "int64").astype(dtype)
    high, low = divmod(whole, 2**32)
    found = paddle.multiply(exactly(high, "int64", shape), exactly(2**32, "int64"))
    return paddle.add(found, exactly(low, "int64")).astype(dtype)


def _operand(number: Any, x: Any, dtype: Any = None) -> Any:
    dtype = dtype or x.dtype
    if not has_type(x, paddle.pir.Value) or not is_rounded(number, dtype):
        return number
    return exactly(number, "float64" if dtype_name(dtype) == "float64" else "int64", (1,))


def _scale(x: Any, scale: Any, bias: Any, bias_after_scale: bool) -> Any:
    if _operand(bias, x) is bias:
        return _SCALE(x, _operand(scale, x), bias, bias_after_scale)
    if not bias_after_scale:
        return _scale(paddle.add(x, exactly(bias, x.dtype)), scale, 0.0, True)
    is_scaled = has_type(scale, paddle.pir.Value) or scale != 1
    return paddle.add(_scale(x, scale, 0.0, True) if is_scaled else x, exactly(bias, x.dtype))


def _clip(x: Any, low: Any, high: Any, **named: Any) -> Any:
    return _CLIP(x, _operand(low, x), _operand(high, x), **named)


def _full_like(x: Any, value: Any, dtype: Any, *rest: Any, **named: Any) -> Any:
    return _FULL_LIKE(x, _operand(value, x, dtype), dtype, *rest, **named)


def _floor_divide(x: Any, y: Any, *rest: Any, **named: Any) -> Any:
    """Dynamic mode takes the wider type, also from an operand that has no axes."""
    if has_type(x, paddle.pir.Value) and has_type(y, paddle.pir.Value) and x.dtype != y.dtype:
        names = [dtype_name(each.dtype) for each in (x, y)]
        if "bfloat16" not in names and len({"float" in name for name in names}) == 1:
            x, y = (each.astype(np.promote_types(*names).name) for each in (x, y))
    return _FLOOR_DIVIDE(x, y, *rest, **named)
