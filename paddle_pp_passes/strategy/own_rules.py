"""Letting Paddle differentiate through a `PyLayer` or a hook, as our tracer has recorded it.

A rule's outputs pass through an empty `pylayer` op that also takes its inputs. When Paddle asks for
that op's gradient, it gets the rule's backward as plain ops. Both ops are gone before the program
is partitioned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle_pp_passes.autodiff.own_rules import copy_backward, is_linear
from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend.tracer.failures import explain
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.values import Operation, Program, Value, value_id
from paddle_pp_passes.paddle_internals.patching import Patch, around
from paddle_pp_passes.paddle_internals.private import get_real_op_inputs, pir

GRADIENT_OF_AN_OP = "paddle.base.core:call_vjp"
_NUMBER = "pp_rule"  # On a rule and on its marker. It survives Paddle's copy of the program.


def mark(program: Program) -> None:
    """Within `editing(program)`."""
    for number, rule in enumerate(filter(own_gradient.is_rule, ops.ops_of(program))):
        inputs = {value_id(value): value for value, _ in own_gradient.rule_of(rule).outgoing}
        with builder.placed(before=rule):
            marker = pir.build_pylayer_op(list(inputs.values()))
            with marker.forward_block():
                pir.cf_yield(own_gradient.outputs_of(rule))
            marker.update_output()
        for old, new in zip(rule.results(), marker.results(), strict=True):
            new.stop_gradient = old.stop_gradient
            old.replace_all_uses_with(new)
        for op in (rule, marker.as_operation()):
            op.set_int_attr(_NUMBER, number)


def differentiating(microbatches: int) -> Patch:
    """`microbatches` is what the summed gradients will be divided by."""

    def call_vjp(original: Callable[..., Any], op: Operation, *args: Any) -> Any:
        if not op.has_attr(_NUMBER):
            try:
                return original(op, *args)
            except (RuntimeError, ValueError) as error:
                raise CompileError(
                    f"Paddle's engine cannot differentiate {ops.describe(op)}:\n{explain(error)}"
                ) from None
        _inputs, _outputs, gradients, _stops = args
        return _gradients(op, [each[0] for each in gradients], microbatches)

    return around(GRADIENT_OF_AN_OP, call_vjp)


def _gradients(marker: Operation, incoming: Sequence[Value | None], count: int) -> list[list[Any]]:
    block = marker.get_parent_block()
    numbered = (op for op in block.ops if op.has_attr(_NUMBER) and own_gradient.is_rule(op))
    op = next(op for op in numbered if op.int_attr(_NUMBER) == marker.int_attr(_NUMBER))
    rule = own_gradient.rule_of(op)
    # A rule that clips, say, must see the gradients of the whole batch's loss.
    count = 1 if is_linear(rule) else count
    totals: dict[int, Value] = {}
    with builder.inserting(Label(Role.BACKWARD)):
        given = [
            None if each is None or not each.initialized() else _times(each, 1 / count)
            for each in incoming
        ]
        for value, term in copy_backward(rule, given):
            key, term = value_id(value), _times(term, count)
            totals[key] = totals[key] + term if key in totals else term
    return [[totals.pop(value_id(value), None)] for value in get_real_op_inputs(marker)]


def _times(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor


def remove(program: Program) -> None:
    for op in ops.ops_of(program):
        if op.has_attr(_NUMBER) and not own_gradient.is_rule(op):
            for result, output in zip(op.results(), own_gradient.outputs_of(op), strict=True):
                result.replace_all_uses_with(output)
            op.erase()
    own_gradient.remove_all(program)
