"""List scheduling: a rank that is free starts the most urgent job that is ready and fits."""

from __future__ import annotations

import math
from collections import deque
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from paddle_pp_passes.schedule.auto.problem import Problem, Rows, Timed


class Priorities(NamedTuple):
    """The list scheduler's priorities. The oldest micro-batch goes first, after these offsets."""

    f_stride: float  # micro-batches added to an F for each stage before it
    i_stride: float  # the same for an I, along the way back
    i_lag: float  # micro-batches added to every I; a large one runs Fs while memory lasts
    w_gap: float  # a W fills a wait of at least this share of its time
    quota: float  # memory kept for a rank's later stages, as a share of their steady-state need
    pace: float  # the least time between two micro-batches' starts, in steady-state periods


def list_schedule(problem: Problem, policy: Priorities) -> Timed:
    """Build rows within the memory limit. A W runs when its rank is idle, or an F needs room."""
    count, stages, no_job = problem.microbatches, len(problem.placement), problem.size
    duration, growth, rank_of, unknown = problem.duration, problem.growth, problem.rank, math.inf
    (source, delay, _), (target, _, weight_job) = problem.before, problem.after
    act, turn = problem.costs.act, 2 * stages - 1  # stream `turn - s` has stage s's Is
    paths = [[stream for stream in mine if stream <= turn] for mine in problem.streams_by_rank]
    later = [[t for t in paths[problem.placement[s]] if s < t < stages] for s in range(stages)]
    handicap = [policy.f_stride * stage for stage in range(stages)]
    handicap += [handicap[-1] + policy.i_lag + policy.i_stride * hop for hop in range(stages)]
    period, reserved = _steady_state(problem, policy.quota)
    pace = policy.pace * period

    done = [0] * (turn + 1)
    rows: Rows = [[] for _ in paths]
    ends = [unknown] * no_job + [0.0]
    clocks, free = [0.0] * len(paths), list(problem.capacity)
    deferred: list[deque[int]] = [deque() for _ in paths]
    freeable = [0.0] * len(paths)  # by the deferred Ws
    alarm = [0.0] * len(paths)
    events = [(0.0, rank) for rank in range(len(paths))]
    while events:
        now, rank = heappop(events)
        if now != alarm[rank]:
            continue
        room, weights = free[rank], deferred[rank]
        job, start, urgency, next_ready = no_job, 0.0, unknown, unknown
        for stream in paths[rank]:
            microbatch = done[stream]
            if microbatch == count:
                continue
            front = stream * count + microbatch
            ready = ends[source[front]] + delay[front] if stream else microbatch * pace
            if ready >= next_ready and ready > now:
                continue
            if stream < stages:
                # Room is kept for the rank's later stages, or the oldest micro-batch could be
                # stuck behind younger ones for ever.
                need = act[stream]
                for stage in later[stream]:
                    short = reserved[stage] - (done[stage] - done[turn - stage])
                    if short > 0:
                        need += min(short, microbatch + 1 - done[stage]) * act[stage]
                if need > (room + freeable[rank] if weights else room):
                    continue
            if ready > now:
                next_ready = ready
            elif microbatch + handicap[stream] < urgency:
                job, start, urgency = front, ready, microbatch + handicap[stream]

        if weights and (
            growth[job] > room
            if job != no_job
            else next_ready - clocks[rank] >= policy.w_gap * duration[weights[0]]
        ):
            job, start = weights.popleft(), 0.0
            freeable[rank] += growth[job]
        elif job != no_job:
            done[job // count] += 1
            if weight_job[job] != no_job:
                weights.append(weight_job[job])
                freeable[rank] -= growth[weight_job[job]]
        else:
            alarm[rank] = next_ready
            if next_ready < unknown:
                heappush(events, (next_ready, rank))
            continue

        rows[rank].append(job)
        ends[job] = clocks[rank] = end = max(start, clocks[rank]) + duration[job]
        free[rank] = room - growth[job]
        alarm[rank] = max(now, end)
        heappush(events, (alarm[rank], rank))
        if target[job] != no_job and (other := rank_of[target[job]]) != rank:
            wake = max(now, clocks[other], end + delay[target[job]])
            if wake < alarm[other]:
                alarm[other] = wake
                heappush(events, (wake, other))
    if sum(map(len, rows)) < problem.size:  # rounding, at a limit with no room to spare
        return Timed(rows, ends, math.inf)
    return problem.time(rows)  # without the waits that the pace put in


def _steady_state(problem: Problem, quota: float) -> tuple[float, list[int]]:
    """The least time per micro-batch, and how many micro-batches to keep room for on each stage.

    By Little's law a stage holds its round trip's time, divided by the period.
    """
    stages, act = len(problem.placement), problem.costs.act
    time, hop = (x[:: problem.microbatches] for x in (problem.duration, problem.after.latency))
    heads = [0.0, *accumulate(time[stream] + hop[stream] for stream in range(2 * stages))]
    held = [heads[2 * stages - s] - heads[s] + time[3 * stages - 1 - s] for s in range(stages)]
    forwards = [[s for s in mine if s < stages] for mine in problem.streams_by_rank]
    period = max(sum(time[stream] for stream in mine) for mine in problem.streams_by_rank)
    for mine, room in zip(forwards, problem.capacity, strict=True):
        if room:
            period = max(period, sum(held[stage] * act[stage] for stage in mine) / room)

    reserved = [max(1, round(quota * time / period)) if period else 1 for time in held]
    for (first, *others), room in zip(forwards, problem.capacity, strict=True):
        while others and act[first] + sum(reserved[s] * act[s] for s in others) > room:
            largest = max(others, key=reserved.__getitem__)
            if reserved[largest] == 1:
                break
            reserved[largest] -= 1
    return period, reserved
