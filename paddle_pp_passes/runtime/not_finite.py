"""Finding where a step's gradients stopped being finite, by running it again with gauges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir.step.plan import Job
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.passes import run_passes
from paddle_pp_passes.passes.backend import backend_for
from paddle_pp_passes.runtime.failures import locate, place_of
from paddle_pp_passes.runtime.gauges import Gauge, GaugedPlan
from paddle_pp_passes.runtime.runner import Runner
from paddle_pp_passes.runtime.step_inputs import Feeds
from paddle_pp_passes.schedule import Kind

# A place in the order of the computation, and its description. The least is the first.
_Finding = tuple[list[int], str]


def first_not_finite(runner: Runner, feeds: Feeds) -> str:
    """A sentence for the error. Every process calls it, with no gradients left from the step."""
    unit = runner.unit
    gauged = {rank: GaugedPlan(unit.plans[rank]) for rank in runner.state.stores()}
    twin = unit.clone()
    twin.plans = unit.plans | {rank: each.plan for rank, each in gauged.items()}
    twin.cpu_plans, twin.facts = {}, unit.facts - {Fact.CPU_PLANS}
    run_passes(backend_for(unit.device).lowering_passes(list(gauged)), twin)
    try:
        results = runner.run(twin, feeds, update=False).results
    except RunError as error:  # The gauges take a little memory.
        return f"The search for the cause has failed: {error}"
    runner.unload(twin)
    findings = [each for rank in gauged for each in _in_values(unit, rank, gauged[rank], results)]
    findings = findings or list(_in_gradients(runner))
    runner.state.drop_gradients()
    found = [each for each in runner.peers.gather(min(findings, default=None)) if each]
    return min(found)[1] if found else "Only the sum of all their squares is too large"


def _in_values(
    unit: Unit, rank: int, gauged: GaugedPlan, results: Mapping[str, Sequence[np.ndarray]]
) -> Iterator[_Finding]:
    runs: Counter[str] = Counter()
    for job in sorted(gauged.plan.jobs, key=lambda job: job.scope):
        gauges, run = gauged.gauges.get(job.program, []), runs[job.program]
        runs[job.program] += 1
        squares = np.array([results[each.result][run][each.element] for each in gauges])
        # A forward may well hold infinities, as a mask does. Those only count by their effects.
        is_nan = bool(np.isnan(squares).any())
        bad = np.isnan(squares) if is_nan or job.kind is Kind.F else np.isinf(squares)
        for number in np.flatnonzero(bad)[:1]:
            first = _first_infinite_source(gauges, squares, number)
            what = "NaN" if np.isnan(squares[first]) else "value that overflows"
            place = f"on rank {unit.rank(rank)}, {place_of(job)}, {locate(gauges[first].op, unit)}"
            order = [0, *_order(job), min(job.segments or [0]), gauges[number].position]
            yield order, f"The first {what} is {place}"


def _first_infinite_source(gauges: Sequence[Gauge], squares: np.ndarray, number: int) -> int:
    while infinite := [each for each in gauges[number].operands if np.isinf(squares[each])]:
        number = infinite[0]
    return number


def _order(job: Job) -> tuple[int, int, int]:
    if job.kind is Kind.F:
        return job.scope, 0, job.stage
    return job.scope, 1 + (job.kind is Kind.W), -job.stage


def _in_gradients(runner: Runner) -> Iterator[_Finding]:
    """For what no op of a micro-batch made: a sum over them, or a hook's result."""
    unit = runner.unit
    order = {key: number for number, key in enumerate(unit.model.weights)}
    for rank, store in runner.state.stores().items():
        for update in unit.updates:
            if unit.schedule.placement[update.stage] == rank and _overflows(
                store.read(update.gradient)
            ):
                yield [1, order[update.key]], f"The first such gradient is that of {update.key}"


def _overflows(gradient: np.ndarray) -> bool:
    """As in the norm, which adds squares."""
    if gradient.dtype == np.uint16:  # The upper half of a float32 is a bfloat16.
        gradient = (gradient.astype(np.uint32) << 16).view(np.float32)
    flat = gradient.reshape(-1).astype(np.promote_types(gradient.dtype, np.float32), copy=False)
    with np.errstate(all="ignore"):
        return not np.isfinite(flat @ flat)
