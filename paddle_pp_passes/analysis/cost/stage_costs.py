"""The time and memory of each stage's jobs, before there is a schedule or a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from paddle_pp_passes.analysis.cost.offload import HostQueues, Trip, relieved
from paddle_pp_passes.analysis.cost.phases import is_exchange, phases_of
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.memory.program import ProgramRun, ValueBytes
from paddle_pp_passes.analysis.memory.variables import BlockVariables
from paddle_pp_passes.hardware import Hardware, Link
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits.work import size_in_bytes
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Value, ValueId, is_tensor, value_id
from paddle_pp_passes.schedule import Costs, Kind
from paddle_pp_passes.schedule.auto.workload import KINDS, JobCost, StageCost, Workload
from paddle_pp_passes.schedule.interleaving import Phases, in_sequence
from paddle_pp_passes.targets.base import Target

F, I, W, B = Kind.F, Kind.I, Kind.W, Kind.B
_Key = tuple[int, Kind]
_Values = dict[ValueId, Value]
_LATER = {F: (I, W), I: (W,), W: (), B: ()}
# A device with streams holds a message until the peer has received it.
_MESSAGES_PER_CUT = 2


class StageFigures(NamedTuple):
    """One stage's costs for one micro-batch."""

    jobs: StageCost
    """Without the bytes that wait in host memory."""
    received_bytes: int
    """What its F gets from other stages."""
    doubled_bytes: int
    """Of that, what both this stage and the one that made it keep for their backwards."""
    feed_bytes: int


class Trips(NamedTuple):
    """Of a stage's activations to the host."""

    possible: list[Trip]
    chosen: list[Trip]
    """Those that cost no time."""


def stage_costs(unit: Unit) -> Costs:
    """The times and activation sizes of each stage's jobs."""
    return workload_of(unit, StageProfiler(unit).all_figures(), 1).costs


def workload_of(unit: Unit, figures: Sequence[StageFigures], microbatches: int) -> Workload:
    """The scheduling problem for these stages, with the costs of their messages."""
    crossing = [each.received_bytes for each in figures[1:]]
    model, jobs = CostModel(unit), [each.jobs for each in figures]
    return with_messages(jobs, crossing, model.hardware, model.pipeline_link, microbatches)


def with_messages(
    stages: Sequence[StageCost],
    crossing: Sequence[float],
    hardware: Hardware,
    link: Link,
    microbatches: int,
) -> Workload:
    """Add the time to send and receive to each job. `crossing` has the bytes at each cut."""
    ends = [0.0, *(hardware.message_seconds(link, nbytes) for nbytes in crossing), 0.0]

    def slowed(job: JobCost, stage: int) -> JobCost:
        return job._replace(seconds=job.seconds + ends[stage] + ends[stage + 1])

    jobs = (
        StageCost(slowed(f, stage), slowed(i, stage), w, slowed(b, stage))
        for stage, (f, i, w, b) in enumerate(stages)
    )
    hop = link.seconds(sum(crossing) / len(crossing)) if crossing else 0.0
    return Workload(tuple(jobs), hop, microbatches)


def in_flight_bytes(stages: Sequence[int], crossing: Sequence[float], target: Target) -> float:
    """Of the rank that has `stages`. `crossing[s]` is the bytes from stage s to the next."""
    before = (s - 1 for s in stages if s > 0 and s - 1 not in stages)
    after = (s for s in stages if s < len(crossing) and s + 1 not in stages)
    return _MESSAGES_PER_CUT * sum(crossing[s] for s in (*before, *after)) * target.has_streams


class _RememberingModel(CostModel):
    """A profile asks about each op many times, and changes none."""

    def __init__(self, unit: Unit) -> None:
        super().__init__(unit)
        self._seconds_by_op: dict[int, float] = {}

    def seconds(self, op: Operation) -> float:
        if (key := op.id()) not in self._seconds_by_op:
            self._seconds_by_op[key] = super().seconds(op)
        return self._seconds_by_op[key]


