"""What a tensor does in dynamic mode, and a traced value lacks or does otherwise."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer import calls, journal, numbers
from paddle_pp_passes.frontend.tracer.callers import user_frame
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import FREE, Value, is_float
from paddle_pp_passes.paddle_internals.patching import Around, Patch, Wrapper
from paddle_pp_passes.paddle_internals.private import _C_ops, creation, pir_core

_VALUE = paddle.pir.Value
_STOP_GRADIENT, _GRAD, _TO_TENSOR = _VALUE.stop_gradient, paddle.grad, creation._to_tensor_static
_TRAINABLE, _DTYPE, _IS_TENSOR = _VALUE.trainable, _VALUE.dtype, paddle.is_tensor
# A traced value makes a new object each time, so `x.dtype is paddle.float32` would be false.
_DTYPES = {each: each for each in vars(paddle).values() if has_type(each, paddle.dtype)}


def patches() -> Iterator[Patch]:
    for owner in (_VALUE, paddle):
        yield owner, "view", _view
        yield owner, "view_as", lambda x, other, name=None: x.reshape(numbers.shape_of(other))
        yield owner, "narrow", _narrow
    for owner in (paddle, paddle.autograd):
        yield owner, "grad", _grad
    yield creation, "_to_tensor_static", _to_tensor
    yield _C_ops, "unbind", Around(_of_a_fixed_axis)
    yield _C_ops, "unstack", Around(_of_a_fixed_axis)
    yield paddle, "is_tensor", Wrapper(_IS_TENSOR, _is_tensor)
    yield _VALUE, "item", _item
    yield _VALUE, "dtype", property(_dtype, _DTYPE.fset)
    yield _VALUE, "__deepcopy__", _deep_copy
    yield _VALUE, "stop_gradient", property(_STOP_GRADIENT.fget, _set_stop_gradient)
    yield _VALUE, "requires_grad", property(lambda x: not x.stop_gradient, _set_requires_grad)
    yield _VALUE, "trainable", property(_is_trainable, _set_trainable)
    yield _VALUE, "requires_grad_", lambda x, requires_grad=True: _switch(x, not requires_grad)
    yield _VALUE, "retain_grads", lambda _: None
    yield _VALUE, "is_dense", _VALUE.is_dense_tensor_type
    yield (
        _VALUE,
        "is_sparse",
        lambda x: x.is_sparse_coo_tensor_type() or x.is_sparse_csr_tensor_type(),
    )
    yield "paddle.base.variable_index", "deal_advanced_index", Around(_aligning_a_row)
    yield pir_core, "create_parameter", Around(_refusing_new_weights)


def _is_tensor(x: object) -> bool:
    return numbers.is_tensor(x) if user_frame(2) else bool(_IS_TENSOR(x))


def _dtype(x: Value) -> Any:
    dtype = _DTYPE.fget(x)
    return _DTYPES.get(dtype, dtype)


def _deep_copy(x: Value, _: object) -> Value:
    if not x.stop_gradient:
        raise NotImplementedError("a deep copy of a tensor with a gradient; use its clone()")
    return builder.copy(x)


def _view(x: Value, *sizes: Any, **named: Any) -> Value:
    named.pop("name", None)
    sizes = (*sizes, *named.values())
    if not isinstance(sizes[0], (str, paddle.dtype)):
        return x.reshape(sizes[0] if isinstance(sizes[0], (list, tuple)) else sizes)
    if x.astype(sizes[0]) is not x:
        raise NotImplementedError("a view with another dtype cannot be compiled")
    return x


def _narrow(input: Value, dim: int, start: Any, length: Any) -> Value:
    if isinstance(start, _VALUE) or start < 0:
        start = start % numbers.shape_of(input)[dim]
    return paddle.slice(input, [dim], [start], [start + length])


def _grad(*args: Any, **kwargs: Any) -> Any:
    """Paddle's tracer always differentiates through the result, as `create_graph` does."""
    given = inspect.signature(_GRAD).bind(*args, **kwargs).arguments
    creates_graph = given.pop("create_graph", False)
    given.pop("retain_graph", None)
    gradients = _GRAD(**given)
    return gradients if creates_graph else [_constant(each) for each in gradients]


