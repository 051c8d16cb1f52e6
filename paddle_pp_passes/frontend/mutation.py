"""Making a traced program's in-place ops safe to reorder and to spread over jobs.

In a pipeline the next micro-batch's forward runs before this one's backward, and a value may be
read by several jobs. So afterwards an in-place op only ever overwrites a private copy, and a
buffer is read once and written once per micro-batch.
"""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_pp_passes.frontend.replicas import counts_anywhere
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import (
    Operation,
    Program,
    Value,
    ValueId,
    is_tensor,
    users,
    value_id,
)

_ASSIGNMENT = "pd_op.assign_out_"


class _Buffer(NamedTuple):
    state: Value
    snapshot: Value
    newest: Value
    last_writer: Operation


def isolate_mutations(program: Program, *, may_fill_slots: bool = True) -> None:
    """Within `editing(program)`. `may_fill_slots`: whether a micro-batch may have no samples."""
    all_ops = ops.ops_of(program)
    position = {op.id(): index for index, op in enumerate(all_ops)}
    buffers: dict[ValueId, _Buffer] = {}  # By the id of each one's newest version.

    for index, op in enumerate(all_ops):
        for target in filter(is_tensor, ops.mutated(op)):
            later = [user for user in users(target) if position.get(user.id(), -1) > index]
            if ops.state_name(target.get_defining_op()):
                first_use = min(users(target), key=lambda user: position.get(user.id(), index))
                target = _take_snapshot(target, first_use, buffers)
            changed = _overwrite_a_copy(op, target)
            for user in later:
                ops.replace_input(user, target, changed)
            if buffer := buffers.pop(value_id(target), None):
                buffers[value_id(changed)] = buffer._replace(newest=changed, last_writer=op)

    for buffer in buffers.values():
        _write_back(buffer, may_fill_slots)
    for op in all_ops:
        if op.name() == _ASSIGNMENT:
            op.erase()
        elif op.num_regions():
            _copy_shared_yields(op)
            copy_loop_operands(op, Label.of(op))
    for op in ops.ops_of(program):
        for inner in ops.nested_ops(op):
            if inner.name() == "pd_op.einsum":
                _copy_einsum_operands(inner, Label.of(op))


def _copy_einsum_operands(op: Operation, label: Label) -> None:
    """Its results may be its operands' very buffers, which the executor would go on to reuse."""
    operands = ops.inputs(op.operand_source(0).get_defining_op())
    copies = [_copy_before(op, value, label) for value in operands]
    with builder.inserting(label, before=op):
        op.operand(0).set_source(builder.pack(copies))


def _copy_before(op: Operation, value: Value, label: Label) -> Value:
    with builder.inserting(label, before=op):
        copy = builder.copy(value)
    copy.stop_gradient = value.stop_gradient
    return copy


def _copy_shared_yields(op: Operation) -> None:
    """A region's result is the very buffer that it yields, which a later op may go on to reuse."""
    regions = [each for each in ops.nested_ops(op) if each.num_regions()]
    for block in (b for each in regions if not own_gradient.is_rule(each) for b in each.blocks()):
        own = {value_id(value) for inner in block.ops for value in _own_results(inner)}
        for operand in (final := block.back()).operands():
            if is_tensor(value := operand.source()) and value_id(value) not in own:
                operand.set_source(_copy_before(final, value, Label()))
            own.discard(value_id(value))


def _own_results(op: Operation) -> list[Value]:
    return [] if op.name() == ops.DETACH or own_gradient.is_rule(op) else op.results()


def copy_loop_operands(op: Operation, label: Label) -> None:
    """Give each loop within `op` its own first values, which the executor lets it overwrite."""
    for inner in [each for each in ops.nested_ops(op) if each.name() == ops.WHILE]:
        for operand in inner.operands():
            if is_tensor(value := operand.source()):
                operand.set_source(_copy_before(inner, value, label))


def _take_snapshot(value: Value, first_use: Operation, buffers: dict[ValueId, _Buffer]) -> Value:
    # Backward ops must see the buffer as this micro-batch did, so its readers get a snapshot.
    readers = users(value)
    snapshot = _copy_before(first_use, value, Label.of(first_use))
    for reader in readers:
        ops.replace_input(reader, value, snapshot)
    buffers[value_id(snapshot)] = _Buffer(value, snapshot, snapshot, first_use)
    return snapshot


def _overwrite_a_copy(op: Operation, target: Value) -> Value:
    """Point `op` at a copy of `target`; return the value that holds what `op` wrote."""
    is_assignment = op.name() == _ASSIGNMENT
    source = op.operand_source(0) if is_assignment else target
    copy = _copy_before(op, source, Label.of(op))
    if is_assignment:
        op.result(0).replace_all_uses_with(copy)
        return copy
    ops.replace_input(op, target, copy)
    return next((result for result, operand in ops.aliases(op) if operand.is_same(copy)), copy)


def _write_back(buffer: _Buffer, may_fill_slots: bool) -> None:
    with builder.inserting(Label.of(buffer.last_writer), after=buffer.last_writer):
        if not may_fill_slots:
            builder.overwrite(buffer.state, buffer.newest)
            return
        # A micro-batch that only fills a slot must leave no trace.
        is_real = builder.feed(state.SAMPLE_WEIGHT, state.SCALAR) > 0
        is_real = counts_anywhere(is_real, buffer.newest)
        if buffer.state.shape:
            is_real = paddle.expand(is_real, buffer.state.shape)
        builder.overwrite(buffer.state, paddle.where(is_real, buffer.newest, buffer.snapshot))
