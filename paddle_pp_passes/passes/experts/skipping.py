"""Experts that are skipped when they have no tokens. Until its first token, one has no gradient."""

from __future__ import annotations

import operator
from collections.abc import Callable

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.ir import ops, own_gradient
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import Value, is_float, users
from paddle_pp_passes.passes.experts.copies import VIEWS, Copies, before, first_operand, name_of

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
}
_COUNTS = ("slice", "numel", "sum", "any", "max", "amax", "count_nonzero", "gather_nd", "bincount")
_MANY = 2**40


def asks_for_tokens(test: Value, runs_if: bool, copies: Copies) -> bool:
    """Whether `test` stops no expert that has tokens. Then some expert always runs."""
    test = before(test, "cast", *VIEWS)
    name = name_of(test)
    if name in ("logical_not", "bitwise_not"):
        return asks_for_tokens(first_operand(test), not runs_if, copies)
    if name not in _COMPARISONS:
        return runs_if and name in _COUNTS
    operands = test.get_defining_op().operands_source()
    sides = list(map(Constants().number, operands))
    if sides.count(None) != 1:
        return False

    def runs(number: int) -> bool:
        return _COMPARISONS[name](*(number if side is None else side for side in sides)) == runs_if

    if copies.is_index(operands[sides.index(None)]):  # `if expert == num_experts: continue`
        return all(map(runs, range(copies.count)))
    return not runs(0) and runs(1) and runs(_MANY)


def is_always_reached(value: Value, known: set[int]) -> bool:
    """Whether a path without an `if` or a `while` leads from `value` to the loss.

    `known` has the ids of some ops from which one does.
    """
    waiting, seen = users(value), set[int]()
    while waiting:
        op = waiting.pop()
        if op.id() in known or ops.output_name(op) == state.LOSS_SUM:
            return True
        if op.id() in seen or (op.num_regions() and not own_gradient.is_rule(op)):
            continue
        seen.add(op.id())
        for each in ops.outputs(op):
            if each.is_combine() or (is_float(each) and not each.stop_gradient):
                waiting += users(each)
    return False
