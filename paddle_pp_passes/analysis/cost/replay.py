"""When each job of the ranks' plans starts, given how long each one takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from paddle_pp_passes.ir.step.plan import Job
from paddle_pp_passes.schedule.actions import RECEIVES, SENDS, Action
from paddle_pp_passes.schedule.lowering import other_end

Queue = str | int | None
"""What runs its work in order: a stream or links by name, a ring by its id, or None: compute."""


class Duration(NamedTuple):
    seconds: float = 0.0
    """For which it occupies the compute stream of a rank that is otherwise idle."""
    delays: Sequence[tuple[Queue, Queue, float]] = ()
    """Afterwards the first queue is free no sooner than so long after the second was before."""
    in_transit: float = 0.0
    """Of a send: from its end until its message has arrived."""
    parts: Mapping[str, float] = {}
    """Of `seconds`, what is known to be no wait for communication, by kind."""


class Clock:
    """One rank's progress."""

    def __init__(self) -> None:
        self.free: dict[Queue, float] = defaultdict(float, {None: 0.0})
        """When each queue will have done its work."""
        self.waits: dict[Queue, float] = defaultdict(float)
        """How long compute has waited for each other queue, beyond its jobs' own seconds."""
        self.idle = 0.0
        """And how long for other ranks."""

    def advance(self, duration: Duration) -> None:
        free = self.free
        ends = [
            (queue, earlier, free[earlier] + delay) for queue, earlier, delay in duration.delays
        ]
        free[None] += duration.seconds
        unhindered, cause = free[None], None
        for queue, earlier, end in ends:
            if end > free[queue]:
                free[queue], cause = end, earlier if queue is None else cause
        self.waits[cause] += free[None] - unhindered

    def idle_until(self, time: float) -> None:
        self.idle += max(0.0, time - self.free[None])
        self.free[None] = max(self.free[None], time)


def action_of(job: Job) -> Action:
    return Action(job.stage, job.kind, job.microbatch)


class Replay:
    """Each rank runs its jobs in order. A receive waits for its send, and a send never waits."""

    def __init__(
        self, rows: Mapping[int, Sequence[Job]], duration_of: Callable[[Job], Duration]
    ) -> None:
        self.clocks = {rank: Clock() for rank in rows}
        self.starts: list[tuple[int, Job, float]] = []
        """Each job with its rank and start time. It comes after every job that it waited for."""
        self._duration_of = duration_of
        self._arrivals: dict[Action, float] = {}
        ready = [self._run(rank, jobs) for rank, jobs in rows.items()]
        waiting: dict[Action, Iterator[Action]] = {}
        while ready:
            for rank in ready:
                if (awaited := next(rank, None)) is not None:
                    waiting[awaited] = rank
            ready = [waiting.pop(key) for key in list(waiting) if key in self._arrivals]

    def _run(self, rank: int, jobs: Sequence[Job]) -> Iterator[Action]:
        """Pauses at each receive whose message has not been sent yet."""
        clock = self.clocks[rank]
        for job in jobs:
            if job.kind in RECEIVES:
                if (action := action_of(job)) not in self._arrivals:
                    yield action
                clock.idle_until(self._arrivals.pop(action))
            self.starts.append((rank, job, clock.free[None]))
            clock.advance(duration := self._duration_of(job))
            if job.kind in SENDS:
                self._arrivals[other_end(action_of(job))] = clock.free[None] + duration.in_transit
