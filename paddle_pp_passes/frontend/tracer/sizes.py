"""Keeping a size known through a reshape that leaves it to `-1`.

`x.reshape([batch, length, -1, 64])` has a fixed number of heads, but with a free batch axis Paddle
makes it free too, and all that follows from it. Tensor parallelism and the fusions need to know it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.traits.entry import Family
from paddle_pp_passes.ir.values import FREE, Value, is_tensor
from paddle_pp_passes.paddle_internals.patching import Patch

_LAST_AXIS_ONLY = frozenset({"matmul", "linear_v2"})
_DEEPEST = 8


def patches() -> Iterator[Patch]:
    for owner in (paddle.pir.Value, paddle):
        yield owner, "reshape", _resolving(owner.reshape)


def _resolving(original: Callable[..., Value]) -> Callable[..., Value]:
    def reshape(*args: Any, **kwargs: Any) -> Value:
        x, *rest = args or [None]
        sizes = rest[0] if rest and isinstance(rest[0], (list, tuple)) else rest
        if isinstance(x, paddle.pir.Value) and (known := _resolved(x, list(sizes))):
            return original(x, known)
        return original(*args, **kwargs)

    return reshape


def _resolved(x: Value, sizes: list[Any]) -> list[Any] | None:
    """If the sizes that are values are just the free axes of `x`, in their places."""
    free = [axis for axis, size in enumerate(x.shape) if size == FREE]
    given = [axis for axis, size in enumerate(sizes) if isinstance(size, paddle.pir.Value)]
    numbers = [size for size in sizes if isinstance(size, int)]
    if not free or free != given or len(given) + len(numbers) != len(sizes):
        return None
    if numbers.count(-1) != 1 or 0 in numbers:
        return None
    if not all(_is_size_of(sizes[axis], x, axis) for axis in free):
        return None
    missing = abs(math.prod(x.shape)) // abs(math.prod(numbers))
    return [missing if isinstance(size, int) and size == -1 else size for size in sizes]


def _is_size_of(size: Value, x: Value, axis: int) -> bool:
    """Whether `size` is `y.shape[axis]`, for a `y` that has that axis in common with `x`."""
    element = size.get_defining_op()
    if element is None or element.name() != "pd_op.slice":
        return False
    shape, start = (element.operand_source(n).get_defining_op() for n in (0, 1))
    if shape is None or start is None or ops.short_name(shape) not in ("shape", "shape64"):
        return False
    is_that_axis = start.name() == "pd_op.full_int_array" and start.attrs()["value"] == [axis]
    return is_that_axis and _has_axis_from(shape.operand_source(0), axis, _DEEPEST, x)


def _has_axis_from(source: Value, axis: int, depth: int, value: Value) -> bool:
    op = value.get_defining_op()
    if value.is_same(source) or op is None or not depth:
        return bool(value.is_same(source))
    operands = list(filter(is_tensor, ops.inputs(op)))
    if ops.short_name(op) in _LAST_AXIS_ONLY:
        if operands[1].ndim != 2 or axis == value.ndim - 1 or op.attrs().get("transpose_x"):
            return False
        operands = operands[:1]
    elif traits_of(op).family is not Family.ELEMENTWISE:
        return False
    sized = [each for each in operands if FREE in each.shape]
    follows = functools.partial(_has_axis_from, source, axis, depth - 1)
    return bool(sized) and all(each.ndim == value.ndim and follows(each) for each in sized)
