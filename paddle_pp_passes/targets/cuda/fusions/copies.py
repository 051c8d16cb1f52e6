"""Copies that the backward can do without."""

from __future__ import annotations

from collections.abc import Container
from typing import ClassVar

from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcome, FusionOutcomes
from paddle_pp_passes.analysis.places import PLACES
from paddle_pp_passes.ir import builder, kernel_ops, labels, ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.distributed.collectives import ALL_GATHER, degree_of
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.replacement import Replacement, replace_op, replace_ops
from paddle_pp_passes.ir.traits import Family, gpu_limits, traits_of
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import FREE, Operation, Value, dtype_name, type_of, users
from paddle_pp_passes.passes.base import Pass, register_pass

_DOWNCAST = "cross_entropy_with_softmax_bwd_w_downcast"


@register_pass
class RoundLossGradients(Pass):
    """The logits' gradient is rounded to bfloat16 as it is written, and never exists in float32."""

    name: ClassVar[str] = "pp_round_loss_gradients"
    requires = (Fact.GRADIENTS,)
    conflicts = (Fact.STAGES,)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        outcomes = unit.put(self.report, FusionOutcomes())
        for op in ops.ops_of(unit.program):
            if op.name() == "pd_op.cross_entropy_with_softmax_grad" and (casts := _rounding(op)):
                obstacle = _obstacle(op)
                outcomes.append(FusionOutcome("loss's gradient", labels.layer(op), obstacle))
                if obstacle is None:
                    _fuse(op, casts[-1].result(0))
        if outcomes:
            ops.remove_dead_ops(unit.program)


def _rounding(op: Operation) -> list[Operation]:
    """The casts that take its float32 result, and no more, to bfloat16."""
    casts, value = list[Operation](), op.result(0)
    while dtype_name(value.dtype) == "float32":
        if [user.name() for user in users(value)] != ["pd_op.cast"]:
            return []
        casts += users(value)
        value = casts[-1].result(0)
    return casts if dtype_name(value.dtype) == "bfloat16" else []


def _obstacle(op: Operation) -> str | None:
    given, softmax = op.attrs(), op.operand_source(1)
    is_plain = given["use_softmax"] and not given["soft_label"] and given["ignore_index"] == -100
    if not is_plain or given["axis"] not in (-1, softmax.ndim - 1):
        return "the kernel takes only hard labels, along the last axis, and ignores -100"
    return gpu_limits.obstacle(gpu_limits.Launch(_DOWNCAST, {"softmax": type_of(softmax)}))


def _fuse(op: Operation, rounded: Value) -> None:
    def insert() -> list[Value]:
        return kernel_ops.insert(_DOWNCAST, op.operands_source(), [type_of(rounded)]).results()

    replace_ops(Replacement(op, insert, [rounded]))


@register_pass
class ReshapeAfterGathers(Pass):
    """A gather's operand is mostly kept, so that reshaping it copies. Its result never is."""

    name: ClassVar[str] = "pp_reshape_after_gathers"
    requires = (Fact.GRADIENTS,)
    conflicts = (Fact.STAGES,)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        for op in [each for each in ops.ops_of(unit.program) if each.name() == ALL_GATHER]:
            reshape = op.operand_source(0).get_defining_op()
            if traits_of(reshape).family is not Family.RESHAPE or traits_of(reshape).is_grad:
                continue
            shapes = reshape.operand_source(0).shape, op.result(0).shape
            is_fixed = all(shape and min(shape) > 0 for shape in shapes)
            if is_fixed and reshape.result(0).has_one_use():
                replace_op(op, _gathered_first)
                reshape.erase()


def _gathered_first(op: Operation) -> list[Value]:
    part, gather = op.operand_source(0).get_defining_op().operand_source(0), builder.clone(op)
    gather.operand(0).set_source(part)
    builder.reshape_type(gather.result(0), (degree_of(op) * part.shape[0], *part.shape[1:]))
    return [builder.reshaped(gather.result(0), op.result(0).shape)]


