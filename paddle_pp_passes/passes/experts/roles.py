"""Which axes of a value count the experts or the tokens, and what that means for its operands."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits.axes import Axes, Labels, axes_of, operand_slots, result_slots
from paddle_pp_passes.ir.values import FREE, Operation, Value, is_tensor
from paddle_pp_passes.passes.experts.copies import NotRouted


class AxisRole(Enum):
    EXPERT = auto()
    TOKEN = auto()
    """Such axes together, in their order, count the positions among which a router chooses."""


Roles = tuple[AxisRole | None, ...]
"""For each axis. A row has all of an axis with None, and one entry of any other."""


def mixes(op: Operation) -> NotRouted:
    return NotRouted(f"{ops.describe(op)} is not known to treat each row by itself")


def whole(value: Value) -> Roles:
    return (None,) * (value.ndim if is_tensor(value) else 0)


def of_one_row(value: Value, roles: Roles) -> tuple[int, ...]:
    return tuple(1 if role else size for size, role in zip(value.shape, roles, strict=True))


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def by_label(op: Operation, value: Value, roles: Roles) -> tuple[Axes, dict[Hashable, AxisRole]]:
    """`op`'s labels, and the role of those that have one in its result `value`."""
    axes = axes_of(op)
    if axes is None or axes.groups:
        raise mixes(op)
    labels = axes.results[[*map(value.is_same, result_slots(op))].index(True)] or whole(value)
    found = {label: role for label, role in zip(labels, roles, strict=True) if role}
    if None in found:
        raise mixes(op)
    return axes, found


def of_operands(op: Operation, axes: Axes, found: Mapping[Hashable, AxisRole]) -> list[Roles]:
    """In the order of `operand_slots`."""
    tokens = [label for label, role in found.items() if role is AxisRole.TOKEN]

    def roles_of(value: Value, labels: Labels) -> Roles:
        if not labels or not is_tensor(value):
            return whole(value)
        own = [
            label if size != 1 else None for label, size in zip(labels, value.shape, strict=True)
        ]
        if [label for label in own if label in tokens] not in ([], tokens):
            raise mixes(op)
        return tuple(map(found.get, own))

    slots = operand_slots(op)
    return list(map(roles_of, slots, [*axes.operands, *[()] * len(slots)]))


def before_view(op: Operation, roles: Roles) -> Roles:
    """Of the operand of an op that keeps the elements in their order."""
    given, made = op.operand_source(0).shape, op.result(0).shape
    old, new = long_axes(given), long_axes(made)
    found: list[AxisRole | None] = [None] * len(given)
    if not any(roles):
        return tuple(found)
    sizes = [given[axis] for axis in old], [made[axis] for axis in new]
    if sizes[0] == sizes[1]:
        for axis, other in zip(old, new, strict=True):
            found[axis] = roles[other]
        return tuple(found)
    # Take equal runs from both ends, until only the tokens are left.
    for end in (-1, 0):
        while new and (role := roles[new[end]]) is not AxisRole.TOKEN:
            wanted, taken = 1, 1
            while new and roles[new[end]] is role:
                wanted *= made[new.pop(end)]
            run = []
            while old and taken < wanted and given[old[end]] != FREE:
                run.append(old.pop(end))
                taken *= given[run[-1]]
            if taken != wanted or (role and len(run) != 1):
                raise mixes(op)
            found[run[0]] = role
    if any(roles[axis] is not AxisRole.TOKEN for axis in new) or bool(old) != bool(new):
        raise mixes(op)
    return tuple(AxisRole.TOKEN if axis in old else role for axis, role in enumerate(found))


def numel(shape: Sequence[int]) -> int:
    return FREE if FREE in shape else math.prod(shape)
