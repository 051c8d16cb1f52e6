"""When a backward completes each bucket of gradients, and so how much of ZeRO's sums it hides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paddle_pp_passes.analysis.cost.balance import Floats
from paddle_pp_passes.analysis.cost.phases import seconds_of
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.sharding.scatter_gradients import starts_convoy

Steps = list[tuple[float, int]]
"""A job in order: the seconds that it computes, and the bytes of the bucket that is then whole."""


def steps_of(
    job: Iterable[Operation], buckets: Sequence[Sequence[State]], unit: Unit, model: CostModel
) -> Steps:
    numbers = {weight.name: n for n, bucket in enumerate(buckets) for weight in bucket}
    now, ends = 0.0, dict[int, float]()
    for op in job:
        now += seconds_of([op], model)
        for value in ops.mutated(op):
            target = unit.states.get(ops.state_of(value) or "")
            if target and target.kind is StateKind.GRADIENT and target.key in numbers:
                ends[numbers[str(target.key)]] = now
    order = sorted(ends, key=ends.__getitem__)
    sizes = [sum(weight.type.nbytes for weight in buckets[n]) for n in order]
    seconds = np.diff([0.0, *(ends[n] for n in order), now]).tolist()
    return list(zip(seconds, [*sizes, 0], strict=True))


class Scatters(NamedTuple):
    """For each convoy of buckets, in shares of the job's."""

    nbytes: Floats
    until_next: Floats

    @classmethod
    def of(cls, steps: Steps) -> Scatters:
        seconds, nbytes = np.array(steps).T
        ends = np.cumsum(seconds) / (seconds.sum() or 1.0)
        whole = nbytes > 0
        firsts = np.flatnonzero(list(starts_convoy(nbytes[whole])))
        convoys = np.add.reduceat(nbytes[whole], firsts)
        # The last of several has the next job to hide behind.
        end = 2.0 if len(firsts) > 1 else 1.0
        return cls(convoys / nbytes.sum(), np.diff(ends[whole][firsts], append=end))

    def waits(self, scatter_seconds: float, job_seconds: float) -> float:
        """One convoy travels at a time, so compute waits for it when the next one can start."""
        late = scatter_seconds * self.nbytes - job_seconds * self.until_next
        return float(np.maximum(0.0, late).sum())
