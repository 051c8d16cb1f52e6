"""A free size as Paddle's own Python code sees it: -1 to a test for that, and else the size.

Some of Paddle's functions look out for the -1, and others compute with it or pass it on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer import calls, numbers
from paddle_pp_passes.frontend.tracer.callers import asking_frame, is_users
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir.sizes import Sizes
from paddle_pp_passes.ir.values import FREE, Value, value_id
from paddle_pp_passes.paddle_internals.patching import Around, Patch
from paddle_pp_passes.paddle_internals.private import _C_ops, core

_CLONE = paddle.pir.Value._clone
_DEEPEST = 8
# Their tests on sizes only check an argument or choose among equal ways, and allow for the -1.
# Any other function's test becomes one that each step makes.
_TEST_SAFELY = frozenset(
    {
        *("cdist", "chunk", "split", "unstack", "where", "where_"),
        *("take_along_axis", "put_along_axis", "addmm", "baddbmm", "_interpolate_wrapper"),
        *("paddle.base.variable_index", "paddle.nn.layer.rnn"),
        *("paddle.nn.functional.sdpa", "paddle.nn.functional.flash_attention"),
    }
)


def patches() -> Iterator[Patch]:
    yield core, "broadcast_shape", Around(_broadcast_shape)
    yield _C_ops, "crop", Around(_to_the_end)
    yield paddle.tensor.manipulation, "max", _to_broadcast_to


class FreeSize(numbers.Deferred):
    """It makes no op until it is used. It is no real `int`, which C would read unnoticed."""

    __class__ = int  # type: ignore[assignment]
    __array_priority__ = 1000
    value = FREE

    def __init__(self, trace: Callable[[], Any], axis: tuple[Value, int] | None = None) -> None:
        """With no `axis` it follows from other sizes, and nobody expects it to be -1."""
        self._trace, self.axis = trace, axis

    def traced(self) -> numbers.Number:
        return self._trace()

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*_traced(args))

    def __mul__(self, other: Any) -> Any:
        if has_type(other, (int, FreeSize)) and (has_type(other, FreeSize) or other >= 0):
            # Most products are only compared with 0.
            return other and FreeSize(lambda: self.traced() * _traced(other))
        return self.traced() * other

    __rmul__ = __mul__

    def __neg__(self) -> numbers.Number:
        return -self.traced()

    def __abs__(self) -> FreeSize:
        return self

    def __bool__(self) -> bool:
        return True

    def __index__(self) -> NoReturn:
        calls.need_contents("this size", "compute with Paddle's functions instead", is_number=True)

    __int__ = __float__ = __index__

    def __hash__(self) -> int:
        return hash(FREE)

    def __repr__(self) -> str:
        return str(FREE)

    def __deepcopy__(self, _: object) -> FreeSize:
        return self


_HOLDERS = (FreeSize, list, tuple)


def _arithmetic(name: str) -> Callable[[FreeSize, Any], Any]:
    return lambda size, other: getattr(size.traced(), name)(_traced(other))


def _comparison(test: Callable[[Any, Any], Any]) -> Callable[[FreeSize, Any], Any]:
    def compare(size: FreeSize, other: Any) -> Any:
        is_free = has_type(other, FreeSize)
        if not (is_free or numbers.is_scalar(other) or numbers.is_traced(other)):
            return NotImplemented
        if is_free or has_type(other, (int, np.integer)):
            asker = asking_frame()
            names = asker.f_code.co_name, asker.f_globals.get("__name__")
            if not calls.is_tracing():
                return test(FREE, FREE if is_free else other)
            if is_users(asker.f_code.co_filename):
                pass
            elif is_free:
                # Where Paddle skips a broadcast for that, the kernel checks the sizes.
                if test in (operator.eq, operator.ne) or not _TEST_SAFELY.isdisjoint(names):
                    return test(FREE, FREE)
            elif size.axis and (_asks_if_free(test, other) or not _TEST_SAFELY.isdisjoint(names)):
                return test(FREE, other)
            elif other < 1 or (other == 1 and test in (operator.lt, operator.ge)):
                return test(1, other)  # Paddle's ways for empty tensors are only short cuts.
        return test(size.traced(), _traced(other))

    return compare


def _asks_if_free(test: Callable[[Any, Any], Any], bound: int) -> bool:
    return bound < 0 or (bound == 0 and test in (operator.lt, operator.ge))


for _name in {*numbers.ARITHMETIC, "divmod"} - {"mul"}:
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(FreeSize, _method, _arithmetic(_method))
for _name in numbers.COMPARISONS:
    setattr(FreeSize, f"__{_name}__", _comparison(getattr(operator, _name)))


def shape_of(x: Value, sizes: Sequence[int]) -> numbers.FreeShape:
    """`sizes` are those of its type."""
    calls.current().on_operation = _trace_arguments
    x = _CLONE(x)  # A write may rebind it.
    shape = numbers.FreeShape(sizes)
    for axis, size in enumerate(sizes):  # Each turn of a generator would call the trace hook.
        if size == FREE:
            shape[axis] = FreeSize(functools.partial(_size_at, x, axis), (x, axis))
    return shape


def _size_at(x: Value, axis: int) -> numbers.Number:
    return numbers.Number(paddle.shape(x)[axis])


def _traced(item: Any) -> Any:
    if not _holds_one(item):
        return item
    if has_type(item, FreeSize):
        return item.traced()
    if type(item) is slice:
        return slice(*map(_traced, (item.start, item.stop, item.step)))
    return (tuple if has_type(item, tuple) else list)(map(_traced, item))


def _holds_one(item: Any) -> bool:
    if (kind := type(item)) is slice:
        return any(map(_holds_one, (item.start, item.stop, item.step)))
    return kind is FreeSize or (issubclass(kind, (list, tuple)) and any(map(_holds_one, item)))


def in_index(index: Any) -> Any:
    return _traced(index) if calls.is_tracing() and calls.current().on_operation else index


def _trace_arguments(frame: FrameType) -> None:
    """One of Paddle's operations gets the sizes as it would from the user."""
    arguments, code = frame.f_locals, frame.f_code
    for name, item in list(arguments.items()):
        if issubclass(type(item), _HOLDERS) and _holds_one(item) and name not in code.co_freevars:
            if name == "shape" and code.co_name in _IMPLIED:
                item = _IMPLIED[code.co_name](arguments["x"], item)
            arguments[name] = _traced(item)


