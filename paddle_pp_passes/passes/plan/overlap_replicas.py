"""Running the replicas' collectives beside a step's first forwards and its last backward."""

from __future__ import annotations

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import ClassVar, NamedTuple

from paddle_pp_passes.analysis.cost.phases import seconds_of
from paddle_pp_passes.analysis.cost.replay import action_of
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.analysis.verify.turns import state_uses
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import host_copies
from paddle_pp_passes.ir.distributed.sharding import FlatBucket
from paddle_pp_passes.ir.split import OpGroup, Splitter, SubProgram, is_copied_to_users, producers
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.step.segments import Lifetimes, split_at
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.sharding.share_updates import (
    LATE_GATHERS,
    gathering,
    late_gather_name,
    late_gathers,
)
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.schedule.actions import RECEIVES

REPLICAS_OVERLAPPED = "jobs that are cut for the replicas' collectives"
_MOST_PARTS = 16


@register_pass
class OverlapReplicas(Pass):
    """Gathers updated weights just ahead of their first use, and sums gradients right after their
    last term.

    Most stages have other jobs to hide these. For the step's first forward and its last backward,
    the job is cut into parts, with a run of buckets between each two.
    """

    name: ClassVar[str] = "pp_overlap_replicas"
    requires = (Fact.JOBS, Fact.SCHEDULE)
    optionally_requires = (Fact.MODEL, Fact.GATHERS, LATE_GATHERS)
    provides = (REPLICAS_OVERLAPPED,)
    conflicts = (Fact.STREAMS, Fact.SKIP_GC)

    may_cut: bool = True

    def run(self, unit: Unit) -> None:
        if not (unit.target.has_streams and unit.training and unit.has(Fact.MODEL)):
            return
        model = CostModel(unit, PlanSizes(unit))
        ranks = {r: _Rank(unit, plan, model, self.may_cut) for r, plan in unit.plans.items()}
        for rank in ranks.values():
            rank.reduce_early()
            rank.gather_late(late_gathers(unit))
        unit.plans = {number: rank.plan() for number, rank in ranks.items()}


class _Traffic(NamedTuple):
    """A bucket's collective, and the position of the first or last op that uses the bucket."""

    position: int
    seconds: float


