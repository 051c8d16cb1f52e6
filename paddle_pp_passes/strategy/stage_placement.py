"""Matching the way that a model's layers are placed with what its schedule needs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from paddle_pp_passes.errors import ScheduleError
from paddle_pp_passes.schedule import (
    canonical_name,
    looped_placement,
    read_schedule,
    stages_per_rank_of,
    v_placement,
)
from paddle_pp_passes.schedule.stages import StagePlacement

_V_SHAPED = ("ZBV", "ZBVPP", "DualPipeV")


def placements_for(mode: str, ranks: int, vpp_degree: int) -> list[StagePlacement]:
    """The ranks of the stages that the schedule can run on, the preferred way first."""
    name = canonical_name(mode)
    if name is None:
        return [read_schedule(mode, ranks, None, None).placement]
    usual = stages_per_rank_of(name)
    try:
        counts = [stages_per_rank_of(name, vpp_degree)]
    except ScheduleError:  # Paddle's 1F1B ignores the field too.
        counts = [usual]
    if vpp_degree == 1:  # The field's default, so it may say nothing.
        counts = [usual, *counts] if name in _V_SHAPED else [*counts, usual]
    shapes = [v_placement] if name in _V_SHAPED else [looped_placement]
    shapes += [v_placement] if name == "auto" else []
    return list(dict.fromkeys(shape(ranks, count) for count in counts for shape in shapes))


def visits_of(placement: Sequence[int]) -> tuple[int, ...]:
    return tuple(rank for rank, _ in groupby(placement))


def misplaced(mode: str, wanted: StagePlacement, visits: Sequence[int]) -> ScheduleError:
    def listed(ranks: Sequence[int]) -> str:
        return ", ".join(map(str, ranks))

    ranks = max(wanted) + 1
    advice = ""
    if len(wanted) > ranks and wanted == looped_placement(ranks, len(wanted) // ranks):
        advice = ", or leave them in order and set vpp_seg_method to the name of their class"
    elif len(wanted) > ranks:
        advice = " (a V), with the labels and the loss on the last of these"
    return ScheduleError(
        f"the model passes through pipeline meshes {listed(visits)}, which {mode} cannot run; "
        f"cut the layers into {len(wanted)} groups, and place those on meshes {listed(wanted)}"
        + advice
    )
