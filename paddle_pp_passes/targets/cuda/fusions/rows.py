"""Moving the rows of a mixture of experts in as few passes over them as Paddle's ops allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import paddle

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.analysis.patterns.matching import content_readers, integers
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Mark
from paddle_pp_passes.ir.replacement import Replacement, replace_ops
from paddle_pp_passes.ir.sizes import Sizes
from paddle_pp_passes.ir.traits.call import operand
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import HALVES, Operation, Value, dtype_name, is_float
from paddle_pp_passes.paddle_internals.private import _C_ops
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.graph.rewriting import in_dtype_of

_Insert = Callable[[], Sequence[Value | None]]
_TAKES = ("pd_op.gather", "pd_op.index_select")
_TAKE_GRADS = ("pd_op.gather_grad", "pd_op.index_select_grad")
_BY_TOKEN = "pp_by_token"
_NO_PADDING = -1
_LEAST_WIDTH = 8
"""For shorter rows, such as the gates, one more launch costs more than atomic adds do."""


@register_pass
class MoveRows(Pass):
    """The combine and the gathers' gradients become gathers, and a chain of gathers becomes one.

    On an H100, adding rows atomically takes five times as long as gathering them. A token's rows
    are summed in float32 by CUDA's `sum`, and rounded once, as a dense layer's result is.
    """

    name: ClassVar[str] = "pp_move_rows"
    requires = (Fact.GRADIENTS, Fact.STAGES, Fact.ACCUMULATORS)
    conflicts = (Fact.SPLIT_BACKWARD, Fact.SCHEDULE)

    def run(self, unit: Unit) -> None:
        all_ops = ops.ops_of(unit.program)
        if not any(labels.has_mark(op, Mark.PERMUTATION) for op in all_ops):
            return
        for find in (partial(_without_atomics, Sizes(all_ops)), _narrowed_first, _as_one, _shaped):
            found = [(op, insert) for op in ops.ops_of(unit.program) if (insert := find(op))]
            for op, insert in found:
                replace_ops(Replacement(op, insert, op.results()))
            ops.remove_dead_ops(unit.program)


def _without_atomics(sizes: Sizes, op: Operation) -> _Insert | None:
    name = op.name()
    if name not in (*_TAKE_GRADS, "pd_op.index_add", "pd_op.index_add_grad") or not _moves_rows(op):
        return None
    index = operand(op, "index")
    if _made(op, index, Mark.INVERSE) and name in _TAKE_GRADS:
        places = index.get_defining_op().operand_source(1)
        return lambda: [_take(operand(op, "out_grad"), places)]
    if _made(op, index, Mark.DISTINCT) and name in _TAKE_GRADS:
        return lambda: [_placed(operand(op, "out_grad"), index, op.operand_source(0))]
    if (found := _order_behind(op, index)) is None:
        return None
    if name == "pd_op.index_add_grad":
        return lambda: [gradient := operand(op, "out_grad"), _take(gradient, index)]
    order, slots = found
    if sizes(op.operand_source(0))[0] * slots != sizes(order)[0]:
        return None
    if name in _TAKE_GRADS:
        return lambda: [_summed(op, operand(op, "out_grad"), order, slots)]

    def combined() -> list[Value]:
        base, sums = op.operand_source(0), _summed(op, operand(op, "add_value"), order, slots)
        return [sums if Constants().number(base) == 0 else base + sums]

    return combined


def _narrowed_first(cast: Operation) -> _Insert | None:
    """There are fewer tokens than rows."""
    if cast.name() != "pd_op.cast" or dtype_name(cast.result(0).dtype) not in HALVES:
        return None
    take = _own_source(cast, cast.operand_source(0), *_TAKES)
    if take is None or not _moves_rows(take) or not _order_behind(take, take.operand_source(1)):
        return None
    return lambda: [
        _take(in_dtype_of(take.operand_source(0), cast.result(0)), take.operand_source(1))
    ]


def _as_one(outer: Operation) -> _Insert | None:
    if outer.name() not in _TAKES or not _moves_rows(outer):
        return None
    inner = _own_source(outer, outer.operand_source(0), *_TAKES)
    if inner is None or not _moves_rows(inner):
        return None

    def insert() -> list[Value]:
        first = outer.operand_source(0).get_defining_op()  # It may have been replaced meanwhile.
        index = paddle.gather(first.operand_source(1), outer.operand_source(1))
        return [_take(first.operand_source(0), index)]

    return insert


def _shaped(reshape: Operation) -> _Insert | None:
    """A lookup gives each token's rows an axis of their own."""
    if reshape.name() != "pd_op.reshape" or not reshape.has_attr(_BY_TOKEN):
        return None
    take, slots = reshape.operand_source(0).get_defining_op(), reshape.result(0).shape[1]
    table, index = take.operands_source()[:2]

    def look_up(rows: Value) -> Value:
        return _C_ops.embedding(index.reshape([-1, slots]), rows, _NO_PADDING, False)

    return lambda: [builder.in_any_dtype(look_up, table)]