class _Rank:
    def __init__(self, unit: Unit, plan: RankPlan, model: CostModel, may_cut: bool) -> None:
        self._unit, self._plan, self._model, self._may_cut = unit, plan, model, may_cut
        self._jobs, self._programs = list(plan.jobs), dict(plan.programs)
        self._pairs = dict(unit.schedule.pairs)

    def plan(self) -> RankPlan:
        programs = {job.program: self._programs[job.program] for job in self._jobs}
        return replace(self._plan, programs=programs, jobs=tuple(self._jobs))

    def reduce_early(self) -> None:
        """A later stage's B is waited for, and its sums have the earlier stages' time."""
        jobs = self._jobs
        at = next(at for at in reversed(range(len(jobs))) if jobs[at].kind.is_compute)
        last = jobs[at]
        reduction = next((j for j in jobs[at:] if j.kind is Kind.REDUCE_GRAD), None)
        if reduction is None or reduction.stage != last.stage:
            return
        subprogram = self._programs[reduction.program]
        chains = _chains(subprogram)
        seconds = [seconds_of(each, self._model) for each in chains]
        if (last.stage and last.kind is not Kind.W) or self._count(last, sum(seconds)) == 1:
            return
        uses = [use.used for use in state_uses(subprogram, chains, self._unit.buffer_of)]
        positions = self._uses(last, is_first=False)
        ends = [max((positions.get(name, 0) for name in used), default=0) for used in uses]
        cuts = self._cuts(last, list(map(_Traffic, ends, seconds)), is_early=True)
        after: list[list[Operation]] = [[] for _ in range(len(cuts) + 1)]
        for end, number in sorted(zip(ends, range(len(chains)), strict=True)):
            after[bisect(cuts, end)] += chains[number]
        splitter, entries = Splitter(subprogram.program), []
        for number, (entry, group) in enumerate(zip(self._parts(last, cuts), after, strict=True)):
            entries.append(entry)
            if group:
                name = f"{reduction.program}#{number}"
                entries.append(self._add(reduction, name, splitter.copy(OpGroup(group), set())))
        del jobs[jobs.index(reduction, at)]
        jobs[at : at + 1] = entries

    def gather_late(self, late: Iterable[FlatBucket]) -> None:
        """Each job of gathers waits for the one before it, and goes before that one's user."""
        jobs, left = self._jobs, list(late)
        users: list[tuple[Job, list[FlatBucket]]] = []
        seen: set[int] = set()
        for job in list(jobs) if left else ():
            if job.kind.is_compute and job.stage not in seen:  # A head's stage may have no F.
                seen.add(job.stage)
                own = [flat for flat in left if job.stage in flat.bucket.stages]
                left = [flat for flat in left if job.stage not in flat.bucket.stages]
                users += self._first_users(job, own) if job.stage == 0 else [(job, own)]
        at, arriving = 0, list[FlatBucket]()
        for number, (user, flats) in enumerate(each for each in users if each[1]):
            program = gathering(self._unit, user.stage, flats, after=arriving)
            job = Job(user.stage, Kind.UNSHARD, None, "")
            jobs.insert(at, self._add(job, late_gather_name(user.stage, number), program))
            earliest, at, arriving = at + 1, jobs.index(user, at), flats
            while at > earliest and self._belongs_to(jobs[at - 1], user):
                at -= 1

    def _belongs_to(self, earlier: Job, job: Job) -> bool:
        return earlier.kind in RECEIVES or self._pairs.get(action_of(earlier)) == action_of(job)

    def _first_users(self, job: Job, flats: list[FlatBucket]) -> list[tuple[Job, list[FlatBucket]]]:
        """Cut `job`. Returns each part with the buckets that it is the first to read."""
        seconds = [self._gather_seconds(flat) for flat in flats]
        if self._count(job, sum(seconds)) == 1:
            return [(job, flats)]
        positions = self._uses(job, is_first=True)
        last = max(positions.values(), default=0)  # For those that only the backward reads.
        starts = [positions.get(flat.name, last) for flat in flats]
        cuts = self._cuts(job, list(map(_Traffic, starts, seconds)), is_early=False)
        parts, at = self._parts(job, cuts), self._jobs.index(job)
        self._jobs[at : at + 1] = parts
        users: list[tuple[Job, list[FlatBucket]]] = [(part, []) for part in parts]
        for start, flat in zip(starts, flats, strict=True):
            users[bisect(cuts, start)][1].append(flat)
        return users

    def _gather_seconds(self, flat: FlatBucket) -> float:
        replicas = self._unit.rings.gather(flat.bucket.group).groups[0]
        return self._model.collective_seconds("all_gather", flat.type.nbytes, replicas)

    def _count(self, job: Job, seconds: float) -> int:
        """One part's collectives stay exposed, and each part costs the start of two jobs."""
        if not self._may_cut or action_of(job) in chain(*self._pairs.items()):
            return 1
        # Also, a part awaits all the copies to and from the host that earlier ones have started.
        copies = filter(host_copies.move_of, ops.ops_of(self._programs[job.program].program))
        each = 2 * self._model.hardware.job_seconds + max(
            map(self._model.seconds, copies), default=0
        )
        best = math.sqrt(seconds / (each or 1e-9))
        return max(1, min(_MOST_PARTS, int(best)))

    def _uses(self, job: Job, *, is_first: bool) -> Mapping[str, int]:
        """For each buffer of states, the position of the job's first or last op that uses it."""
        subprogram = self._programs[job.program]
        pieces = ([op] for op in ops.ops_of(subprogram.program))
        uses = list(enumerate(state_uses(subprogram, pieces, self._unit.buffer_of)))
        return {name: at for at, use in (uses[::-1] if is_first else uses) for name in use.used}

    def _cuts(self, job: Job, traffic: list[_Traffic], *, is_early: bool) -> list[int]:
        """Between the buckets' positions, so that the parts have about the same traffic."""
        program, traffic = self._programs[job.program].program, sorted(traffic)
        lifetimes = Lifetimes(ops.ops_of(program), ops.arguments_of(program))
        sizes, total = lifetimes.cut_sizes(as_jobs=True), sum(each.seconds for each in traffic)
        share, done, cuts = total / self._count(job, total), 0.0, []
        sums = accumulate(each.seconds for each in traffic)
        for (one, other), seconds in zip(pairwise(traffic), sums, strict=False):
            between = range(one.position + 1, other.position + 1)
            allowed = [at for at in between if sizes[at] is not None]
            if allowed and one.position and seconds - done + other.seconds / 2 > share:
                done = seconds
                cuts.append(allowed[0 if is_early else -1])
        return cuts

    def _parts(self, job: Job, cuts: list[int]) -> list[Job]:
        if not cuts:
            return [job]
        parts = split_at(self._programs[job.program].program, cuts, f"{job.program}#")
        return [self._add(job, f"{job.program}#{n}", part) for n, part in enumerate(parts)]

    def _add(self, like: Job, name: str, subprogram: SubProgram) -> Job:
        self._programs[name] = subprogram
        return replace(like, program=name)


def _chains(subprogram: SubProgram) -> list[Sequence[Operation]]:
    """The runs of its ops that hand each other no value."""
    work = [op for op in ops.ops_of(subprogram.program) if not is_copied_to_users(op)]
    outputs: dict[int, list[Operation]] = defaultdict(list)
    for op in filter(ops.output_name, work):
        outputs[op.operand_source(0).get_defining_op().id()].append(op)
    work = [e for op in work if not ops.output_name(op) for e in (op, *outputs[op.id()])]
    places, starts = {op.id(): at for at, op in enumerate(work)}, list[int]()
    for at, op in enumerate(work):
        earlier = producers(ops.inputs(op), lambda _: True).keys() & places.keys()
        first = min(map(places.__getitem__, earlier), default=at)
        del starts[bisect(starts, first) :]
        starts += [at] * (first == at)
    return [work[start:stop] for start, stop in pairwise([*starts, len(work)])]
