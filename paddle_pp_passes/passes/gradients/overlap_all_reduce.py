"""Hiding tensor parallelism's backward all-reduce behind the weights' gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.labels import Role
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.traits.work import is_product
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value, users, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Kind

_PRODUCT = "pd_op.matmul_grad"
_SUMMING = frozenset({"pd_op.add", "pd_op.add_n", "pd_op.cast", ops.COMBINE})


@register_pass
class OverlapAllReduce(Pass):
    """Moves a column-parallel layer's weight gradient behind its input gradient's all-reduce.

    The all-reduce gets a stream of its own, so the two run at once. Where a stage's backward always
    runs as I and W, the weight gradient is in another job, and nothing changes.
    """

    name: ClassVar[str] = "pp_overlap_all_reduce"
    requires = (Fact.ROLES, Fact.STAGES, Fact.SCHEDULE)

    def run(self, unit: Unit) -> None:
        all_ops = ops.ops_of(unit.program)
        reductions = [op for op in all_ops if _reduces_an_input_gradient(op)]
        if not reductions:
            return
        actions = (a for r in range(unit.schedule.num_ranks) for a in unit.schedule.actions(r))
        whole = {action.stage for action in actions if action.kind is Kind.B}
        positions = {op.id(): position for position, op in enumerate(all_ops)}
        start = 0
        for op in reductions:
            stop = positions[op.id()]
            if labels.stage(op) in whole:
                _overlap(op, all_ops[start:stop], positions)
            start = stop + 1


def _reduces_an_input_gradient(op: Operation) -> bool:
    return (
        op.name() in collectives.ALL_REDUCES
        and labels.role(op) is Role.BACKWARD
        and collectives.is_in_model(op)
    )


def _overlap(reduction: Operation, earlier: Sequence[Operation], at: Mapping[int, int]) -> None:
    """`earlier` has the ops since the previous such reduction."""
    stop = at[reduction.id()]
    start, stage = stop - len(earlier), labels.stage(reduction)
    products = {
        op.id(): (op, index)
        for op, index in _products_behind(reduction.operand_source(0))
        if start <= at.get(op.id(), stop) < stop and labels.stage(op) == stage
    }
    if not products:
        return
    first = min(at[key] for key in products) - start
    late = _weight_side(earlier[first:], products)
    made = {value_id(value) for op in late for value in ops.outputs(op)}
    if not late or not made.isdisjoint(map(value_id, tensor_inputs(reduction))):
        return
    builder.move_after(reduction, late)
    streams.set_stream(reduction, streams.stream(reduction) or collectives.own_stream(reduction))


def _products_behind(value: Value) -> Iterator[tuple[Operation, int]]:
    """The products, and which of their results, that are only summed up into `value`."""
    op = value.get_defining_op()
    if op is None or len(users(value)) > 1:
        return
    if op.name() == _PRODUCT:
        yield op, int(op.result(1).is_same(value))
    elif op.name() in _SUMMING:
        for operand in ops.inputs(op):
            yield from _products_behind(operand)


def _weight_side(
    window: Sequence[Operation], products: Mapping[int, tuple[Operation, int]]
) -> list[Operation]:
    """Split off the products' other halves; return those, and the ops that depend on them."""
    late: list[Operation] = []
    made: set[int] = set()
    read: set[int] = set()
    inputs = {tuple(map(value_id, ops.inputs(op))) for op, _ in products.values()}
    factors = {frozenset({each[0], each[-1]}) for each in inputs}
    for op in window:
        operands = tuple(map(value_id, ops.inputs(op)))
        if op.id() in products:
            other = 1 - products[op.id()][1]
            found = builder.split_off(op, [other]) if op.result(other).initialized() else None
        else:
            is_other_half = labels.job(op) is Kind.W and operands in inputs
            # Or it is the product that also accumulates the weight's gradient.
            is_other_half |= is_product(op) and frozenset(operands[:2]) in factors
            found = op if is_other_half or not made.isdisjoint(operands) else None
        if found is not None:
            late.append(found)
            made.update(map(value_id, ops.outputs(found)))
            read.update(operands)
        elif not read.isdisjoint(map(value_id, ops.mutated(op))):
            return []  # They would read it too late.
    return late