def _moves_rows(op: Operation) -> bool:
    """Whether a vector indexes the first axis of a matrix of floats."""
    rows = operand(op, "out_grad") if op.name().endswith("_grad") else op.result(0)
    if not (is_float(rows) and rows.ndim == 2 and rows.shape[1] >= _LEAST_WIDTH):
        return False
    axis = [op.attrs()["axis"]] if op.has_attr("axis") else integers(operand(op, "axis"))
    return axis == [0] and operand(op, "index").ndim == 1


def _made(reader: Operation, value: Value, mark: Mark) -> bool:
    """Whether an op with this mark made `value`, in the stage of `reader`."""
    op = value.get_defining_op()
    return labels.has_mark(op, mark) and labels.stage(op) == labels.stage(reader)


def _order_behind(reader: Operation, index: Value) -> tuple[Value, int] | None:
    """If `index` is a permutation, divided by the number of rows that a token has."""
    op, slots = index.get_defining_op(), 1
    if op.name() == "pd_op.floor_divide":
        index, slots = op.operand_source(0), int(Constants().number(op.operand_source(1)) or 0)
    return (index, slots) if slots > 0 and _made(reader, index, Mark.PERMUTATION) else None


def _own_source(reader: Operation, value: Value, *names: str) -> Operation | None:
    """The op that made `value` for `reader` alone, in the same job."""
    op = value.get_defining_op()
    is_own = op.name() in names and len(content_readers(value)) == 1
    return op if is_own and _is_near(op, reader) else None


def _is_near(op: Operation, other: Operation) -> bool:
    return (labels.stage(op), labels.job(op)) == (labels.stage(other), labels.job(other))


def _take(table: Value, index: Value) -> Value:
    return builder.in_any_dtype(lambda rows: paddle.gather(rows, index), table)


def _placed(rows: Value, places: Value, like: Value) -> Value:
    zeros = paddle.zeros([paddle.shape(like)[0], rows.shape[1]], rows.dtype)
    with builder.seen_as_float32([rows]):
        return builder.in_any_dtype(lambda base: paddle.scatter(base, places, rows), zeros)


def _summed(reader: Operation, wide: Value, order: Value, slots: int) -> Value:
    """Each token's rows, which `order` has taken out of their turn."""
    cast = wide.get_defining_op()
    is_widened = cast.name() == "pd_op.cast" and dtype_name(cast.operand_source(0).dtype) in HALVES
    rows = cast.operand_source(0) if is_widened and _is_near(cast, reader) else wide
    count = order.shape[0] if order.shape[0] > 0 else paddle.shape(order)[0]
    inverse = paddle.scatter(paddle.zeros_like(order), order, paddle.arange(count, dtype="int64"))
    rows = _take(rows, inverse)
    if slots > 1:
        rows = builder.in_any_dtype(lambda x: x.reshape([-1, slots, x.shape[1]]), rows)
        rows.get_defining_op().set_bool_attr(_BY_TOKEN, True)
        rows = builder.in_any_dtype(lambda x: x.sum(1), rows)
    return in_dtype_of(rows, wide)
