"""A `while` on a tensor. Its body is traced until all that a turn changes is known."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from paddle_pp_passes.frontend.tracer import journal, numbers
from paddle_pp_passes.frontend.tracer.callers import current_line
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.flow import scope as scopes
from paddle_pp_passes.frontend.tracer.flow.merging import ANY, Merger, RegionResult, Unmergeable
from paddle_pp_passes.frontend.tracer.flow.scope import Effects, Scope
from paddle_pp_passes.frontend.tracer.numbers import Number
from paddle_pp_passes.frontend.tracer.state.heap import MISSING, Place
from paddle_pp_passes.ir import ops
from paddle_pp_passes.paddle_internals.private import pir

Turn = Callable[[], Generator[Any, None, Any]]
"""Yields the parts that the caller runs, and returns whether another turn follows."""
_MOST_TRIES = 50


def turns(test: Number, turn: Turn, scope: Scope) -> Generator[Any, None, None]:
    loop, log = _Loop(test, scope), journal.current()
    for _ in range(_MOST_TRIES):
        writes, deferred = len(log.writes), len(log.at_end)
        if (yield from loop.trace(turn)):
            return
        del log.writes[writes:], log.at_end[deferred:]
    raise Refusal(loop.line, "each turn of this loop changes more of Python's state")


class _Loop:
    def __init__(self, test: Number, scope: Scope) -> None:
        self.line, self._test, self._scope = current_line(), test, scope
        self._carried: dict[int, tuple[RegionResult, Any]] = {}
        """By the id of its handle, each variable's slot and first value."""
        self._written: dict[int, tuple[RegionResult, journal.Change]] = {}
        """Likewise, the tensors from outside that the body writes to."""
        self._copies: list[tuple[Any, Any, Any]] = []
        self._forgotten: set[Place] = set()
        self._has_learnt = False

    def trace(self, turn: Turn) -> Generator[Any, None, bool]:
        """Returns whether this try stands."""
        log, self._has_learnt = journal.current(), False
        carried, written = list(self._carried.values()), list(self._written.values())
        slots = [slot for slot, _ in (*carried, *written)]
        starts = [slot.fitted(start) for slot, start in carried]
        starts += [slot.fitted(change.handle) for slot, change in written]
        loop = pir.build_while_op(self._test._clone(), starts)
        for slot, argument in zip(slots, ops.block_arguments(loop.body()), strict=True):
            slot.assign(argument._clone())
        with self._scope.snapshot() as snapshot:
            copies = scopes.keep_unchanged(self._copies, snapshot)
            with scopes.recording(loop.body(), self._scope, snapshot, self.line) as effects:
                for slot, change in written:
                    log.record(change.handle, slot.handle, change.line, change.keeps_layout)
                again = yield from turn()
                scopes.refuse_changes(copies, self.line)
        following = {id(slot.handle): slot.handle._clone() for slot, _ in carried}
        self._learn(effects, following)
        with loop.body():
            if self._has_learnt:
                pir.cf_yield([self._test._clone(), *ops.block_arguments(loop.body())])
                log.discarded.append(loop.as_operation())
                return False
            ends = [following[id(slot.handle)] for slot, _ in carried]
            ends += [effects.at_end(change.handle) for _, change in written]
            fitted = [slot.fitted(end) for slot, end in zip(slots, ends, strict=True)]
            pir.cf_yield([numbers.tensor(again, bool), *fitted])
        for slot, result in zip(slots, loop.optimize_update(), strict=True):
            slot.assign(result)
        for slot, change in written:
            log.record(change.handle, slot.handle, change.line, change.keeps_layout)
        return True

    def _learn(self, effects: Effects, following: dict[int, Any]) -> None:
        """Note in `following` what each variable passes on."""
        for items, new in effects.appended.values():
            scopes.as_array(items, new[0].dtype, self._scope, self.line)
            self._has_learnt = True
        for place in effects.places:
            if self._scope.is_dead(place):
                place.put(MISSING)
            elif place not in self._forgotten:
                self._learn_place(place, effects, following)
        for key, change in effects.changes.items():
            try:
                if key not in self._written:
                    self._written[key], self._has_learnt = (
                        (RegionResult(change.handle), change),
                        True,
                    )
                self._has_learnt |= self._written[key][0].widen(change.after)
            except Unmergeable as error:
                raise Refusal(change.line, f"a tensor becomes {error}, in place") from None

    def _learn_place(self, place: Place, effects: Effects, following: dict[int, Any]) -> None:
        def join(start: Any, end: Any) -> Any:
            end = effects.at_end(end)
            if id(start) in self._carried:
                slot, first = self._carried[id(start)]
                if end is ANY:
                    return start
                if not (slot.is_number and numbers.is_tensor(end)):
                    following[id(start)] = end
                    self._has_learnt |= slot.widen(end)
                    return start
                start = first
            elif end is ANY or (start is ANY and not numbers.is_traced(end)):
                return end if start is ANY else start
            slot, self._has_learnt = RegionResult(start, end), True
            self._carried[id(slot.handle)] = slot, start
            return slot.handle

        # A variable that has no value yet is an error in Python too, if no turn gives it one.
        start, end = place.get(), effects.item(place)
        if end is MISSING or (start is MISSING and place not in self._scope.names):
            self._forget(place, "set or not set")
            return
        merger, had_learnt = Merger(join, shares=False), self._has_learnt
        self._has_learnt = False
        try:
            new = merger.merge(ANY if start is MISSING else start, end)
        except Unmergeable as error:
            self._forget(place, str(error))
        else:
            if self._has_learnt or start is MISSING or start is ANY:
                place.put(MISSING if new is ANY else new)
                self._copies += merger.copied
        self._has_learnt |= had_learnt

    def _forget(self, place: Place, values: str) -> None:
        self._has_learnt = True
        self._forgotten.add(place)
        self._scope.forget(place, self.line, values)
