"""What an op reads, writes and is."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.values import (
    OpBlock,
    Operation,
    Program,
    Value,
    ValueId,
    is_present,
    value_id,
)
from paddle_pp_passes.paddle_internals.private import pir

COMBINE = "builtin.combine"
OUTPUT = "builtin.shadow_output"
IF = "pd_op.if"
WHILE = "pd_op.while"
DETACH = "pd_op.share_data_"
NAMING = frozenset({"builtin.parameter", "pd_op.data", OUTPUT})
"""The ops that tie a value to a variable of the scope."""
UNPACKING = frozenset({"builtin.split", "builtin.slice"})
SOURCES = frozenset({"builtin.parameter", "pd_op.data", "pd_op.full", "pd_op.full_int_array"})
# By op name and operand position, since Paddle is slow to tell.
_READS_BUFFER: dict[tuple[str, int], bool] = {}
_IN_PLACE_SLOTS: dict[str, list[tuple[int, int]]] = {}
_BLOCK_ARGUMENTS = pir.Block.args
_TRACING = (Path(__file__).parents[1] / each for each in ("ir", "frontend", "paddle_internals"))
LIBRARY_FOLDERS = tuple(f"{each}{os.sep}" for each in (Path(paddle.__file__).parent, *_TRACING))


def ops_of(program: Program) -> list[Operation]:
    return list(program.global_block().ops)


def arguments_of(program: Program) -> dict[str, Value]:
    """The scope's variables that `program` takes, by name. See `block_arguments`."""
    return {name: value._clone() for name, value in program.global_block().kwargs().items()}


def block_arguments(block: OpBlock) -> list[Value]:
    """Paddle's own handles point into the block. If one outlives that memory, pybind11 returns
    it again in place of whatever value is next stored there, and that ends in a crash.
    """
    return [value._clone() for value in _BLOCK_ARGUMENTS(block)]


def short_name(op: Operation) -> str:
    return str(op.name()).partition(".")[2]


def attributes(op: Operation) -> dict[str, Any]:
    """Of any op. Those of a Python op are pointers, which cannot be read, and its name says all."""
    return {} if op.name().startswith("py_op.") else op.attrs()


def nested_ops(op: Operation) -> Iterator[Operation]:
    """`op`, then every op inside its regions."""
    yield op
    if op.num_regions():
        for block in op.blocks():
            for inner in block.ops:
                yield from nested_ops(inner)


def deep_ops(program: Program) -> list[Operation]:
    """`ops_of`, with those inside regions."""
    return [inner for op in ops_of(program) for inner in nested_ops(op)]


def inputs(op: Operation) -> list[Value]:
    """The values that `op` uses, including those that its regions take from outside."""
    values = pir.get_used_external_value(op) if op.num_regions() else op.operands_source()
    return list(filter(is_present, values))


def named_operands(op: Operation) -> dict[str, Value]:
    return dict(zip(op.get_input_names(), op.operands_source(), strict=False))


def outputs(op: Operation) -> list[Value]:
    return list(filter(is_present, op.results()))


def is_packed(value: Value) -> bool:
    """Whether `value` is a vector that an op made of its operands."""
    producer = value.get_defining_op()
    return producer is not None and producer.name() == COMBINE


def first_unpacked(op: Operation) -> int:
    """The element of a vector that is the first result of an unpacking op."""
    return int(op.int_attr("index")) if op.has_attr("index") else 0


def tensor_results(op: Operation) -> list[Value]:
    """`op`'s results, with each vector replaced by the elements that are taken from it."""
    values = []
    for result in outputs(op):
        takers = result.all_used_ops() if result.is_combine() else None
        values += [result] if takers is None else [v for user in takers for v in outputs(user)]
    return values


def in_place_slots(op: Operation, name: str) -> list[tuple[int, int]]:
    """The indices of each result and operand that share memory. Paddle is slow to tell."""
    if name not in _IN_PLACE_SLOTS:
        slots = pir.get_op_inplace_info(op) if name.endswith("_") else {}
        if (operand := traits_of(op).accumulates_into) is not None:
            slots = {0: operand}
        _IN_PLACE_SLOTS[name] = list(slots.items())
    return _IN_PLACE_SLOTS[name]


def aliases(op: Operation) -> list[tuple[Value, Value]]:
    """Each (result, operand) pair that shares one buffer because `op` works in place."""
    if not (slots := in_place_slots(op, op.name())):
        return []
    pairs = [(op.result(r), op.operand_source(o)) for r, o in slots]
    return [pair for pair in pairs if pair[0].initialized() and pair[1].initialized()]


def mutated(op: Operation) -> list[Value]:
    """The inputs that `op`, or an op in its regions, overwrites."""
    if not op.num_regions():
        pairs = aliases(op)
        return [operand for _, operand in pairs] if pairs and op.name() != DETACH else []
    inner_ops = (inner for block in op.blocks() for inner in block.ops)
    written_ids = {value_id(value) for inner in inner_ops for value in mutated(inner)}
    return [value for value in inputs(op) if value_id(value) in written_ids]


def is_overwritten(value: Value) -> bool:
    return any(value.is_same(each) for user in value.all_used_ops() for each in mutated(user))


def alias_roots(ops: Iterable[Operation]) -> dict[ValueId, Value]:
    """For each result of an in-place op, the first value that lived in its buffer."""
    roots: dict[ValueId, Value] = {}
    for op in ops:
        for index, slot in in_place_slots(op, op.name()):
            result = op.result(index)
            if result.initialized() and (operand := op.operand_source(slot)).initialized():
                roots[value_id(result)] = roots.get(value_id(operand), operand)
    return roots


