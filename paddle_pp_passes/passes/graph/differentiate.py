"""Appending the backward ops."""

from __future__ import annotations

from collections import Counter
from typing import ClassVar

import paddle

from paddle_pp_passes.autodiff.backward import append_backward
from paddle_pp_passes.autodiff.own_rules import is_linear
from paddle_pp_passes.autodiff.reach import Reach
from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.step import reached, state, step_count
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Value, ValueId, value_id
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class Differentiate(Pass):
    """Appends the backward ops, and for each use of a weight an output: a term of its gradient."""

    name: ClassVar[str] = "pp_differentiate"
    requires = (Fact.MODEL, Fact.ROLES)
    provides = (Fact.GRADIENTS, step_count.COUNTER, reached.FLAGS)
    conflicts = (Fact.STAGES,)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        weights: list[tuple[str, Value]] = []
        outputs: dict[str, Value] = {}
        for index, op in enumerate(ops.ops_of(unit.program)):
            Label(origin=index).apply(op)
            if name := ops.output_name(op):
                outputs[name] = op.operand_source(0)
            elif name := ops.state_name(op):
                key = unit.states[name].key
                if key and unit.optimizer.trains(key) and not op.result(0).stop_gradient:
                    weights.append((key, op.result(0)))

        with builder.inserting(Label(Role.BACKWARD)):
            is_scaled = state.LOSS_SCALE in unit.states
            seed = unit.refer(state.LOSS_SCALE) if is_scaled else paddle.full([], 1.0, "float64")
        values = [value for _, value in weights]
        found = append_backward(unit.program, outputs[state.LOSS_SUM], seed, values)
        terms = {weight: own for weight, (own, _) in found.items()}
        if not outputs[state.LOSS_COUNT].stop_gradient:
            raise CompileError(
                "the count that the model returns depends on its weights; return count.detach()"
            )
        if not any(terms.values()):
            raise CompileError("the loss depends on no parameter that the optimizer trains")
        numbers = Counter[str]()
        for key, term in ((k, term) for k, value in weights for term in terms[value_id(value)]):
            number, numbers[key] = numbers[key], numbers[key] + 1
            producer = term.get_defining_op()
            with builder.inserting(Label.of(producer), after=producer) as added:
                builder.output(term, f"{state.slot_name(key, state.GRADIENT_SLOT)}#{number}")
            added[-1].set_str_attr(state.GRADIENT_OF, key)
        reaches = [(key, found[value_id(v)][1]) for key, v in weights if terms[value_id(v)]]
        unit.put(reached.FLAGS, unit.repeats.spread_keys(_publish_flags(reaches)))
        unit.put(step_count.COUNTER, _counter(unit, outputs[state.LOSS_COUNT]))
        own_gradient.remove_all(unit.program)


def _publish_flags(reaches: list[tuple[str, Reach]]) -> dict[str, tuple[str, ...]]:
    """A weight is listed once for itself, and once more if it has a working copy."""
    certain = {key for key, reach in reaches if reach is None}
    names: dict[ValueId, str] = {}
    table: dict[str, tuple[str, ...]] = {}
    for key, reach in (pair for pair in reaches if pair[0] not in certain):
        flags = reach or {}
        for flag in (flag for flag in flags.values() if value_id(flag) not in names):
            name = names[value_id(flag)] = reached.flag_name(len(names))
            region = flag.get_defining_op()
            with builder.inserting(Label.of(region), after=region):
                # A micro-batch that only fills a slot reaches nothing.
                samples = builder.feed(state.SAMPLE_WEIGHT, state.SCALAR)
                builder.output((flag.astype("float64") * samples).reshape([1]), name)
        table[key] = (*table.get(key, ()), *(names[each] for each in flags))
    return table


def _counter(unit: Unit, count: Value) -> step_count.Counter | None:
    if not any(ops.feed_name(op) == step_count.FEED for op in ops.ops_of(unit.program)):
        return None
    buffers = step_count.constant_buffers(unit.program, unit.model.buffer_keys())
    try:
        return step_count.counter(count, buffers)
    except step_count.Uncountable:
        rules = own_gradient.all_in(unit.program)
        reader = next(each for each in rules if not is_linear(own_gradient.rule_of(each)))
        raise CompileError(
            f"the backward of {ops.describe(reader)} is not linear in its gradient, so it needs "
            "the step's count before the step; compute the count that the model returns from the "
            "batch alone"
        ) from None
