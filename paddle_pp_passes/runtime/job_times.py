"""When each job really ran."""

from __future__ import annotations

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir.step.plan import Job
from paddle_pp_passes.runtime.runner import Runner
from paddle_pp_passes.schedule import Action, Span, Timeline
from paddle_pp_passes.schedule.actions import END_OF_STEP


def measured_timeline(runner: Runner) -> Timeline:
    """The last training step of this process's own pipeline. Every process must call it."""
    unit = runner.unit
    executors = runner.steps[unit].executors if unit in runner.steps else {}
    own = {unit.rank(rank): executor.times() for rank, executor in executors.items()}
    if not own or not all(own.values()):
        raise ConfigError("a timeline needs a Pipeline with record_times=True that has run a step")
    ticks = {rank: t for pairs in runner.peers.gather(list(own.items())) for rank, t in pairs}
    rows = []
    for rank, plan in sorted(unit.plans.items()):
        times = ticks[unit.rank(rank)]
        rows.append(list(map(Span, map(_action, plan.jobs), times, times[1:])))
    return Timeline(rows, f"{unit.schedule.name}, measured", "s")


def _action(job: Job) -> Action | str:
    return (
        job.kind.value if job.kind in END_OF_STEP else Action(job.stage, job.kind, job.microbatch)
    )
