"""Experts that are skipped when they have no tokens. Until its first token, one has no gradient."""

from __future__ import annotations

import operator
from collections.abc import Callable

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.ir import ops, own_gradient
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import Value, is_float, users
from paddle_pp_passes.passes.experts.copies import VIEWS, before, first_operand, name_of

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


def asks_for_tokens(test: Value, runs_if: bool) -> bool:
    """Whether `test` only tells a count of none from any other. Then some expert always runs."""
    test = before(test, "cast", *VIEWS)
    name = name_of(test)
    if name in ("logical_not", "bitwise_not"):
        return asks_for_tokens(first_operand(test), not runs_if)
    if name not in _COMPARISONS:
        return runs_if and name in _COUNTS
    sides = [Constants().number(each) for each in test.get_defining_op().operands_source()]
    outcomes = [
        _COMPARISONS[name](*(count if side is None else side for side in sides)) == runs_if
        for count in (0, 1, _MANY)
    ]
    return sides.count(None) == 1 and outcomes == [False, True, True]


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
