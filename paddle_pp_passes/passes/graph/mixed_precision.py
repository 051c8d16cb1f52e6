"""Computing in a narrower dtype than the weights are kept in."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import ClassVar

from paddle_pp_passes.analysis.patterns.attention import ops_that_may_hide_a_row
from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.labels import Label, Mark, has_mark, keeps_precision
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import StateKind
from paddle_pp_passes.ir.traits import Family, Precision, traits_of
from paddle_pp_passes.ir.traits.host import host_operands
from paddle_pp_passes.ir.traits.table import current_name
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import (
    ITEM_BYTES,
    Operation,
    Program,
    Value,
    ValueId,
    dtype_name,
    is_float,
    value_id,
)
from paddle_pp_passes.options import MixedPrecision
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.gradients import loss_scaling


@register_pass
class MixPrecision(Pass, MixedPrecision):
    """Casts products and lookups to a narrower dtype, and gives them working copies of weights.

    The model's own weights are the masters. The optimizer refreshes the working copies from them,
    and gradients add up in the masters' dtype. A frozen weight needs no master.
    """

    name: ClassVar[str] = "pp_mixed_precision"
    requires = (Fact.MODEL, Fact.ROLES)
    optionally_requires = (Fact.FUSED_FORWARD,)
    conflicts = (Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        wide = {w.full_type.dtype for w in unit.model.weights.values() if w.full_type.is_float}
        if not any(ITEM_BYTES[dtype] > ITEM_BYTES[self.dtype] for dtype in wide):
            raise ConfigError(
                f"mix_precision: {self.dtype} is not narrower than the model's {', '.join(wide)}"
            )
        # bfloat16 has the range of float32, so its gradients do not vanish.
        if unit.training and self.dtype != "bfloat16":
            loss_scaling.enable(unit, self)
        white, black = (
            set(map(current_name, names))
            for names in (self.custom_white_list, self.custom_black_list)
        )
        caster, left_alone = _Caster(unit, self.dtype), _left_alone(unit.program)
        for op in ops.ops_of(unit.program):
            name, precision = ops.short_name(op), traits_of(op).precision
            if is_copied_to_users(op) or op.name() in ops.UNPACKING or precision is Precision.ANY:
                continue
            leads = precision is Precision.NARROW or name in white
            leads |= has_mark(op, Mark.FEEDS_PRODUCTS) and "matmul" not in black
            follows = precision is Precision.FOLLOWS and any(
                map(caster.is_narrowed, tensor_inputs(op))
            )
            is_wide = name in black or op.id() in left_alone
            if (leads or follows) and not is_wide and not ops.mutated(op):
                caster.narrow(op)
            else:
                caster.keep_wide(op)
        ops.remove_dead_ops(unit.program)
        # Those dtypes run only on devices, so that the host can keep what rounding changes.
        if ITEM_BYTES[self.dtype] == 2:
            _drop_masters(unit, self.dtype)


def _drop_masters(unit: Unit, dtype: str) -> None:
    """Keep in `dtype` the frozen weights that training reads only so. Evaluation follows it."""
    references: dict[str | None, list[Operation]] = defaultdict(list)
    for op in ops.ops_of(unit.program):
        references[ops.state_name(op)].append(op)
    working = {key: state.slot_name(key, state.WORKING_SLOT) for key in unit.model.weights}
    if unit.training:
        keys = [
            key
            for key, weight in unit.model.weights.items()
            if references[working[key]] and not references[key] and not unit.optimizer.trains(key)
            if weight.saved_keys and hasattr(weight.tensor, "trainable")
        ]
    else:
        keys = [key for key in unit.model.weights if unit.states[key].rounded_from]
    for key in dict.fromkeys(unit.repeats.spread_names(keys)):
        held, wide = unit.states[key], unit.model.weights[key].full_type.dtype
        unit.states[key] = replace(held, type=replace(held.type, dtype=dtype), rounded_from=wide)
        unit.states.pop(working[key], None)
        for op in (*references[working[key]], *references[key]):
            old = op.result(0)
            with builder.inserting(Label.of(op), before=op):
                new = unit.refer(key)
                new = new if new.dtype == old.dtype else new.astype(wide)
            new.stop_gradient = True
            old.replace_all_uses_with(new)
            op.erase()


def _left_alone(program: Program) -> set[int]:
    """The ids of the ops that the model guards, and of those that apply a mask to scores.

    In half precision a mask may overflow to minus infinity, and a row of that has no softmax.
    """
    found, constants = list[Operation](), Constants()
    for op in ops.ops_of(program):
        # The attention kernels take nothing but half precision, in dynamic mode too.
        if keeps_precision(op) and traits_of(op).family is not Family.ATTENTION:
            found.append(op)
        if op.name() == "pd_op.softmax":
            found += ops_that_may_hide_a_row(op, constants)
    return {op.id() for op in found}


class _Caster:
    def __init__(self, unit: Unit, dtype: str) -> None:
        self._unit = unit
        self._dtype = dtype
        self._original: dict[ValueId, str] = {}  # The dtypes of the values that were narrowed.
        self._casts: dict[ValueId, Value] = {}

    def is_narrowed(self, value: Value) -> bool:
        return value_id(value) in self._original

    def keep_wide(self, op: Operation) -> None:
        self._cast_inputs(op, list(filter(self.is_narrowed, tensor_inputs(op))))

    def narrow(self, op: Operation) -> None:
        left = set(map(value_id, host_operands(op)))  # Attributes, such as a factor or a rate.
        if (names := traits_of(op).float32_in_half) and ITEM_BYTES[self._dtype] == 2:
            slots = zip(
                op.get_input_names() + op.get_output_names(),
                op.operands_source() + op.results(),
                strict=True,
            )
            left |= {value_id(value) for name, value in slots if name in names}
        operands = [value for value in tensor_inputs(op) if value_id(value) not in left]
        results = [value for value in ops.outputs(op) if value_id(value) not in left]
        self._cast_inputs(op, list(filter(self._is_wide, operands)))
        for result in results:
            parts = [part for user in result.all_used_ops() for part in _unpacked(user)]
            for value in filter(self._is_wide, parts or [result]):
                self._original[value_id(value)] = dtype_name(value.dtype)
                builder.retype(value, self._dtype)
            if parts:
                builder.retype_vector(result, parts)

    def _is_wide(self, value: Value) -> bool:
        return is_float(value) and ITEM_BYTES[dtype_name(value.dtype)] > ITEM_BYTES[self._dtype]

    def _cast_inputs(self, op: Operation, values: list[Value]) -> None:
        for value in values:
            if value_id(value) not in self._casts:
                with builder.inserting(Label.of(op), before=op):
                    self._casts[value_id(value)] = self._in_other_dtype(value)
                self._casts[value_id(value)].stop_gradient = value.stop_gradient
        builder.redirect(op, {value_id(value): self._casts[value_id(value)] for value in values})

    def _in_other_dtype(self, value: Value) -> Value:
        name = ops.state_name(value.get_defining_op())
        if name is None:
            return value.astype(self._original.get(value_id(value), self._dtype))
        master = self._unit.states[name]
        working = replace(
            master,
            name=state.slot_name(name, state.WORKING_SLOT),
            kind=StateKind.WORKING_COPY,
            type=replace(master.type, dtype=self._dtype),
            slot=state.WORKING_SLOT,
        )
        return self._unit.declare(working)


def _unpacked(op: Operation) -> list[Value]:
    return ops.outputs(op) if op.name() in ops.UNPACKING else []
