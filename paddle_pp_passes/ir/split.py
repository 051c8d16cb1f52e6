"""Copying parts of a program into programs of their own, joined by named values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.values import (
    Operation,
    Program,
    Value,
    ValueId,
    is_vector,
    users,
    value_id,
)

_COPIED = ops.SOURCES | {ops.COMBINE}


@dataclass(frozen=True)
class SubProgram:
    """A program, and the names of the scope's variables that it touches."""

    program: Program
    inputs: frozenset[str]
    """Feeds, and other subprograms' outputs, whose contents it reads."""
    shape_inputs: frozenset[str]
    """Those of which it reads only the shape."""
    outputs: frozenset[str]
    states: frozenset[str]

    @classmethod
    def of(cls, program: Program) -> SubProgram:
        """Read the names off `program`."""
        names = ops.scope_names(program)
        states = {name for name, value in names.arguments.items() if value.persistable}
        outputs = {name for name, _ in names.outputs}
        named = names.arguments | dict(names.feeds)
        taken = {name: value for name, value in named.items() if name not in states}
        read = {name for name, value in taken.items() if _is_read(value)}
        return cls(program, *map(frozenset, (read, taken.keys() - read, outputs, states)))

    def named_values(self) -> dict[str, Value]:
        """The value that stands for each variable that it takes or publishes."""
        names = ops.scope_names(self.program)
        return names.arguments | dict(names.feeds + names.outputs)


def _is_read(value: Value) -> bool:
    return any(ops.needs_buffer(user, value) for user in value.all_used_ops())


def is_copied_to_users(op: Operation) -> bool:
    """True for ops that cost nothing, or whose result cannot be named."""
    return op.name() in _COPIED


def tensor_inputs(op: Operation) -> list[Value]:
    """`op`'s inputs, with each vector that was only packed for it replaced by its elements."""
    values = ops.inputs(op)
    if any(map(is_vector, values)):
        return [part for each in values for part in _unpacked(each)]
    return values


def _unpacked(value: Value) -> list[Value]:
    is_packed = value.is_combine() and ops.is_packed(value)
    return ops.inputs(value.get_defining_op()) if is_packed else [value]


def readers(value: Value) -> list[Operation]:
    """The users of `value`, looking through the ops that only pack it into a vector."""
    found = []
    for user in users(value):
        found += users(user.result(0)) if user.name() == ops.COMBINE else [user]
    return found


def producers(values: Iterable[Value], follows: Callable[[Value], bool]) -> dict[int, Operation]:
    """By id, the ops that make `values`, and their inputs in turn, for as long as it `follows`."""
    found: dict[int, Operation] = {}
    waiting = list(filter(follows, values))
    while waiting:
        if (op := waiting.pop().get_defining_op()) is not None and op.id() not in found:
            found[op.id()] = op
            waiting += filter(follows, tensor_inputs(op))
    return found


class OpGroup:
    """Ops that will be one sub-program, read once for all that is asked about them."""

    def __init__(self, group: Sequence[Operation]) -> None:
        self.ops = group
        self.made: dict[ValueId, Value] = {}
        self.outside: dict[ValueId, Value] = {}
        """The values that they use and do not make."""
        self.first_uses: list[list[Value]] = []
        """For each op, those of the outside values that no op before it uses."""
        for op in group:
            new = []
            for value in ops.inputs(op):
                if (key := value_id(value)) not in self.made and key not in self.outside:
                    self.outside[key] = value
                    new.append(value)
            self.first_uses.append(new)
            results = op.results()
            self.made.update(zip(map(value_id, results), results, strict=True))


