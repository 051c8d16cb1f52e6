"""Telling the executor which variables outlive each job."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import ClassVar

from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class SkipGC(Pass):
    """Gives each job its skip-GC set: the variables whose contents a later job of its scope reads.

    A variable keeps its shape when it is freed. Keeping one for its shape alone would leak it,
    since the executor frees a buffer only after an op that reads it.
    """

    name: ClassVar[str] = "pp_skip_gc"
    requires = (Fact.JOBS,)
    provides = (Fact.SKIP_GC,)
    conflicts = (Fact.CPU_PLANS,)

    def run(self, unit: Unit) -> None:
        unit.plans = {rank: _with_skip_gc(plan) for rank, plan in unit.plans.items()}


def _with_skip_gc(plan: RankPlan) -> RankPlan:
    outputs = (name for each in plan.programs.values() for name in each.outputs)
    results = frozenset(filter(state.is_result, outputs))
    read_later: dict[int, frozenset[str]] = defaultdict(lambda: results)
    # Micro-batches run through the same programs, so most sets repeat.
    steps: dict[tuple[str, frozenset[str]], tuple[frozenset[str], frozenset[str]]] = {}
    jobs = []
    for job in reversed(plan.jobs):
        scope = job.scope
        later = read_later[scope]
        if (step := steps.get((job.program, later))) is None:
            subprogram = plan.programs[job.program]
            touched = subprogram.inputs | subprogram.shape_inputs | subprogram.outputs
            step = touched & later, (later - subprogram.outputs) | subprogram.inputs
            steps[job.program, later] = step
        kept, read_later[scope] = step
        is_right = kept == job.skip_gc
        jobs.append(
            job
            if is_right
            else Job(job.stage, job.kind, job.microbatch, job.program, kept, job.segments)
        )
    return replace(plan, jobs=tuple(reversed(jobs)))
