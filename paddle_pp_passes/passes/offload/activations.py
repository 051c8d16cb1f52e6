"""Offloading what a forward keeps, and reloading it in the backward."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from paddle_pp_passes.analysis.cost.offload import HostQueues, Trip
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.places import Places
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.distributed import host_copies
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import SubProgram
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.plan import HostBuffer, RankPlan
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Program, Value, dtype_name, value_id
from paddle_pp_passes.schedule import Kind

_RELOADED = "reloaded"


class RankOffloads:
    """Chooses when it is made."""

    def __init__(self, unit: Unit, plan: RankPlan, model: CostModel) -> None:
        self._plan = plan
        self._paired = {a.stage for pair in unit.schedule.pairs for a in pair if a.kind is Kind.F}
        names: dict[int, dict[Kind, str]] = defaultdict(dict)
        for job in (job for job in plan.jobs if job.kind.is_compute):
            names[job.stage][job.kind] = job.program
        on_host = Places(plan).host_variables if unit.target.has_own_memory else set()
        self._stages = [
            _Stage(stage, own, plan, model, on_host)
            for stage, own in names.items()
            if Kind.F in own
        ]

    def offloaded(self) -> RankPlan:
        programs, buffers = dict(self._plan.programs), dict[str, HostBuffer]()
        for stage in (each for each in self._stages if each.buffers):
            programs |= stage.rewritten(self._paired)
            buffers |= stage.buffers
        return replace(self._plan, programs=programs, host_buffers=buffers)


class _Stage:
    def __init__(
        self,
        stage: int,
        names: Mapping[Kind, str],
        plan: RankPlan,
        model: CostModel,
        on_host: set[str],
    ) -> None:
        self._stage, self._names = stage, names
        self._jobs = jobs = {kind: plan.programs[name] for kind, name in names.items()}
        others = (each.inputs for name, each in plan.programs.items() if name not in names.values())
        kept = _kept(jobs, on_host.union(*others))
        self._variables = {value_id(values[Kind.F]): name for name, values in kept.items()}
        self._queues = HostQueues(model, {k: ops.ops_of(each.program) for k, each in jobs.items()})
        self._trips = self._queues.choose(self._queues.possible(kept.values()))
        self.buffers: dict[str, HostBuffer] = {}
        for trip in self._trips:
            value, variable = trip.values[Kind.F], self._variable(trip)
            self.buffers[host_copies.buffer_name(stage, variable)] = HostBuffer(
                stage, variable, dtype_name(value.dtype), model.sizes(value)
            )

    def rewritten(self, paired: Container[int]) -> dict[str, SubProgram]:
        """The forwards of the `paired` stages take turns with another job."""
        for kind, subprogram in self._jobs.items():
            with builder.editing(subprogram.program):
                if kind is Kind.F:
                    self._offload(subprogram.program, self._stage in paired)
                else:
                    self._reload(subprogram.program, kind)
        return {self._names[k]: SubProgram.of(each.program) for k, each in self._jobs.items()}

    def _offload(self, program: Program, in_parts: bool) -> None:
        work = self._queues.ops_of(Kind.F)
        # Each goes right before its op, so at one position the waits come first.
        for trip, position in self._queues.waits(self._trips, in_parts=in_parts):
            with _inserting_at(work, max(position, trip.leaves + 1)):
                host_copies.wait(trip.values[Kind.F])
        for trip in self._trips:
            with _inserting_at(work, trip.leaves):
                host_copies.offload(trip.values[Kind.F], self._buffer(program, trip, Kind.F))

    def _reload(self, program: Program, kind: Kind) -> None:
        for trip, position in self._queues.reloads(self._trips, kind):
            old = trip.values[kind]
            with _inserting_at(self._queues.ops_of(kind), position):
                new = host_copies.reload(self._buffer(program, trip, kind), like=old)
            self._redirect(program, trip, kind, new)
            if kind is Kind.I and Kind.W in trip.values:
                with builder.inserting(Label()):
                    builder.output(new, self._reloaded_name(trip))
        for trip in self._trips if kind is Kind.W else ():
            if Kind.W not in trip.needed and Kind.W in trip.values:
                old = trip.values[kind]
                new = builder.argument(program, self._reloaded_name(trip), old, is_state=False)
                self._redirect(program, trip, kind, new)

    def _redirect(self, program: Program, trip: Trip, kind: Kind, new: Value) -> None:
        """What needs only the shape goes on reading the forward's variable."""
        old = trip.values[kind]
        for op in self._queues.readers(trip, kind):
            builder.redirect(op, {value_id(old): new})
        for op in {op.id(): op for op in old.all_used_ops()}.values():
            if op.name() == ops.COMBINE and op.result(0).use_empty():
                op.erase()
        if old.use_empty():
            program.global_block().erase_kwarg(self._variable(trip))

    def _variable(self, trip: Trip) -> str:
        return self._variables[value_id(trip.values[Kind.F])]

    def _reloaded_name(self, trip: Trip) -> str:
        return state.slot_name(self._variable(trip), _RELOADED)

    def _buffer(self, program: Program, trip: Trip, kind: Kind) -> Value:
        name = host_copies.buffer_name(self._stage, self._variable(trip))
        return builder.argument(program, name, trip.values[kind], is_state=True)


def _kept(jobs: Mapping[Kind, SubProgram], barred: set[str]) -> dict[str, dict[Kind, Value]]:
    """What the forward makes or takes, and only its own backward reads afterwards."""
    forward, names = jobs[Kind.F], ops.scope_names(jobs[Kind.F].program)
    taken = {name: value for name, value in names.arguments.items() if name in forward.inputs}
    own = [*taken.items(), *names.outputs]
    aliases = Counter(value_id(value) for _, value in own)
    later = {kind: ops.arguments_of(each.program) for kind, each in jobs.items()}
    return {
        name: {kind: later[kind][name] for kind in jobs if name in jobs[kind].inputs}
        | {Kind.F: value}
        for name, value in sorted(own, key=lambda pair: pair[0])
        if name not in barred and not state.is_result(name) and aliases[value_id(value)] == 1
    }


def _inserting_at(work: Sequence[Operation], position: int) -> AbstractContextManager[object]:
    before = work[position] if position < len(work) else None
    return builder.inserting(Label.of(work[min(position, len(work) - 1)]), before=before)