def _of_a_fixed_axis(split: Callable[..., Any], /, x: Value, axis: int, *count: int) -> Any:
    """Paddle aborts the process otherwise."""
    if (count[0] if count else x.shape[axis]) == FREE:
        raise NotImplementedError("it makes a list as long as a free axis; loop with `for`")
    return split(x, axis, *count)


def _aligning_a_row(
    move: Callable[..., Any], /, x: Value, indices: Any, *args: Any, **kwargs: Any
) -> Any:
    """For `x[..., index] = row` Paddle moves the indexed axes to the front, but not the row's."""
    moved, index, back, position, rank, row, *rest = move(x, indices, *args, **kwargs)
    if row is not None and row.ndim == 1 and position and indices[x.ndim - 1] is not None:
        row = row.unsqueeze(list(range(1, position + 1)))
    return moved, index, back, position, rank, row, *rest


def _constant(value: Any) -> Any:
    return value.detach() if isinstance(value, _VALUE) and not value.stop_gradient else value


def _item(x: Value, *index: Any) -> numbers.Number:
    element = x.flatten()[index[0]] if len(index) == 1 else x[index] if index else x
    return numbers.as_kind(element, numbers.kind_of(x))


def _to_tensor(data: Any, dtype: Any = None, stop_gradient: bool = True) -> Value:
    """Paddle's own returns a traced value itself, and cuts off the gradient of its other uses."""
    data = calls.traced(data)
    if not any(map(numbers.is_traced, paddle.utils.flatten(data))):
        if dtype is not None and not has_type(data, np.ndarray):
            data = np.array(data)  # Or it would pass through float32.
        if has_type(data, np.ndarray) and data.dtype in (np.uint8, np.int8):  # No op holds those.
            data, dtype = data.astype(np.int32), dtype or data.dtype.name
        return _TO_TENSOR(data, dtype, stop_gradient)
    if dtype is None and not any(map(numbers.is_tensor, leaves := paddle.utils.flatten(data))):
        kind = numbers.widest_kind(leaves)
        dtype = paddle.get_default_dtype() if kind is float else numbers.dtype_of(kind)
    if has_type(data, (list, tuple)):
        data = paddle.stack([_to_tensor(each, dtype) for each in data])
    result = builder.copy(_constant(data._clone())).astype(dtype or data.dtype)
    result.stop_gradient = stop_gradient
    return result


def _set_stop_gradient(x: Value, stops: bool) -> None:
    if user_frame() is None:
        _STOP_GRADIENT.fset(x, stops)
    else:
        _switch(x, stops)


def _set_requires_grad(x: Value, wanted: bool) -> None:
    _switch(x, not wanted)


def _is_trainable(x: Value) -> bool:
    return bool(_TRAINABLE.fget(x) if user_frame(2) is None else not x.stop_gradient)


def _set_trainable(x: Value, wanted: bool) -> None:
    if user_frame() is None:
        _TRAINABLE.fset(x, wanted)
    else:
        _switch(x, not wanted)


def _switch(x: Value, stops: bool) -> Value:
    """From here on. A value's own flag would also count for the uses that it already has."""
    log = journal.current()
    if not calls.is_tracing() or not is_float(x):
        _STOP_GRADIENT.fset(x, stops)
    elif log.state_of(x) is not None:
        log.switch_state(x, stops)
    elif stops != x.stop_gradient:
        new = x.detach()
        _STOP_GRADIENT.fset(new, stops)
        log.rebind(x, new, keeps_layout=True)
    return x


def _refusing_new_weights(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "placements" not in kwargs:  # With those, it stands for one that exists.
        raise Refusal.here(
            "the forward makes a parameter; make it in __init__, or call the model once before"
        )
    return original(*args, **kwargs)