@register_pass
class KeepOneShape(Pass):
    """Where the backward reads a value and its reshaped copy, only the copy waits for it.

    Attention's result is such a value: the kernel wants it by heads, and the next product does not.
    The forward's reshape is then in place, and `pp_view_kept_values` sees to the backward's.
    """

    name: ClassVar[str] = "pp_keep_one_shape"
    requires = (Fact.GRADIENTS, Fact.STAGES, Fact.ACCUMULATORS)
    conflicts = (Fact.SPLIT_BACKWARD, Fact.SCHEDULE)

    def run(self, unit: Unit) -> None:
        for op in ops.ops_of(unit.program):
            if traits_of(op).family is not Family.RESHAPE or labels.role(op) is not Role.FORWARD:
                continue
            value, copy = op.operand_source(0), op.result(0)
            maker = value.get_defining_op()
            if ops.is_source(maker) or value.shape.count(FREE) > 1 or 0 in value.shape:
                continue
            others = (each for each in users(value) if each.id() != op.id())
            readers = [each for each in others if ops.needs_buffer(each, value)]
            if len(readers) != 1 or not _reads_later(readers[0], value, op):
                continue
            is_kept = any(_reads_later(each, copy, op) for each in users(copy))
            if is_kept and not ops.is_overwritten(value) and not ops.is_overwritten(copy):
                _read_from_copy(readers[0], value, copy)


def _read_from_copy(reader: Operation, value: Value, copy: Value) -> None:
    with builder.inserting(Label.of(reader), before=reader):
        again = builder.reshaped(copy, value.shape)
    ops.replace_input(reader, value, again)


def _reads_later(reader: Operation, value: Value, forward: Operation) -> bool:
    is_later = labels.role(reader) is Role.BACKWARD and labels.stage(reader) == labels.stage(
        forward
    )
    return is_later and ops.needs_buffer(reader, value)


@register_pass
class ViewKeptValues(Pass):
    """A reshape of an earlier job's value would copy it. That of an alias is done in place."""

    name: ClassVar[str] = "pp_view_kept_values"
    requires = (Fact.JOBS,)
    optionally_requires = (Fact.GATHERS,)
    conflicts = (PLACES, Fact.STREAMS, Fact.SKIP_GC)

    def run(self, unit: Unit) -> None:
        for program in (e.program for plan in unit.plans.values() for e in plan.programs.values()):
            reshapes = {op.id(): op for op in ops.ops_of(program) if op.name() == "pd_op.reshape"}
            kept = ops.arguments_of(program).values() if reshapes else ()
            for op in [op for value in kept for op in _viewable(value, reshapes)]:
                with builder.editing(program), builder.inserting(Label.of(op), before=op):
                    op.operand(0).set_source(streams.alias(op.operand_source(0)))


def _viewable(value: Value, reshapes: Container[int]) -> list[Operation]:
    """Its reshapes, if it is only read in every shape: the executor knows of no aliases."""
    if value.persistable:
        return []
    readers = value.all_used_ops()  # `users` crashes on a block's argument.
    own = {e.id(): e for e in readers if e.id() in reshapes and e.operand_source(0).is_same(value)}
    if not own:
        return []
    others = [op for op in readers if op.id() not in own and ops.needs_buffer(op, value)]
    others += [reader for op in own.values() for reader in users(op.result(0))]
    shapes = value, *(op.result(0) for op in own.values())
    is_safe = all(map(_is_plain_product, others)) and not any(map(ops.is_overwritten, shapes))
    return list(own.values()) if is_safe else []


def _is_plain_product(op: Operation) -> bool:
    """It stays on the compute stream, and the executor never has it work in place."""
    traits = traits_of(op)
    return traits.family in (Family.MATMUL, Family.ATTENTION) and traits.in_place is None
