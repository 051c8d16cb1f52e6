"""To the model's code, traced values and dynamic mode's tensors are of one kind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer import calls, journal
from paddle_pp_passes.frontend.tracer.callers import user_frame
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import _convert_into_value

_VALUE, _TENSOR = paddle.pir.Value, paddle.Tensor
_RAW = object.__getattribute__
# Fixed facts about the tensor, and what Paddle keeps on a parameter.
_OF_THE_OBJECT = frozenset(
    {
        *("__class__", "__dict__", "name", "shape", "dtype", "ndim", "size", "place"),
        *("optimize_attr", "regularizer", "need_clip", "is_distributed"),
    }
)
_NOT_FORWARDED = frozenset(
    {
        *("__init__", "__new__", "__getattribute__", "__setattr__", "__delattr__", "__hash__"),
        *("__repr__", "__str__", "__format__", "__class__", "__dict__", "__reduce_ex__"),
    }
)
_OPERATORS = [
    name
    for name in vars(_TENSOR)
    if name.startswith("__") and name not in _NOT_FORWARDED and callable(vars(_TENSOR)[name])
    if hasattr(_VALUE, name) or name in ("__index__", "__array__")
]


def patches() -> Iterator[Patch]:
    yield _VALUE, "__getattribute__", _value_attribute
    yield _VALUE, "__getattr__", _missing_attribute
    yield _TENSOR, "__getattribute__", _tensor_attribute
    yield _TENSOR, "__setattr__", _set_tensor_attribute
    for name in _OPERATORS:
        yield _TENSOR, name, _forwarding(name, getattr(_TENSOR, name))
    for name in ("parameters", "buffers"):
        yield paddle.nn.Layer, name, _listing(getattr(paddle.nn.Layer, name), list)
        yield paddle.nn.Layer, f"named_{name}", _listing(getattr(paddle.nn.Layer, f"named_{name}"))
    yield paddle.nn.ParameterList, "__iter__", lambda items: (items[i] for i in range(len(items)))


def _value_attribute(value: Any, name: str) -> Any:
    """`isinstance` asks for `__class__` if the real type does not fit."""
    if name == "__class__":
        return type(value) if user_frame() is None else dynamic_type(value)
    return _RAW(value, name)


def _missing_attribute(value: Any, name: str) -> Any:
    """`hasattr` must not take a gap in the tracer for an answer."""
    if user_frame() and calls.is_tracing():
        if name[0] != "_" and hasattr(_TENSOR, name):
            raise NotImplementedError(f"a tensor's {name} cannot be compiled")
        if (tensor := journal.current().tensor_of(value)) is not None:
            return _RAW(tensor, name)
    raise AttributeError(f"a tensor has no attribute {name!r}")


def dynamic_type(value: Any) -> type:
    if own := getattr(type(value), "python_type", None):
        return own(value)
    tensor = journal.current().tensor_of(value) if calls.is_tracing() else None
    return _TENSOR if tensor is None else type(tensor)


def _tensor_attribute(tensor: Any, name: str) -> Any:
    is_public = name[0] != "_" and name not in _OF_THE_OBJECT and hasattr(type(tensor), name)
    if is_public and user_frame() and calls.is_tracing():
        if not hasattr(_VALUE, name):
            raise NotImplementedError(f"a tensor's {name} cannot be compiled")
        return getattr(_convert_into_value(tensor), name)
    return _RAW(tensor, name)


def _set_tensor_attribute(tensor: Any, name: str, item: Any) -> None:
    if hasattr(_VALUE, name) and name not in _OF_THE_OBJECT and user_frame() and calls.is_tracing():
        setattr(_convert_into_value(tensor), name, item)
    else:
        object.__setattr__(tensor, name, item)


def _forwarding(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def operate(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not calls.is_tracing():
            return original(tensor, *args, **kwargs)
        return getattr(_convert_into_value(tensor), name)(*map(calls.traced, args), **kwargs)

    return operate


def _listing(original: Callable[..., Any], kind: Any = iter) -> Callable[..., Any]:
    @functools.wraps(original)
    def listed(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        return kind(map(calls.traced, found)) if user_frame() and calls.is_tracing() else found

    return listed