class StageProfiler:
    """Costs each stage's jobs in the unsplit program, with the memory estimator's own model."""

    def __init__(self, unit: Unit, *, offloads: bool = True) -> None:
        """Without `offloads`, all activations stay on the device, whatever the unit's option."""
        self._offloads = offloads and "activations" in unit.offload
        self._unit, self.model = unit, _RememberingModel(unit)
        self._known_phases: dict[_Key, Phases] = {}
        self._ops: dict[_Key, list[Operation]] = defaultdict(list)
        self._taken: dict[_Key, _Values] = defaultdict(dict)
        self._read: dict[_Key, set[ValueId]] = defaultdict(set)
        self._feeds: dict[int, _Values] = defaultdict(dict)
        self._maker: dict[ValueId, _Key] = {}
        self._levels: dict[_Key, list[int]] = {}
        for op in ops.ops_of(unit.program):
            stage, kind = labels.stage(op), labels.job(op)
            if stage is not None and kind in _LATER and not is_copied_to_users(op):
                self._add(op, stage, I if kind is B else kind)
        self._published: dict[_Key, _Values] = defaultdict(dict)
        self._sent: set[ValueId] = set()
        for (stage, _), taken in self._taken.items():
            for key, value in taken.items():
                self._published[self._maker[key]][key] = value
                self._sent.update([key] if self._maker[key][0] != stage else [])

    def _add(self, op: Operation, stage: int, kind: Kind) -> None:
        job = stage, kind
        packing = [value.get_defining_op() for value in ops.inputs(op) if ops.is_packed(value)]
        for each in (job,) if kind is F else (job, (stage, B)):
            self._ops[each] += [*packing, op]
        for value in tensor_inputs(op):
            key = value_id(value)
            if key not in self._maker:
                if (producer := value.get_defining_op()) and ops.feed_name(producer):
                    self._feeds[stage][key] = value
            elif self._maker[key] != job and is_tensor(value):
                self._taken[job][key] = value
                self._read[job].update([key] if ops.needs_buffer(op, value) else [])
        self._maker |= dict.fromkeys(map(value_id, ops.outputs(op)), job)

    def ops_of(self, stage: int, kind: Kind) -> list[Operation]:
        return self._ops[stage, kind]

    def levels(self, stage: int, kind: Kind) -> list[int]:
        """After `figures`: the bytes while each of a job's ops runs, counted from its start."""
        return self._levels[stage, kind][: len(self._ops[stage, kind])]

    def is_sent(self, key: ValueId) -> bool:
        return key in self._sent

    def all_figures(self) -> list[StageFigures]:
        return [self.figures(stage) for stage in range(self._unit.num_stages)]

    def phases(self, stage: int) -> tuple[Phases, ...]:
        """Of its F, I, W and B."""
        return tuple(self._phases(stage, kind) for kind in KINDS)

    def _phases(self, stage: int, kind: Kind) -> Phases:
        if (job := (stage, kind)) not in self._known_phases:
            pieces = [[op] for op in self._ops[job]] or [[]]
            self._known_phases[job] = tuple(phases_of(pieces, self.model).values())
        return self._known_phases[job]

    def _overlaps(self, stage: int) -> bool:
        own = (*self._ops[stage, F], *self._ops[stage, B])
        return self._unit.target.has_streams and any(map(is_exchange, own))

    def figures(self, stage: int) -> StageFigures:
        model, aliases = self.model, dict[str, str]()
        sizes = ValueBytes(model.largest_shape_of, self._unit.target)
        seconds = {k: sum(map(model.seconds, self._ops[stage, k])) for k in (F, I, W)}
        seconds[B] = seconds[I] + seconds[W]
        if self._overlaps(stage):
            seconds |= {k: in_sequence(self._phases(stage, k)).seconds for k in KINDS}
        jobs = {
            kind: JobCost(
                seconds[kind] + model.hardware.job_seconds,
                *self._memory(stage, kind, sizes, aliases),
            )
            for kind in self._kinds(stage)
        }
        trips = self.trips(stage).chosen if self._offloads else []
        jobs = {kind: relieved(job, kind, trips) for kind, job in jobs.items()}
        costs = StageCost(jobs[F], jobs.get(I, jobs[B]), jobs.get(W, JobCost()), jobs[B])
        received = self._received(stage, F)
        doubled = (
            value
            for key, value in received.items()
            if key in self._kept(stage, F) and key in self._kept(self._maker[key][0], F)
        )
        sizes_of = map(
            self._nbytes, (received.values(), list(doubled), self._feeds[stage].values())
        )
        return StageFigures(costs, *sizes_of)

    def _kinds(self, stage: int) -> Sequence[Kind]:
        return list(_LATER) if self._ops[stage, W] else (F, B)

    def trips(self, stage: int) -> Trips:
        kinds = self._kinds(stage)
        taken = {k: v for k, v in self._taken[stage, F].items() if k in self._read[stage, F]}
        made = {k: v for k, v in self._published[stage, F].items() if k not in self._sent}
        queues = HostQueues(self.model, {kind: self._ops[stage, kind] for kind in kinds})
        possible = queues.possible(dict.fromkeys(kinds, v) for v in (taken | made).values())
        return Trips(possible, queues.choose(possible))

    def _nbytes(self, values: Collection[Value]) -> int:
        return sum(size_in_bytes(value, self.model.largest_shape_of) for value in values)

    def _kept(self, stage: int, kind: Kind) -> set[ValueId]:
        return set().union(*(self._read[stage, later] for later in _LATER[kind]))

    def _received(self, stage: int, kind: Kind) -> _Values:
        """From other stages: forward values arrive for F, and gradients for the backward."""
        return {
            key: value
            for taker in (F, I, W)
            for key, value in self._taken[stage, taker].items()
            if self._maker[key][0] != stage
            and (kind is F if self._maker[key][1] is F else kind in (I, B))
        }

    def _memory(
        self, stage: int, kind: Kind, sizes: ValueBytes, aliases: dict[str, str]
    ) -> tuple[int, int]:
        """A job's peak and what it leaves, from before its receive until after its send."""
        parts = (I, W) if kind is B else (kind,)
        taken = {k: v for part in parts for k, v in self._taken[stage, part].items()}
        published = {k: v for part in parts for k, v in self._published[stage, part].items()}
        if kind is B:
            taken = {key: value for key, value in taken.items() if key not in published}
            published = {key: value for key, value in published.items() if key in self._sent}
        arguments = {str(key): value for key, value in taken.items()}
        with _publishing(self._unit, published) as outputs:
            block_ops = [*self._ops[stage, kind], *outputs]
            block = BlockVariables(block_ops, arguments, self._unit.target, aliases)
            kept = {aliases.get(name, name) for name in map(str, self._kept(stage, kind))}
            sent = {aliases.get(str(key), str(key)) for key in published if key in self._sent}
            run = ProgramRun(block, sizes, kept | sent)
            only_sent = [v.value for v in block.variables if v.name in sent - kept]
            received, gone = (
                self._nbytes(self._received(stage, kind).values()),
                self._nbytes(only_sent),
            )
            self._levels[stage, kind] = [received + each for each in run.bytes_by_op]
            return received + run.peak_bytes, received + run.left_bytes - gone


@contextmanager
def _publishing(unit: Unit, values: _Values) -> Iterator[list[Operation]]:
    """Add output ops for the block's duration, since the executor overwrites no published value."""
    with builder.editing(unit.program), builder.inserting(Label()) as outputs:
        for key, value in values.items():
            builder.output(value, str(key))
    try:
        yield outputs
    finally:
        for op in outputs:
            op.erase()
