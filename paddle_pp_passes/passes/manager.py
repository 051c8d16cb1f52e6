"""Running passes: check their order first, then time each one and check what it leaves."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from paddle_pp_passes.errors import CompileError, VerificationError
from paddle_pp_passes.garbage import without_collection
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.facts import Contract, Result
from paddle_pp_passes.ir.split import is_copied_to_users
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation
from paddle_pp_passes.passes.base import Pass, is_built_in, registered_passes

Observer = Callable[[Pass, Unit], None]
"""Called after each pass, for instance to print the IR."""


def run_passes(passes: Sequence[Pass], unit: Unit, observer: Observer | None = None) -> None:
    check_order(passes, unit.facts)
    newest_checked = -1
    for each, following in zip_longest(passes, passes[1:]):
        started = time.perf_counter()
        changes_program = Fact.JOBS not in {*unit.facts, *each.provides}
        with builder.editing(unit.program), without_collection():
            _run_under_contract(each, unit)
            unit.facts.update(each.provides)
            if Fact.ROLES in each.provides or Fact.STAGES in each.provides:
                newest_checked = -1
            if changes_program and (observer or _ends_a_checked_run(each, following)):
                newest_checked = _check_program(unit, each, newest_checked)
        unit.seconds[each.name] = unit.seconds.get(each.name, 0) + time.perf_counter() - started
        if observer:
            observer(each, unit)


def _ends_a_checked_run(each: Pass, following: Pass | None) -> bool:
    """A check costs about as much as a pass, so built-in passes in a row share one."""
    if following is None or Fact.JOBS in following.provides:
        return True
    return not (is_built_in(each) and is_built_in(following))


def _run_under_contract(each: Pass, unit: Unit) -> None:
    """Only built-in passes are held to their declarations: a user's may read any field."""
    declared = frozenset({each.name, *each.requires, *each.optionally_requires, *each.provides})
    outer = unit.contract
    unit.contract = Contract(each.name, declared) if is_built_in(each) else None
    try:
        each.run(unit)
        for fact in each.provides:
            if isinstance(fact, Result):
                unit.get(fact)  # Raises if the pass has not put it.
    finally:
        unit.contract = outer


def check_order(passes: Sequence[Pass], known: Iterable[str]) -> None:
    """Refuse a list in which a pass comes too early or too late, before any of them runs."""
    provider = dict.fromkeys(known, "the input")
    missed: dict[str, str] = {}  # Optional facts, each with a pass that ran without it.
    for each in passes:
        for fact in each.requires:
            if fact not in provider:
                names = [n for n, kind in registered_passes().items() if fact in kind.provides]
                advice = f"; run {' or '.join(names)} before it" if names else ""
                raise CompileError(f"{each.name} needs {fact}{advice}")
        for fact in (*each.provides, *each.conflicts):
            if fact in provider:
                raise CompileError(
                    f"{each.name} cannot run on a program that has {fact}, from {provider[fact]}"
                )
        for fact in missed.keys() & each.provides:
            raise CompileError(f"{missed[fact]} needs {fact}; run {each.name} before it")
        missed |= {fact: each.name for fact in each.optionally_requires if fact not in provider}
        provider |= dict.fromkeys(each.provides, each.name)


def split_at(passes: Sequence[Pass], fact: str) -> tuple[list[Pass], Pass, list[Pass]]:
    """The passes before the one that provides `fact`, that pass, and those after it."""
    index = next(n for n, each in enumerate(passes) if fact in each.provides)
    return list(passes[:index]), passes[index], list(passes[index + 1 :])


def with_options(passes: Sequence[Pass], kind: type[Pass], **options: object) -> list[Pass]:
    return [each.model_copy(update=options) if isinstance(each, kind) else each for each in passes]


def insert_passes(
    passes: Sequence[Pass], extra: Sequence[Pass], known: Iterable[str]
) -> list[Pass]:
    """`passes`, with each of `extra` at the first point where its needs are met."""
    facts, waiting, merged = set(known), list(extra), []
    provided = {fact for each in (*passes, *extra) for fact in each.provides}

    def is_ready(each: Pass) -> bool:
        return facts.issuperset({*each.requires, *provided.intersection(each.optionally_requires)})

    for following in (*passes, None):
        while ready := list(filter(is_ready, waiting)):
            waiting.remove(ready[0])
            merged.append(ready[0])
            facts.update(ready[0].provides)
        if following is not None:
            merged.append(following)
            facts.update(following.provides)
    return merged + waiting


def _check_program(unit: Unit, after: Pass, newest_checked: int) -> int:
    """Labels are checked on the ops with a later id. Returns the latest id."""

    def fail(op: Operation, problem: str) -> VerificationError:
        return VerificationError(f"after {after.name}, {ops.describe(op)} {problem}")

    needs_roles, needs_stages = Fact.ROLES in unit.facts, Fact.STAGES in unit.facts
    seen = set()
    for op in ops.ops_of(unit.program):
        for value in op.operands_source() if op.num_operands() else ():
            producer = value.get_defining_op()
            if producer is not None and producer.id() not in seen:
                builder.disconnect(unit.program)
                raise fail(op, f"reads the result of {producer.name()} before it is made")
        seen.add(op_id := op.id())
        if op_id <= newest_checked:
            continue
        if needs_roles and not op.has_attr("op_role"):
            raise fail(op, "has no role")
        if needs_stages and not op.has_attr("pp_stage") and not is_copied_to_users(op):
            raise fail(op, "has no stage")
    return max(seen, default=-1)
