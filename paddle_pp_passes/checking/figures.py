"""A checked step's time and memory, beside their estimates. An estimate may be missing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.analysis.memory.estimator import FeedShapes
from paddle_pp_passes.checking.verdict import CheckReport, RankFigures, tolerance_for
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime.transport.peers import Peers

_T = TypeVar("_T")
Compared = tuple[float, float, dict[str, float]]
"""Both losses and the gradients' errors."""


def with_figures(
    compared: Compared,
    unit: Unit,
    peers: Peers,
    sizes: Sequence[FeedShapes],
    seconds: float,
    peak: int,
) -> CheckReport:
    """Every process must call it, with its own measurements."""
    caveats: list[str] = []

    def attempt(what: str, predict: Callable[[], _T]) -> _T | None:
        try:
            return predict()
        except Exception as error:  # Paddle's shape rules raise anything, and the step is right.
            caveats.append(f"{what} has no estimate: {error}")
            return None

    step = attempt("the time", lambda: estimate_step_time(unit).seconds)
    memory = attempt("the memory", lambda: estimate_memory(unit, sizes))
    caveats += memory.caveats if memory else ()
    peaks = [each.peak_bytes for each in memory.ranks] if memory else [None] * unit.mesh.size
    gathered = peers.gather([step, seconds, peaks[peers.rank], peak, caveats])
    steps, times, predicted, measured, all_caveats = zip(*gathered, strict=True)
    pairs = zip(predicted, measured, strict=True)
    if peers.size < len(peaks):
        pairs = zip(peaks, [None] * len(peaks), strict=True)
    return CheckReport(
        *compared,
        tolerance_for(unit),
        None if None in steps else max(steps),
        max(times),
        not all(each.is_static for each in unit.model.input_types),
        tuple(RankFigures(rank, *pair) for rank, pair in enumerate(pairs)),
        tuple(dict.fromkeys(each for own in all_caveats for each in own)),
    )
