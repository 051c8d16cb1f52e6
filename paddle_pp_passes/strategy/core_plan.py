"""A rank's plan as a `core.Plan`, for callers who run it on Paddle's executor themselves."""

from __future__ import annotations

from collections import Counter
from typing import Any

from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.device import device_for


def to_core_plan(unit: Unit) -> Any:
    """Of a unit that has one rank's plan."""
    (plan,) = map(device_for(unit.device).placed, unit.plans.values())
    programs = {name: subprogram.program for name, subprogram in plan.programs.items()}
    jobs = []
    runs: Counter[tuple[str, int]] = Counter()
    for job in plan.jobs:
        # Paddle refuses to record one event from two jobs of a scope.
        earlier = runs[job.program, job.scope]
        runs[job.program, job.scope] += 1
        name = f"{job.program}/{earlier}" if earlier else job.program
        if name not in programs:
            programs[name] = streams.with_own_events(programs[job.program], f"/{earlier}")
        jobs.append(core.Job(name))
        jobs[-1].set_micro_batch_id(job.scope)
        jobs[-1].set_skip_gc_vars(set(job.skip_gc))
    return core.Plan(jobs, programs)
