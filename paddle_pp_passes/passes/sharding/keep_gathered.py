"""ZeRO level 3: keeping weights gathered across micro-batches, as far as there is room."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from paddle_pp_passes.errors import MemoryLimitError
from paddle_pp_passes.ir import builder, labels, views
from paddle_pp_passes.ir.distributed.sharding import FlatBucket, Sharding, flats_needed
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.step.state import State, StateKind, slot_name
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import value_id
from paddle_pp_passes.options import Bytes
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.sharding.gather_weights import gather
from paddle_pp_passes.schedule import Action, Kind, add_unshard_reshard
from paddle_pp_passes.units import format_bytes

# The buckets that UNSHARD gathers, by stage.
_Kept = dict[int, list[FlatBucket]]


class _Choice(NamedTuple):
    """One choice of the buckets that a rank keeps gathered, and what it costs."""

    row: Sequence[Action]
    kept: _Kept
    held: dict[int, int]
    """By stage: the most bytes that are kept while one of its jobs runs."""
    least_budget: int
    traffic: int
    """The bytes that it gathers in a step."""


class _Needs:
    """Which buckets each stage's jobs read."""

    def __init__(self, unit: Unit) -> None:
        self.reads = list(unit.sharding.reads(unit.program, unit.states))
        self.of_stage: dict[int, dict[FlatBucket, None]] = defaultdict(dict)
        self._of_job: dict[tuple[int, str], set[FlatBucket]] = defaultdict(set)
        self._of_ops: dict[int, list[list[FlatBucket]]] = defaultdict(list)
        for op, reads in self.reads:
            stage, job, flats = labels.stage_of(op), labels.job(op), flats_needed(reads)
            self.of_stage[stage] |= dict.fromkeys(flats)
            self._of_ops[stage].append(flats)
            for kind in (job, Kind.B) if job in (Kind.I, Kind.W) else (job,):
                self._of_job[stage, (kind or Kind.F).value].update(flats)

    def uses(self, row: Sequence[Action]) -> Counter[tuple[int, FlatBucket]]:
        """How many of the row's jobs read each bucket, by stage."""
        uses: Counter[tuple[int, FlatBucket]] = Counter()
        for (stage, kind), runs in Counter(action[:2] for action in row).items():
            uses.update({(stage, flat): runs for flat in self._of_job[stage, kind.value]})
        return uses

    def in_job(self, stage: int, kept: Collection[FlatBucket] = ()) -> int:
        """The least that the stage's jobs must gather at once themselves."""
        needs = (_nbytes(f for f in flats if f not in kept) for flats in self._of_ops[stage])
        return max(needs, default=0)

    def evaluate(self, row: Sequence[Action], kept: _Kept) -> _Choice:
        sizes = defaultdict(int, {stage: _nbytes(flats) for stage, flats in kept.items()})
        held: dict[int, int] = defaultdict(int)
        now = most = traffic = 0
        for stage, kind, _ in row:
            if kind is Kind.UNSHARD:
                now, traffic = now + sizes[stage], traffic + sizes[stage]
                most = max(most, now)
            elif kind is Kind.RESHARD:
                now -= sizes[stage]
            elif kind.is_compute:
                held[stage] = max(held[stage], now)
        sets = {stage: set(kept.get(stage, ())) for stage in held}
        traffic += sum(
            n * f.type.nbytes for (s, f), n in self.uses(row).items() if f not in sets[s]
        )
        least = max([most, *(held[stage] + self.in_job(stage, sets[stage]) for stage in held)])
        own = [a for a in row if a.kind not in (Kind.UNSHARD, Kind.RESHARD) or a.stage in kept]
        return _Choice(own, kept, held, least, traffic)


