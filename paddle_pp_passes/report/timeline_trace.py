"""A timeline in the Chrome trace format, with an arrow for every message between ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from paddle_pp_passes.report.job_style import by_start, group_of
from paddle_pp_passes.schedule import Action, Kind, Timeline, other_end

TraceEvent = dict[str, Any]

# A cost model's unnamed unit is shown as a millisecond.
_NANOSECONDS = {"s": 1e9, "ms": 1e6, "us": 1e3, "": 1e6}


class _Slice(NamedTuple):
    """A job on a track, in whole nanoseconds: viewers drop slices that overlap by a rounding."""

    job: Action | str
    rank: int
    track: int
    start: int
    end: int


def chrome_trace(timeline: Timeline) -> dict[str, Any]:
    zero, scale = timeline.start, _NANOSECONDS[timeline.unit]
    slices = list(_slices(timeline, zero, scale))
    events: list[TraceEvent] = []
    for rank in range(len(timeline.ranks)):
        about = {"ph": "M", "pid": rank, "tid": 0}
        events.append({**about, "name": "process_name", "args": {"name": f"rank {rank}"}})
        events.append({**about, "name": "process_sort_index", "args": {"sort_index": rank}})
    events += map(_job_event, slices)
    for number, (source, target) in enumerate(_messages(slices)):
        events += _arrow(number, source, target)
    for rank, curve in enumerate(timeline.memory):
        counter = {"ph": "C", "name": "memory", "pid": rank, "tid": 0}
        for time, level in curve:
            at = max(0, round((time - zero) * scale)) / 1e3
            events.append({**counter, "ts": at, "args": {"held": level}})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"title": timeline.title}}


def _slices(timeline: Timeline, zero: float, scale: float) -> Iterator[_Slice]:
    """Jobs that overlap on a rank, as on different GPU streams, go on different tracks."""
    for rank, row in enumerate(timeline.ranks):
        busy_until: dict[int, int] = {}
        # After all jobs, so that they get tracks of their own.
        exchanges = timeline.exchanges[rank] if timeline.exchanges else ()
        for span in (*by_start(row), *by_start(exchanges)):
            start, end = round((span.start - zero) * scale), round((span.end - zero) * scale)
            track = next((t for t, until in busy_until.items() if until <= start), len(busy_until))
            busy_until[track] = end
            yield _Slice(span.job, rank, track, start, end)


def _job_event(piece: _Slice) -> TraceEvent:
    job = piece.job
    return {
        "ph": "X",
        "name": str(job),
        "cat": group_of(job),
        "pid": piece.rank,
        "tid": piece.track,
        "ts": piece.start / 1e3,
        "dur": (piece.end - piece.start) / 1e3,
        "args": {} if isinstance(job, str) else {"stage": job.stage, "microbatch": job.microbatch},
    }


def _messages(slices: list[_Slice]) -> Iterator[tuple[_Slice, _Slice]]:
    """Each send with its receive; where transfers were not timed, the jobs at the two ends."""
    runs: dict[Action, list[_Slice]] = defaultdict(list)  # one run per data-parallel replica
    for piece in slices:
        if isinstance(piece.job, Action):
            job = piece.job
            runs[job._replace(kind=Kind.B) if job.kind is Kind.I else job].append(piece)
    for job, sources in runs.items():
        if job.kind in (Kind.SEND_F, Kind.SEND_B):
            target = other_end(job)
        elif job.kind in (Kind.F, Kind.B):
            send = job._replace(kind=Kind.SEND_F if job.kind is Kind.F else Kind.SEND_B)
            if send in runs:
                continue
            target = other_end(send)._replace(kind=job.kind)
        else:
            continue
        pairs = zip(sources, runs.get(target, ()), strict=False)
        yield from (pair for pair in pairs if pair[0].rank != pair[1].rank)


def _arrow(number: int, source: _Slice, target: _Slice) -> list[TraceEvent]:
    # Each end must lie inside its slice, in the order of time. A receive may start waiting
    # before its send starts, and a send may return after its receive does.
    leaves = max(source.start, min(source.end, target.end) - 1)
    arrives = max(target.start, leaves)
    arrow = {"name": "message", "cat": "message", "id": number, "bp": "e"}
    return [
        {**arrow, "ph": phase, "pid": piece.rank, "tid": piece.track, "ts": time / 1e3}
        for phase, piece, time in (("s", source, leaves), ("f", target, arrives))
    ]
