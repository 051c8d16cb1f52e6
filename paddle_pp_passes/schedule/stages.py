"""The sizes of a schedule, and which rank holds each stage."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from paddle_pp_passes.errors import ScheduleError

StagePlacement = tuple[int, ...]

MAX_STAGES = 1024
MAX_FORWARDS = 500_000  # stages × micro-batches


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ScheduleError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_sizes(ranks: int, microbatches: int, stages_per_rank: int = 1) -> None:
    """Refuse sizes that make no sense, or that would take minutes and gigabytes to build."""
    check_count("ranks", ranks)
    check_count("microbatches", microbatches)
    check_count("stages_per_rank", stages_per_rank)
    stages = ranks * stages_per_rank
    if stages > MAX_STAGES:
        raise ScheduleError(f"{stages:,} stages are past the limit of {MAX_STAGES:,}")
    if stages * microbatches > MAX_FORWARDS:
        raise ScheduleError(
            f"{stages:,} stages × {microbatches:,} micro-batches are past the limit of "
            f"{MAX_FORWARDS:,} forward jobs per step"
        )


def count_ranks(placement: Sequence[int]) -> int:
    """The number of ranks of a placement, which must use each of 0, 1, 2, ..."""
    ranks = len(set(placement))
    if not ranks or set(placement) != set(range(ranks)):
        raise ScheduleError(f"placement {list(placement)} must number its ranks from 0, no gaps")
    return ranks


def looped_placement(ranks: int, stages_per_rank: int) -> StagePlacement:
    """0, 1, 2, 0, 1, 2, ..."""
    return tuple(range(ranks)) * stages_per_rank


def v_placement(ranks: int, stages_per_rank: int) -> StagePlacement:
    """0, 1, 2, 2, 1, 0, ...: each lap turns round on the rank where the last one ended."""
    down = range(ranks)
    laps = (reversed(down) if lap % 2 else down for lap in range(stages_per_rank))
    return tuple(rank for lap in laps for rank in lap)


def candidate_placements(
    ranks: int, stages: int, pinned: Sequence[int] | None = None
) -> list[StagePlacement]:
    """The pinned placement, checked; or else the V and the looped one."""
    if pinned is not None:
        if len(pinned) != stages or count_ranks(pinned) != ranks:
            raise ScheduleError(
                f"placement {list(pinned)} must put {stages} stage(s) on {ranks} rank(s)"
            )
        return [tuple(map(int, pinned))]
    chunks, left_over = divmod(stages, ranks)
    if left_over:
        raise ScheduleError(f"{stages} stage(s) cannot be shared evenly among {ranks} ranks")
    return list(dict.fromkeys([v_placement(ranks, chunks), looped_placement(ranks, chunks)]))


def stages_by_rank(placement: Sequence[int]) -> list[list[int]]:
    stages: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for stage, rank in enumerate(placement):
        stages[rank].append(stage)
    return stages
