"""One Python value that stands for two: those of a test's arms, or of a loop's turns."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer import numbers
from paddle_pp_passes.frontend.tracer.numbers import Number
from paddle_pp_passes.frontend.tracer.state import heap
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import FREE, TensorType, Value, type_of
from paddle_pp_passes.paddle_internals.private import _convert_into_value, pir

ANY: Any = type("Any", (), {"__repr__": lambda _: "no value"})()
"""On a path that never reads it."""
_DEEPEST = 16


class Unmergeable(Exception):
    """Its text says what the two values are."""


class Merger:
    def __init__(self, join: Callable[[Any, Any], Any], *, shares: bool = True) -> None:
        """`join` gets each pair of tensors or numbers, of which one may be `ANY`.

        If it `shares`, the same pair gives the same object, so that two names for one stay so.
        """
        self._join, self._shares = join, shares
        self._made: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        self.copied: list[tuple[Any, Any, Any]] = []
        """Each pair of mutable objects, and the copy that stands for both."""

    def merge(self, one: Any, other: Any, *, depth: int = 0) -> Any:
        one, other = (_traced(each) for each in (one, other))
        if heap.is_same(one, other):
            return one
        if (key := (id(one), id(other))) not in self._made or not self._shares:
            self._made[key] = one, other, self._merged(one, other, depth)
        return self._made[key][2]

    def _merged(self, one: Any, other: Any, depth: int) -> Any:
        given = [each for each in (one, other) if each is not ANY]
        if all(numbers.is_traced(each) or numbers.is_scalar(each) for each in given):
            return self._join(one, other)
        if len(given) == 1 and not any(map(numbers.is_traced, heap.reachable(given))):
            return given[0]
        first = given[0]
        is_structure = has_type(first, (tuple, list, dict)) or heap.is_record(first)
        if not is_structure or type(first) is not type(given[-1]) or depth > _DEEPEST:
            if len(given) == 1:
                return first
            raise Unmergeable(f"{_describe(one)} or {_describe(other)}")
        if has_type(first, tuple):
            items = self._items(one, other, depth).values()
            return getattr(type(first), "_make", type(first))(items)
        new = copy.copy(first)
        parts = (heap.holders_of(each) if each is not ANY else [ANY] * 2 for each in (one, other))
        for holder, a, b in zip(heap.holders_of(new), *parts, strict=False):
            for key, item in self._items(a, b, depth).items():
                heap.put(holder, key, item)
        self.copied.append((one, other, new))
        return new

    def _items(self, one: Any, other: Any, depth: int) -> heap.Items:
        sides = [None if each is ANY else heap.items_of(each) for each in (one, other)]
        keys = [list(each) for each in sides if each is not None]
        if keys[0] != keys[-1]:
            raise Unmergeable(f"a {type(one).__name__} with the items {keys[0]} or {keys[1]}")
        return {
            key: self.merge(
                *(ANY if each is None else each[key] for each in sides), depth=depth + 1
            )
            for key in keys[0]
        }


def _traced(item: Any) -> Any:
    return _convert_into_value(item) if has_type(item, paddle.Tensor) else item


def _describe(item: Any) -> str:
    if numbers.is_tensor(item):
        return f"a tensor of {type_of(item)}"
    if numbers.is_scalar(item):
        return f"a Python {numbers.kind_of(item).__name__}"
    return f"{item!r:.40}" if has_type(item, heap.ATOMS) else f"one {type(item).__name__}"


class RegionResult:
    """A result of a region, or a variable of a loop: a type that fits all that it may hold."""

    def __init__(self, *items: Any) -> None:
        self.is_number = not any(map(numbers.is_tensor, items))
        self.handle = Number() if self.is_number else pir.Value()
        self.has_gradient = False
        given = sorted((x for x in items if x is not ANY), key=numbers.is_tensor, reverse=True)
        self.type = _type(given[0])
        for item in given:
            self.widen(item)

    def widen(self, item: Any) -> bool:
        """Whether it had to change to hold `item` too."""
        before, own, new = (self.type, self.has_gradient), self.type, _type(item)
        if self.is_number:
            if numbers.is_tensor(item):
                raise Unmergeable(f"a Python number or {_describe(item)}")
            self.type = max(own, new, key=lambda each: numbers.DTYPES.index(each.dtype))
            return self.type != own
        if not numbers.is_tensor(item) and (own.is_float or not new.is_float):
            new = TensorType((1,) * len(own.shape), own.dtype)  # It broadcasts as the number does.
        if own.dtype != new.dtype or len(own.shape) != len(new.shape):
            raise Unmergeable(f"a tensor of {own} or {_describe(item)}")
        shape = tuple(a if a == b else FREE for a, b in zip(own.shape, new.shape, strict=True))
        self.type = TensorType(shape, own.dtype)
        self.has_gradient |= numbers.is_tensor(item) and own.is_float and not item.stop_gradient
        return (self.type, self.has_gradient) != before

    def fitted(self, item: Any) -> Value:
        """Insert what it takes for `item` to have exactly this type."""
        if numbers.is_tensor(item):
            if type_of(item) == self.type:
                return item._clone()
            value = builder.copy(item)
        elif item is ANY:
            value = paddle.zeros([max(size, 1) for size in self.type.shape], self.type.dtype)
        else:
            value = numbers.tensor(item, numbers.kind_of(item)).astype(self.type.dtype)
            value = value.reshape([1] * len(self.type.shape)) if self.type.shape else value
        if tuple(value.shape) != self.type.shape:
            builder.reshape_type(value, self.type.shape)
        return value

    def assign(self, value: Value) -> None:
        value.stop_gradient = not self.has_gradient
        self.handle.value_assign(value)


def _type(item: Any) -> TensorType:
    if numbers.is_tensor(item):
        if not item.is_dense_tensor_type():
            raise Unmergeable("a tensor that is not dense")
        return type_of(item)
    return TensorType((), numbers.dtype_of(numbers.kind_of(item)))
