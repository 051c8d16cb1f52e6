"""A traced value's operators, and what Python itself asks of one."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer import calls, free_sizes, numbers, scalars
from paddle_pp_passes.frontend.tracer.callers import is_paddles_maths, is_users, user_frame
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir.values import FREE, Value
from paddle_pp_passes.paddle_internals.patching import Around, Patch

_VALUE = paddle.pir.Value
_SHAPE, _SIZE, _GET_ITEM = _VALUE.shape, _VALUE.size, _VALUE.__getitem__
_CAST_THEIR_NUMBER = (
    "copysign",
    "eq",
    "equal",
    "floor_divide",
    "floor_mod",
    "mod",
    "pow",
    "remainder",
)
_TO_TEST = "use it in an `if`, a `while` or a conditional expression, or use paddle.where"
_TO_COMPUTE = "compute with Paddle's functions instead"


def patches() -> Iterator[Patch]:
    yield _VALUE, "shape", property(_shape, _SHAPE.fset)
    yield _VALUE, "size", property(_size)
    yield _VALUE, "__len__", _length
    yield _VALUE, "__getitem__", _get_item
    yield _VALUE, "__format__", lambda value, spec: f"<traced tensor {value.hash():x}>"
    yield _VALUE, "__array_ufunc__", None
    yield _VALUE, "__bool__", _needing_contents("the truth of this value", _TO_TEST)
    for name in (
        "__int__",
        "__float__",
        "__complex__",
        "__index__",
        "__array__",
        "numpy",
        "tolist",
    ):
        yield _VALUE, name, _needing_contents("this value", _TO_COMPUTE)
    for name in _CAST_THEIR_NUMBER:
        for owner in (each for each in (paddle, _VALUE) if name in vars(each)):
            yield owner, name, Around(_casting_its_number)
    for name in numbers.OPERATORS:
        for method, reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if method in vars(_VALUE):
                yield _VALUE, method, _binary(name, vars(_VALUE)[method], reflected=reflected)


def _shape(value: Value) -> Any:
    code = sys._getframe(2).f_code
    if is_users(code.co_filename):
        return numbers.shape_of(value)
    sizes = _SHAPE.__get__(value)
    if FREE not in sizes or not is_paddles_maths(code.co_filename) or not calls.is_tracing():
        return sizes
    if calls.current().is_converted(code):
        return numbers.shape_of(value)
    return free_sizes.shape_of(value, sizes)


def _size(value: Value) -> Any:
    return numbers.size_of(value) if user_frame(2) else _SIZE.__get__(value)


def _length(value: Value) -> int:
    if value.is_dense_tensor_array_type() or _SHAPE.__get__(value)[:1] == [FREE]:
        calls.need_contents("the length of this tensor", "use its shape[0]")
    return int(numbers.length(value))


def _get_item(value: Value, index: Any) -> Any:
    if type(index) is int and value.is_dense_tensor_type() and value.ndim:
        frame, length = sys._getframe(1), _SHAPE.__get__(value)[0]
        # Python iterates over a tensor by asking for one item after another.
        step = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if length == FREE and not step.startswith("BINARY_") and frame.f_code.co_name != "operate":
            calls.need_contents(
                "the number of its rows", "only a `for` statement can run over them"
            )
        if length != FREE and not -length <= index < length:
            raise IndexError(f"index {index} is out of range for {length} rows")
    return _GET_ITEM(value, calls.traced(free_sizes.in_index(index)))


def _needing_contents(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(value: Value, *_: object, **__: object) -> NoReturn:
        calls.need_contents(what, advice, is_number=has_type(value, numbers.Number))

    return refuse


def _casting_its_number(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It would take a traced number for a tensor, whose dtype counts too."""
    if len(args) > 1 and numbers.is_tensor(args[0]) and has_type(args[1], numbers.Number):
        x, y = args[:2]
        if numbers.kind_of(y) is float and numbers.kind_of(x) is not float:
            raise NotImplementedError("it joins integers and a traced float; cast the tensor")
        args = (x, numbers.beside(x, y)[1], *args[2:])
    return function(*args, **kwargs)


def _binary(name: str, original: Callable[[Value, Any], Any], *, reflected: bool) -> Any:
    @functools.wraps(original)
    def operate(value: Value, other: Any) -> Any:
        if has_type(other, numbers.Deferred):
            other = other.traced()
        if has_type(other, numbers.Number):
            return numbers.with_tensor(name, value, other, reflected=reflected)
        if has_type(other, np.ndarray):
            other = paddle.to_tensor(other)
        if has_type(other, np.integer):
            other = int(other)
        if type(other) is bool and value.dtype == paddle.bool:
            other = paddle.full([], other, "bool")
        elif type(other) is int and name != "truediv" and abs(other) > 2**53:
            # Paddle's own would make a float of it.
            other = scalars.exactly(other, "int64" if value.dtype == paddle.bool else value.dtype)
        return original(value, calls.traced(other))

    return operate
