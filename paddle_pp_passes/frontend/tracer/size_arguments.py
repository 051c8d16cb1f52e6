"""Free sizes in those of Paddle's functions that expect ints."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer import numbers
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir.values import FREE, Value
from paddle_pp_passes.paddle_internals.patching import Around, Patch
from paddle_pp_passes.paddle_internals.private import _C_ops


def patches() -> Iterator[Patch]:
    yield paddle.nn.functional, "nll_loss", Around(_with_four_axes)
    yield paddle.fft, "_resize_fft_input", Around(_from_a_free_length)
    yield _C_ops, "pad", Around(_by_traced_amounts)
    yield paddle, "randperm", Around(_of_a_traced_length)
    for owner in (paddle.pir.Value, paddle, paddle.tensor.math):
        yield owner, "signbit", Around(_of_a_free_shape)
    for owner in (paddle.pir.Value, paddle):
        yield owner, "repeat_interleave", Around(_by_a_traced_count)
        yield owner, "triu", Around(functools.partial(_from_a_traced_diagonal, operator.ge))
        yield owner, "tril", Around(functools.partial(_from_a_traced_diagonal, operator.le))


def _of_a_traced_length(
    randperm: Callable[..., Value], /, n: Any, dtype: Any = "int64", *args: Any, **kwargs: Any
) -> Value:
    if not numbers.is_traced(n):
        return randperm(n, dtype, *args, **kwargs)
    return paddle.argsort(paddle.rand([n], "float64")).astype(dtype)


def _of_a_free_shape(
    signbit: Callable[..., Value], /, x: Value, *args: Any, **kwargs: Any
) -> Value:
    """Paddle makes a Python list with an item for each element."""
    if FREE not in x.shape:
        return signbit(x, *args, **kwargs)
    return paddle.copysign(paddle.ones_like(x), x.detach()) < 0


def _by_a_traced_count(repeat: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
    """Paddle would take it for a tensor with a count for each row."""
    count = args[1] if len(args) > 1 else kwargs.get("repeats")
    if not args or not has_type(count, numbers.Number):
        return repeat(*args, **kwargs)
    axis = args[2] if len(args) > 2 else kwargs.get("axis", kwargs.get("dim"))
    x, axis = (args[0].flatten(), 0) if axis is None else (args[0], axis % args[0].ndim)
    return paddle.gather(x, paddle.arange(numbers.shape_of(x)[axis] * count) // count, axis)


def _from_a_traced_diagonal(
    keeps: Callable[[Any, Any], Value], triangle: Callable[..., Value], /, *args: Any, **kwargs: Any
) -> Value:
    diagonal = args[1] if len(args) > 1 else kwargs.get("diagonal")
    if not args or not numbers.is_traced(diagonal):
        return triangle(*args, **kwargs)
    rows, columns = (paddle.arange(size) for size in numbers.shape_of(args[0])[-2:])
    is_kept = keeps(columns[None] - rows[:, None], diagonal)
    wide = args[0].astype("int32") if args[0].dtype == paddle.bool else args[0]
    return paddle.where(is_kept, wide, paddle.zeros_like(wide)).astype(args[0].dtype)


def _by_traced_amounts(pad: Callable[..., Value], /, x: Value, amounts: Any, value: Any) -> Value:
    """Paddle's op has them as attributes."""
    if not any(map(numbers.is_traced, amounts)):
        return pad(x, amounts, value)
    x = pad(x, [0 if numbers.is_traced(each) else each for each in amounts], value)
    for position, amount in enumerate(amounts):
        if numbers.is_traced(amount):
            (axis, is_after), sizes = divmod(position, 2), list(numbers.shape_of(x))
            sizes[axis] = amount
            margin = paddle.full(sizes, value, x.dtype)
            x = paddle.concat([x, margin] if is_after else [margin, x], axis)
    return x


def _from_a_free_length(
    resize: Callable[..., Value], /, x: Value, lengths: Any, axes: Any
) -> Value:
    """Paddle either cuts or pads, and only a step can tell which."""
    for length, axis in zip(lengths, axes, strict=True):
        if x.shape[axis] == FREE:
            sizes = list(numbers.shape_of(x))
            sizes[axis] = length
            x = paddle.concat([x, paddle.zeros(sizes, x.dtype)], axis)
            x = paddle.index_select(x, paddle.to_tensor(list(range(length))), axis)
    return resize(x, lengths, axes)


def _with_four_axes(
    nll_loss: Callable[..., Value], /, input: Value, label: Value, *args: Any, **kwargs: Any
) -> Value:
    """Paddle's own way to get there is a reshape, which has one `-1` too many with a free batch."""
    if input.ndim in (1, 2, 4) or label.ndim != input.ndim - 1:
        return nll_loss(input, label, *args, **kwargs)
    loss = nll_loss(input.flatten(2).unsqueeze(2), label.flatten(1).unsqueeze(1), *args, **kwargs)
    return loss.reshape(numbers.shape_of(label)) if loss.ndim else loss
