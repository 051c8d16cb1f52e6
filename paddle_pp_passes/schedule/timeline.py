"""When each job of a step ran, simulated or measured: what pictures and traces are drawn from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle_pp_passes.schedule.actions import Action


class Span(NamedTuple):
    """One job. A job that is no schedule action, such as "OPTIMIZE", goes by its name."""

    job: Action | str
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """Each rank's jobs, on one clock whose zero may be anywhere.

    `unit` is "s", "ms" or "us", or empty for the unnamed unit of a cost model. `memory`, if given,
    has each rank's curve as (time, level from then on) pairs, and `memory_limit` each rank's
    limit. `exchanges`, if given, has each rank's all-to-alls that another job ran beside, each
    from its start until its own job went on.
    """

    ranks: Sequence[Sequence[Span]]
    title: str = ""
    unit: str = ""
    memory: Sequence[Sequence[tuple[float, float]]] = ()
    memory_limit: Sequence[float] = ()
    exchanges: Sequence[Sequence[Span]] = ()

    @property
    def start(self) -> float:
        return min((span.start for row in self.ranks for span in row), default=0.0)

    @property
    def end(self) -> float:
        return max((span.end for row in self.ranks for span in row), default=0.0)
