"""Cutting the program into one sub-program per stage and kind of job."""

from __future__ import annotations

from collections import defaultdict
from typing import ClassVar

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.split import OpGroup, Splitter, SubProgram, is_copied_to_users
from paddle_pp_passes.ir.step.plan import Job, RankPlan, program_name
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Action, Kind

_Key = tuple[int, Kind]
_HALVES = (Kind.I, Kind.W)


@register_pass
class SplitJobs(Pass):
    """Gives each rank its plan: a sub-program per stage and kind of job, and the list of jobs.

    An action of the schedule that has no ops gets no job.
    """

    name: ClassVar[str] = "pp_split_jobs"
    requires = (Fact.ROLES, Fact.STAGES, Fact.SCHEDULE, Fact.TRANSFERS)
    provides = (Fact.JOBS,)

    def run(self, unit: Unit) -> None:
        groups: dict[_Key, list[Operation]] = defaultdict(list)
        for op in ops.ops_of(unit.program):
            if not is_copied_to_users(op):
                stage, kind = labels.stage_of(op), labels.job(op) or Kind.F
                groups[stage, kind].append(op)
                if kind in _HALVES:
                    groups[stage, Kind.B].append(op)

        splitter = Splitter(unit.program)
        for rank in sorted({unit.schedule.placement[stage] for stage, _ in groups}):
            actions = [action for action in _actions(unit, rank) if action[:2] in groups]
            keys = list(dict.fromkeys(action[:2] for action in actions))
            names = {key: program_name(*key) for key in keys}
            jobs = (Job(stage, kind, batch, names[stage, kind]) for stage, kind, batch in actions)
            _check_nothing_is_lost(unit, rank, keys, groups)
            unit.plans[rank] = RankPlan(rank, _subprograms(splitter, keys, groups), tuple(jobs))


def _actions(unit: Unit, rank: int) -> list[Action]:
    stages = [stage for stage, owner in enumerate(unit.schedule.placement) if owner == rank]
    updates = (Action(stage, Kind.OPTIMIZE) for stage in stages)
    return [*unit.schedule.actions(rank), Action(stages[0], Kind.TOTALS), *updates]


def _check_nothing_is_lost(
    unit: Unit, rank: int, keys: list[_Key], groups: dict[_Key, list[Operation]]
) -> None:
    """Raise if some ops belong to a kind of job that the schedule never runs."""
    for (stage, kind), group in groups.items():
        runs_whole = kind in _HALVES and (stage, Kind.B) in keys
        runs_in_halves = kind is Kind.B and any((stage, half) in keys for half in _HALVES)
        is_run = (stage, kind) in keys or runs_whole or runs_in_halves
        if unit.schedule.placement[stage] == rank and not is_run:
            raise CompileError(
                f"{unit.schedule.name} has no {kind.value} job for stage {stage}, "
                f"so {ops.describe(group[0])} would never run"
            )


def _subprograms(
    splitter: Splitter, keys: list[_Key], groups: dict[_Key, list[Operation]]
) -> dict[str, SubProgram]:
    def takers(key: _Key) -> list[_Key]:
        # A micro-batch runs either B or I and W, so B need not publish what I leaves for W.
        own_halves = [(key[0], half) for half in _HALVES] if key[1] is Kind.B else []
        return [other for other in keys if other != key and other not in own_halves]

    own = {key: OpGroup(groups[key]) for key in keys}
    taken = {key: splitter.taken_by(own[key]) for key in keys}
    crossing = {key: set().union(*(taken[other] for other in takers(key))) for key in keys}
    return {program_name(*key): splitter.copy(own[key], crossing[key]) for key in keys}
