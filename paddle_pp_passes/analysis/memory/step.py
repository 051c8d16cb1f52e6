"""The memory of one rank over one step, job by job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import add, attrgetter

from paddle_pp_passes.analysis.memory.program import ProgramRun
from paddle_pp_passes.analysis.memory.report import JobMemory, LiveTensor, MemoryUse, RankMemory
from paddle_pp_passes.ir.step.plan import Job, RankPlan

_LARGEST_LISTED = 20


class StepMemory:
    """Adds up a rank's memory over its jobs.

    The runtime sets all feeds before the first job, and frees what is left after the last.
    """

    def __init__(
        self, plan: RankPlan, runs: Sequence[ProgramRun], resident: Sequence[LiveTensor]
    ) -> None:
        self._plan, self._runs, self._resident = plan, runs, resident
        self._feeds: dict[int, dict[str, LiveTensor]] = defaultdict(dict)
        for job, run in zip(plan.jobs, runs, strict=True):
            self._feeds[job.scope].update(run.feeds)

    def report(self, in_flight: Sequence[int], staging_bytes: int) -> RankMemory:
        """`in_flight`: the bytes that earlier sends still hold at the start of each job."""
        resident_bytes = _total(self._resident)
        start = resident_bytes + sum(_total(feeds.values()) for feeds in self._feeds.values())
        # By column, since a step may have a hundred thousand jobs.
        held = accumulate(map(attrgetter("left_bytes"), self._runs), initial=start)
        entries = list(map(add, held, in_flight))
        peaks = list(map(add, entries, map(attrgetter("peak_bytes"), self._runs)))
        names, programs, microbatches = (
            map(read, self._plan.jobs)
            for read in (Job.__str__, attrgetter("program"), attrgetter("microbatch"))
        )
        jobs = tuple(map(JobMemory, names, programs, microbatches, entries, peaks, entries[1:]))
        top = peaks.index(max(peaks))
        scopes = self._scopes_at_peak_of(top)
        copies = Counter(tensor for scope in scopes for tensor in scope)
        alive = [*self._resident, *(tensor._replace(copies=n) for tensor, n in copies.items())]
        alive += [LiveTensor("send_v2", "", MemoryUse.SENDS, "", in_flight[top])] * bool(
            in_flight[top]
        )
        return RankMemory(
            rank=self._plan.pipeline_rank,
            pipeline_rank=self._plan.pipeline_rank,
            peak_bytes=jobs[top].peak_bytes,
            resident_bytes=resident_bytes,
            staging_bytes=staging_bytes,
            peak_job=jobs[top].name,
            peak_op=self._runs[top].peak_op,
            microbatches_held=sum(any(t.kind is MemoryUse.ACTIVATIONS for t in s) for s in scopes),
            breakdown=_by_kind(alive),
            largest=tuple(sorted(alive, key=lambda tensor: -tensor.nbytes)[:_LARGEST_LISTED]),
            jobs=jobs,
        )

    def _scopes_at_peak_of(self, top: int) -> list[list[LiveTensor]]:
        scopes = {scope: dict(feeds) for scope, feeds in self._feeds.items()}
        for job, run in zip(self._plan.jobs[:top], self._runs, strict=False):
            _release(scopes[job.scope], run.released)
            scopes[job.scope].update(run.published)
        made, released = self._runs[top].at_peak()
        running = scopes.pop(self._plan.jobs[top].scope)
        _release(running, released)
        return [[*running.values(), *made], *(list(scope.values()) for scope in scopes.values())]


def _release(scope: dict[str, LiveTensor], names: Iterable[str]) -> None:
    for name in names:
        scope.pop(name, None)


def _total(tensors: Iterable[LiveTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _by_kind(tensors: Sequence[LiveTensor]) -> Mapping[MemoryUse, int]:
    return {kind: _total(t for t in tensors if t.kind is kind) for kind in MemoryUse}
