"""The op that stands for a gradient rule of the model's own: a `PyLayer`, or a hook.

It is an `if` that always takes its first branch, which yields the outputs. The second branch holds
the backward. So it is valid PIR, it keeps alive what the backward reads, and passes treat it as
any region. Differentiation copies the backward out, and then removes the op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import paddle

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.values import Operation, Program, Value, is_float
from paddle_pp_passes.paddle_internals.private import pir

_MARK = "pp_own_gradient"
_INCOMING = "pp_incoming"  # On what stands for an output's gradient: that output's position.
_OUTGOING = "pp_outgoing"  # On the op that pairs an input with its gradient.

Backward = Callable[[list[Value]], Iterable[tuple[Value, Value]]]
"""Given the outputs' gradients, inserts ops, and returns each input with its gradient."""


@dataclass(frozen=True)
class Rule:
    incoming: dict[int, Value]
    """By the position of each output, the zeros that stand for its gradient."""
    body: list[Operation]
    outgoing: list[tuple[Value, Value]]
    """Each input, and its gradient."""


def insert(outputs: Sequence[Value], backward: Backward) -> list[Value]:
    """Return values equal to `outputs`, whose gradients go to `backward` and nowhere else."""
    branch = pir.build_if_op(paddle.full([], True, "bool"))
    with branch.true_block():
        pir.cf_yield(list(outputs))
    with branch.false_block():
        incoming = [paddle.zeros_like(value) for value in outputs]
        for position, value in enumerate(incoming):
            value.get_defining_op().set_int_attr(_INCOMING, position)
        for pair in backward([value._clone() for value in incoming]):
            builder.pack(pair).get_defining_op().set_bool_attr(_OUTGOING, True)
        pir.cf_yield(list(outputs))
    branch.update_output()
    branch.as_operation().set_bool_attr(_MARK, True)
    results = list(branch.results())
    for result in results:
        result.stop_gradient = not is_float(result)
    return results


def is_rule(op: Operation) -> bool:
    return bool(op.has_attr(_MARK))


def outputs_of(op: Operation) -> list[Value]:
    """The values that the results of `op` are equal to."""
    return next(iter(op.blocks())).back().operands_source()


def rule_of(op: Operation) -> Rule:
    *body, _ = list(op.blocks())[1].ops
    return Rule(
        {each.int_attr(_INCOMING): each.result(0) for each in body if each.has_attr(_INCOMING)},
        [each for each in body if not each.has_attr(_OUTGOING)],
        [(e.operand_source(0), e.operand_source(1)) for e in body if e.has_attr(_OUTGOING)],
    )


def all_in(program: Program) -> list[Operation]:
    return list(filter(is_rule, ops.deep_ops(program)))


def remove_all(program: Program) -> None:
    for op in reversed(all_in(program)):  # The inner ones first.
        for result, output in zip(op.results(), outputs_of(op), strict=True):
            result.replace_all_uses_with(output)
        op.erase()