@register_pass
class KeepGathered(Pass):
    """Adds UNSHARD and RESHARD jobs, so that each rank gathers the fewest bytes within the budget.

    A rank keeps either the next few stages that it needs, whole, or some buckets for all the step.
    A stage for which the schedule has its own UNSHARD is kept whole, as the schedule says.
    """

    name: ClassVar[str] = "pp_keep_gathered"
    requires = (Fact.SHARDS, Fact.SCHEDULE, Fact.TRANSFERS)
    provides = (Fact.KEPT_WEIGHTS,)

    budget: Bytes | None = None
    """In place of the one for which the buckets were laid out."""
    only_as_scheduled: bool = False
    """Add no UNSHARD to those of the schedule."""
    may_raise_budget: bool = False
    """Rather than refuse a schedule or a program that needs more."""

    def run(self, unit: Unit) -> None:
        schedule, sharding, needs = unit.schedule, unit.sharding, _Needs(unit)
        if self.budget is not None:
            sharding.budget = self.budget
        rows = [schedule.actions(rank) for rank in range(schedule.num_ranks)]
        given = [needs.evaluate(row, _as_scheduled(row, needs)) for row in rows]
        self._check_budget(unit, max(choice.least_budget for choice in given))
        most_stages = 0 if self.only_as_scheduled else max(Counter(schedule.placement).values())
        ahead = [add_unshard_reshard(schedule, count) for count in range(most_stages, 0, -1)]
        chosen = [
            _cheapest(choice, [each.actions(rank) for each in ahead], needs, sharding)
            for rank, choice in enumerate(given)
        ]
        sharding.room = {s: sharding.budget - n for c in chosen for s, n in c.held.items()}
        kept = {s: flats for c in chosen for s, flats in c.kept.items()}
        # The jobs of a pair gather at the same time, each within half of its room.
        can_share = {
            stage
            for stage, room in sharding.room.items()
            if schedule.pairs and needs.in_job(stage, set(kept.get(stage, ()))) <= room // 2
        }
        pairs = (p for p in schedule.pairs if can_share.issuperset(a.stage for a in p))
        unit.schedule = schedule.with_rows(choice.row for choice in chosen).with_pairs(pairs)
        for stage in {action.stage for pair in unit.schedule.pairs for action in pair}:
            sharding.room[stage] //= 2
        _keep(unit, kept, needs)

    def _check_budget(self, unit: Unit, least: int) -> None:
        if least > unit.sharding.budget and not self.may_raise_budget:
            raise MemoryLimitError(
                f"gather_budget is {unit.sharding.budget} bytes, but the UNSHARD actions of "
                f"{unit.schedule.name} keep more gathered; the least budget that works is "
                f"{least} bytes ({format_bytes(least)})"
            )
        unit.sharding.budget = max(unit.sharding.budget, least)


def _nbytes(flats: Iterable[FlatBucket]) -> int:
    return sum(flat.type.nbytes for flat in flats)


def _as_scheduled(row: Sequence[Action], needs: _Needs) -> _Kept:
    return {a.stage: list(needs.of_stage[a.stage]) for a in row if a.kind is Kind.UNSHARD}


def _cheapest(
    given: _Choice, rows: list[Sequence[Action]], needs: _Needs, sharding: Sharding
) -> _Choice:
    """The choice with the least traffic that fits the budget.

    Each of `rows` unshards fewer stages at a time than the one before; the first has them all.
    """
    choices = [given, *(needs.evaluate(row, _as_scheduled(row, needs)) for row in rows)]
    if rows:
        choices.append(needs.evaluate(rows[0], _most_read(given, needs, sharding)))
    return min((c for c in choices if c.least_budget <= sharding.budget), key=lambda c: c.traffic)


def _most_read(given: _Choice, needs: _Needs, sharding: Sharding) -> _Kept:
    """Keep the most-read buckets, as many as fit beside what the jobs need for prefetching."""
    free = [(s, flat) for s in given.held if s not in given.kept for flat in needs.of_stage[s]]
    uses = needs.uses(given.row)
    spare = sharding.budget - given.least_budget - sharding.lookahead_bytes
    kept = dict(given.kept)
    for stage, flat in sorted(free, key=lambda pair: -uses[pair]):
        if flat.type.nbytes <= spare and uses[stage, flat] > 1:
            spare -= flat.type.nbytes
            kept.setdefault(stage, []).append(flat)
    return kept


def _keep(unit: Unit, kept: _Kept, needs: _Needs) -> None:
    stand_ins: dict[tuple[int, str], State] = {}
    for stage, flats in kept.items():
        for flat in flats:
            states = _gathered_states(flat, stage)
            stand_ins |= {(stage, name): each for name, each in states.items()}
            with builder.inserting(Label(Role.FORWARD, stage, Kind.UNSHARD)):
                whole = gather(unit, flat)
                for each in states.values():
                    offset = each.view[1] if each.view else 0
                    views.bind(unit.declare(each), whole, each.type.shape, offset)
            with builder.inserting(Label(Role.FORWARD, stage, Kind.RESHARD)):
                for each in states.values():
                    views.release(each.refer())
    for op, reads in needs.reads:
        found = {
            value_id(r.value): stand_ins.get((labels.stage_of(op), r.weight.name)) for r in reads
        }
        with builder.inserting(Label.of(op), before=op):
            values = {key: each.refer() for key, each in found.items() if each}
        builder.redirect(op, values)


def _gathered_states(flat: FlatBucket, stage: int) -> dict[str, State]:
    """The states that hold a stage's gathered bucket, by the names of the weights they replace.

    They are states because only those are visible from every micro-batch's scope.
    """
    slot = f"gathered{stage}"
    whole = State(slot_name(flat.name, slot), StateKind.GATHERED, flat.type)
    return {flat.name: whole} | {
        member.name: replace(
            member,
            name=slot_name(member.name, slot),
            kind=StateKind.GATHERED,
            view=(whole.name, flat.bucket.offsets[str(member.key)]),
        )
        for member in flat.members()
    }