def _implied_by_reshape(x: Value, shape: Sequence[Any]) -> Sequence[Any]:
    """-1 means the same there and costs no op, as long as it is the only one."""
    is_rest = [isinstance(size, int) and (has_type(size, FreeSize) or size < 0) for size in shape]
    if sum(is_rest) > 1:
        return shape
    return [FREE if rest else size for size, rest in zip(shape, is_rest, strict=True)]


def _implied_by_expand(x: Value, shape: Sequence[Any]) -> Sequence[Any]:
    """-1 keeps an axis as it is."""
    return [
        FREE if axis >= 0 and _is_size_of(size, x, axis) else size
        for axis, size in enumerate(shape, x.ndim - len(shape))
    ]


_IMPLIED = {
    "reshape": _implied_by_reshape,
    **dict.fromkeys(("expand", "broadcast_to"), _implied_by_expand),
}


def _is_size_of(size: Any, x: Any, axis: int) -> bool:
    """As far as the last ops tell."""
    if not has_type(size, FreeSize) or not size.axis or not has_type(x, paddle.pir.Value):
        return False
    source, own_axis = size.axis
    if (value_id(source), own_axis) == (value_id(x), axis):
        return True
    sizes = Sizes()
    for each in (source, x):
        sizes.follow(each, _DEEPEST)
    return bool(sizes(source)[own_axis] == sizes(x)[axis])


def _broadcast_shape(original: Callable[..., Any], /, *shapes: Sequence[Any]) -> Any:
    unknown = (FreeSize, numbers.Number)
    found = original(*([FREE if has_type(n, unknown) else n for n in each] for each in shapes))
    for axis in range(-len(found), 0):
        sizes = [each[axis] for each in shapes if -axis <= len(each)]
        free = [size for size in sizes if has_type(size, unknown)]
        if free and all(has_type(size, unknown) or size == 1 for size in sizes):
            found[axis] = functools.reduce(_broadcast, free)
    return found


def _broadcast(one: Any, other: Any) -> Any:
    def trace() -> Any:
        first = _traced(one)
        return numbers.select(first == 1, _traced(other), first)

    if not has_type(one, FreeSize) or not has_type(other, FreeSize):
        return trace()
    return one if other.axis and _is_size_of(one, *other.axis) else FreeSize(trace)


def _to_the_end(crop: Callable[..., Value], /, x: Value, shape: Any, offsets: Any) -> Value:
    if _holds_one(shape):
        shape = [FREE if has_type(size, FreeSize) else size for size in shape]
    return crop(x, shape, offsets)


def _to_broadcast_to(*sizes: Any, **options: Any) -> Any:
    """`take_along_axis` finds that with `max`. Of two free sizes, its index gets the tensor's."""
    free = [size for size in sizes if has_type(size, FreeSize)]
    if not free:
        return max(*sizes, **options)
    return next((size for size in sizes if type(size) is int and size != 1), free[0])
