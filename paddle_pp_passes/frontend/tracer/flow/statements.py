"""Steering the statements of one call of a lowered function."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from types import CellType
from typing import Any

from paddle_pp_passes.frontend.tracer import numbers
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.flow import branches, loops
from paddle_pp_passes.frontend.tracer.flow.expressions import negated, truth
from paddle_pp_passes.frontend.tracer.flow.merging import ANY
from paddle_pp_passes.frontend.tracer.flow.scope import Scope
from paddle_pp_passes.frontend.tracer.flow.sequences import TracedSequence, sequence_of
from paddle_pp_passes.frontend.tracer.state.heap import MISSING, Place

NameSet = frozenset[str]
Parts = Generator[Any, None, Any]
_MOST_TURNS = 1000


class _Question:
    """A loop's test, which the function itself evaluates."""

    def give(self, test: Any) -> None:
        self.answer = truth(test)


class Frame:
    """Each flag is a bool, or a traced one. While code runs, all are false."""

    def __init__(self, variables: Callable[[], Any], private: NameSet) -> None:
        self._variables, self._private = variables, private
        self._has_left, self._has_returned = CellType(False), CellType(False)
        self._result = CellType(ANY)
        self._loops: list[CellType] = []
        """For each loop that is running, whether it has been left."""
        self._others: list[CellType] = []
        self._last_loop_was_left: Any = False
        self._regions = 0

    def return_(self, result: Any) -> None:
        self._result.cell_contents = result
        for flag in self._flags():
            flag.cell_contents = True

    def break_(self) -> None:
        self._has_left.cell_contents = self._loops[-1].cell_contents = True

    def continue_(self) -> None:
        self._has_left.cell_contents = True

    def go_on(self) -> None:
        for flag in self._flags():
            flag.cell_contents = False

    def result(self) -> Any:
        return None if self._result.cell_contents is ANY else self._result.cell_contents

    def yielded(self, item: Any) -> Any:
        if self._regions:
            raise Refusal.here("a generator yields under a tensor's test; return a tensor instead")
        return item

    def branch(self, test: Any, dead: NameSet) -> Iterable[bool]:
        test = truth(test)
        return (test,) if isinstance(test, bool) else self._arms(test, dead)

    def unless_left(self, dead: NameSet) -> Iterable[None]:
        return self._unless(self._has_left.cell_contents, dead)

    def else_(self, dead: NameSet) -> Iterable[None]:
        return self._unless(self._last_loop_was_left, dead)

    def finally_(self) -> Iterator[None]:
        flags = [(flag, flag.cell_contents) for flag in self._flags()]
        self.go_on()
        yield
        for flag, earlier in flags:
            flag.cell_contents = earlier

    def while_(self, dead: NameSet) -> Parts:
        def ask() -> Parts:
            yield (question := _Question())
            return question.answer

        def run() -> Parts:
            yield None

        yield from self._repeat(ask, run, dead)

    def for_(self, items: Any, dead: NameSet) -> Parts:
        if (sequence := sequence_of(items)) is not None:
            yield from self._count(sequence, dead)
            return
        iterator, unsure, end = iter(items), 0, object()
        with self._loop() as is_left:
            while is_left.cell_contents is not True:
                if is_left.cell_contents is not False:
                    unsure += 1
                    self._check_may_run_on(items, unsure)
                item = end
                for _ in self._unless(is_left.cell_contents, dead):
                    if (item := next(iterator, end)) is not end:
                        yield item
                        self._has_left.cell_contents = is_left.cell_contents
                if item is end:
                    return

    def _check_may_run_on(self, items: Any, turns: int) -> None:
        """The remaining turns are all traced, each under a test of its own."""
        is_shared = any(place.get() is items for place in self._scope().names)
        if not isinstance(items, Sized) and (is_shared or turns > _MOST_TURNS):
            raise Refusal.here(
                "a tensor's test ends this loop over an iterator; loop over a list, or use `while`"
            )

    def _count(self, sequence: TracedSequence, dead: NameSet) -> Parts:
        def ask() -> Parts:
            yield from ()
            return truth(position.cell_contents < sequence.length)

        def run() -> Parts:
            now = position.cell_contents
            position.cell_contents = now + 1
            yield sequence.item(now)

        with self._variable(0) as position:
            yield from self._repeat(ask, run, dead)

    def _repeat(self, ask: Callable[[], Parts], run: Callable[[], Parts], dead: NameSet) -> Parts:
        def test() -> Parts:
            with self._variable(False) as again:
                for _ in self._unless(is_left.cell_contents, dead):
                    again.cell_contents = yield from ask()
                return again.cell_contents

        def turn() -> Parts:
            self.go_on()
            yield from run()
            self._has_left.cell_contents = is_left.cell_contents
            return (yield from test())

        with self._loop() as is_left:
            again = yield from test()
            while again is True:
                again = yield from turn()
            if again is not False:
                with self._region():
                    yield from loops.turns(again, turn, self._scope(dead))

    def _unless(self, flag: Any, dead: NameSet) -> Iterator[None]:
        if flag is False:
            yield
        elif flag is not True:
            for runs in self._arms(negated(flag), dead):
                if runs:
                    self.go_on()
                    yield
                else:
                    for each in (each for each in self._flags() if each.cell_contents is flag):
                        each.cell_contents = True

    def _arms(self, test: numbers.Number, dead: NameSet) -> Iterator[bool]:
        with self._region():
            yield from branches.arms(test, self._scope(dead))

    def _flags(self) -> list[CellType]:
        return [self._has_left, self._has_returned, *self._loops]

    def _scope(self, dead: NameSet = frozenset()) -> Scope:
        scope = Scope.of(self._variables)

        def is_unread(place: Place, item: Any) -> bool:
            if self._has_returned.cell_contents is True:
                return scope.names.get(place) in self._private
            return item is MISSING and self._has_left.cell_contents is not False

        own = [*self._flags(), self._result, *self._others]
        return replace(scope, own=own, dead=dead, is_unread=is_unread)

    @contextmanager
    def _loop(self) -> Iterator[CellType]:
        self._loops.append(is_left := CellType(False))
        try:
            yield is_left
        finally:
            self._loops.pop()
        self._last_loop_was_left = is_left.cell_contents
        self._has_left.cell_contents = self._has_returned.cell_contents

    @contextmanager
    def _variable(self, first: Any) -> Iterator[CellType]:
        self._others.append(cell := CellType(first))
        try:
            yield cell
        finally:
            self._others.pop()

    @contextmanager
    def _region(self) -> Iterator[None]:
        self._regions += 1
        try:
            yield
        finally:
            self._regions -= 1
