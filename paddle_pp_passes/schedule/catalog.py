"""Every schedule by name, and the one way to build any of them."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paddle_pp_passes.errors import ScheduleError
from paddle_pp_passes.schedule import generators
from paddle_pp_passes.schedule.actions import Schedule
from paddle_pp_passes.schedule.auto import search
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.csv_format import read_csv
from paddle_pp_passes.schedule.files import PathLike
from paddle_pp_passes.schedule.stages import check_count, check_sizes, v_placement
from paddle_pp_passes.schedule.validation import validate


class _Entry(NamedTuple):
    row: generators.RowGenerator | None  # None for the schedules that are searched for
    stages_per_rank: int
    fixed: bool


_ENTRIES = {
    "FThenB": _Entry(generators.f_then_b, 1, True),
    "1F1B": _Entry(generators.one_f_one_b, 1, True),
    "Eager1F1B": _Entry(generators.interleaved, 1, True),
    "VPP": _Entry(generators.interleaved, 2, False),
    "LoopedBFS": _Entry(generators.looped_bfs, 2, False),
    "ZBH1": _Entry(generators.zero_bubble, 1, True),
    "InterleavedZeroBubble": _Entry(generators.zero_bubble, 2, False),
    "ZBV": _Entry(generators.zero_bubble_v, 2, True),
    "ZBVPP": _Entry(None, 2, False),
    "DualPipeV": _Entry(generators.dual_pipe_v, 2, True),
    "auto": _Entry(None, 1, False),
}
_ALIASES = {"GPipe": "FThenB", "Interleaved1F1B": "VPP", "ZBVZeroBubble": "ZBV"}
_SPELLINGS = {name.lower(): _ALIASES.get(name, name) for name in (*_ENTRIES, *_ALIASES)}
# ZBVPP is the search on a V, stopped after its first few starts.
_ZBVPP_EFFORT = 0.15

SCHEDULE_NAMES = tuple(_ENTRIES)


def canonical_name(name: PathLike) -> str | None:
    """The usual spelling of a schedule's name or alias; None for anything else."""
    return _SPELLINGS.get(name.strip().lower()) if isinstance(name, str) else None


def stages_per_rank_of(name_or_csv: PathLike, requested: int | None = None) -> int:
    """How many stages each rank has under this schedule: `requested`, or else what it needs."""
    name = canonical_name(name_or_csv)
    if name is None:
        schedule = read_schedule(name_or_csv, None, None, requested)
        return schedule.num_stages // schedule.num_ranks
    entry = _ENTRIES[name]
    if requested is None:
        return entry.stages_per_rank
    check_count("stages_per_rank", requested)
    if entry.fixed and requested != entry.stages_per_rank:
        others = [n for n, e in _ENTRIES.items() if not e.fixed or e.stages_per_rank == requested]
        raise ScheduleError(
            f"{name} has {entry.stages_per_rank} stage(s) per rank (vpp_degree), not {requested}; "
            f"for {requested}, use {', '.join(others)}"
        )
    return requested


def build_schedule(
    name_or_csv: PathLike,
    ranks: int,
    microbatches: int,
    stages_per_rank: int | None = None,
    costs: Costs | None = None,
    *,
    placement: Sequence[int] | None = None,
    effort: float = 1.0,
) -> Schedule:
    """A valid schedule from its name, in any letter case, or from a CSV file of these sizes.

    `auto` and `ZBVPP` are fitted to `costs` (by default `Costs.uniform`), which then also give the
    number of stages. `placement` pins the rank of each stage; a schedule that has a placement of
    its own must agree with it. `effort` scales the work that `auto` may spend.
    """
    name = canonical_name(name_or_csv)
    if name is None:
        schedule = read_schedule(name_or_csv, ranks, microbatches, stages_per_rank)
    elif row := _ENTRIES[name].row:
        chunks = stages_per_rank_of(name, stages_per_rank)
        check_sizes(ranks, microbatches, chunks)
        schedule = generators.generate(name, row, ranks, microbatches, chunks)
    else:
        check_count("ranks", ranks)
        if stages_per_rank is None and costs is not None:
            stages = costs.num_stages
        elif stages_per_rank is None and placement is not None:
            stages = len(placement)
        else:
            stages = ranks * stages_per_rank_of(name, stages_per_rank)
        check_sizes(stages, microbatches)
        costs = costs or Costs.uniform(stages)
        costs.check_sizes(ranks, stages)
        if name == "auto":
            found = search(ranks, microbatches, costs, placement=placement, effort=effort)
        else:
            v_shape = v_placement(ranks, -(-stages // ranks))
            found = search(ranks, microbatches, costs, placement=v_shape, effort=_ZBVPP_EFFORT)
        schedule = replace(found.schedule, name=name)
    validate(schedule)
    if placement is not None and tuple(placement) != schedule.placement:
        raise ScheduleError(
            f"{schedule.name} puts its stages on ranks {list(schedule.placement)}, "
            f"not {list(placement)}; only auto takes any placement"
        )
    return schedule


def read_schedule(
    path: PathLike, ranks: int | None, microbatches: int | None, stages_per_rank: int | None
) -> Schedule:
    """A CSV file's schedule, which must have each of these sizes that is not None."""
    text = os.fspath(path)
    if not (os.path.isfile(text) or os.sep in text or Path(text).suffix.lower() == ".csv"):  # noqa: PTH113
        close = difflib.get_close_matches(text.lower(), _SPELLINGS, n=1)
        hint = f" (did you mean {_SPELLINGS[close[0]]}?)" if close else ""
        raise ScheduleError(
            f"unknown schedule {text!r}{hint}; choose from {', '.join(SCHEDULE_NAMES)}, "
            "or give the path of a CSV file"
        )
    schedule = read_csv(path)
    sizes = {
        "rank(s)": (schedule.num_ranks, ranks),
        "micro-batch(es)": (schedule.num_microbatches, microbatches),
        "stage(s) per rank": (schedule.num_stages // schedule.num_ranks, stages_per_rank),
    }
    wrong = [
        f"{has} {what}, not {want}"
        for what, (has, want) in sizes.items()
        if want not in (None, has)
    ]
    if wrong:
        raise ScheduleError(f"{path} has {'; and '.join(wrong)}")
    return schedule
