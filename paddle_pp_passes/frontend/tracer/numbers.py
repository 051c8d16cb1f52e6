"""Python numbers that only a run can tell: a free size, `item()`, and what follows from them."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer import calls, scalars
from paddle_pp_passes.frontend.tracer.callers import user_frame
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir.values import FREE, Value, dtype_name
from paddle_pp_passes.paddle_internals.private import TensorSize, _convert_into_value

_VALUE = paddle.pir.Value
_STATIC_SHAPE = _VALUE.shape
_DTYPES = {bool: "bool", int: "int64", float: "float64"}
DTYPES = tuple(_DTYPES.values())
"""From the narrowest to the widest."""
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
OPERATORS = (*ARITHMETIC, *_BITWISE, *COMPARISONS, "matmul")
_FUNCTIONS = {
    **{"add": paddle.add, "sub": paddle.subtract, "mul": paddle.multiply},
    **{"truediv": paddle.divide, "floordiv": paddle.floor_divide, "mod": paddle.remainder},
    **{"pow": paddle.pow, "and": paddle.bitwise_and, "or": paddle.bitwise_or},
    **{"xor": paddle.bitwise_xor, "eq": paddle.equal, "ne": paddle.not_equal},
    **{"lshift": paddle.bitwise_left_shift, "rshift": paddle.bitwise_right_shift},
    **{"lt": paddle.less_than, "le": paddle.less_equal},
    **{"gt": paddle.greater_than, "ge": paddle.greater_equal},
}
_EXACT_IN_FLOAT32 = 2**24


class Deferred:
    """A number that is traced only where that is needed, such as one that each step is fed."""

    value: Any
    """What it counts as when two traces are compared."""

    @abc.abstractmethod
    def traced(self) -> Number: ...

    @abc.abstractmethod
    def apply(self, function: Callable[..., Any], *args: Any) -> Any: ...


class Number(_VALUE):  # type: ignore[misc,valid-type]
    """A scalar of bool, int64 or float64, which computes as Python's numbers do."""

    __array_priority__ = 1000

    def python_type(self) -> type:
        return kind_of(self)

    def __hash__(self) -> int:
        if user_frame():
            calls.need_contents("this number", "it cannot be a key of a dict or of a set")
        return id(self)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<traced {kind_of(self).__name__} {self.hash():x}>"

    __str__ = __repr__

    def __deepcopy__(self, _: object) -> Number:
        return self

    def __neg__(self) -> Number:
        return _compute("mul", self, -1)

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Number:
        return Number(paddle.abs(tensor(self, max(kind_of(self), int, key=_rank))))

    def __invert__(self) -> Number:
        return _compute("sub", -1, self)

    def __floor__(self) -> Number:
        return _rounded(self, paddle.floor)

    def __ceil__(self) -> Number:
        return _rounded(self, paddle.ceil)

    def __trunc__(self) -> Number:
        return as_kind(self, int)

    def __round__(self, digits: int | None = None) -> Number:
        if digits is not None:
            return as_kind(round(self * 10.0**digits) / 10.0**digits, kind_of(self))
        nearest: Any = _rounded(
            _compute("add", self, 0.5), paddle.floor
        )  # A tie goes to the even one.
        return nearest - (nearest - self == 0.5) * (nearest % 2)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__" or options or not all(map(is_scalar, args)):
            return NotImplemented
        args = tuple(a.item() if has_type(a, np.generic) else a for a in args)
        name = function.__name__
        if name in _UFUNCS:
            return _UFUNCS[name](*args)
        return elementary(name, *args) if name in ELEMENTARY else NotImplemented


ELEMENTARY = frozenset(
    {"sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh"}
    | {"isnan", "isinf", "isfinite", "erf", "atan"}
)
"""Those that `math`, NumPy and Paddle have under one name."""


def elementary(name: str, number: Any) -> Number:
    return Number(getattr(paddle, name)(tensor(number, float)))


def is_traced(item: object) -> bool:
    return has_type(item, (_VALUE, paddle.Tensor))


def is_tensor(item: object) -> bool:
    """To the model."""
    return is_traced(item) and not has_type(item, Number)


def is_scalar(item: object) -> bool:
    return has_type(item, (Number, Deferred, int, float, np.integer, np.floating, np.bool_))


def kind_of(item: Any) -> type:
    """`bool`, `int` or `float`, for a number or a tensor."""
    item = item.traced() if has_type(item, Deferred) else item
    name = dtype_name(item.dtype) if is_traced(item) else np.asarray(item).dtype.name
    return bool if name == "bool" else int if "int" in name else float


def dtype_of(kind: type) -> str:
    return _DTYPES[kind]


def widest_kind(items: Iterable[Any]) -> type:
    return max(map(kind_of, items), key=_rank)


def _rank(kind: type) -> int:
    return list(_DTYPES).index(kind)


def tensor(number: Any, kind: type) -> Value:
    """A plain traced value for a number, in the dtype of `kind`."""
    number = number.traced() if has_type(number, Deferred) else number
    if is_traced(number):
        return _convert_into_value(number)._clone().astype(_DTYPES[kind])
    return scalars.exactly(kind(number), _DTYPES[kind])


def as_kind(item: Any, kind: type) -> Number:
    """`bool(item)`, `int(item)` or `float(item)`, for a number or a tensor of one element."""
    if has_type(item, Number) and kind_of(item) is kind:
        return item
    value = _convert_into_value(item)._clone()
    sizes = _STATIC_SHAPE.__get__(value)
    if any(size not in (1, FREE) for size in sizes):
        raise ValueError(f"a tensor of the shape {list(sizes)} is not one number")
    value = value if value.stop_gradient else value.detach()
    value = value.reshape([]) if sizes else value
    return Number(
        value != 0 if kind is bool and kind_of(value) is not bool else tensor(value, kind)
    )


