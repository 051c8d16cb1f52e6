"""Replaying one rank's plan with a vector clock per stream.

Only named events and syncs count as order. What Paddle's stream analyzer would add does not.
A program is replayed once, with clocks relative to its start. Each job then checks only what
depends on the jobs before it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from paddle_pp_passes.analysis.verify.accesses import Buffer, Mode, Persistence, TrackedOp
from paddle_pp_passes.analysis.verify.rendezvous import Call
from paddle_pp_passes.analysis.verify.stretches import COMPUTE, Rendezvous, Stretch, Stretches
from paddle_pp_passes.errors import VerificationError
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.step.slots import Slots

_Clock = Sequence[int]
"""For each stream, the last tick whose work is known to be done."""


class _Relative(NamedTuple):
    """A clock within a job, whatever came before that."""

    numbers: tuple[int, ...]
    """For each stream, the number up to which the job's own stretches are done, or 0."""
    follows: frozenset[int]
    """The streams, or the host, whose clocks at the job's start it has taken in."""

    def after(self, other: _Relative) -> _Relative:
        return _Relative(tuple(map(max, self.numbers, other.numbers)), self.follows | other.follows)

    def having_run(self, stretch: Stretch) -> _Relative:
        before, after = self.numbers[: stretch.stream], self.numbers[stretch.stream + 1 :]
        return _Relative((*before, stretch.number, *after), self.follows)

    def at(self, start: int, clocks: Sequence[_Clock]) -> _Clock:
        first, *others = map(clocks.__getitem__, self.follows)
        clock = list(map(max, first, *others) if others else first)
        for stream, number in enumerate(self.numbers):
            if number:
                clock[stream] = start + number
        return clock


class _Check(NamedTuple):
    """A conflict that only an earlier job can have put in order."""

    stretch: Stretch
    conflict: Stretch
    buffer: Buffer
    follows: frozenset[int]


class _Replayed(NamedTuple):
    checks: list[_Check]
    calls: list[tuple[Stretch, Rendezvous, _Relative]]
    ends: dict[int, _Relative]
    """The clocks that it changes."""


