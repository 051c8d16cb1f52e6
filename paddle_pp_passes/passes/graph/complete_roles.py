"""Giving every op a role."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from paddle_pp_passes.frontend import imported
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, users, value_id
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class CompleteRoles(Pass):
    """Labels every op as forward, backward or optimize.

    An op without a role takes the latest role among its producers, or else the earliest among its
    users. A program from `optimizer.minimize` has no roles at all; there, the grad ops and the
    weight updates show where the backward and the optimizer are.
    """

    name: ClassVar[str] = "pp_complete_roles"
    optionally_requires = (Fact.MODEL,)
    provides = (Fact.ROLES,)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        all_ops = ops.ops_of(unit.program)
        is_imported = not unit.has(Fact.MODEL)
        if is_imported and all(labels.role(op) is not Role.BACKWARD for op in all_ops):
            _label_training_program(all_ops)
        undecided = []
        for op in all_ops:
            if labels.role(op) is not None:
                continue
            producers = (value.get_defining_op() for value in ops.inputs(op))
            roles = [labels.role(p) for p in producers if p is not None and not ops.is_source(p)]
            if known := [role for role in roles if role is not None]:
                Label(max(known)).apply(op)
            else:
                undecided.append(op)
        for op in reversed(undecided):
            roles = [labels.role(user) for value in ops.outputs(op) for user in users(value)]
            Label(min((r for r in roles if r is not None), default=Role.FORWARD)).apply(op)


def _label_training_program(all_ops: Sequence[Operation]) -> None:
    """What needs no micro-batch's data goes to the optimizer, so clipping sees whole gradients."""
    per_batch = imported.batch_values(all_ops)
    roles: dict[int, Role] = {}  # By op id.
    for op in all_ops:
        read = [value for value in tensor_inputs(op) if value.get_defining_op() is not None]
        before = {roles.get(value.get_defining_op().id()) for value in read}
        reads_batch = any(
            value_id(value) in per_batch and roles.get(value.get_defining_op().id()) is Role.FORWARD
            for value in read
        )
        if imported.updated_weight(op):
            roles[op.id()] = Role.OPTIMIZE
        elif traits_of(op).is_grad:
            roles[op.id()] = Role.BACKWARD
        elif before & {Role.BACKWARD, Role.OPTIMIZE}:
            sums_terms = op.name() == "pd_op.add_n" and before == {Role.BACKWARD}
            roles[op.id()] = Role.BACKWARD if reads_batch or sums_terms else Role.OPTIMIZE
        elif any(value_id(value) in per_batch for value in ops.outputs(op)):
            roles[op.id()] = Role.FORWARD
    _label_backwards(all_ops, roles)


def _label_backwards(all_ops: Sequence[Operation], roles: dict[int, Role]) -> None:
    """Label the ops from last to first, so that none has a later role than any of its users."""
    starts = (i for i, op in enumerate(all_ops) if roles.get(op.id(), Role.FORWARD) > Role.FORWARD)
    forward_end = next(starts, len(all_ops))
    for index, op in reversed(list(enumerate(all_ops))):
        needed = [roles[user.id()] for value in ops.outputs(op) for user in users(value)]
        own = [roles[op.id()]] if op.id() in roles and not is_copied_to_users(op) else []
        # What follows the backward and serves nothing, such as a step counter, runs once a step.
        default = Role.FORWARD if index < forward_end else Role.OPTIMIZE
        roles[op.id()] = min(needed + own, default=default)
        if labels.role(op) is None:
            Label(roles[op.id()]).apply(op)
