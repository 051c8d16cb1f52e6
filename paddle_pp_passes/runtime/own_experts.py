"""Filling a rank's part of a stack of experts from files, without reading the other experts."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_pp_passes.frontend.model import Weight
from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.ir.step.state import State
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime.checkpoint.parts import Part
from paddle_pp_passes.runtime.states import StateStore


def read_own_experts(
    unit: Unit, weight: Weight, holders: Sequence[tuple[StateStore, State]]
) -> bool:
    """False unless the lazy `weight` is spread, and can give some experts with `read_rows`."""
    read_rows = getattr(weight.tensor, "read_rows", None)
    parts = [Part.of(state, unit.process) for _, state in holders]
    by_expert = [[cut for cut in part.cuts if cut.split.axis == 0] for part in parts]
    if read_rows is None or any([cut.split for cut in cuts] != [Split(0)] for cuts in by_expert):
        return False
    for (store, state), part, (own,) in zip(holders, parts, by_expert, strict=True):
        (run,) = own.split.runs(weight.full_type.shape[0], own.degree, own.position)
        others = tuple(cut for cut in part.cuts if cut != own)
        store.allocate([*unit.buckets_around(state), state])
        store.write(state.name, part._replace(cuts=others).cut(read_rows(range(*run))))
    return True
