"""Gradient accumulation for a program that already has its optimizer ops.

Paddle's own gradient merge divides by the number of micro-batches after clipping, and only for Adam
and SGD. Here the optimizer ops see exactly the whole batch's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import paddle
from pydantic import PositiveInt

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend import imported
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.collectives import Reduce
from paddle_pp_passes.ir.facts import Fact, Result
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.split import is_copied_to_users, readers, tensor_inputs
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Value, is_float, type_of, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Kind

MICROBATCHES = Result[int]("a number of micro-batches")


@register_pass
class MergeGradients(Pass):
    """Sums over the micro-batches whatever the optimizer ops read from one of them.

    Under Paddle's `new_pass`, `pp_accumulate` also names this pass.
    """

    name: ClassVar[str] = "pp_merge_gradients"
    requires = (Fact.ROLES, Fact.STAGES)
    provides = (Fact.ACCUMULATORS, MICROBATCHES)
    conflicts = (Fact.MODEL, Fact.JOBS)

    accumulate_steps: PositiveInt = 1
    avg: bool = True
    """Whether the optimizer gets the mean over the micro-batches, or their sum."""
    overlap_reductions: bool = True
    """Whether a stage's gradients are reduced after its last backward, or by the optimizer job."""

    def run(self, unit: Unit) -> None:
        factor = 1 / self.accumulate_steps if self.avg else 1
        _merge_gradients(unit, factor, overlap_reductions=self.overlap_reductions)
        unit.put(MICROBATCHES, self.accumulate_steps)


@dataclass
class _Gradient:
    """A value that the optimizer ops read from each micro-batch, and the state that sums it."""

    term: Value
    """One micro-batch's."""
    stage: int
    accumulator: State
    reduction: Operation | None
    """The all-reduce that the optimizer ops see it through."""

    @property
    def bucket_order(self) -> tuple[int, int, str]:
        ring = collectives.ring_id(self.reduction) if self.reduction else -1
        return self.stage, ring, self.accumulator.type.dtype


def _merge_gradients(unit: Unit, factor: float, *, overlap_reductions: bool) -> None:
    """Sum what the optimizer ops take from a micro-batch, reduce it, and multiply by `factor`."""
    all_ops = ops.ops_of(unit.program)
    unit.states |= imported.existing_states(all_ops)
    first = next((op for op in all_ops if _optimizes(op) and not is_copied_to_users(op)), None)
    if first is None:
        return
    optimizer = Label(Role.OPTIMIZE, labels.stage(first))
    _move_across_the_sum(all_ops, optimizer)
    gradients = [_accumulate(unit, term) for term in _terms(all_ops)]
    _reduce(gradients, optimizer, overlap_reductions)
    for gradient in gradients:
        with builder.inserting(optimizer):
            total = gradient.accumulator.refer()
            if factor != 1:
                builder.in_any_dtype(lambda x: imported.scale_in_place(x, factor), total)
        _hand_to_optimizer(gradient, total)
    block = unit.program.global_block()
    reductions = {gradient.reduction.id() for gradient in gradients if gradient.reduction}
    # Optimizer ops may stand amid the backward, and all must follow the sums.
    for op in all_ops:
        if op.id() in reductions:
            op.erase()
        elif _optimizes(op) and not ops.is_source(op):
            block.move_op_to_block_end(op)
    with builder.inserting(optimizer):
        for gradient in gradients:
            builder.in_any_dtype(builder.zero_in_place, gradient.accumulator.refer())


def _optimizes(op: Operation) -> bool:
    return labels.role(op) is Role.OPTIMIZE


def _is_linear_reduction(op: Operation) -> bool:
    is_all_reduce = op.name() in collectives.ALL_REDUCES
    return is_all_reduce and collectives.reduce_type(op) in (Reduce.SUM, Reduce.AVG)


