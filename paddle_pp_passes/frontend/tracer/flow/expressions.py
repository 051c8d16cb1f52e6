"""Python's conditional expressions, and its checks, for tests that may be tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any

from paddle_pp_passes.frontend.tracer import numbers
from paddle_pp_passes.frontend.tracer.flow import branches
from paddle_pp_passes.frontend.tracer.flow.merging import ANY
from paddle_pp_passes.frontend.tracer.flow.scope import Scope
from paddle_pp_passes.frontend.tracer.numbers import Number
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.paddle_internals.private import pir


def truth(test: Any) -> Any:
    """A bool, or a traced one."""
    return numbers.as_kind(test, bool) if numbers.is_traced(test) else bool(test)


def negated(test: Any) -> Any:
    test = truth(test)
    return not test if isinstance(test, bool) else numbers.negated(test)


def choose(test: Any, one: Callable[[], Any], other: Callable[[], Any]) -> Any:
    if isinstance(test := truth(test), bool):
        return one() if test else other()
    scope, result = Scope.of(one, other), CellType(ANY)
    scope.own.append(result)
    for taken in branches.arms(test, scope):
        result.cell_contents = one() if taken else other()
    return result.cell_contents


def both(first: Any, second: Callable[[], Any]) -> Any:
    test = truth(first)
    return choose(test, second, lambda: False if test is first else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    test = truth(first)
    return choose(negated(test), second, lambda: True if test is first else first)


def any_of(tests: Iterable[Any]) -> Any:
    found = []
    for test in map(truth, tests):
        if test is True:
            return True
        found += [] if test is False else [test]
    return functools.reduce(operator.or_, found) if found else False


def compared(one: Any, other: Any, wants_equal: bool) -> Any:
    """`==` or `!=`. For sequences of sizes, Python itself would ask for the truth of each pair."""
    are_alike = type(one) is type(other) and type(one) in (list, tuple)
    if are_alike and any(has_type(each, Number) for each in (*one, *other)):
        one = numbers.FreeShape(one)
    return one == other if wants_equal else one != other


def is_in(item: Any, container: Any) -> Any:
    if not has_type(container, (tuple, list, set, frozenset)):
        return item in container
    if not numbers.is_traced(item) and not any(map(numbers.is_traced, container)):
        return item in container
    return any_of(each is item or each == item for each in container)


def is_same(one: Any, other: Any) -> Any:
    for number, constant in ((one, other), (other, one)):
        if has_type(number, Number) and type(constant) is bool and numbers.kind_of(number) is bool:
            return number if constant else negated(number)
    return one is other


def required(test: Any, outcome: bool) -> bool:
    """For a test whose other outcome raises an error. A traced one is checked in each step."""
    if isinstance(test := truth(test), bool):
        return test
    holds = test if outcome else numbers.negated(test)
    condition = holds._clone().reshape([1])
    check = pir.build_assert_op(condition, [], 0).as_operation()
    check.callstack = condition.get_defining_op().callstack  # So that its error has the line.
    return outcome