class StreamOrder:
    """Raises on a race. `calls` then has what the rank needs of other ranks, and when.

    The host is taken to run no further ahead than the compute stream, as when CUDA's launch queue
    is full. That can only add deadlocks, and it counts for nothing against races.
    """

    def __init__(self, rank: int, plan: RankPlan, stretches: Stretches) -> None:
        self._rank, self._jobs, self._stretches = rank, plan.jobs, stretches.by_program
        self.calls: list[Call] = []
        # After the streams' clocks comes the host's, with what it has waited for.
        self._host = count = len(stretches.streams)
        self._clocks: list[_Clock] = [[0] * count] * (count + 1)
        self._job_ends = [0]
        replayed: dict[str, _Replayed] = {}
        # The tick before each program's last run: of all, in each scope, and in each slot.
        starts: dict[str, int] = {}
        scopes: dict[int, dict[str, int]] = defaultdict(dict)
        slots: dict[int | None, dict[str, int]] = defaultdict(dict)
        slot_of = Slots(plan).of
        for job in plan.jobs:
            if job.program not in replayed:
                replayed[job.program] = self._replay(job)
            sharers = {
                Persistence.STATE: starts,
                Persistence.MICROBATCH: scopes[job.scope],
                Persistence.SLOT: slots[slot_of.get((job.stage, job.scope))],
            }
            self._run(job, replayed[job.program], sharers)
        self._check_states_are_done(starts)

    def _replay(self, job: Job) -> _Replayed:
        count = self._host
        initial = [_Relative((0,) * count, frozenset({each})) for each in range(count + 1)]
        clocks, found = initial.copy(), _Replayed([], [], {})
        # Each sub-program has its own executor, and so its own events.
        events: dict[str, _Relative] = {}
        checked: dict[tuple[object, ...], int] = defaultdict(int)
        for stretch in self._stretches[job.program]:
            clock = clocks[stretch.stream]
            for event in stretch.waits:
                if event not in events:
                    raise self._unknown_event(job, stretch, event)
                clock = clock.after(events[event])
            for (conflict, lifetime), buffer in stretch.conflicts.items():
                done, check = clock.numbers[conflict.stream], (stretch, conflict, buffer)
                if conflict.precedes(stretch) and done < conflict.number:
                    raise self._race(job, *check, job)
                # A stream runs in order. So a wait for this job's work on it covers the conflict,
                # as does a check of a later stretch of the same run, which the lifetime selects.
                key = stretch.stream, conflict.program, conflict.stream, lifetime
                if not done and conflict.number > checked[key]:
                    checked[key] = conflict.number
                    found.checks.append(_Check(*check, clock.follows))
            if stretch.rendezvous:
                needs = clock.after(clocks[COMPUTE]).after(clocks[self._host])
                found.calls.append((stretch, stretch.rendezvous, needs))
            clock = clocks[stretch.stream] = clock.having_run(stretch)
            if stretch.record:
                events[stretch.record] = clock
            if stretch.syncs:
                clocks[:count] = [other.after(clock) for other in clocks[:count]]
            if stretch.drains:
                clocks[self._host] = clocks[self._host]._replace(numbers=(stretch.number,) * count)
            elif stretch.downloads:
                clocks[self._host] = clocks[self._host].after(clock)
        found.ends.update((n, clock) for n, clock in enumerate(clocks) if clock != initial[n])
        return found

    def _run(
        self, job: Job, replayed: _Replayed, sharers: dict[Persistence, dict[str, int]]
    ) -> None:
        clocks, start = self._clocks, self._job_ends[-1]
        for stretch, conflict, buffer, follows in replayed.checks:
            if (earlier := sharers[buffer.lifetime].get(conflict.program)) is not None:
                tick = earlier + conflict.number
                if all(clocks[each][conflict.stream] < tick for each in follows):
                    raise self._race(job, stretch, conflict, buffer, self._job_at(tick))
        for stretch, rendezvous, needs in replayed.calls:
            where = str(job), job.microbatch, stretch.stream, start + stretch.number
            self.calls.append(Call(*rendezvous, *where, needs.at(start, clocks)))
        self._clocks = clocks.copy()
        for index, end in replayed.ends.items():
            self._clocks[index] = end.at(start, clocks)
        for starts in sharers.values():
            starts[job.program] = start
        self._job_ends.append(start + len(self._stretches[job.program]))

    def _check_states_are_done(self, starts: dict[str, int]) -> None:
        for stretch in chain(*(self._stretches[program] for program in starts)):
            tick = starts[stretch.program] + stretch.number
            if tick > self._clocks[COMPUTE][stretch.stream]:
                for buffer, (_, tracked) in stretch.accesses.items():
                    if buffer.lifetime >= Persistence.SLOT:
                        raise VerificationError(
                            f"on rank {self._rank}, the step may end while "
                            f"{_describe(tracked, self._job_at(tick))} still uses {buffer.name}"
                        )

    def _job_at(self, tick: int) -> Job:
        return self._jobs[bisect_left(self._job_ends, tick) - 1]

    def _unknown_event(self, job: Job, stretch: Stretch, event: str) -> VerificationError:
        return VerificationError(
            f"on rank {self._rank}, {_describe(stretch.first, job)} waits for the event {event}, "
            "which no earlier op of that job records"
        )

    def _race(
        self, job: Job, stretch: Stretch, conflict: Stretch, buffer: Buffer, earlier_job: Job
    ) -> VerificationError:
        mode, tracked = stretch.accesses[buffer]
        earlier_mode, earlier = conflict.accesses[buffer]
        name = "a temporary" if buffer.lifetime is Persistence.JOB else buffer.name
        verb = "overwrites" if mode is Mode.WRITE else "reads"
        verb = "may free" if mode is earlier_mode is Mode.USE else verb
        return VerificationError(
            f"on rank {self._rank}, {_describe(tracked, job)} {verb} {name}, and no event "
            f"orders it after {_describe(earlier, earlier_job)}"
        )


def _describe(tracked: TrackedOp, job: Job) -> str:
    return f"{ops.describe(tracked.op)} in job {job} on {tracked.stream or 'the compute stream'}"
