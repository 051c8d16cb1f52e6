"""Refusing plans that could deadlock, race, read a freed value or overrun a kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from paddle_pp_passes.analysis.places import Places
from paddle_pp_passes.analysis.verify.accesses import TrackedOp, tracked_ops_of
from paddle_pp_passes.analysis.verify.limits import OPEN_LIMITS, OpenLimits
from paddle_pp_passes.analysis.verify.operands import check_operands
from paddle_pp_passes.analysis.verify.races import StreamOrder
from paddle_pp_passes.analysis.verify.rendezvous import Call, check_rendezvous
from paddle_pp_passes.analysis.verify.stretches import Rendezvous, Stretches
from paddle_pp_passes.analysis.verify.turns import check_replicas, check_turns
from paddle_pp_passes.errors import VerificationError
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, ValueId, type_of, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.sharding.share_updates import LATE_GATHERS, late_gathers


@register_pass
class Verify(Pass):
    """Refuses a plan that could deadlock, race between streams or read a freed variable.

    It also refuses an op that breaks a limit of its GPU kernel. It reads only what the executor
    will read: the ops, their attributes and the job list.
    """

    name: ClassVar[str] = "pp_verify"
    requires = (Fact.JOBS, Fact.STREAMS, Fact.SKIP_GC)
    optionally_requires = (Fact.SCHEDULE, LATE_GATHERS)
    provides = (OPEN_LIMITS,)
    conflicts = ()

    def run(self, unit: Unit) -> None:
        unit.put(OPEN_LIMITS, OpenLimits(unit))
        _check_orders([unit])


def verify(units: Sequence[Unit]) -> None:
    """Check the plans of these units together, each unit being another part of one job.

    A rank whose plan is absent is taken to do as the others of its ring do.
    """
    for unit in units:
        OpenLimits(unit)
    _check_orders(units)


def _check_orders(units: Sequence[Unit]) -> None:
    known = {unit.rank(rank): (unit, rank) for unit in units for rank in unit.plans}
    check_rendezvous({process: trace_of(*known[process], known) for process in known})


def trace_of(unit: Unit, pipeline_rank: int, known: Collection[int] | None = None) -> list[Call]:
    """Check what one rank's plan shows alone, and return its calls for `check_rendezvous`.

    With `known`, calls are left out where fewer than two of these processes would meet.
    """
    plan, rank = unit.plans[pipeline_rank], unit.rank(pipeline_rank)
    drains = {}
    if unit.target.has_own_memory:
        places = Places(plan)
        check_operands(unit, pipeline_rank, places)
        drains = places.drains
    tracked_ops = tracked_ops_of(plan, unit.buffer_of, drains)
    _check_lifetimes(rank, plan)
    if unit.has(Fact.SCHEDULE):
        check_turns(rank, plan, unit.schedule.actions(pipeline_rank))
    check_replicas(rank, plan, unit.buffer_of, {flat.name for flat in late_gathers(unit)})
    _check_launches(rank, tracked_ops)
    groups = {
        ring.id: (ring.name, ring.groups[0] if len(ring.groups) == 1 else ring.members(rank))
        for ring in unit.rings.all()
    }

    @functools.cache
    def keys_in(program: str) -> dict[ValueId, str]:
        """For each of its arguments that is a state, the weight that it is kept for."""
        arguments = ops.arguments_of(plan.programs[program].program).items()
        return {value_id(v): unit.states[n].key or "" for n, v in arguments if n in unit.states}

    def rendezvous_of(tracked: TrackedOp) -> Rendezvous | None:
        for op in ops.nested_ops(tracked.op):
            if op.name() in collectives.COMMUNICATION and collectives.ring_id(op) in groups:
                name, members = groups[collectives.ring_id(op)]
                if known is None or sum(member in known for member in members) > 1:
                    if op is not tracked.op:
                        raise VerificationError(
                            f"on rank {rank}, {ops.describe(op)} in {tracked.program} is under "
                            f"control flow, so the ranks of ring {name} may not all run it"
                        )
                    payload = _payload(op, keys_in(tracked.program))
                    return Rendezvous(name, members, ops.short_name(op), payload)
        return None

    return StreamOrder(rank, plan, Stretches(rank, tracked_ops, rendezvous_of)).calls


def _payload(op: Operation, keys: Mapping[ValueId, str]) -> str:
    value = collectives.payload(op)
    notes = [collectives.message(op)]
    if op.name() in collectives.TRANSFERS:
        notes.append("shape first" if collectives.has_dynamic_shape(op) else "")
    else:
        notes.append(collectives.reduce_type(op).name if op.has_attr("reduce_type") else "")
        notes.append(keys.get(value_id(value), ""))
    return f"{type_of(value)} ({', '.join(filter(None, notes))})".removesuffix(" ()")


def _check_launches(rank: int, tracked_ops: Mapping[str, Sequence[TrackedOp]]) -> None:
    """Refuse attributes under which the executor would pick another stream or order."""
    rings: dict[str, int] = {}
    for tracked in (
        tracked for own in tracked_ops.values() for tracked in own if not tracked.only_computes
    ):
        op, problem = tracked.op, None
        if op.name() in collectives.COMMUNICATION:
            ring = collectives.ring_id(op)
            if tracked.stream and rings.setdefault(tracked.stream, ring) != ring:
                problem = (
                    f"is on ring {ring}, but {tracked.stream} serves ring {rings[tracked.stream]}"
                )
            elif not tracked.stream and op.name() in collectives.TRANSFERS:
                problem = "has no stream, so it would run on that of its communicator"
        if streams.is_postponed(op):
            problem = "would be launched out of order; its scheduling_priority must be 0"
        if problem:
            raise VerificationError(
                f"on rank {rank}, {ops.describe(op)} in {tracked.program} {problem}"
            )


def _check_lifetimes(rank: int, plan: RankPlan) -> None:
    """A job frees every variable that it reads or makes, except those in its skip-GC set."""
    taken = {
        name: frozenset(subprogram.program.global_block().kwargs()) - subprogram.states
        for name, subprogram in plan.programs.items()
    }
    feeds = frozenset().union(
        *(subprogram.inputs - taken[n] for n, subprogram in plan.programs.items())
    )
    # For each scope: the variables that hold memory, and those that have a shape.
    scopes: dict[int, tuple[frozenset[str], frozenset[str]]] = defaultdict(lambda: (feeds, feeds))
    outcomes = {}  # Micro-batches mostly go through the same states.
    for index, job in enumerate(plan.jobs):
        live, made = before = scopes[job.scope]
        if (key := (job.program, job.skip_gc, before)) not in outcomes:
            subprogram = plan.programs[job.program]
            if missing := (subprogram.inputs - live) | (taken[job.program] - made):
                raise _freed(rank, plan, index, min(missing))
            freed = (subprogram.inputs | subprogram.outputs) - job.skip_gc
            outcomes[key] = (live | subprogram.outputs) - freed, made | subprogram.outputs
        scopes[job.scope] = outcomes[key]


def _freed(rank: int, plan: RankPlan, index: int, name: str) -> VerificationError:
    def frees(earlier: Job) -> bool:
        subprogram = plan.programs[earlier.program]
        return earlier.scope == job.scope and name in subprogram.inputs | subprogram.outputs

    job = plan.jobs[index]
    reader = plan.programs[job.program].named_values()[name].all_used_ops()[0]
    culprit = next(filter(frees, reversed(plan.jobs[:index])), None)
    cause = (
        f"job {culprit} has freed: its skip-GC set lacks it" if culprit else "no earlier job makes"
    )
    return VerificationError(
        f"on rank {rank}, {ops.describe(reader)} in job {job} reads {name}, which {cause}"
    )
