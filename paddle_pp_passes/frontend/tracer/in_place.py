"""Paddle's in-place functions, each as its pure form and a write.

Under Paddle's own tracer most of them leave their tensor as it was, and the rest do not exist.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_pp_passes.frontend.tracer import journal
from paddle_pp_passes.frontend.tracer.numbers import shape_of
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.traits import definitions
from paddle_pp_passes.ir.values import Value, dtype_name, is_tensor
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import (
    _C_ops,
    _convert_into_value,
    _global_inplace_map,
    _setitem_static,
    core,
    inplace_utils,
)

Function = Callable[..., Any]
_INITIALIZE = paddle.nn.initializer.Initializer.__call__


def _filled(x: Value, value: float) -> Value:
    return _C_ops.fill(x, value)


def _uniform(x: Value, min: float = 0, max: float = 1, seed: int = 0, name: None = None) -> Value:
    return _filled(x, 0) + paddle.uniform(shape_of(x), x.dtype, min, max, seed)


def _normal(x: Value, mean: float = 0, std: float = 1, name: None = None) -> Value:
    return _filled(x, mean) + paddle.randn(shape_of(x), x.dtype) * std


def _exponential(x: Value, lam: float = 1, name: None = None) -> Value:
    return -paddle.log1p(-_uniform(x)) / lam


def _geometric(x: Value, probs: Any, name: None = None) -> Value:
    tiny = float(np.finfo(dtype_name(x.dtype)).tiny)
    return _uniform(x, tiny).log() / paddle.log1p(-probs * paddle.ones_like(x))


def _diagonal(
    x: Value, value: float, offset: int = 0, wrap: bool = False, name: None = None
) -> Value:
    return _C_ops.fill_diagonal(x, value, offset, wrap or len(x.shape) != 2)


def _copy(x: Value, source: Any, blocking: bool = True) -> Value:
    source = _convert_into_value(source)
    return paddle.assign(source).astype(x.dtype)


# Those that have no namesake without the underscore, or one that means something else.
_PURE_FORMS: dict[str, Function] = {
    "fill_": _filled,
    "zero_": lambda x: _filled(x, 0),
    "fill_diagonal_": _diagonal,
    "fill_diagonal_tensor_": paddle.Tensor.fill_diagonal_tensor,
    "uniform_": _uniform,
    "normal_": _normal,
    "log_normal_": lambda x, mean=1.0, std=2.0, name=None: _normal(x, mean, std).exp(),
    "bernoulli_": lambda x, p=0.5, name=None: _filled(x, 0) + (_uniform(x) < p).astype(x.dtype),
    "exponential_": _exponential,
    "geometric_": _geometric,
    "cauchy_": lambda x, loc=0, scale=1, name=None: (
        paddle.tan((_normal(x) - 0.5) * math.pi) * scale + loc
    ),
    "copy_": _copy,
    "set_value": _copy,
}
_INITIALIZERS: dict[str, Function] = {
    "zeros_": lambda tensor: _filled(tensor, 0),
    "ones_": lambda tensor: _filled(tensor, 1),
    "constant_": lambda tensor, val: _filled(tensor, val),
    "uniform_": lambda tensor, a=0.0, b=1.0: _uniform(tensor, a, b),
    "normal_": lambda tensor, mean=0.0, std=1.0: _normal(tensor, mean, std),
}
_UNSEEN_BY_AUTOGRAD = frozenset({"copy_", "set_value"})
_NEW_VIEW = frozenset({"reshape_", "flatten_", "squeeze_", "unsqueeze_", "transpose_", "t_"})
_REFUSED = frozenset({"apply_", "random_", "reconstruct_from_", "resize_", "set_"})
# These only call others that are replaced, or set a flag.
_KEPT = frozenset({"embedding_renorm_", "requires_grad_"})


def patches() -> Iterator[Patch]:
    yield from _function_patches()
    yield from _op_patches()
    yield paddle.nn.initializer.Initializer, "__call__", _initialize
    yield paddle.pir.Value, "__setitem__", _set_item
    yield paddle.pir.Value, "data", property(paddle.pir.Value.detach, _set_data)
    yield _C_ops, "set_value_", _set_constant
    yield _C_ops, "set_value_with_tensor_", _C_ops.set_value_with_tensor
    yield _C_ops, "assign_out_", _assign
    yield _global_inplace_map, "add", lambda *_: None
    # Paddle calls this just before it drops a write.
    yield inplace_utils, "check_view_value", _refuse_unreachable


@functools.cache
def _function_patches() -> list[Patch]:
    found: list[Patch] = []
    for owner in (paddle.Tensor, paddle, paddle.tensor, F):
        extra = ["set_value"] if owner is paddle.Tensor else []
        for name in (*_in_place_names(owner), *extra):
            function = getattr(owner, name)
            replacement = _replacement(name, function, _pure_form(owner, name))
            found.append((paddle.pir.Value if owner is paddle.Tensor else owner, name, replacement))
            home = sys.modules.get(getattr(function, "__module__", ""))
            if getattr(home, name, None) is function:
                found.append((home, name, replacement))
    for name in _in_place_names(paddle.nn.init):
        function, pure = getattr(paddle.nn.init, name), _INITIALIZERS.get(name)
        found.append((paddle.nn.init, name, _replacement(name, function, pure, data_only=True)))
    return found


@functools.cache
def _op_patches() -> list[Patch]:
    """Layers such as `Silu(inplace=True)` call these. Their grad ops would read the new data."""
    defined = set(definitions.defined_names())
    return [
        (_C_ops, name, _replacement(name, getattr(_C_ops, name), getattr(_C_ops, name[:-1])))
        for name in _in_place_names(_C_ops)
        if f"{name[:-1]}_grad" in defined
        and name in defined
        and hasattr(_C_ops, name[:-1])
        # One with more results, such as batch norm, updates a state and not its input.
        and len(set(definitions.signature(name).results) - {"mask", "xshape"}) == 1
    ]


def _initialize(initializer: Any, target: Any, block: Any = None) -> Any:
    if isinstance(target, paddle.pir.Value):
        raise NotImplementedError(
            "an initializer cannot be compiled; use a method such as fill_ or uniform_"
        )
    return _INITIALIZE(initializer, target, block)


def _in_place_names(owner: object) -> list[str]:
    names = [n for n in dir(owner) if n.endswith("_") and n[0] != "_" and n not in _KEPT]
    return [name for name in names if callable(getattr(owner, name))]


def _pure_form(owner: object, name: str) -> Function | None:
    if name in _REFUSED:
        return None
    namesakes = paddle.pir.Value if owner is paddle.Tensor else owner
    return _PURE_FORMS.get(name) or getattr(namesakes, name[:-1], None)


def _replacement(
    name: str, original: Function, pure: Function | None, *, data_only: bool = False
) -> Function:
    data_only = data_only or name in _UNSEEN_BY_AUTOGRAD

    def in_place(*args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        if pure is None:
            raise NotImplementedError(f"{name} cannot be compiled; compute a new tensor instead")
        position = int(name == "where_")
        keyword = next((kwargs[key] for key in ("x", "input", "tensor") if key in kwargs), None)
        target = _convert_into_value(args[position] if len(args) > position else keyword)
        new, log = pure(*args, **kwargs), journal.current()
        if name in _NEW_VIEW or name == "detach_":
            return log.rebind(target, new, keeps_layout=name == "detach_")
        if new.dtype != target.dtype and (name == "cast_" or new.dtype == paddle.bool):
            if name != "cast_" and not target.stop_gradient:
                raise NotImplementedError(
                    f"dynamic mode would pass a gradient through the booleans of {name}; "
                    "use the form that is not in place"
                )
            return log.rebind(target, new, keeps_layout=False)
        return log.write(target, _fresh(new, target), data_only=data_only or _has_no_rule(new))

    return in_place


def _has_no_rule(new: Value) -> bool:
    """Dynamic mode leaves a tensor's history as it was, if the op has no gradient."""
    producer = new.get_defining_op()
    return bool(new.stop_gradient) or (producer is not None and core.is_forward_only(producer))


