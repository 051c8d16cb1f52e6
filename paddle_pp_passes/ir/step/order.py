"""A plan as a sequence of segments, and the plan that runs them in another order.

A job's neighbouring segments are one entry of `RankPlan.jobs`, with a program of its own. So the
executor, the verifier, the estimator and the replay all walk just what will run.
"""

from __future__ import annotations

import functools
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.split import SubProgram, is_copied_to_users
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.step.segments import Lifetimes, cuts_of, split_at
from paddle_pp_passes.ir.values import Operation, Program

JobSegment = tuple[Job, int]
"""A job, and the number of one of its segments."""


def segments_in_order(plan: RankPlan) -> list[JobSegment]:
    """Of a plan that has its streams, and that runs each job whole."""
    if any(job.segments for job in plan.jobs):
        raise CompileError("the segments of a plan can be reordered only once")
    count = functools.cache(lambda name: len(_starts(plan.programs[name].program)))
    return [
        (job, number)
        for job in plan.jobs
        for number in range(count(job.program) if job.kind.is_compute else 1)
    ]


def reordered(plan: RankPlan, order: list[JobSegment]) -> RankPlan:
    """`plan` with its segments in this order. It then needs its skip-GC sets, and the verifier."""
    numbers = _by_job(order)
    if numbers != _by_job(segments_in_order(plan)):
        raise CompileError("an order must have each job's segments, all of them and in sequence")
    turns = order[:1] + [now for last, now in pairwise(order) if now != (last[0], last[1] + 1)]
    firsts = _by_job(turns)

    @functools.cache
    def parts_of(name: str, own: tuple[int, ...]) -> dict[int, tuple[range, SubProgram]]:
        starts = _starts(program := plan.programs[name].program)
        spans = (range(*span) for span in pairwise([*own, len(starts)]))
        parts = split_at(program, [starts[first] for first in own[1:]], name)
        return {span.start: (span, part) for span, part in zip(spans, parts, strict=True)}

    programs, jobs = {}, []
    for job, first in turns:
        subprogram = plan.programs[job.program]
        if any(firsts[job]):
            span, subprogram = parts_of(job.program, tuple(firsts[job]))[first]
            job = replace(job, program=f"{job.program}[{span.start}:{span.stop}]", segments=span)
        programs[job.program] = subprogram
        jobs.append(job)
    return replace(plan, programs=programs, jobs=tuple(jobs))


def _by_job(order: Iterable[JobSegment]) -> dict[Job, list[int]]:
    numbers = defaultdict(list)
    for job, number in order:
        numbers[job].append(number)
    return numbers


def _starts(program: Program) -> list[int]:
    """At the size limit, after work starts on another stream, and before compute awaits it."""
    all_ops = ops.ops_of(program)
    sizes = Lifetimes(all_ops, ops.arguments_of(program)).cut_sizes(as_jobs=True)
    allowed = [at for at, size in enumerate(sizes) if size is not None]
    work = [at for at, op in enumerate(all_ops) if _works(op)]
    wanted = set(cuts_of(all_ops))
    for at, op in enumerate(all_ops):
        if streams.stream(op) is None and streams.awaited_events(op):
            wanted.update(allowed[: bisect(allowed, at)][-1:])
        elif streams.stream(op) and _works(op):
            wanted.update(allowed[bisect(allowed, at) :][:1])
    # Each segment has some work.
    by_work_before = {bisect(work, at - 1): at for at in sorted(wanted, reverse=True)}
    return [0, *sorted(at for done, at in by_work_before.items() if 0 < done < len(work))]


def _works(op: Operation) -> bool:
    return not (streams.only_orders(op) or is_copied_to_users(op) or op.name() in ops.NAMING)