class Splitter:
    """Copies groups of one program's ops into subprograms. It leaves that program as it is."""

    def __init__(self, program: Program) -> None:
        all_ops = ops.ops_of(program)
        self._roots = ops.alias_roots(all_ops)
        names = ops.scope_names(program, all_ops)
        kept = (pair for pair in names.arguments.items() if pair[1].persistable)
        self._states = {value_id(value): name for name, value in (*kept, *names.states)}
        others = (*names.arguments.items(), *names.feeds)
        self._names = self._states | {value_id(value): name for name, value in others}
        for name, value in names.outputs:
            self._names.setdefault(value_id(self._root(value)), name)
        self._given = set(self._names.values())
        self._stems: Counter[str] = Counter()

    def split(self, groups: Sequence[Sequence[Operation]]) -> list[SubProgram]:
        """One sub-program per group. Each publishes the values that other groups take from it."""
        read = [OpGroup([op for op in group if not is_copied_to_users(op)]) for group in groups]
        crossing = {root for group in read for root in self.taken_by(group)}
        return [self.copy(group, crossing) for group in read]

    def _root(self, value: Value) -> Value:
        # An in-place result is the same scope variable as its operand, so it shares its name.
        return self._roots.get(value_id(value), value)

    def taken_by(self, group: OpGroup) -> set[ValueId]:
        """The values that `group` uses and does not make, but for states."""
        used = (group.outside[key] for key in group.outside.keys() - self._states.keys())
        parts = (part for value in used for part in _unpacked(value))
        return {value_id(self._root(part)) for part in parts if value_id(part) not in group.made}

    def _name(self, value: Value) -> str:
        if value_id(value) not in self._names:
            op = value.get_defining_op()
            stem = f"{labels.layer(op)}/{ops.short_name(op)}".lstrip("/")
            while (name := f"{stem}#{self._stems[stem]}") in self._given:
                self._stems[stem] += 1
            self._stems[stem] += 1
            self._names[value_id(value)] = name
        return self._names[value_id(value)]

    def copy(self, group: OpGroup, crossing: set[ValueId]) -> SubProgram:
        """The sub-program for `group`. It publishes those of its results that are in `crossing`."""
        program, copier = builder.new_program(), builder.Copier(group.made)
        taken: dict[str, Value] = {}

        def from_outside(value: Value) -> Value:
            root = self._root(value)
            if name := self._states.get(value_id(root)):
                if name not in taken:
                    taken[name] = builder.argument(program, name, value, is_state=True)
                return taken[name]
            producer = root.get_defining_op()
            if value_id(root) not in self._names and is_copied_to_users(producer):
                return copier.copy(producer, from_outside).result(0)
            name = self._name(root)
            if name not in taken:
                taken[name] = (
                    copier.copy(producer, from_outside).result(0)
                    if producer is not None and ops.feed_name(producer)
                    else builder.argument(program, name, value, is_state=False)
                )
            return taken[name]

        with builder.editing(program):
            for op, new_inputs in zip(group.ops, group.first_uses, strict=True):
                copier.substitute(new_inputs, from_outside)
                copier.copy_alone(op)
            leaving = [value for key, value in group.made.items() if key in crossing]
            published = set(map(ops.output_name, group.ops)) if leaving else set()
            for value in leaving:
                if self._name(value) not in published:
                    builder.output(copier.copy_of(value), self._name(value))
        return SubProgram.of(program)


def split_program(program: Program, op_indices: Sequence[int]) -> list[SubProgram]:
    """Cut `program` before each of the given ops. A negative index counts from the end."""
    all_ops = ops.ops_of(program)
    cuts = [0, *(_position(index, len(all_ops)) for index in op_indices), len(all_ops)]
    if any(start > stop for start, stop in pairwise(cuts)):
        raise CompileError(f"op indices must rise, got {list(op_indices)}")
    groups = [all_ops[start:stop] for start, stop in pairwise(cuts) if start < stop]
    return Splitter(program).split(groups)


def prune_program(program: Program, start: int, stop: int) -> SubProgram:
    """Copy the ops from `start` up to `stop`. What the others use of them becomes its outputs."""
    all_ops = ops.ops_of(program)
    first, last = _position(start, len(all_ops)), _position(stop, len(all_ops))
    if first >= last:
        raise CompileError(f"there are no ops from {start} up to {stop}")
    return Splitter(program).split([all_ops[:first], all_ops[first:last], all_ops[last:]])[1]


def _position(index: int, count: int) -> int:
    if not -count <= index <= count:
        raise CompileError(f"op index {index} is outside a program of {count} ops")
    return index + count if index < 0 else index


def shape_only_values(group: Iterable[Operation]) -> list[Value]:
    """The values of which these ops need the shape, and never the contents."""
    seen: dict[ValueId, Value] = {}
    read: set[ValueId] = set()
    for op in group:
        for value in ops.inputs(op):
            seen[value_id(value)] = value
            if ops.needs_buffer(op, value):
                read.add(value_id(value))
    return [value for key, value in seen.items() if key not in read]
