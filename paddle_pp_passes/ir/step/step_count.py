"""Counts that a whole step's loss is divided by, for ops that need them beforehand."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import Program, Value, type_of

FEED = "@step_count"


class Counter(NamedTuple):
    """From a micro-batch's feeds to its count."""

    program: Program
    value: Value
    buffers: tuple[str, ...]
    """The model's buffers that it takes as feeds too, such as class weights."""


class Uncountable(ValueError):
    """A count that is not known before the step."""


COUNTER = Result[Counter | None]("a program that counts a micro-batch")
"""None if no op reads the step's count."""
TERM_COUNTERS = Result[dict[str, Counter]]("programs that count for the terms of the loss")
"""By the name of the feed that gets each one's sum over the step."""


def feed() -> Value:
    return builder.feed(FEED, state.SCALAR)


def constant_buffers(program: Program, keys: Collection[str]) -> set[str]:
    """Those of the model's buffers that `program` does not overwrite."""
    states = ops.scope_names(program).states
    return set(keys) - {
        name for name, value in states if name in keys and ops.is_overwritten(value)
    }


def counter(count: Value, buffers: Collection[str]) -> Counter:
    """A copy of the ops that make `count`. Of the states, they may read only `buffers`."""
    program, copier, read = builder.new_program(), builder.Copier(), list[str]()

    def copied(value: Value) -> Value:
        producer = value.get_defining_op()
        name = ops.state_name(producer)
        if name is not None and name in buffers:
            read.append(name)
            return builder.feed(name, type_of(value))
        if name or ops.is_random(producer):
            raise Uncountable(ops.describe(producer))
        copier.copy(producer, copied)
        return copier.copy_of(value)

    with builder.editing(program):
        return Counter(program, copied(count), tuple(read))
