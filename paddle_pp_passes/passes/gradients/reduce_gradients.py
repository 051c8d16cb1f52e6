"""Summing gradients over the replicas, and over the ranks that share a tied weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.topology import MeshAxis
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.unit import Fact, Unit, Update
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Kind


@register_pass
class ReduceGradients(Pass):
    """All-reduces each gradient along its partial axes, and over the ranks that share its weight.

    Replicas reduce a stage's gradients as soon as its last backward is done. Tied copies are summed
    at the end of the step, since their stages finish at different times. So are tensor-parallel
    ranks' terms for a whole weight, such as a norm's under sequence parallelism.
    """

    name: ClassVar[str] = "pp_reduce_gradients"
    requires = (Fact.MODEL, Fact.STAGES, Fact.ACCUMULATORS, Fact.SCHEDULE)
    optionally_requires = (Fact.SHARDS, Fact.SCATTERS)
    provides = (Fact.REDUCTIONS,)

    def run(self, unit: Unit) -> None:
        unit.updates, holders = _choose_updates(unit)
        updates = [each for each in unit.updates if each.key not in unit.sharding.bucket_of]

        def kind(update: Update) -> tuple[int, int, str, str]:
            """Fusion stops where the ring or the dtype changes, and at a gradient that is alone."""
            replicas, dtype = _reductions(unit, update)[0], unit.states[update.gradient].type.dtype
            return update.stage, len(holders[update.key]), replicas.name, dtype

        for update in sorted(updates, key=kind):
            replicas, _ = _reductions(unit, update)
            if replicas.size > 1:
                with builder.inserting(Label(Role.OPTIMIZE, update.stage, Kind.REDUCE_GRAD)):
                    gradient, ring = unit.refer(update.gradient), unit.rings.over(replicas).id
                    reduced = collectives.all_reduce_in_place(gradient, ring)
                if len(holders[update.key]) > 1:  # Each holder would put it in another bucket.
                    collectives.keep_alone(reduced.get_defining_op())
        for update in updates:
            rank = unit.schedule.placement[update.stage]
            reduce_tied(unit, update.gradient, rank, holders[update.key])
        for update in unit.updates:
            _, late = _reductions(unit, update)
            if late.size > 1:
                rank = unit.schedule.placement[update.stage]
                summing = _reduce_at_the_end(unit, update.gradient, rank, unit.rings.over(late).id)
                if len(holders[update.key]) > 1:
                    collectives.keep_alone(summing)


def _reductions(unit: Unit, update: Update) -> tuple[MeshAxis, MeshAxis]:
    return unit.mesh.reductions(unit.states[update.gradient].placement.partial)


class Owners:
    """Chooses the stage that reduces and updates a weight, on each rank that holds it.

    Stages on one rank share an accumulator, so it is the one whose backward ends last.
    """

    def __init__(self, unit: Unit) -> None:
        self._placement = unit.schedule.placement
        self._done_at = {
            action.stage: index
            for rank in range(unit.schedule.num_ranks)
            for index, action in enumerate(unit.schedule.actions(rank))
            if action.kind is Kind.REDUCE_GRAD
        }

    def of(self, stages: Sequence[int]) -> dict[int, int]:
        """For a weight that these stages use: its owner on each pipeline rank that holds it."""
        owners = {self._placement[s]: s for s in sorted(stages, key=self._done_at.__getitem__)}
        return dict(sorted(owners.items()))


def reduce_tied(unit: Unit, gradient: str, rank: int, holders: Sequence[int]) -> None:
    """Insert one holder's part of the sum over all holders, if there are several."""
    if len(holders) > 1:
        collectives.keep_alone(
            _reduce_at_the_end(unit, gradient, rank, unit.rings.tied(holders).id)
        )


def _reduce_at_the_end(unit: Unit, gradient: str, rank: int, ring: int) -> Operation:
    with builder.inserting(Label(Role.OPTIMIZE, unit.first_stage(rank), Kind.TOTALS)):
        return collectives.all_reduce_in_place(unit.refer(gradient), ring).get_defining_op()


def _choose_updates(unit: Unit) -> tuple[list[Update], dict[str, list[int]]]:
    """Those of this replica's weights or pieces of them, and the pipeline ranks that hold each."""
    all_owners, updates, holders = Owners(unit), [], {}
    for key in dict.fromkeys((*unit.sharding.bucket_of, *unit.weight_stages)):
        bucket = unit.sharding.bucket_of.get(key)
        weight = bucket.master.piece_name(key) if bucket else key
        gradient = state.slot_name(weight, state.GRADIENT_SLOT)
        if gradient in unit.states:
            owners = all_owners.of(unit.weight_stages[key])
            differs_along = [axis for axis, _ in unit.states[weight].placement.splits]
            differs_along += [bucket.group] if bucket else []
            holders[key], copies = list(owners), len(owners) * unit.mesh.copies(differs_along)
            updates += [Update(key, stage, weight, gradient, copies) for stage in owners.values()]
    return updates, holders
