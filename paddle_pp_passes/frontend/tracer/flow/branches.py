"""An `if` on a tensor: both arms are traced, and what they leave behind is merged."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from paddle_pp_passes.frontend.tracer import journal, numbers
from paddle_pp_passes.frontend.tracer.callers import current_line
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.flow import scope as scopes
from paddle_pp_passes.frontend.tracer.flow.merging import ANY, Merger, RegionResult, Unmergeable
from paddle_pp_passes.frontend.tracer.flow.scope import Effects, Scope
from paddle_pp_passes.frontend.tracer.numbers import Number
from paddle_pp_passes.frontend.tracer.state.heap import MISSING, Place, Snapshot
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.paddle_internals.private import pir


def arms(test: Number, scope: Scope) -> Iterator[bool]:
    """The caller runs the arm that this yields."""
    line, traced, writes = current_line(), [], len(journal.current().writes)
    branch = pir.build_if_op(test._clone())
    with scope.snapshot() as snapshot:
        for taken, block in ((True, branch.true_block()), (False, branch.false_block())):
            with scopes.recording(block, scope, snapshot, line) as effects:
                yield taken
            traced.append(effects)
    _Join(branch, test, traced, line, writes).finish(scope, snapshot)


class _Join:
    def __init__(
        self, branch: Any, test: Number, arms: list[Effects], line: str, earlier_writes: int
    ) -> None:
        self._earlier_writes = earlier_writes
        self._branch, self._test, self._arms, self._line = branch, test, arms, line
        self._blocks = branch.true_block(), branch.false_block()
        self._slots: list[tuple[RegionResult, Any, Any]] = []

    def finish(self, scope: Scope, snapshot: Snapshot) -> None:
        log, (first, second) = journal.current(), self._arms
        merger, merged = Merger(self._join), {}
        self._append(scope)
        for place in first.places | second.places:
            merged[place] = self._merge(place, merger, scope)
        changes = second.changes | first.changes
        try:
            written = [self._slot(change.handle, change.handle) for change in changes.values()]
        except Unmergeable as error:
            raise Refusal(self._line, f"a tensor becomes {error}, in place") from None
        self._close()
        for (key, change), result in zip(changes.items(), written, strict=True):
            keeps = all(arm.changes[key].keeps_layout for arm in self._arms if key in arm.changes)
            log.record(change.handle, result, change.line, keeps)
        for place, item in merged.items():
            if isinstance(item, Unmergeable):
                scope.forget(place, self._line, str(item))
            else:
                place.put(item)
        if kept := scopes.keep_unchanged(merger.copied, snapshot):
            log.at_end.append(functools.partial(scopes.refuse_changes, kept, self._line))

    def _merge(self, place: Place, merger: Merger, scope: Scope) -> Any:
        items = [arm.item(place) for arm in self._arms]
        if scope.is_dead(place):
            return MISSING
        if all(item is ANY or item is MISSING for item in items):
            return MISSING if place in scope.names else place.get()
        if any(item is MISSING for item in items):
            return Unmergeable("set or not set")
        try:
            return merger.merge(*items)
        except Unmergeable as error:
            return error

    def _join(self, one: Any, other: Any) -> Any:
        if type(one) is bool and type(other) is bool:
            return self._test if one else numbers.negated(self._test)
        given = other if one is ANY else one if other is ANY else None
        if given is not None and not self._is_inner(given):
            return given
        return self._slot(one, other)

    def _is_inner(self, item: Any) -> bool:
        return numbers.is_traced(item) and any(item.block is block for block in self._blocks)

    def _slot(self, one: Any, other: Any) -> Any:
        items = self._arms[0].at_end(one), self._arms[1].at_end(other)
        self._slots.append((RegionResult(*items), *items))
        return self._slots[-1][0].handle

    def _append(self, scope: Scope) -> None:
        for key, (items, new) in (self._arms[1].appended | self._arms[0].appended).items():
            end = pir.get_current_insertion_point()
            with builder.placed(before=self._branch.as_operation()):
                array = scopes.as_array(items, new[0].dtype, scope, self._line)
            pir.set_insertion_point(end)
            for arm, block in zip(self._arms, self._blocks, strict=True):
                with block:
                    for item in arm.appended.get(key, (None, ()))[1]:
                        array.append(arm.at_end(item))

    def _close(self) -> None:
        for position, block in enumerate(self._blocks):
            with block:
                pir.cf_yield([slot.fitted(items[position]) for slot, *items in self._slots])
        self._branch.update_output()
        for (slot, *_), result in zip(self._slots, self._branch.results(), strict=True):
            slot.assign(result)
        op = self._branch.as_operation()
        has_written = len(journal.current().writes) > self._earlier_writes
        if not (self._slots or has_written or any(map(_has_effect, ops.nested_ops(op)))):
            journal.current().discarded.append(op)


def _has_effect(op: Any) -> bool:
    is_marked = op.name() in ("pd_op.assert", "pd_op.print") or ops.traits_of(op).has_side_effect
    return is_marked or bool(ops.mutated(op))
