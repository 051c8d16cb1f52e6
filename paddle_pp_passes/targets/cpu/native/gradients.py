"""Fused kernels for the gradients of linear layers and embeddings, and for the AdamW update."""

from __future__ import annotations

from typing import ClassVar

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcome, FusionOutcomes
from paddle_pp_passes.analysis.patterns.weight_gradient import factors_of
from paddle_pp_passes.ir import builder, grouped, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.replacement import Replacement, replace_ops
from paddle_pp_passes.ir.traits.call import operand
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import (
    Operation,
    Program,
    Value,
    dtype_name,
    type_of,
    users,
    value_id,
)
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.targets.cpu.native import library, usage

_UPDATED = ("param", "moment1", "moment2", "beta1_pow", "beta2_pow")
_SETTINGS = ("beta1", "beta2", "epsilon")


@register_pass
class FuseCPUWeightGradients(Pass):
    """`accumulator += x.T @ gradient` becomes one product, so the gradient is never stored.

    A bias's or an embedding's gradient is likewise summed straight into its accumulator.
    """

    name: ClassVar[str] = "pp_fuse_cpu_weight_gradients"
    requires = (Fact.MODEL, Fact.GRADIENTS, Fact.ACCUMULATORS)
    conflicts = (Fact.SPLIT_BACKWARD, Fact.SCHEDULE)

    def run(self, unit: Unit) -> None:
        if usage.obstacle(unit):
            return
        outcomes = unit.put(self.report, FusionOutcomes())
        additions = [op for op in ops.ops_of(unit.program) if _adds_a_term(op)]
        # By the id of the gradient whose rows they sum.
        biases = {value_id(rows): op for op in additions if (rows := _summed_rows(op)) is not None}
        fused: list[Operation] = []
        for addition in additions:
            accumulator, term = addition.operands_source()
            producer = term.get_defining_op()
            if _is_of_lookups(producer):
                ids, _, rows = producer.operands_source()
                padding = producer.attrs()["padding_idx"]
                _call_in_place_of(addition, "pp_add_lookups", accumulator, ids, rows, padding)
                continue
            if producer.name() == grouped.OUTER:
                operands = *producer.operands_source(), accumulator
                _call_in_place_of(addition, "pp_experts_add_outer", *operands)
                outcomes.append(FusionOutcome("weight gradient", labels.layer(producer)))
                continue
            if not (factors := factors_of(term)):
                continue
            bias = biases.get(value_id(factors[1]))
            if bias is not None and labels.stage(bias) == labels.stage(addition):
                name = ops.state_name(bias.operand_source(0).get_defining_op())
                with builder.inserting(Label.of(addition), before=addition):
                    sums = unit.refer(str(name))
                _call_in_place_of(addition, "pp_add_linear", accumulator, *factors, sums)
                fused.append(biases.pop(value_id(factors[1])))
            else:
                _call_in_place_of(addition, "pp_add_product", accumulator, *factors)
            outcomes.append(FusionOutcome("weight gradient", labels.layer(producer)))
            if producer.num_results() == 2:  # It still makes the input's gradient.
                builder.drop_result(producer, 1)
        for addition in biases.values():
            accumulator, term = addition.operands_source()
            rows = term.get_defining_op().operand_source(0)
            _call_in_place_of(addition, "pp_add_rows", accumulator, rows)
        for addition in fused:
            addition.erase()
        ops.remove_dead_ops(unit.program)


def _call_in_place_of(op: Operation, name: str, *arguments: Value | float) -> None:
    replace_ops(Replacement(op, lambda: library.call(name, *arguments)))
    op.erase()


def _is_of_lookups(op: Operation) -> bool:
    is_embedding = op.name() == "pd_op.embedding_grad"
    return is_embedding and dtype_name(op.operand_source(0).dtype) in ("int32", "int64")


def _summed_rows(addition: Operation) -> Value | None:
    accumulator, term = (value.get_defining_op() for value in addition.operands_source())
    is_bias = ops.short_name(term) == "pp_sum_rows" and ops.state_name(accumulator)
    return term.operand_source(0) if is_bias else None


def _adds_a_term(op: Operation) -> bool:
    if op.name() != "pd_op.add_" or not op.result(0).use_empty():
        return False
    accumulator, term = op.operands_source()
    return term.has_one_use() and type_of(term) == type_of(accumulator) and usage.are_float32(term)


def fuse_update(unit: Unit, update: Program) -> None:
    """Scaling a gradient, AdamW and zeroing the gradient become one kernel.

    Paddle's own AdamW is vectorised only for AVX-512.
    """
    if not usage.obstacle(unit):
        for op in [each for each in ops.ops_of(update) if each.name() == "pd_op.adamw_"]:
            _replace_adamw(op)
        for op in ops.ops_of(update):
            if op.name() == "pd_op.full" and op.result(0).use_empty():
                op.erase()


def _replace_adamw(op: Operation) -> None:
    attributes, constants = op.attrs(), Constants()
    scaling = operand(op, "grad").get_defining_op()
    others = [user for user in users(operand(op, "grad")) if user.id() != op.id()]
    if scaling.name() != "pd_op.scale_" or [user.name() for user in others] != ["pd_op.fill_"]:
        return
    updated = [operand(op, name) for name in _UPDATED]
    tensors = [*updated, *scaling.operands_source(), operand(op, "learning_rate")]
    numbers = [constants.number(operand(op, name)) for name in _SETTINGS]
    settings = [number for number in numbers if number is not None]
    has_extras = any(attributes[name] for name in ("amsgrad", "use_global_beta_pow")) or any(
        operand(op, name).initialized() for name in ("master_param", "skip_update")
    )
    is_used = not all(result.use_empty() for result in op.results())
    if has_extras or is_used or None in numbers or not usage.are_float32(*tensors):
        return
    decay = attributes["coeff"] * attributes["with_decay"]
    _call_in_place_of(op, "pp_adamw", *tensors, *settings, attributes["lr_ratio"], decay)
    for replaced in (*others, scaling):
        replaced.erase()
