"""Which names a function's code reads, and which it only writes to."""

from __future__ import annotations

import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

_LOADS = frozenset(
    {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}
)
ADDING = frozenset({"append", "appendleft", "extend", "add", "update", "clear"})
# These leave the operands under them alone, whatever their effect on the stack's height.
_PUSHING = ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_SMALL_INT", "PUSH_NULL")
_PARTS_OF_CALLS = ("PRECALL", "KW_NAMES", "PUSH_NULL")


class NameUses(NamedTuple):
    read: frozenset[str]
    """Globals, free variables and attributes whose contents may matter to the function."""
    written: frozenset[str]
    """Those that it assigns to, adds to, or fills."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> NameUses:
    steps = _steps(code)
    read = {constant for constant in code.co_consts if isinstance(constant, str)}  # For `getattr`.
    written: set[str] = set()
    for position, step in enumerate(steps):
        if step.opname in _LOADS:
            (written if _is_only_written(steps, position) else read).add(step.argval)
        elif step.opname.startswith(("STORE_", "DELETE_")) and isinstance(step.argval, str):
            written.add(step.argval)
    return NameUses(frozenset(read), frozenset(written))


def tests_a_type(code: CodeType) -> bool:
    """Whether it has a `type(x)`, other than of `self` or for a message."""
    steps = _steps(code) if "type" in code.co_names else []
    for position, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            rest = [each for each in steps[position + 1 :] if each.opname not in _PARTS_OF_CALLS]
            call = next((n for n, each in enumerate(rest) if each.opname.startswith("CALL")), 0)
            use = next(each for each in rest[call:] if not _names_a_type(each))
            is_of_self = call == 1 and rest[0].argval == "self"
            if not is_of_self and not use.opname.startswith(("FORMAT_", "CONVERT_VALUE")):
                return True
    return False


def _names_a_type(step: dis.Instruction) -> bool:
    return step.opname.startswith("CALL") or step.argval == "__name__"


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _is_only_written(steps: Sequence[dis.Instruction], position: int) -> bool:
    """As in `x.append(...)`, `x[key] = ...`, `x[key] += ...` and `x += ...`."""
    following = steps[position + 1]
    if following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in ADDING:
        consumer = _consumer(steps, position + 1, ("CALL", "CALL_METHOD", "CALL_KW"))
        return consumer is not None and steps[consumer + 1].opname == "POP_TOP"
    if _consumer(steps, position, ("STORE_SUBSCR",), operands=2) is not None:
        return True
    # Only an augmented assignment to an item copies both the container and the key.
    if (copy := _consumer(steps, position, ("COPY", "DUP_TOP_TWO"), operands=2)) is not None:
        return steps[copy].arg is None or steps[copy].arg == steps[copy + 1].arg == 2
    consumer = _consumer(steps, position, ("BINARY_OP", "INPLACE_ADD"), operands=2)
    is_added_to = consumer is not None and steps[consumer].argrepr in ("+=", "")
    stores = (each for each in steps[consumer or 0 :][1:3] if each.opname.startswith("STORE_"))
    return is_added_to and any(each.argval == steps[position].argval for each in stores)


def _consumer(
    steps: Sequence[dis.Instruction], position: int, kinds: tuple[str, ...], operands: int = 0
) -> int | None:
    """Where one of `kinds` takes up the value that was pushed at `position`, if nothing else does.

    It is the first of that many `operands`, or else a method that is called.
    """
    height = 1
    for index in range(position + 1, len(steps)):
        step = steps[index]
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return None
        if step.opname == "PRECALL" or step.opname == "KW_NAMES":
            continue
        effect = dis.stack_effect(step.opcode, step.arg)
        if step.opname == "CALL" and steps[index - 1].opname == "PRECALL":
            effect += dis.stack_effect(steps[index - 1].opcode, steps[index - 1].arg)
        if step.opname in kinds and (height == operands if operands else height + effect <= 0):
            return index
        is_constant = step.opname.startswith("BUILD_") and not step.arg
        pushes = is_constant or step.opname.startswith(_PUSHING)
        if (height + effect <= 1 and not pushes) or (height == 1 and not pushes):
            return None
        height += effect
    return None