def needs_buffer(op: Operation, value: Value) -> bool:
    """False where `op` reads only the shape of `value`, which outlives its buffer."""
    name = op.name()
    if name == COMBINE:
        vector = op.result(0)
        return any(needs_buffer(user, vector) for user in vector.all_used_ops())
    if op.num_regions() or not name.startswith("pd_op."):
        return True
    slots = [at for at, operand in enumerate(op.operands_source()) if value.is_same(operand)]
    # Paddle answers per value, and one that fills two slots may be read through the other.
    return len(slots) != 1 or _reads_slot(op, name, slots[0], value)


def read_inputs(op: Operation) -> list[Value]:
    """The inputs for which `needs_buffer` holds."""
    name = op.name()
    if op.num_regions() or not name.startswith("pd_op."):
        return [value for value in inputs(op) if needs_buffer(op, value)]
    return [
        value
        for slot, value in enumerate(op.operands_source())
        if value.initialized() and (_READS_BUFFER.get((name, slot)) or needs_buffer(op, value))
    ]


def _reads_slot(op: Operation, name: str, slot: int, value: Value) -> bool:
    if (name, slot) not in _READS_BUFFER:
        _READS_BUFFER[name, slot] = not op.is_no_need_buffer(value)
    return _READS_BUFFER[name, slot]


def state_name(op: Operation) -> str | None:
    """The name of the tensor that `op` refers to, if that tensor lives from step to step."""
    name = op.name()
    if name == "builtin.parameter":
        return str(op.str_attr("parameter_name"))
    if name == "pd_op.data" and op.result(0).persistable:
        return str(op.str_attr("name"))
    return None


def state_of(value: Value) -> str | None:
    """The name of `value`, if it is a tensor that lives from step to step."""
    producer = value.get_defining_op()
    if producer is None:
        return str(value.name) if value.persistable else None
    return state_name(producer)


def feed_name(op: Operation) -> str | None:
    """The name of the tensor that `op` refers to, if the caller sets it for each micro-batch."""
    if op.name() == "pd_op.data" and not op.result(0).persistable:
        return str(op.str_attr("name"))
    return None


def output_name(op: Operation) -> str | None:
    return str(op.str_attr("output_name")) if op.name() == OUTPUT else None


class ScopeNames(NamedTuple):
    """The variables of the scope that a program refers to, each with a value that stands for it."""

    arguments: dict[str, Value]
    feeds: list[tuple[str, Value]]
    states: list[tuple[str, Value]]
    """Those that ops refer to. A sub-program takes its states as arguments."""
    outputs: list[tuple[str, Value]]


def scope_names(program: Program, program_ops: Iterable[Operation] | None = None) -> ScopeNames:
    """Pass the program's ops if they are at hand, since listing them is slow."""
    names = ScopeNames(arguments_of(program), [], [], [])
    for op in ops_of(program) if program_ops is None else program_ops:
        if (kind := op.name()) == "pd_op.data":
            value = op.result(0)
            (names.states if value.persistable else names.feeds).append(
                (op.str_attr("name"), value)
            )
        elif kind == OUTPUT:
            names.outputs.append((str(output_name(op)), op.operand_source(0)))
        elif kind in NAMING:
            names.states.append((str(state_name(op)), op.result(0)))
    return names


def is_source(op: Operation) -> bool:
    """True for state, feeds and constants. They belong to no job: each user gets its own copy."""
    return op.name() in SOURCES


def is_random(op: Operation) -> bool:
    """True if `op`, or an op in its regions, draws numbers that no given seed decides."""
    return any(map(_draws, nested_ops(op)))


def _draws(op: Operation) -> bool:
    traits = traits_of(op)
    return traits.is_random and not (traits.is_fixed and traits.is_fixed(op))


def is_repeatable(op: Operation) -> bool:
    """True if running `op` again on the same operands is known to give the same results."""
    return traits_of(op).is_repeatable and not _draws(op)


def replace_input(op: Operation, old: Value, new: Value) -> None:
    for inner in nested_ops(op):
        for slot, value in enumerate(inner.operands_source()):
            if value.is_same(old):
                inner.operand(slot).set_source(new)


def remove_detaches(outer: Iterable[Operation]) -> None:
    """The executor does not know that one shares its operand's buffer, and may reuse that."""
    for op in [inner for each in outer for inner in nested_ops(each) if inner.name() == DETACH]:
        op.result(0).replace_all_uses_with(op.operand_source(0))
        op.erase()


def remove_dead_ops(program: Program, harmless: Container[int] = ()) -> None:
    """Erase the unused ops that have no other effect, as is known of the ids in `harmless`."""
    for op in reversed(ops_of(program)):
        if op.num_results() and not op.result(0).use_empty():  # The usual case, and quick to tell.
            continue
        results = op.results()
        if op.name() in UNPACKING:  # Paddle differentiates an op with vector results through it.
            siblings = op.operand_source(0).get_defining_op().results()
            results += [value for value in siblings if not value.is_combine()]
        is_unused = results and all(value.use_empty() for value in results)
        if is_unused and (op.id() in harmless or not _has_effect(op)):
            op.erase()


def _has_effect(op: Operation) -> bool:
    return bool(mutated(op)) or any(traits_of(inner).has_side_effect for inner in nested_ops(op))


def describe(op: Operation) -> str:
    """`op`'s name and, where it is known, the line of the user's code that made it."""
    # A region has no call stack of its own.
    stack: list[str] = next(
        (inner.callstack for inner in nested_ops(op) if inner.has_attr("op_callstack")), []
    )
    for index in reversed(range(len(stack) - 1)):
        frame = stack[index].strip()
        if frame.startswith("File ") and not any(path in frame for path in LIBRARY_FOLDERS):
            return f"{op.name()} ({frame}: {stack[index + 1].strip()})"
    return str(op.name())