def _fresh(new: Value, target: Value) -> Value:
    """`new`, with the type of `target`, as a value that no other tensor has."""
    if new.dtype != target.dtype:
        new = new.astype(target.dtype)
    elif new.is_same(target) or not _was_just_made(new):
        new = builder.copy(new)
    if len(new.shape) == len(target.shape):
        new.set_type(target.type())
    return new


def _was_just_made(value: Value) -> bool:
    producer = value.get_defining_op()
    last = paddle.pir.get_current_insertion_point().block()
    return producer is not None and not last.empty() and producer.id() == last.back().id()


def _set_item(x: Value, indices: Any, values: Any) -> None:
    new = _setitem_static(x, indices, _convert_into_value(values))
    if is_tensor(x):
        journal.current().write(x, _fresh(new, x))


def _set_constant(x: Value, *arguments: Any) -> Value:
    """Paddle's op for a constant lets the gradient through the entries that it overwrites."""
    *where, shape, values = arguments
    if len(values) == 1:
        constant = paddle.full(shape, values[0], x.dtype)
    else:
        constant = paddle.assign(np.reshape(values, shape)).astype(x.dtype)
    return _C_ops.set_value_with_tensor(x, constant, *where)


def _assign(source: Value, target: Value) -> Value:
    return journal.current().write(_convert_into_value(target), builder.copy(source))


def _set_data(x: Value, source: Value) -> None:
    journal.current().write(x, _copy(x, source), data_only=True)


def _refuse_unreachable(_: Value) -> bool:
    raise NotImplementedError(
        "the tracer cannot see this in-place call; write it as a method, or through its module"
    )
