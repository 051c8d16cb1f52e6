"""Reading and extending a program that Paddle built, with its backward and optimizer ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import paddle

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Role
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.values import (
    Operation,
    Value,
    ValueId,
    is_tensor,
    type_of,
    users,
    value_id,
)
from paddle_pp_passes.paddle_internals.private import _C_ops, _pir_ops


def updated_weight(op: Operation) -> str | None:
    """The trained parameter that `op` overwrites."""
    for value in ops.mutated(op):
        producer = value.get_defining_op()
        is_parameter = producer is not None and producer.name() == "builtin.parameter"
        if is_parameter and not value.stop_gradient:
            return ops.state_name(producer)
    return None


def overwritten_states(some_ops: Iterable[Operation]) -> set[str]:
    """The names of the states that these ops change, in place or through an earlier op's result."""
    some_ops = list(some_ops)
    roots = ops.alias_roots(some_ops)
    changed = (roots.get(value_id(value), value) for op in some_ops for value in ops.mutated(op))
    return {name for value in changed if (name := ops.state_of(value))}


def batch_values(all_ops: Iterable[Operation]) -> set[ValueId]:
    """The values whose contents differ from one micro-batch to the next."""
    found: set[ValueId] = set()
    for op in all_ops:
        enters = ops.feed_name(op) or op.name() == "pd_op.recv_v2" or ops.is_random(op)
        read = [] if op.name() == "pd_op.full_like" else ops.inputs(op)
        if enters or any(value_id(value) in found for value in read):
            found.update(map(value_id, ops.outputs(op)))
    return found


def existing_states(all_ops: Iterable[Operation]) -> dict[str, State]:
    """The weights and the optimizer's tensors. Whoever made the program also allocates these."""
    states = {}
    for op in all_ops:
        if (name := ops.state_name(op)) and is_tensor(value := op.result(0)):
            is_weight = any(labels.role(user) is not Role.OPTIMIZE for user in users(value))
            kind = StateKind.WEIGHT if is_weight else StateKind.OPTIMIZER
            states[name] = State(name, kind, type_of(value), name if is_weight else None)
    return states


def added_states(states: Iterable[State]) -> list[State]:
    """Those that our passes made."""
    return [each for each in states if each.kind not in (StateKind.WEIGHT, StateKind.OPTIMIZER)]


def append_zeros(states: Sequence[State], alignment: int) -> None:
    """Have a startup program make `states`, of which some may be buckets and their views."""
    views: dict[str, list[State]] = defaultdict(list)
    for each in sorted(states, key=lambda state: state.view or ("", 0)):
        views[each.view[0] if each.view else ""].append(each)
    for buffer in views[""]:
        parts = views.get(buffer.name, [buffer])
        zeros = [_keep(paddle.zeros(part.type.shape, part.type.dtype), part.name) for part in parts]
        if buffer.name in views:
            # Copies the parts into one buffer, each aligned, and makes them views of it.
            details = zeros[0].dtype, True, False, True, 0.0, alignment > 1, alignment, -1
            _keep(_C_ops.coalesce_tensor_(zeros, *details, [], [])[1], buffer.name)


def _keep(value: Value, name: str) -> Value:
    value.persistable = True
    builder.output(value, name)
    return value


def scale_in_place(target: Value, factor: float) -> Value:
    return _C_ops.scale_(target, factor, 0.0, True)


def fetch(value: Value, column: int) -> None:
    """Have the executor return `value`, joined over the micro-batches, as its result `column`."""
    _pir_ops.fetch(value, f"fetch{column}", column).persistable = True
