"""Ops whose result Paddle gives a fixed size, where it has computed that from a free one's -1."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import FREE, Value
from paddle_pp_passes.paddle_internals.patching import Around, Patch
from paddle_pp_passes.paddle_internals.private import _C_ops

_VALUE = paddle.pir.Value
_SHAPE = _VALUE.shape.__get__
# Each gets the result's rank and the op's arguments, and gives the result's free axes.
_FREE_AXES: dict[str, Callable[..., Iterable[int]]] = {
    "diag": lambda rank, *_: range(rank),
    **dict.fromkeys(("cumsum", "logcumsumexp"), lambda _, x, axis, flatten, *rest: [0] * flatten),
    "fft_r2c": lambda _, x, axes, *rest: [axis for axis in axes if x.shape[axis] == FREE],
    "overlap_add": lambda _, x, hop, axis: (
        [axis] if FREE in (x.shape[-2:] if axis else x.shape[:2]) else []
    ),
}


def patches() -> Iterator[Patch]:
    for name, free_axes in _FREE_AXES.items():
        yield _C_ops, name, Around(functools.partial(_retyping, free_axes))
    for owner in (_C_ops, paddle, paddle.linalg, _VALUE):
        yield owner, "matmul", Around(_broadcasting)
    for name in ("__matmul__", "__rmatmul__"):
        yield _VALUE, name, Around(_broadcasting)


def _retyping(
    free_axes: Callable[..., Iterable[int]], op: Callable[..., Value], /, *args: Any, **kwargs: Any
) -> Value:
    result = op(*args, **kwargs)
    if has_type(args[0], _VALUE) and FREE in _SHAPE(args[0]):
        _set_free(result, free_axes(result.ndim, *args))
    return result


def _broadcasting(matmul: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
    """Of 1 and -1 it takes the larger."""
    result = matmul(*args, **kwargs)
    if type(result) is _VALUE and 1 in _SHAPE(result)[:-2]:
        shapes = [_SHAPE(x) for x in (*args, *kwargs.values()) if has_type(x, _VALUE)]
        if min(map(len, shapes)) > 1 and result.ndim == max(map(len, shapes)):
            free = {at for s in shapes for at in range(-len(s), -2) if s[at] == FREE}
            _set_free(result, [at for at in free if _SHAPE(result)[at] == 1])
    return result


def _set_free(result: Value, axes: Iterable[int]) -> None:
    shape = list(_SHAPE(result))
    for axis in axes:
        shape[axis] = FREE
    builder.reshape_type(result, tuple(shape))
