"""`recompute="auto"`: what each stage makes again, decided together with the schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from paddle_pp_passes.analysis.activations.frontier import StageActivations
from paddle_pp_passes.analysis.activations.rank import StagePick
from paddle_pp_passes.analysis.activations.reading import RegionOps, StageOps, read_stages
from paddle_pp_passes.analysis.activations.region import ways_of
from paddle_pp_passes.analysis.cost.offload import relieved
from paddle_pp_passes.analysis.cost.stage_costs import StageProfiler, Trips
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Value, ValueId, value_id
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.activations.search import ActivationSearch
from paddle_pp_passes.passes.base import register_pass
from paddle_pp_passes.passes.graph.recompute import Recompute, run_again
from paddle_pp_passes.passes.partition.fit_schedule import (
    SCHEDULE_SEARCH,
    FitSchedule,
    schedule_pass,
    searching_pass,
)
from paddle_pp_passes.passes.partition.schedule import BuildSchedule
from paddle_pp_passes.schedule import Kind, Schedule
from paddle_pp_passes.schedule.actions import parts
from paddle_pp_passes.schedule.auto.fitting import Option


class StageRecomputation(NamedTuple):
    """What was decided for a stage. The figures are for one micro-batch."""

    kept_bytes: int
    saved_bytes: int
    seconds: float
    share: float
    """Those seconds, over the stage's forward and backward without them."""
    dropped: dict[str, int]
    """How many results of each kind of op are not kept."""


RECOMPUTATION = Result[list[StageRecomputation]]("a choice of what to recompute")


@register_pass
class FitActivations(FitSchedule):
    """Orders the jobs, and recomputes the activations that cost least time for their bytes.

    It takes the place of the schedule's pass. Where all fits, it changes no op.
    """

    name: ClassVar[str] = "pp_fit_activations"
    optionally_requires = BuildSchedule.optionally_requires
    provides = (*FitSchedule.provides, RECOMPUTATION)

    order: BuildSchedule | None = None
    """The schedule, unless that is to be searched for."""
    no_recompute_layers: tuple[int | str, ...] = ()
    decision: Any = None
    """A `Decision` that an earlier compile, or that of the first rank, has come to."""

    @classmethod
    def of(cls, options: PipelineOptions) -> FitActivations:
        order = schedule_pass(options)
        return cls(
            **dict(searching_pass(options)),
            order=order if isinstance(order, BuildSchedule) else None,
            no_recompute_layers=options.no_recompute_layers,
        )

    def needs_split_backward(self, ranks: int, stages_per_rank: int) -> bool:
        needs = self.order.needs_split_backward if self.order else super().needs_split_backward
        return needs(ranks, stages_per_rank)

    def run(self, unit: Unit) -> None:
        spared = Recompute(no_recompute_layers=self.no_recompute_layers).spared_layers(unit.model)
        profiler = StageProfiler(unit, offloads=False)
        hardware = profiler.model.hardware
        if self.order:
            self.order.run(unit)
        given = _compute_jobs(unit.schedule) if self.order else None
        plain = self.search(unit, profiler, given.placement if given else None)
        is_open, options = self.memory_limit is not None, plain.options
        if not unit.model.signature.is_bounded and (is_open or hardware.memory_bytes):
            # Only each batch will say how much room there is, so leave it the most.
            is_open, given = True, given or plain.best(()).schedule
            options = (Option(given.placement, (0.0,) * given.num_ranks),)
        elif given:
            limit = float("inf") if self.memory_limit is None else self.memory_limit
            fixed = plain.fixed_bytes[given.placement]
            options = (Option(given.placement, tuple(limit - each for each in fixed)),)

        stages = read_stages(unit, profiler, spared)
        regions = [stage.regions() if is_open else [] for stage in stages]
        choices = tuple(
            StageActivations.of(cost, stages[n], regions[n], profiler, n)
            for n, cost in enumerate(plain.workload.stages)
        )
        if "activations" in unit.offload:
            choices = tuple(_offloading(own, profiler.trips(n)) for n, own in enumerate(choices))
        search = ActivationSearch(plain.workload, options, plain.fixed_bytes, choices, given)
        unit.put(SCHEDULE_SEARCH, search)
        if self.decision:
            search.settle(self.reserved, self.decision)
        fitted, picks, _ = search.decide(self.reserved)
        job = Kind.I if unit.has(Fact.SPLIT_BACKWARD) else Kind.B
        unit.put(
            RECOMPUTATION,
            [_apply(*each, job) for each in zip(stages, regions, picks, strict=True)],
        )
        if not self.order:
            self.adopt(unit, fitted.schedule)


def _offloading(stage: StageActivations, trips: Trips) -> StageActivations:
    reloading = relieved(stage.cost.b, Kind.B, trips.chosen).peak_bytes - stage.cost.b.peak_bytes
    movable, offloaded = (sum(trip.most for trip in own) for own in trips)
    # What the forward makes last, and the backward needs first, has no time for the way.
    staying = stage.cost.f.left_bytes - movable + 2 * reloading
    return replace(
        stage, offloaded_bytes=offloaded, reloading_bytes=reloading, staying_bytes=staying
    )


def _compute_jobs(schedule: Schedule) -> Schedule:
    return schedule.with_rows(
        [cell for cell in row if parts(cell)[0].kind.is_compute] for row in schedule.rows
    )


def _apply(
    stage: StageOps, regions: Sequence[RegionOps], pick: StagePick, job: Kind
) -> StageRecomputation:
    """What a W reads is made in I, so nothing is made twice, and a W keeps what it did before."""
    dropped = Counter[str]()
    for (region, positions, steps, values), way in zip(regions, pick.ways, strict=True):
        repeats, again = ways_of(region).repeats[way], dict[ValueId, Value]()
        for step in sorted(repeats, key=lambda step: (repeats[step], step)):
            original, reader = steps[step], stage.ops[positions[repeats[step]]]
            assert reader is not None
            copy = run_again(original, reader, again)
            Label(job=job).apply(copy)
            if streams.stream(copy) and copy.name() in collectives.COLLECTIVES:
                streams.set_stream(copy, collectives.own_stream(copy))
            again |= dict(zip(map(value_id, original.results()), copy.results(), strict=True))
        for activation, value in zip(region.activations, values, strict=True):
            if activation.backward and activation.maker in repeats:
                dropped[_kind_of(value)] += 1
                for reader in stage.readers[key := value_id(value)]:
                    builder.redirect(reader, {key: again[key]})
    f, _, _, b = pick.cost
    share = pick.seconds / max(1e-12, f.seconds + b.seconds - pick.seconds)
    kept, saved = round(f.left_bytes + pick.offloaded_bytes), round(pick.saved_bytes)
    return StageRecomputation(kept, saved, pick.seconds, share, dict(dropped.most_common()))


def _kind_of(value: Value) -> str:
    op = value.get_defining_op()
    if op.name() in ops.UNPACKING:
        op = op.operand_source(0).get_defining_op()
    return traits_of(op).stem.rpartition(".")[2].removeprefix("pp_")
