"""Where the search starts from: the generators, list scheduling and periodic orders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from random import Random
from typing import TypeVar

from paddle_pp_passes.schedule import generators
from paddle_pp_passes.schedule.actions import B
from paddle_pp_passes.schedule.auto import periodic
from paddle_pp_passes.schedule.auto.greedy import Priorities
from paddle_pp_passes.schedule.auto.problem import Problem, Rows
from paddle_pp_passes.schedule.stages import looped_placement, v_placement

_Item = TypeVar("_Item")

_FORWARDS_FIRST = 1e6
# Policies that complement each other on random problems, best first.
FIRST_POLICIES = (
    Priorities(1.0, 0.5, _FORWARDS_FIRST, 0.0, 1.3, 0.5),
    Priorities(0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
    Priorities(1.0, 1.0, -2.0, 0.5, 0.7, 1.0),
    Priorities(0.25, 0.1, _FORWARDS_FIRST, 0.0, 1.0, 0.0),
    Priorities(1.0, 0.25, _FORWARDS_FIRST, 0.5, 1.3, 0.8),
    Priorities(0.1, 0.25, 0.5, 0.5, 1.0, 0.9),
)


def pick(random: Random, items: Sequence[_Item]) -> _Item:
    """Like `Random.choice`, which Python does not promise to keep the same between versions."""
    return items[int(random.random() * len(items))]


def stretch(random: Random, count: int) -> range:
    """A random range below `count`: one number, or all from there to either end."""
    at = pick(random, range(count))
    return pick(random, (range(at, at + 1), range(at + 1), range(at, count)))


def random_policy(random: Random) -> Priorities:
    return Priorities(
        f_stride=pick(random, (0.0, 0.1, 0.25, 0.5, 1.0)),
        i_stride=pick(random, (0.0, 0.1, 0.25, 0.5, 1.0)),
        i_lag=pick(random, (-_FORWARDS_FIRST, -2.0, 0.0, 0.5, 2.0, *[_FORWARDS_FIRST] * 2)),
        w_gap=pick(random, (0.0, 0.0, 0.3, 0.6, 1.0)),
        quota=1.6 * random.random(),
        pace=pick(random, (0.0, random.random(), 0.8 + 0.35 * random.random())),
    )


def vary(policy: Priorities, random: Random) -> Priorities:
    """A random variation of the policy, with about a third of its fields and its pace redrawn."""
    fields = zip(policy, random_policy(random), strict=True)
    mixed = Priorities(*(new if random.random() < 0.3 else old for old, new in fields))
    return mixed._replace(pace=mixed.pace * (0.95 + 0.1 * random.random()))


def one_at_a_time(problem: Problem) -> Rows:
    """One micro-batch after the other: slow, but it fits whenever anything does."""
    count = problem.microbatches
    return [[s * count + m for m in range(count) for s in mine] for mine in problem.streams_by_rank]


def generated(problem: Problem) -> Iterator[tuple[Problem, Rows]]:
    """The order of each generator that has this placement and fits, with its choice of Bs."""
    ranks = len(problem.capacity)
    chunks = len(problem.placement) // ranks
    makers: list[generators.RowGenerator] = []
    if problem.placement == v_placement(ranks, 2):
        makers += [generators.zero_bubble_v, generators.dual_pipe_v]
    if problem.placement == looped_placement(ranks, chunks):
        makers += [generators.zero_bubble, generators.one_f_one_b, generators.interleaved]
        # With one chunk, this is FThenB's order too.
        if problem.microbatches * sum(problem.costs.act[::ranks]) <= problem.capacity[0]:
            makers.append(generators.looped_bfs)
    for maker in makers:
        schedule = generators.generate("", maker, ranks, problem.microbatches, chunks)
        actions = (action for rank in range(ranks) for action in schedule.actions(rank))
        whole = ((a.stage, a.microbatch or 0) for a in actions if a.kind is B)
        variant = problem.with_backwards(whole, split=False)
        rows = variant.rows_of(schedule)
        if variant.fits(rows):
            yield variant, rows


def patterns(problem: Problem, random: Random, tries: int) -> list[periodic.Pattern]:
    """The periodic orders that fit, those that use the most memory first."""
    found = {}
    for _ in range(tries):
        down, up = pick(random, (1, 1, 1.25, 1.5, 2, 2, 3, 4)), pick(random, (1, 1, 1, 1.5, 2))
        turns = [pick(random, range(1, 6)) for _ in range(3)]
        pattern = periodic.lay_out(problem, periodic.shortest_period(problem), down, up, turns)
        if periodic.pattern_fits(problem, pattern):
            found[pattern] = max(pattern.slots)
    return sorted(found, key=lambda pattern: -found[pattern])
