"""Putting new ops in the place of old ones, with all that the old ones said beside their result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.values import Operation, Value, is_tensor


class Replacement(NamedTuple):
    anchor: Operation
    """The replaced op whose labels, notes and source line the new ones get."""
    insert: Callable[[], Sequence[Value | None]]
    """Inserts the new ops, and returns what stands for each of `results`, if anything does."""
    results: Sequence[Value] = ()
    before: Operation | None = None
    """Where the new ops go, if not before the anchor."""
    keeps_precision: bool | None = None
    """Whether mixed precision must leave the new ops alone; by default, as for the anchor."""


def replace_ops(*replacements: Replacement) -> None:
    """Within `builder.editing`. Leaves the old ops, unused, for the caller to erase."""
    pairs = [pair for each in replacements for pair in _insert(each)]
    # Only now, since one replacement may read a result of an earlier one.
    for old, new in reversed(pairs):
        _hand_over(old, new)


def replace_op(op: Operation, build: Callable[[Operation], Sequence[Value | None]]) -> None:
    """`build` inserts what stands for each of its results. If it returns nothing, `op` stays."""
    if pairs := _insert(Replacement(op, partial(build, op), op.results())):
        for old, new in reversed(pairs):
            _hand_over(old, new)
        op.erase()


def _insert(replacement: Replacement) -> list[tuple[Value, Value]]:
    anchor = replacement.anchor
    label = Label.of(anchor)
    if replacement.keeps_precision is not None:
        label = replace(label, keeps_precision=replacement.keeps_precision)
    with builder.inserting(label, before=replacement.before or anchor) as added:
        made = zip(replacement.results, replacement.insert(), strict=False)
        pairs = [(old, new) for old, new in made if new is not None and old.initialized()]
    stack = anchor.callstack if anchor.has_attr("op_callstack") else []
    stops_gradient = bool(pairs) and all(old.stop_gradient for old, _ in pairs)
    for op in added:
        labels.copy_notes(anchor, op)
        if stack:
            op.callstack = stack
        for value in filter(is_tensor, op.results()) if stops_gradient else ():
            value.stop_gradient = True
    for old, new in pairs:
        new.stop_gradient = old.stop_gradient
    return pairs


def _hand_over(old: Value, new: Value) -> None:
    """A transpose of `old` that undoes the one which made `new` is bypassed."""
    if new.shape != old.shape:  # Later ops were typed for the sizes that tracing knew.
        builder.reshape_type(new, tuple(map(max, new.shape, old.shape)))
    made = new.get_defining_op()
    for user in old.all_used_ops() if ops.short_name(made) == "transpose" else ():
        if user.name() == made.name() and user.result(0).stop_gradient == new.stop_gradient:
            order = made.attrs()["perm"]
            if [order[axis] for axis in user.attrs()["perm"]] == list(range(len(order))):
                user.result(0).replace_all_uses_with(made.operand_source(0))
    old.replace_all_uses_with(new)
