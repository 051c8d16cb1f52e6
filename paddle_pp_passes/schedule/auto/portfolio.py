"""The search: many starts, each improved by sweeps, until a bound is met or the budget is spent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from numbers import Real
from random import Random
from typing import NamedTuple

from paddle_pp_passes.errors import ScheduleError
from paddle_pp_passes.schedule.actions import Schedule
from paddle_pp_passes.schedule.auto import periodic, starts
from paddle_pp_passes.schedule.auto.bound import gap, lower_bound
from paddle_pp_passes.schedule.auto.greedy import Priorities, list_schedule
from paddle_pp_passes.schedule.auto.limits import placements_that_fit, with_default_limit
from paddle_pp_passes.schedule.auto.merging import merge_where_free
from paddle_pp_passes.schedule.auto.problem import Problem, Timed
from paddle_pp_passes.schedule.auto.sweep import Shake, sweep
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.stages import (
    StagePlacement,
    candidate_placements,
    check_count,
    check_sizes,
)
from paddle_pp_passes.schedule.timing import earliest_times

MAX_EFFORT = 1000
_MOST_VISITS = 700_000  # jobs that the passes may visit at effort 1: a few seconds
_LEAST_PASSES = 4
# The search gives up after this share of its budget without a gain, or this many visits if more.
_PATIENCE_SHARE = 0.4
_LEAST_PATIENCE = 100_000
_PATTERN_TRIES = 400
_PATTERNS_TIMED = 24
_PATTERNS_POLISHED = 3
# After the first starts: how often to shake the best schedule and not to try another policy, and
# how often that policy is a new one and not a variation.
_SHAKE_SHARE = 0.6
_NEW_POLICY_SHARE = 0.5
_RESPLIT_SHARE = 0.85  # where B is cheaper: how often to try other backwards as B instead
_SHAKE_HEATS = (0.1, 0.3, 0.6, 3.0)
_SHAKE_WIDTHS = (0.15, 0.4, 1.0)  # shares of the makespan


@dataclass(frozen=True)
class SearchResult:
    """The best schedule found. `costs` has the memory limit that it keeps to, given or not.

    No schedule within that limit, on any placement that was searched, beats `lower_bound`.
    """

    schedule: Schedule
    makespan: float
    lower_bound: float
    costs: Costs

    @property
    def gap(self) -> float:
        """How far the makespan is above the bound, as a share of it. 0 proves it optimal."""
        return gap(self.makespan, self.lower_bound)


def search(
    ranks: int,
    microbatches: int,
    costs: Costs,
    *,
    placement: Sequence[int] | None = None,
    effort: float = 1.0,
) -> SearchResult:
    """The shortest step that the search finds within `costs.memory_limit`, or else 1F1B's peak.

    Unless `placement` pins the rank of each stage, it tries the V and the looped one. `effort`
    scales its budget, which counts work and not time: the same call gives the same schedule.
    """
    check_count("ranks", ranks)
    check_count("microbatches", microbatches)
    check_sizes(costs.num_stages, microbatches)
    if not isinstance(effort, Real) or not 0 <= effort <= MAX_EFFORT:
        raise ScheduleError(f"effort must be a number from 0 to {MAX_EFFORT}, not {effort!r}")
    placements = candidate_placements(ranks, costs.num_stages, placement)
    costs = with_default_limit(costs, placements, microbatches)
    bounds = {
        p: lower_bound(p, microbatches, costs) for p in placements_that_fit(placements, costs)
    }

    problem, timed = _Search(bounds, microbatches, costs, effort).run()
    rows = tuple(tuple(problem.actions_of(row)) for row in timed.rows)
    schedule = merge_where_free(Schedule("auto", rows), costs)
    makespan = max(rank.ends[-1] for rank in earliest_times(schedule, costs))
    return SearchResult(schedule, makespan, min(bounds.values()), costs)


def passes_for(placement: StagePlacement, microbatches: int, effort: float) -> int:
    """How many sweeps to spend. Small problems need few, and large ones can afford few."""
    # A visit looks ahead along each of the rank's streams.
    jobs, chunks = 3 * len(placement) * microbatches, len(placement) / (max(placement) + 1)
    most = _MOST_VISITS / jobs / max(1, chunks / 2)
    return max(_LEAST_PASSES, round(effort * min(max(80, jobs**2 / 300), most)))


class _Solution(NamedTuple):
    problem: Problem
    timed: Timed

    @property
    def makespan(self) -> float:
        return self.timed.makespan


class _Trial(NamedTuple):
    """A run of the list scheduler, and the makespan that sweeps brought it to."""

    makespan: float
    problem: Problem
    policy: Priorities


class _Finished(Exception):
    """Ends the search: the best schedule meets the lower bound, or the budget is spent."""


class _Search:
    def __init__(
        self, bounds: dict[StagePlacement, float], microbatches: int, costs: Costs, effort: float
    ) -> None:
        self._bounds = bounds
        self._problems = [
            Problem.of(p, microbatches, costs) for p in sorted(bounds, key=bounds.__getitem__)
        ]
        self._has_cheaper_b = bool(costs.stages_with_cheaper_b())
        self._random = Random(0)
        self._trials: list[_Trial] = []
        first = self._problems[0]
        self._best = _Solution(first, first.time(starts.one_at_a_time(first)))
        self._passes_left: float = passes_for(first.placement, microbatches, effort)
        self._patience = max(_LEAST_PATIENCE / first.size, _PATIENCE_SHARE * self._passes_left)
        self._passes_without_gain = 0.0

    def run(self) -> _Solution:
        with suppress(_Finished):
            self._keep(*self._best)
            self._first_starts()
            while True:
                if self._has_cheaper_b and self._random.random() < _RESPLIT_SHARE:
                    self._resplit_best()
                elif self._random.random() < _SHAKE_SHARE:
                    self._shake_best()
                else:
                    self._try_policy(*self._next_policy())
        return self._best

    def _first_starts(self) -> None:
        """The initial schedules, the likeliest first, since a huge problem affords only a few."""
        split = self._problems
        known = [
            self._keep(variant, variant.time(rows))
            for problem in split
            for variant, rows in starts.generated(problem)
        ]
        known.sort(key=lambda solution: solution.makespan)
        self._problems = [variant for problem in split for variant in _variants(problem)]
        # Periodic orders do best where memory is too tight for every generator.
        turn_of_patterns = 2 if known else 0
        # Choosing which backwards to split gains more than the later starts do: keep work for it.
        kept = _RESPLIT_SHARE * self._passes_left if self._has_cheaper_b else 0
        for turn, policy in enumerate(starts.FIRST_POLICIES):
            if self._passes_left < kept:
                return
            if turn < len(known):
                self._polish(known[turn])
            if turn == turn_of_patterns:
                for problem in filter(self._can_win, split):
                    self._try_patterns(problem)
            for problem in filter(self._can_win, self._problems):
                self._try_policy(problem, policy)

    def _can_win(self, problem: Problem) -> bool:
        return gap(self._best.makespan, self._bounds[problem.placement]) > 0

    def _try_policy(self, problem: Problem, policy: Priorities) -> None:
        self._spend(1)
        timed = list_schedule(problem, policy)
        if timed.makespan < math.inf:
            polished = self._polish(self._keep(problem, timed))
            self._trials.append(_Trial(polished.makespan, problem, policy))

    def _next_policy(self) -> tuple[Problem, Priorities]:
        """A variation on one of the best policies so far, or now and then a new one."""
        random = self._random
        trials = [trial for trial in self._trials if self._can_win(trial.problem)]
        self._trials = sorted(trials, key=lambda trial: trial.makespan)[:4]
        if not trials or random.random() < _NEW_POLICY_SHARE:
            problem = starts.pick(random, list(filter(self._can_win, self._problems)))
            return problem, starts.random_policy(random)
        parent = starts.pick(random, self._trials)
        return parent.problem, starts.vary(parent.policy, random)

    def _try_patterns(self, problem: Problem) -> None:
        solutions = []
        # A pattern is one micro-batch's worth of work to lay out, and a fifth of a pass to time.
        tries = min(_PATTERN_TRIES, int(self._passes_left * problem.microbatches / 8))
        timed = min(_PATTERNS_TIMED, int(self._passes_left))
        for pattern in starts.patterns(problem, self._random, tries)[:timed]:
            self._spend(0.2)
            solutions.append(self._keep(problem, problem.time(periodic.repeat(problem, pattern))))
        for solution in sorted(solutions, key=lambda s: s.makespan)[:_PATTERNS_POLISHED]:
            if self._polish(solution).makespan > self._best.makespan:
                break

    def _shake_best(self) -> None:
        random, (problem, timed) = self._random, self._best
        width = timed.makespan * starts.pick(random, _SHAKE_WIDTHS)
        middle = timed.makespan * random.random()
        heat = starts.pick(random, _SHAKE_HEATS)
        shake = Shake(random.random, heat, middle - width, middle + width)
        self._spend(2)
        shakes = (shake, None) if random.random() < 0.5 else (None, shake)
        shaken = sweep(problem, sweep(problem.mirror, timed, shakes[0]), shakes[1])
        self._polish(self._keep(problem, shaken))

    def _resplit_best(self) -> None:
        """Change a block of backwards from I and W to B, or less often back."""
        random, (problem, timed) = self._random, self._best
        stages = starts.stretch(random, len(problem.placement))
        microbatches = starts.stretch(random, problem.microbatches)
        self._spend(0.2)
        changed = problem.with_backwards(product(stages, microbatches), random.random() < 0.3)
        if changed.whole != problem.whole and changed.fits(timed.rows):
            self._polish(self._keep(changed, changed.time(timed.rows)))

    def _polish(self, solution: _Solution) -> _Solution:
        """Sweep forwards and backwards in time, while that could still give a new best."""
        while True:
            self._spend(2)
            problem, timed = solution
            swept = self._keep(problem, sweep(problem, sweep(problem.mirror, timed)))
            gain = timed.makespan - swept.makespan
            if not gap(timed.makespan, swept.makespan):
                return swept
            if swept.makespan - 3 * gain > self._best.makespan:
                return swept
            solution = swept

    def _keep(self, problem: Problem, timed: Timed) -> _Solution:
        """Remember a schedule unless a better one is known. Ties count, to move across plateaus."""
        solution = _Solution(problem, timed)
        if timed.makespan <= self._best.makespan and problem.fits(timed.rows):
            if gap(self._best.makespan, timed.makespan):
                self._passes_without_gain = 0.0
            self._best = solution
        if not gap(self._best.makespan, min(self._bounds.values())):
            raise _Finished
        return solution

    def _spend(self, passes: float) -> None:
        if self._passes_left <= 0 or self._passes_without_gain > self._patience:
            raise _Finished
        self._passes_without_gain += passes
        self._passes_left -= passes


def _variants(problem: Problem) -> list[Problem]:
    """The problems to search where B is cheaper than I plus W.

    They use B throughout, B until the cool-down, and no B.
    """
    stages, count, ranks = (
        problem.costs.stages_with_cheaper_b(),
        problem.microbatches,
        len(problem.capacity),
    )
    if not stages:
        return [problem]
    firsts = dict.fromkeys([max(0, count - ranks), 0, count - 1, count])
    return [problem.with_backwards(product(stages, range(first)), split=False) for first in firsts]
