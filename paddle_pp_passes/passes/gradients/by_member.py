"""Updating each member of a stack by itself, where they cannot share one update."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import paddle

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.members import member_views
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Unit, Update
from paddle_pp_passes.ir.values import ITEM_BYTES


class MemberUpdates:
    """They work on views of the stack's states, or on copies if views would not be aligned."""

    def __init__(self, unit: Unit, update: Update) -> None:
        self._unit, self._whole = unit, update
        self._working = unit.states.get(state.slot_name(update.weight, state.WORKING_SLOT))
        wholes = unit.states[update.weight], unit.states[update.gradient], self._working
        parts = [list(member_views(unit, whole)) for whole in filter(None, wholes)]
        self._copies = not all(_is_aligned(unit, each) for own in parts for each in own)
        if self._copies:
            parts = [
                [replace(each, name=state.slot_name(each.name, "copy"), view=None) for each in own]
                for own in parts[:2]
            ]
        unit.states |= {s.name: replace(s, kind=StateKind.SHARD) for own in parts for s in own}
        self.updates = [
            replace(update, key=str(weight.key), weight=weight.name, gradient=gradient.name)
            for weight, gradient in zip(*parts[:2], strict=True)
        ]

    def before_norms(self) -> None:
        self._copy_out(self._whole.gradient, (each.gradient for each in self.updates))

    def before_updates(self) -> None:
        self._copy_out(self._whole.weight, (each.weight for each in self.updates))

    def after_updates(self) -> None:
        if not self._copies:
            return
        unit, weight = self._unit, self._unit.refer(self._whole.weight)
        joined = paddle.concat([unit.refer(each.weight).reshape([-1]) for each in self.updates])
        weight = builder.overwrite(weight, joined.reshape(weight.shape))
        if self._working:
            builder.overwrite(self._working.refer(), weight.astype(self._working.type.dtype))
        builder.zero_in_place(unit.refer(self._whole.gradient))

    def _copy_out(self, whole: str, names: Iterable[str]) -> None:
        if self._copies:
            own = [self._unit.states[name] for name in names]
            parts = paddle.split(self._unit.refer(whole).reshape([-1]), [s.type.numel for s in own])
            for each, part in zip(own, parts, strict=True):
                builder.overwrite(each.refer(), part.reshape(each.type.shape))


def _is_aligned(unit: Unit, view: State) -> bool:
    _, offset = view.view or ("", 0)
    return offset * ITEM_BYTES[view.type.dtype] % unit.target.alignment == 0
