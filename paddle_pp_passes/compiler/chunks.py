"""Choosing between one and two stages per rank, for `auto` in a job that leaves that open.

Two halve the time that a pipeline takes to fill and drain, and double its jobs and messages.
"""

from __future__ import annotations

from collections.abc import Sequence

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes import Pass, run_passes
from paddle_pp_passes.passes.manager import with_options
from paddle_pp_passes.passes.partition.fit_schedule import SCHEDULE_SEARCH
from paddle_pp_passes.passes.partition.stages import Partition
from paddle_pp_passes.schedule import canonical_name
from paddle_pp_passes.schedule.auto.fitting import Fitted, Option
from paddle_pp_passes.schedule.stages import MAX_FORWARDS, MAX_STAGES

# The forecast is not exact, so two stages must gain this share of the step.
_LEAST_GAIN = 0.02
# A further stage adds at least a forward, a backward, and a send and a receive for each.
_JOBS_PER_STAGE = 6


def chooses_chunks(options: PipelineOptions) -> bool:
    """Not at ZeRO level 3, where the forecast leaves out what gathering weights takes."""
    is_open = options.vpp_degree is None and options.split_points is None
    stages = 2 * options.pp_degree
    is_possible = 2 < stages <= min(MAX_STAGES, MAX_FORWARDS // options.accumulate_steps)
    is_auto = canonical_name(options.schedule_mode) == "auto"
    return is_auto and is_open and is_possible and options.effective_sharding_stage < 3


def best_chunks(start: Unit, passes: Sequence[Pass]) -> Unit:
    """A copy of `start` after `passes`, which lead from the cuts to the schedule."""

    def scheduled(chunks: int) -> Unit:
        unit = start.clone()
        run_passes(with_options(passes, Partition, num_stages=chunks * start.mesh.pp_degree), unit)
        return unit

    single = scheduled(1)
    if _most_to_gain(single) < _LEAST_GAIN * _seconds(single):
        return single
    try:
        double = scheduled(2)
    except CompileError:  # The model cannot be cut so often.
        return single
    is_better = _seconds(double) < (1 - _LEAST_GAIN) * _seconds(single)
    return double if is_better and _excess(double) <= max(0.0, _excess(single)) else single


def _seconds(unit: Unit) -> float:
    """Micro-batches of unequal size also count what their placement costs beyond its jobs."""
    best, option = _best(unit)
    return best.makespan + (option.extra_seconds if unit.typical_shapes else 0.0)


def _best(unit: Unit) -> tuple[Fitted, Option]:
    search = unit.get(SCHEDULE_SEARCH)
    best = search.best(())
    return best, next(each for each in search.options if each.placement == best.schedule.placement)


def _excess(unit: Unit) -> float:
    """The forecast bytes by which the fullest rank is above its room."""
    best, option = _best(unit)
    return max(peak - own for peak, own in zip(best.peaks, option.room, strict=True))


def _most_to_gain(unit: Unit) -> float:
    """The average rank's idle time, less what the further jobs would take."""
    workload = unit.get(SCHEDULE_SEARCH).workload
    work = sum(stage.f.seconds + stage.b.seconds for stage in workload.stages) / unit.num_stages
    if workload.phases:  # Two stages let pairs fit, and those may hide all of the all-to-alls.
        jobs = (job for f, _, _, b in workload.phases for job in (f, b))
        work = sum(phase.seconds for job in jobs for phase in job) / unit.num_stages
    overhead = _JOBS_PER_STAGE * CostModel(unit).hardware.job_seconds
    return _seconds(unit) - workload.microbatches * (work + overhead)
