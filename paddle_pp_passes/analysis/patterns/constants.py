"""What a tensor holds that the model builds from constants and sizes, such as a causal mask.

Its sizes may be large or free, so it is evaluated on one element from each side of the diagonal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paddle_pp_passes.analysis.patterns.matching import integers
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.values import Operation, Value, ValueId, dtype_name, is_tensor, value_id

_DEEPEST = 40
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "greater_than": np.greater,
    "greater_equal": np.greater_equal,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "where")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "sqrt", "log", "reciprocal")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_not")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "masked_fill": lambda x, mask, fill: np.where(mask, fill, x),
}
_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")}
_KEEP_ELEMENTS = ("unsqueeze", "squeeze", "reshape", "expand", "assign", "share_data_")


class Triangle(NamedTuple):
    """Over the last two axes."""

    lower: float
    """On and below the diagonal."""
    upper: float


class Counting(NamedTuple):
    """0, 1, 2 and so on along one axis."""

    axis: int
    """Counted from the end."""


Contents = Triangle | Counting | None


class Constants:
    """Answers for the values of one program, until an op is erased."""

    def __init__(self) -> None:
        self._known: dict[ValueId, Contents] = {}

    def triangle(self, value: Value) -> Triangle | None:
        contents = self.contents(value)
        return contents if isinstance(contents, Triangle) else None

    def number(self, value: Value) -> float | None:
        """What all of `value`'s elements are."""
        found = self.triangle(value)
        return found.lower if found and found.lower == found.upper else None

    def affine(self, op: Operation) -> tuple[Value, float, float] | None:
        """The operand, factor and offset of an op that multiplies by or adds a number."""
        name = ops.short_name(op)
        if name == "scale":
            factor, attributes = self.number(op.operand_source(1)), op.attrs()
            if factor is None:
                return None
            offset = attributes["bias"] * (1 if attributes["bias_after_scale"] else factor)
            return op.operand_source(0), factor, offset
        if name not in ("add", "multiply", "divide"):
            return None
        first, second = op.operands_source()
        for x, other in [(first, second), (second, first)][: 1 if name == "divide" else 2]:
            is_scalar = other.ndim <= x.ndim and set(other.shape) <= {1}
            if is_scalar and (number := self.number(other)):
                factor = {"add": 1, "multiply": number, "divide": 1 / number}[name]
                return x, factor, number if name == "add" else 0
        return None

    def scaling(self, value: Value) -> tuple[Value, float] | None:
        """The value and the number whose product `value` is."""
        op = value.get_defining_op()
        found = None if op is None else self.affine(op)
        return (found[0], found[1]) if found and not found[2] else None

    def contents(self, value: Value, depth: int = 0) -> Contents:
        op, key = value.get_defining_op(), value_id(value)
        if op is None or depth > _DEEPEST or not is_tensor(value):
            return None
        if key not in self._known:
            with np.errstate(all="ignore"):
                found = self._evaluate(op, value, depth + 1)
            is_uneven = isinstance(found, Triangle) and found.lower != found.upper
            # An axis of one element is repeated when it is broadcast.
            is_lost = is_uneven and (value.ndim < 2 or 1 in value.shape[-2:])
            self._known[key] = None if is_lost or ops.is_overwritten(value) else found
        return self._known[key]

    def _evaluate(self, op: Operation, result: Value, depth: int) -> Contents:
        name, dtype = ops.short_name(op), dtype_name(result.dtype)
        if name == "full":
            return _in_dtype(dtype, *[op.attrs()["value"]] * 2)
        if name in ("assign_value", "assign_value_"):
            values = set(op.attrs()["values"])
            return _in_dtype(dtype, *[*values] * 2) if len(values) == 1 else None
        if name in ("full_like", "full_with_tensor"):
            fill = self.contents(op.operand_source(op.get_input_names().index("value")), depth)
            return _in_dtype(dtype, *fill) if isinstance(fill, Triangle) else None
        if name == "arange":
            start, _, step = map(self.number, op.operands_source())
            return Counting(-1) if (start, step) == (0, 1) and "int" in dtype else None
        if name in (*_KEEP_ELEMENTS, "slice"):
            return _rearranged(self.contents(op.operand_source(0), depth), op)
        name = _BITWISE.get(name, name) if dtype == "bool" else name
        if name not in (*_FUNCTIONS, "cast", "scale", "triu", "tril"):
            return None
        operands = []
        for value in op.operands_source():
            if (contents := self.contents(value, depth)) is None:
                return None
            operands.append(contents)
        if name == "cast" and isinstance(operands[0], Counting):
            return operands[0] if dtype in ("int32", "int64") else None
        if all(isinstance(each, Triangle) for each in operands):
            found = _apply(op, name, [np.array(each, np.float64) for each in operands])
            return None if found is None else _in_dtype(dtype, *found)
        return _compare_positions(name, operands)


def _in_dtype(dtype: str, lower: float, upper: float) -> Triangle | None:
    if "float" in dtype:
        return Triangle(float(lower), float(upper))
    if dtype == "bool":
        return Triangle(float(bool(lower)), float(bool(upper)))
    return Triangle(float(np.trunc(lower)), float(np.trunc(upper))) if "int" in dtype else None


def _apply(op: Operation, name: str, operands: list[np.ndarray]) -> Any:
    x, attributes = operands[0], op.attrs()
    if name == "triu":
        return (0, x[1]) if attributes["diagonal"] == 1 else None
    if name == "tril" and 0 < op.result(0).shape[-2] <= -attributes["diagonal"]:
        return 0, 0  # A window that is as long as the sequence.
    if name == "tril":
        return (x[0], 0) if attributes["diagonal"] == 0 else None
    if name == "scale":
        bias = attributes["bias"]
        return (
            x * operands[1] + bias if attributes["bias_after_scale"] else (x + bias) * operands[1]
        )
    return x if name == "cast" else _FUNCTIONS[name](*operands)


def _compare_positions(name: str, operands: list[Triangle | Counting]) -> Triangle | None:
    # An element on the diagonal, one below it and one above it.
    samples: dict[object, list[int]] = {Counting(-2): [1, 1, 0], Counting(-1): [1, 0, 1]}
    if name not in _COMPARISONS or set(operands) != set(samples):
        return None
    on, below, above = _COMPARISONS[name](*(samples[each] for each in operands))
    return Triangle(float(on), float(above)) if on == below else None


def _rearranged(contents: Contents, op: Operation) -> Contents:
    before, after, name = op.operand_source(0).shape, op.result(0).shape, ops.short_name(op)
    if contents is None or (isinstance(contents, Triangle) and contents.lower == contents.upper):
        return contents
    if name == "slice":  # The top left corner has the same diagonal.
        from_start = set(integers(op.operand_source(1))) == {0} and len(before) == len(after)
        return contents if from_start else None
    if name == "expand":
        return contents
    if isinstance(contents, Triangle):
        return contents if before[-2:] == after[-2:] else None
    long = [[axis - len(s) for axis, size in enumerate(s) if size != 1] for s in (before, after)]
    return Counting(long[1][0]) if len(long[0]) == len(long[1]) == 1 else None
