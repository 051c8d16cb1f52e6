"""Showing a write to the other tensors that share its memory.

In dynamic mode a reshape, a slice or a transpose is a view, and a write to one changes the data of
the others, though not their gradients. After the trace, each read of such a tensor is given the new
data. Where it depends on the run whether two tensors share memory, the read is refused.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.journal import Journal, Write
from paddle_pp_passes.frontend.tracer.numbers import shape_of
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.values import (
    Operation,
    Program,
    Value,
    ValueId,
    dtype_name,
    type_of,
    value_id,
)
from paddle_pp_passes.paddle_internals.private import _C_ops, pir

# These are what Paddle's dynamic mode makes views of, not what its executor does.
_STRIDING = frozenset({"slice", "strided_slice", "transpose", "diagonal"})
_RESHAPING = frozenset({"reshape", "flatten"})  # Of a strided tensor, these may be copies.
_VIEWS = _STRIDING | _RESHAPING | {"squeeze", "unsqueeze"}
_OTHER_VIEWS = frozenset({"unbind", "as_real", "as_complex", "real", "imag"})
_SHAPES = frozenset({"shape", "shape64", "numel"})
_ASSIGN_OUT = _C_ops.assign_out_


@dataclass(frozen=True)
class _Tensor:
    memory: ValueId
    """The id of the first value in its memory."""
    path: tuple[Operation, ...] = ()
    """The views that lead from that value to it."""
    version: int = 0
    """How many of the memory's events it has seen."""


@dataclass(frozen=True)
class _Event:
    path: tuple[Operation, ...]
    data: Value | None
    """What was written there; None if that is not known."""
    line: str


def propagate_writes(program: Program, log: Journal) -> None:
    """While the tracer is still patched."""
    all_ops = ops.ops_of(program)
    if log.writes or any(op.num_regions() for op in all_ops):
        _Block(log, all_ops).walk(all_ops)
    for loop in log.discarded:
        loop.erase()


def is_view(op: Operation) -> bool:
    return ops.short_name(op) in _VIEWS | _OTHER_VIEWS or op.name() == ops.DETACH


