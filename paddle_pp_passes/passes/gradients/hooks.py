"""Running the parameters' hooks as dynamic mode does: once, on the gradient of the whole step."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend.parameter_hooks import GRADIENT_FEED, TracedHooks
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.step import state, totals
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.traits.entry import Family
from paddle_pp_passes.ir.unit import Unit, Update
from paddle_pp_passes.ir.values import Value, ValueId, value_id

_KEEP_PLACES = frozenset({"assign", "cast", "full_like", "share_data_"})


def check_hooks(unit: Unit, hooks: dict[str, TracedHooks], *, is_sharded: bool) -> None:
    for key, traced in hooks.items():
        is_divided = is_sharded or unit.states[key].type != unit.model.weights[key].full_type
        if is_divided and not _works_on_parts(traced):
            raise CompileError(
                f"the gradient hook of {key} needs the whole tensor, which sharding or tensor "
                f"parallelism divides; there a hook may only map each element:\n{traced.line}"
            )
        for other in traced.keys.values():
            is_elsewhere = not set(unit.weight_stages[key]) <= set(unit.weight_stages[other])
            if is_elsewhere and unit.optimizer.trains(other):
                raise CompileError(
                    f"the gradient hook of {key} reads {other}, which another stage trains:\n"
                    f"{traced.line}"
                )


def _works_on_parts(traced: TracedHooks) -> bool:
    return not traced.keys and all(
        ops.feed_name(op)
        or traits_of(op).family is Family.ELEMENTWISE
        or ops.short_name(op) in _KEEP_PLACES
        or (op.name() == "pd_op.full" and op.result(0).shape in ([], [1]))
        for op in ops.ops_of(traced.program)
    )


def apply_hooks(unit: Unit, hooks: dict[str, TracedHooks], updates: Sequence[Update]) -> None:
    """On every rank, before the norms. Accumulators hold sums, and go on holding them."""
    count = unit.declare(totals.running(unit.metrics))[1:2] / unit.mesh.copies([unit.mesh.data])
    if unit.mesh.size > 1:
        count = collectives.all_reduce_in_place(count, unit.rings.world().id)
    factor = paddle.where(count > 0, count, paddle.ones_like(count)).reshape([])
    if state.LOSS_SCALE in unit.states:
        factor = factor * unit.refer(state.LOSS_SCALE)
    for update in (update for update in updates if update.key in hooks):
        total = unit.refer(update.gradient)
        own = factor.astype(total.dtype)
        hooked = _copy(unit, hooks[update.key], total / own) * own
        # An overflow must still be found, if the hook clips it away.
        builder.overwrite(total, hooked + total * 0 if state.LOSS_SCALE in unit.states else hooked)


def _copy(unit: Unit, traced: TracedHooks, gradient: Value) -> Value:
    copies: dict[ValueId, Value] = {key: unit.refer(name) for key, name in traced.keys.items()}
    all_ops = ops.ops_of(traced.program)
    (whole,) = (op.result(0) for op in all_ops if ops.feed_name(op) == GRADIENT_FEED)
    copies[value_id(whole)] = gradient
    for op in (op for op in all_ops if op.name() not in ops.NAMING):
        if op.name() == ops.DETACH:  # See `ops.remove_detaches`.
            copies[value_id(op.result(0))] = copies[value_id(op.operand_source(0))]
            continue
        copy = builder.clone(op, lambda value: copies[value_id(value)])
        for result, copied in zip(op.results(), copy.results(), strict=True):
            copies[value_id(result)] = copied
            if gradient.shape != whole.shape == result.shape and ops.inputs(op):  # Of a part.
                builder.reshape_type(copied, tuple(gradient.shape))
    return copies[value_id(traced.result)]
