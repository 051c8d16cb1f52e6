"""Pipeline schedules as data: build, check, lower, simulate and search them. Needs no Paddle."""

from paddle_pp_passes.schedule.actions import Action, Kind, Overlap, Schedule
from paddle_pp_passes.schedule.auto import (
    SearchResult,
    gap,
    least_memory,
    lower_bound,
    one_f_one_b_peak,
    search,
)
from paddle_pp_passes.schedule.catalog import (
    SCHEDULE_NAMES,
    build_schedule,
    canonical_name,
    read_schedule,
    stages_per_rank_of,
)
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.csv_format import read_csv, write_csv
from paddle_pp_passes.schedule.generators import forward_only
from paddle_pp_passes.schedule.lowering import (
    add_reduce_grad,
    add_send_recv,
    add_unshard_reshard,
    compute_only,
    lower,
    merge_backward,
    other_end,
)
from paddle_pp_passes.schedule.simulation import Simulation, simulate
from paddle_pp_passes.schedule.stages import looped_placement, v_placement
from paddle_pp_passes.schedule.timeline import Span, Timeline
from paddle_pp_passes.schedule.validation import validate

__all__ = [
    "SCHEDULE_NAMES",
    "Action",
    "Costs",
    "Kind",
    "Overlap",
    "Schedule",
    "SearchResult",
    "Simulation",
    "Span",
    "Timeline",
    "add_reduce_grad",
    "add_send_recv",
    "add_unshard_reshard",
    "build_schedule",
    "canonical_name",
    "compute_only",
    "forward_only",
    "gap",
    "least_memory",
    "looped_placement",
    "lower",
    "lower_bound",
    "merge_backward",
    "one_f_one_b_peak",
    "other_end",
    "read_csv",
    "read_schedule",
    "search",
    "simulate",
    "stages_per_rank_of",
    "v_placement",
    "validate",
    "write_csv",
]