class _Block:
    """What is known at one point of a block. An inner block starts from its parent's."""

    def __init__(self, log: Journal, all_ops: Sequence[Operation]) -> None:
        self._log = log
        self._discarded = {op.id() for op in log.discarded}
        self._writes: dict[ValueId, list[Write]] = defaultdict(list)
        for write in log.writes:
            self._writes[value_id(write.new)].append(write)
        self._firsts: dict[ValueId, Value] = {}
        self._may_share: dict[ValueId, set[ValueId]] = defaultdict(set)
        self._tensors: ChainMap[ValueId, _Tensor] = ChainMap()
        self._events: ChainMap[ValueId, tuple[_Event, ...]] = ChainMap()
        self._refreshed: ChainMap[ValueId, Value] = ChainMap()
        for op in all_ops:
            if ops.state_name(op):  # Paddle may list one after a region that uses it.
                self._define(op.result(0))

    def walk(self, block_ops: Sequence[Operation]) -> None:
        for op in block_ops:
            if op.id() in self._discarded or ops.state_name(op):
                continue
            self._update_operands(op)
            if own_gradient.is_rule(op):
                self._enter_rule(op)
            elif op.num_regions():
                self._enter_region(op)
                continue
            else:
                self._define_results(op)
            for result in ops.outputs(op):
                self._apply_writes(result, op)

    def _define(self, value: Value, may_share: Sequence[ValueId] = ()) -> None:
        key = value_id(value)
        self._firsts[key], self._tensors[key] = value, _Tensor(key)
        if not self._writes.get(key):  # A write says where its value is.
            for other in {n for each in may_share for n in (each, *self._may_share[each])}:
                self._may_share[key].add(other)
                self._may_share[other].add(key)

    def _define_results(self, op: Operation) -> None:
        name, results = ops.short_name(op), ops.outputs(op)
        if op.name() in ops.UNPACKING:
            vector = op.operand_source(0).get_defining_op()
            is_view = vector is not None and ops.short_name(vector) in _OTHER_VIEWS
            for result in results:
                self._define(result, [self._of(op.operand_source(0)).memory] if is_view else [])
        elif op.name() == ops.DETACH:
            self._tensors[value_id(results[0])] = self._of(op.operand_source(0))
        elif name in _VIEWS | _OTHER_VIEWS:
            source = self._of(op.operand_source(0))
            is_strided = any(ops.short_name(step) in _STRIDING for step in source.path)
            for result in results:
                self._define(result)
            if name in _OTHER_VIEWS or (name in _RESHAPING and is_strided):
                self._define(results[0], [source.memory])
            else:
                self._tensors[value_id(results[0])] = replace(source, path=(*source.path, op))
        else:
            for result in results:
                self._define(result)

    def _enter_rule(self, op: Operation) -> None:
        for block in op.blocks():
            self._inside(block)
        for result, output in zip(op.results(), own_gradient.outputs_of(op), strict=True):
            self._tensors[value_id(result)] = self._of(output)

    def _enter_region(self, op: Operation) -> None:
        starts = op.operands_source()[1:]
        choices: list[list[ValueId]] = [[] for _ in op.results()]
        for choice, start in zip(choices, starts, strict=False):
            choice.append(self._of(start).memory)
        for block in op.blocks():
            ends, unsure = self._inside(block, starts)
            for choice, end in zip(reversed(choices), reversed(ends), strict=False):
                choice.append(end)
            for memory, event in unsure.items():
                self._events[memory] = (*self._events.get(memory, ()), event)
            if op.name() == ops.WHILE and unsure:  # The next turn reads after the write.
                for value in pir.get_used_external_value(block):
                    if value.initialized() and self._of(value).memory in unsure:
                        raise _unsure(unsure[self._of(value).memory])
        self._define_carried(list(zip(op.results(), choices, strict=True)), op)

    def _define_carried(
        self, values: list[tuple[Value, list[ValueId]]], producer: Operation | None
    ) -> None:
        """Each with the memory that it may be in. The others have seen the writes among them."""
        for value, choice in sorted(values, key=lambda pair: value_id(pair[0]) not in self._writes):
            self._define(value, choice)
            self._apply_writes(value, producer)

    def _inside(
        self, block: Any, starts: Sequence[Value] = ()
    ) -> tuple[list[ValueId], dict[ValueId, _Event]]:
        """The memory of what `block` yields, and the outer memory that it may have changed."""
        outer = self._tensors, self._events, self._refreshed
        self._tensors, self._events = self._tensors.new_child(), self._events.new_child()
        self._refreshed = self._refreshed.new_child()
        arguments = zip(ops.block_arguments(block), starts, strict=False)
        self._define_carried([(each, [self._of(start).memory]) for each, start in arguments], None)
        self.walk(list(block.ops))
        yielded = [] if block.empty() else block.back().operands_source()
        ends = [self._of(value).memory for value in yielded]
        unsure = {
            memory: event
            for memory, events in self._events.maps[0].items()
            for event in events[len(outer[1].get(memory, ())) :]
            if memory in outer[0] and event.data is None
        }
        self._tensors, self._events, self._refreshed = outer
        return ends, unsure

    def _of(self, value: Value) -> _Tensor:
        return self._tensors[value_id(value)]

    def _apply_writes(self, new: Value, producer: Operation | None) -> None:
        for write in self._writes.get(value_id(new), ()):
            target = self._of(write.old)
            if target.memory in self._tensors.parents and not write.leaves_region:
                raise Refusal(
                    write.line,
                    "under `if` or in `while` it writes to a view of a tensor from outside; "
                    "assign to that tensor instead, as in x[0] = ...",
                )
            is_known = write.keeps_layout and len(new.shape) == len(write.old.shape)
            self._note(target, new if is_known else None, write.line)
            self._tensors[value_id(new)] = replace(target, version=self._version(target.memory))
            if target.path or not write.is_state:
                self._write_back(target.memory, write, producer)

    def _note(self, target: _Tensor, data: Value | None, line: str) -> None:
        self._add(target.memory, _Event(target.path, data, line))
        for other in self._may_share[target.memory] - {target.memory}:
            if other in self._tensors and ops.state_of(self._firsts[other]):
                raise _unsure(_Event((), None, line))
            self._add(other, _Event((), None, line))

    def _add(self, memory: ValueId, event: _Event) -> None:
        self._events[memory] = (*self._events.get(memory, ()), event)

    def _version(self, memory: ValueId) -> int:
        return len(self._events.get(memory, ()))

    def _write_back(self, memory: ValueId, write: Write, producer: Operation | None) -> None:
        """A parameter or a buffer keeps what was written to a view of it."""
        state = self._firsts[memory]
        if ops.state_of(state) and len(self._tensors.maps) == 1:
            with builder.inserting(Label(), after=producer), paddle.no_grad():
                _ASSIGN_OUT(self._contents(memory), state._clone())

    def _update_operands(self, op: Operation) -> None:
        for operand in op.operands():
            if not (value := operand.source()).initialized():
                continue
            if value_id(value) not in self._tensors:
                raise Refusal(
                    f"  {ops.describe(op)}",
                    "it reads a tensor that was made under `if` or in `while`, and is kept where "
                    "the tracer cannot follow it; hand it on in a variable or an attribute",
                )
            if ops.short_name(op) not in _SHAPES and op.name() != "pd_op.assign_out_":
                operand.set_source(self._newest(value, op))

    def _newest(self, value: Value, reader: Operation) -> Value:
        key = value_id(value)
        known = self._refreshed.get(key, value)
        tensor = self._of(known)
        version = self._version(tensor.memory)
        if tensor.version == version or (ops.state_of(value) and value.stop_gradient):
            self._tensors[value_id(known)] = replace(tensor, version=version)
            return known
        with builder.inserting(Label(), before=reader), paddle.no_grad():
            data = builder.copy(_through(tensor.path, self._contents(tensor.memory)))
            data.stop_gradient = True
            newest = self._log.with_history_of(value, data)
        newest.set_type(value.type())
        self._refreshed[key] = newest
        self._tensors[value_id(newest)] = replace(tensor, version=version)
        return newest

    def _contents(self, memory: ValueId) -> Value:
        """Insert what the memory holds now, in the shape of its first value."""
        data, events = self._firsts[memory], self._events[memory]
        start = max(
            (n for n, e in enumerate(events) if not e.path and e.data is not None), default=0
        )
        for event in events[start:]:
            if event.data is None:
                raise _unsure(event)
            data = _put(data, event.path, event.data) if event.path else event.data
        self._events[memory] = (*events[:-1], _Event((), data, events[-1].line))
        return data


def _unsure(event: _Event) -> Refusal:
    return Refusal(
        event.line,
        "it writes to a tensor that may or may not share its memory with one that is read later; "
        "write to a clone(), or use the form that is not in place",
    )


def _through(path: Sequence[Operation], source: Value) -> Value:
    """Insert those views of `source`, which may have another dtype than they were made for."""
    for step in path:
        copy = builder.clone(step)
        copy.operand(0).set_source(source)
        if copy.result(0).dtype != source.dtype:
            builder.retype(copy.result(0), dtype_name(source.dtype))
        source = copy.result(0)
    return source


def _put(whole: Value, path: Sequence[Operation], part: Value) -> Value:
    """The same views of the elements' numbers tell where `part` goes."""
    shape = shape_of(whole)
    count = type_of(whole).numel if type_of(whole).is_static else paddle.numel(whole)
    numbers = paddle.arange(count, dtype="int64").reshape(shape)
    places = _through(path, numbers).reshape([-1])
    changed = paddle.index_put(whole.reshape([-1]), (places,), part.reshape([-1]))
    return changed.reshape(shape)
