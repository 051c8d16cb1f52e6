"""How long a step of compiled plans takes, with its messages, reductions and updates."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from paddle_pp_passes.analysis.cost.replay import Duration, Queue, Replay
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.labels import Mark
from paddle_pp_passes.ir.traits import Family, traits_of
from paddle_pp_passes.ir.traits.work import size_in_bytes
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Program
from paddle_pp_passes.schedule import Kind

# In this order. All ranks wait for each other after each of the two.
_AFTER_THE_PIPELINE = (Kind.TOTALS, Kind.OPTIMIZE)
_HOST = "the host"


class Breakdown(NamedTuple):
    """The average rank's seconds, which add up to the step."""

    products: float = 0.0
    attention: float = 0.0
    """Its fused kernels. Unfused attention is products and other kernels."""
    other_kernels: float = 0.0
    recomputation: float = 0.0
    communication: float = 0.0
    """Compute waits for a collective or a copy, or loses multiprocessors to one."""
    host: float = 0.0
    """A GPU waits for its kernels to be queued, or a CPU starts a job."""
    bubble: float = 0.0
    """It waits for another pipeline rank."""


class StepTime(NamedTuple):
    seconds: float
    breakdown: Breakdown

    @property
    def bubble(self) -> float:
        return self.breakdown.bubble / self.seconds


def program_durations(unit: Unit, sizes: PlanSizes | None = None) -> dict[str, Duration]:
    """Of the plans' programs, by name."""
    model = CostModel(unit, sizes or PlanSizes(unit))
    return {
        name: _duration(subprogram.program, model)
        for plan in unit.plans.values()
        for name, subprogram in plan.programs.items()
    }


def estimate_step_time(
    unit: Unit, measured: Mapping[str, float] | None = None, sizes: PlanSizes | None = None
) -> StepTime:
    """Replay the verified plans. `measured` gives the seconds of some programs, by name."""
    times, plans = program_durations(unit, sizes), unit.plans
    times |= {name: _stretched(times[name], own) for name, own in (measured or {}).items()}
    pipelined = {
        rank: [job for job in plan.jobs if job.kind not in _AFTER_THE_PIPELINE]
        for rank, plan in plans.items()
    }
    clocks = Replay(pipelined, lambda job: times[job.program]).clocks
    for kind in _AFTER_THE_PIPELINE:
        for rank, clock in clocks.items():
            clock.free[None] = max(clock.free.values())
            for job in plans[rank].jobs[len(pipelined[rank]) :]:
                clock.advance(times[job.program] if job.kind is kind else Duration())
        end = max(max(clock.free.values()) for clock in clocks.values())
        for clock in clocks.values():
            clock.free[None] = max(clock.free.values())
            clock.idle_until(end)
    parts: dict[str, float] = defaultdict(float)
    for rank, clock in clocks.items():
        parts["bubble"] += clock.idle
        parts["host"] += clock.waits[_HOST]
        for name, runs in Counter(job.program for job in plans[rank].jobs).items():
            for part, seconds in times[name].parts.items():
                parts[part] += runs * seconds
    means = {part: seconds / len(clocks) for part, seconds in parts.items()}
    rest = end - sum(means.values())
    return StepTime(end, Breakdown(**means, communication=rest if rest > 1e-9 * end else 0.0))


def _stretched(duration: Duration, seconds: float) -> Duration:
    factor = seconds / duration.seconds if duration.seconds else 0.0
    parts = {part: own * factor for part, own in duration.parts.items()}
    return duration._replace(seconds=seconds, parts=parts)


def _part_of(op: Operation) -> str:
    if labels.has_mark(op, Mark.RECOMPUTED):
        return "recomputation"
    traits = traits_of(op)
    if traits.family is Family.ATTENTION:
        return "attention"
    return "products" if traits.flops else "other_kernels"


class _Time:
    """A queue's time in a run: the latest of some queues' times before it, each plus a delay."""

    def __init__(self, queue: Queue) -> None:
        self._delays, self.more = {queue: 0.0}, 0.0

    def delays(self) -> dict[Queue, float]:
        return {queue: delay + self.more for queue, delay in self._delays.items()}

    def wait_for(self, other: Mapping[Queue, float]) -> None:
        own = self.delays()
        self._delays = own | {queue: max(t, own.get(queue, t)) for queue, t in other.items()}
        self.more = 0.0


class _Host:
    """No kernel starts before the host has queued it. The host waits in a download or a sync."""

    def __init__(self, time: _Time) -> None:
        self._time = time
        self._due: dict[_Time, float] = {}
        """For a queue, a `more` of the host's before which it is surely still at work."""
        self.held_up: dict[_Time, float] = defaultdict(float)
        """How long each queue waited for it after its downloads."""

    def launch(self, queue: _Time, own_seconds: float, device_seconds: float) -> None:
        self._time.more += own_seconds
        if self._due.get(queue, -1.0) < self._time.more:
            before = queue.delays().get(None, 0.0)
            queue.wait_for(self._time.delays())
            self.held_up[queue] += queue.delays().get(None, 0.0) - before
            self._due[queue] = self._time.more
        self._due[queue] += device_seconds

    def wait_for(self, queue: _Time) -> None:
        self._time.wait_for(queue.delays())
        self._due.clear()


def _duration(program: Program, model: CostModel) -> Duration:
    """A CPU's cores also do its communication, so only a GPU has more than one queue here."""
    has_streams = model.hardware.target.has_streams
    times: dict[Queue, _Time] = {}

    def time_of(queue: Queue) -> _Time:
        return times.get(queue) or times.setdefault(queue, _Time(queue))

    compute = time_of(None)
    time_of(_HOST if has_streams else None).more = model.hardware.job_seconds
    events: dict[str, dict[Queue, float]] = defaultdict(dict)
    in_transit, parts = 0.0, defaultdict[str, float](float)
    host = _Host(time_of(_HOST)) if has_streams else None
    for op in ops.ops_of(program):
        name = op.name()
        if name in collectives.TRANSFERS:
            nbytes = size_in_bytes(collectives.payload(op), model.shape_of)
            compute.more += model.hardware.copy_seconds(model.pipeline_link, nbytes)
            in_transit += model.pipeline_link.seconds(nbytes) if name == collectives.SEND else 0.0
            continue
        time = time_of(streams.stream(op) if has_streams else None)
        for event in streams.awaited_events(op):
            time.wait_for(events[event])
        is_call = has_streams and name in collectives.COLLECTIVES
        shared = list(map(time_of, model.queues_of(op))) if is_call else ()
        for queue in shared:
            time.wait_for(queue.delays())
        if name not in ops.SOURCES and not streams.only_orders(op):
            runs = labels.runs(op)
            seconds = model.seconds(op) * runs
            if host:
                host.launch(time, model.host_seconds(op) * runs, seconds)
            time.more += seconds
            if time is compute and name not in collectives.COLLECTIVES:
                parts[_part_of(op)] += seconds
            elif is_call and time is not compute:
                # Compute loses this at most: a wait for the collective takes it in.
                compute.more += seconds * model.held_share(op)
        if host and (name == streams.DOWNLOAD or name in streams.SYNCS):
            host.wait_for(time)
        for queue in shared:
            queue.wait_for(time.delays())
        if recorded := streams.recorded_event(op):
            events[recorded] = time.delays()
    delays = {(q, earlier): t for q, time in times.items() for earlier, t in time.delays().items()}
    seconds = delays.pop((None, None))
    parts["host"] = host.held_up[compute] if host else model.hardware.job_seconds
    listed = [(*queues, delay) for queues, delay in delays.items()]
    return Duration(seconds, listed, in_transit, parts)