def negated(truth: Number) -> Number:
    return Number(paddle.logical_not(truth._clone()))


def select(test: Any, one: Any, other: Any) -> Any:
    """`one if test else other`, of numbers that are all computed already."""
    if not is_traced(test):
        return one if test else other
    kind = widest_kind([one, other])
    wide = max(kind, int, key=_rank)
    chosen = paddle.where(tensor(test, bool), tensor(one, wide), tensor(other, wide))
    return as_kind(chosen, kind)


def beside(x: Value, number: Number) -> tuple[Value, Value]:
    """Both in the dtype that `x` and a Python number compute in."""
    if kind_of(x) is not float and (kind_of(x) is bool or kind_of(number) is float):
        x = x.astype("float32" if kind_of(number) is float else "int64")
    return x, number._clone().astype(x.dtype)


def _rounded(number: Number, function: Callable[[Value], Value]) -> Number:
    return as_kind(function(number._clone()) if kind_of(number) is float else number, int)


def _compute(name: str, left: Any, right: Any) -> Number:
    kind = widest_kind([left, right])
    is_negative_power = name == "pow" and not has_type(right, (Number, Deferred)) and right < 0
    if name == "truediv" or is_negative_power:
        kind = float
    elif name not in ("and", "or", "xor"):
        kind = max(kind, int, key=_rank)
    constant = next((each for each in (left, right) if type(each) is int), None)
    if (
        kind is int
        and name in ("add", "sub", "mul")
        and abs(constant or math.inf) < _EXACT_IN_FLOAT32
    ):
        # As Paddle's own operators do it, which the analyses of sizes know.
        sides = (each if each is constant else tensor(each, int) for each in (left, right))
        return Number(getattr(operator, name)(*sides))
    left, right = tensor(left, kind), tensor(right, kind)
    if name == "floordiv" and kind is float:
        return Number(paddle.round((left - paddle.remainder(left, right)) / right))
    return Number(_FUNCTIONS[name](left, right))


def with_tensor(name: str, x: Value, number: Number, *, reflected: bool) -> Value:
    """`x` and `number` in that order, unless `reflected`."""
    dtype = x.dtype
    is_half = dtype_name(dtype) in ("float16", "bfloat16")
    if is_half or (name == "truediv" and kind_of(x) is not float):
        x = x.astype("float32")
    operands = beside(x, number)
    result = getattr(operator, f"__{name}__")(*(reversed(operands) if reflected else operands))
    return result.astype(dtype) if is_half and name not in COMPARISONS else result


def _binary(name: str, *, reflected: bool) -> Callable[[Number, Any], Any]:
    def operate(own: Number, other: Any) -> Any:
        if is_tensor(other):
            return with_tensor(name, _convert_into_value(other), own, reflected=not reflected)
        if not is_scalar(other):
            return NotImplemented
        other = other.item() if has_type(other, np.generic) else other
        return _compute(name, *((other, own) if reflected else (own, other)))

    return operate


for _name in (*ARITHMETIC, *_BITWISE, *COMPARISONS):
    setattr(Number, f"__{_name}__", _binary(_name, reflected=False))
for _name in (*ARITHMETIC, *_BITWISE):
    setattr(Number, f"__r{_name}__", _binary(_name, reflected=True))

_UFUNCS: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"power": operator.pow, "absolute": abs, "negative": operator.neg},
    **{"less": operator.lt, "less_equal": operator.le, "equal": operator.eq},
    **{"greater": operator.gt, "greater_equal": operator.ge, "not_equal": operator.ne},
    "floor": lambda x: as_kind(math.floor(x), kind_of(x)),
    "ceil": lambda x: as_kind(math.ceil(x), kind_of(x)),
    "minimum": lambda a, b: select(b < a, b, a),
    "maximum": lambda a, b: select(b > a, b, a),
}


class FreeShape(list[Any]):
    """With a free size. Comparing it is one test, and not one for each size."""

    __hash__ = None

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, (list, tuple)) or len(other) != len(self):
            return False
        tests = [a == b for a, b in zip(self, other, strict=True) if a is not b]
        if any(not is_traced(each) and not each for each in tests):
            return False
        return functools.reduce(operator.and_, filter(is_traced, tests), True)

    def __ne__(self, other: object) -> Any:
        return negated(same) if is_traced(same := self == other) else not same

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return FreeShape(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


def shape_of(x: Any) -> Any:
    """As dynamic mode gives it, with a `Number` for each free size."""
    if not has_type(x, _VALUE):
        return x.shape
    if FREE not in (sizes := _STATIC_SHAPE.__get__(x)):
        return sizes
    found = paddle.shape(x)
    return FreeShape(
        Number(found[axis]) if size == FREE else size for axis, size in enumerate(sizes)
    )


def length(x: Any) -> Any:
    x = _convert_into_value(x)
    if x.is_dense_tensor_array_type():
        return as_kind(paddle.tensor.array_length(x), int)
    if not x.ndim:
        raise TypeError("a tensor with no axes has no length")
    return shape_of(x)[0]


class _Size(Number):
    """A tensor's `size`: its number of elements, and also a method that gives its shape."""

    sizes: FreeShape

    def __call__(self, dim: int | None = None) -> Any:
        return self.sizes if dim is None else self.sizes[dim]


def size_of(x: Value) -> Any:
    if not isinstance(sizes := shape_of(x), FreeShape):
        return TensorSize(sizes)
    size = _Size(paddle.numel(x))
    size.sizes = sizes
    return size