def _move_across_the_sum(all_ops: Sequence[Operation], optimizer: Label) -> None:
    """All-reduces go after the sum, to run once a step; casts to master gradients go before it."""
    for op in reversed(all_ops):
        if labels.role(op) is Role.BACKWARD and _is_linear_reduction(op):
            later = readers(op.result(0))
            if later and all(map(_optimizes, later)):
                optimizer.apply(op)
    for op in all_ops:
        if _optimizes(op) and op.has_attr("master_grad_cast"):
            producer = op.operand_source(0).get_defining_op()
            Label(labels.role(producer), labels.stage(producer)).apply(op)


def _terms(all_ops: Sequence[Operation]) -> list[Value]:
    """The values that the optimizer ops read and that differ from one micro-batch to the next."""
    per_batch = imported.batch_values(all_ops)
    roots = ops.alias_roots(all_ops)
    terms = {}
    for op in all_ops:
        if not _optimizes(op) or is_copied_to_users(op):
            continue
        for value in tensor_inputs(op):
            producer = value.get_defining_op()
            is_state = ops.state_of(roots.get(value_id(value), value))
            if is_state or producer is None or ops.is_source(producer) or _optimizes(producer):
                continue
            if labels.role(producer) is Role.BACKWARD or value_id(value) in per_batch:
                terms[value_id(value)] = value
    return list(terms.values())


def _accumulate(unit: Unit, term: Value) -> _Gradient:
    producer = term.get_defining_op()
    if not is_float(term) or not type_of(term).is_static:
        raise CompileError(
            f"the optimizer reads a result of {ops.describe(producer)}, which cannot be summed "
            "over micro-batches: it is no dense float tensor of a fixed shape (for an embedding, "
            "set sparse=False)"
        )
    later = [op for op in readers(term) if _optimizes(op)]
    is_reduced = _is_linear_reduction(later[0]) and (len(later) == 1 or bool(ops.aliases(later[0])))
    key = _weight_of(term)
    name = paddle.utils.unique_name.generate(state.slot_name(key or "", state.GRADIENT_SLOT))
    accumulator = State(name, StateKind.GRADIENT, type_of(term), key, state.GRADIENT_SLOT)
    label = Label(labels.role(producer), labels.stage(producer))
    with builder.inserting(label, after=_last_writer(term)):
        total = unit.declare(accumulator)
        with builder.seen_as_float32([term]):
            builder.in_any_dtype(lambda x: builder.add_in_place(x, term), total)
    stage = labels.stage_of(producer)
    return _Gradient(term, stage, accumulator, later[0] if is_reduced else None)


def _last_writer(term: Value) -> Operation:
    """Its producer, or an op of the micro-batch that changes it in place afterwards."""
    writers = [
        op
        for op in readers(term)
        if not _optimizes(op) and any(value.is_same(term) for value in ops.mutated(op))
    ]
    return writers[-1] if writers else term.get_defining_op()


def _weight_of(term: Value) -> str | None:
    """The weight whose update `term` reaches through values of its own shape."""
    waiting = [term]
    while waiting:
        for op in filter(_optimizes, readers(waiting.pop())):
            if weight := imported.updated_weight(op):
                return weight
            if (
                op.num_results() == 1
                and is_float(op.result(0))
                and op.result(0).shape == term.shape
            ):
                waiting.append(op.result(0))
    return None


def _reduce(gradients: Sequence[_Gradient], optimizer: Label, overlap: bool) -> None:
    for gradient in sorted(gradients, key=lambda each: each.bucket_order):
        if gradient.reduction:
            early = Label(Role.OPTIMIZE, gradient.stage, Kind.REDUCE_GRAD)
            with builder.inserting(early if overlap else optimizer):
                collectives.all_reduce_like(gradient.reduction, gradient.accumulator.refer())


def _hand_to_optimizer(gradient: _Gradient, total: Value) -> None:
    if gradient.reduction:
        gradient.reduction.result(0).replace_all_uses_with(total)
    for op in filter(_optimizes, readers(gradient.term)):
        for operand in ops.inputs(op):
            packer = operand.get_defining_op()
            if packer is not None and packer.name() == ops.COMBINE:
                ops.replace_input(packer, gradient.term, total)
        ops.replace_input(op, gradient.term, total)
