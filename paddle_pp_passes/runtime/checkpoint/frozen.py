"""The optimizer's state that a checkpoint has for weights which are frozen now."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from paddle_pp_passes.ir.step.state import State, StateKind, slot_name
from paddle_pp_passes.ir.values import TensorType
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.checkpoint.format import Checkpoint
from paddle_pp_passes.runtime.checkpoint.parts import Part
from paddle_pp_passes.runtime.states import StateStore


def unwanted_slots(
    checkpoint: Checkpoint, wanted: Collection[tuple[str, str | None]], held: Iterable[State]
) -> list[State]:
    """Of each slot that no rank wants, what goes with a weight in `held`."""
    slots: dict[str, dict[str, bool]] = defaultdict(dict)
    for (key, slot), stored in checkpoint.tensors.items():
        if slot is not None and (key, slot) not in wanted:
            slots[key][slot] = stored[0].part.span is not None
    return [
        replace(
            each,
            name=slot_name(each.name, slot),
            kind=StateKind.OPTIMIZER,
            slot=slot,
            span=each.span if per_element else None,
            view=None,
        )
        for each in held
        if each.kind is StateKind.WEIGHT
        for slot, per_element in slots[str(each.key)].items()
    ]


def parked_store(checkpoint: Checkpoint, slots: Iterable[State], rank: int) -> StateStore:
    """In host memory, where it waits for the weights to be trained again."""
    store = StateStore(core.CPUPlace())
    for each in slots:
        array = checkpoint.read_part(Part.of(each, rank))
        kind = TensorType(array.shape, array.dtype.name.replace("uint16", "bfloat16"))
        store.states[each.name] = replace(each, type=kind)
        store.write(each.name, array)
    return store
