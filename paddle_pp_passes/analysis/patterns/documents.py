"""Causal masks that also hide each key from some query on: documents, and sliding windows.

Such a mask is built from *bounds*, ops that say whether a query lies beyond a key's reach. It is
evaluated like a constant, once for each way in which the bounds can come out.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from paddle_pp_passes.analysis.patterns.constants import Constants, Contents, Counting, Triangle
from paddle_pp_passes.analysis.patterns.matching import integers, is_last_axis
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.values import Operation, Value, ValueId, dtype_name, is_tensor, value_id

_MOST_BOUNDS = 3
# For `query OP key's number`: what is added to that number to give the first query beyond its
# reach, and the result for such a query.
_ORDERS = {
    "greater_equal": (0, True),
    "greater_than": (1, True),
    "less_than": (0, False),
    "less_equal": (1, False),
}
_MIRRORED = {
    "greater_equal": "less_equal",
    "greater_than": "less_than",
    "less_than": "greater_than",
    "less_equal": "greater_equal",
}


class Bound(NamedTuple):
    """How to find, for each key, the first query that no longer sees it."""

    kind: Literal["ends", "documents", "window"]
    """`value + offset` is that query; or `value` numbers each position's document, in rising
    order; or that query lies `offset` positions after the key."""
    value: Value | None = None
    """Its first axis is the batch, unless it has no other, and its last is the sequence."""
    offset: int = 0


class Supposing(Constants):
    """What values hold where the bounds of these op ids are exceeded, and no other is."""

    def __init__(self, exceeded: Collection[int] = ()) -> None:
        super().__init__()
        self.exceeded = exceeded
        self.bounds: dict[int, Bound] = {}
        self._batched: set[ValueId] = set()  # The values that vary with a bound's `value`.

    def lines_up(self, value: Value, rank: int) -> bool:
        """Whether broadcasting it to `rank` axes leaves the batch on the first."""
        return value_id(value) not in self._batched or value.ndim == rank or _is_one_matrix(value)

    def _evaluate(self, op: Operation, result: Value, depth: int) -> Contents:
        name = ops.short_name(op)
        diagonal = op.attrs()["diagonal"] if name in ("tril", "triu") else 0
        if diagonal < 0 and not (name == "tril" and 0 < result.shape[-2] <= -diagonal):
            return self._window(op, name == "tril", diagonal, depth)
        if found := self._comparison(op, name, depth):
            self.bounds[op.id()], if_exceeded = found
            self._batched.add(value_id(result))
            truth = float((op.id() in self.exceeded) == if_exceeded)
            return Triangle(truth, truth)
        contents = super()._evaluate(op, result, depth)
        varying = [v for v in op.operands_source() if value_id(v) in self._batched]
        if name == "full_like" or not varying:
            return contents
        self._batched.add(value_id(result))
        if name in ("unsqueeze", "squeeze", "reshape", "slice"):
            return contents if _adds_or_drops_heads(name, varying[0], result) else None
        return contents if all(self.lines_up(each, result.ndim) for each in varying) else None

    def _window(self, op: Operation, keeps_far: bool, diagonal: int, depth: int) -> Contents:
        whole = self.contents(op.operand_source(0), depth)
        if not isinstance(whole, Triangle) or 1 in op.result(0).shape[-2:]:
            return None
        self.bounds[op.id()] = Bound("window", offset=-diagonal + (not keeps_far))
        self._batched.add(value_id(op.result(0)))
        lower = whole.lower if (op.id() in self.exceeded) == keeps_far else 0.0
        return Triangle(lower, 0.0 if keeps_far else whole.upper)

    def _comparison(self, op: Operation, name: str, depth: int) -> tuple[Bound, bool] | None:
        """A bound, and the op's result where it is exceeded."""
        if name in ("equal", "not_equal"):
            documents = _compared_documents(*op.operands_source())
            return None if documents is None else (Bound("documents", documents), name != "equal")
        if name not in _ORDERS:
            return None
        first, second = op.operands_source()
        for queries, ends, order in ((first, second, name), (second, first, _MIRRORED[name])):
            is_by_key = set(ends.shape[1:-1]) <= {1} and ends.shape[-1:] not in ([], [1])
            is_placed = ends.ndim == op.result(0).ndim > 2 or set(ends.shape[:-1]) <= {1}
            if is_by_key and is_placed and self.contents(queries, depth) == Counting(-2):
                offset, if_exceeded = _ORDERS[order]
                is_fed = _holds_integers(ends) and self.contents(ends, depth) is None
                return (Bound("ends", ends, offset), if_exceeded) if is_fed else None
        return None


def cases(values: Sequence[Value], rank: int) -> Iterator[Supposing]:
    """One for each way in which the bounds behind `values` can come out; none if there are none."""
    within = Supposing()
    for value in values:
        if within.triangle(value) is None or not within.lines_up(value, rank):
            return
    if 0 < len(within.bounds) <= _MOST_BOUNDS:
        yield within
        for count in range(1, len(within.bounds) + 1):
            yield from map(Supposing, itertools.combinations(within.bounds, count))


def _is_one_matrix(value: Value) -> bool:
    return set(value.shape[:-2]) <= {1}


def _adds_or_drops_heads(name: str, before: Value, after: Value) -> bool:
    """Whether an op changes nothing but axes of size 1 between the batch and the queries."""
    if before.shape[-2:] != after.shape[-2:] or (
        name in ("reshape", "slice") and min(before.shape + after.shape) < 0
    ):
        return False
    if _is_one_matrix(before):
        return _is_one_matrix(after)
    return before.shape[0] == after.shape[0] and {*before.shape[1:-2], *after.shape[1:-2]} <= {1}


def _holds_integers(value: Value) -> bool:
    return is_tensor(value) and dtype_name(value.dtype) in ("int32", "int64")


def _compared_documents(first: Value, second: Value) -> Value | None:
    """The rising numbers of which one operand has the queries', and the other the keys'."""
    numbers, twin = _before_new_axes(first), _before_new_axes(second)
    if not (numbers.is_same(twin) and numbers.ndim == 2 and first.ndim == second.ndim > 2):
        return None
    (batch, length), heads = numbers.shape, [1] * (first.ndim - 3)
    expected = [[batch, *heads, length, 1], [batch, *heads, 1, length]]
    is_square = length != 1 and [first.shape, second.shape] in (expected, expected[::-1])
    return numbers if is_square and _rises(numbers) else None


def _before_new_axes(value: Value) -> Value:
    while (op := value.get_defining_op()) is not None and op.name() == "pd_op.unsqueeze":
        value = op.operand_source(0)
    return value


def _rises(numbers: Value) -> bool:
    """A running count of truth values along the last axis, or a constant more or less."""
    op = numbers.get_defining_op()
    if op is None or not _holds_integers(numbers):
        return False
    if op.name() == "pd_op.cast":
        return _rises(op.operand_source(0))
    if affine := Constants().affine(op):
        return affine[1] == 1 and _rises(affine[0])
    if op.name() != "pd_op.cumsum" or op.attrs()["flatten"] or op.attrs()["reverse"]:
        return False
    counted = op.operand_source(0)
    while (cast := counted.get_defining_op()) is not None and cast.name() == "pd_op.cast":
        counted = cast.operand_source(0)
        if dtype_name(counted.dtype) == "bool":
            break
    is_by_row = is_last_axis(integers(op.operand_source(1)), numbers)
    return is_by_row and dtype_name(counted.dtype) == "bool"
