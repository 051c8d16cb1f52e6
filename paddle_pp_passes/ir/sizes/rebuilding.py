"""The sizes for which we have no rule, found by having Paddle build the op on fixed shapes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.sizes.formulas import Formula, Size, derive
from paddle_pp_passes.ir.sizes.rules import KnownSizes
from paddle_pp_passes.ir.traits.axes import result_slots
from paddle_pp_passes.ir.traits.definitions import definition
from paddle_pp_passes.ir.values import HALVES, Operation, TensorType, Value, dtype_name, is_tensor
from paddle_pp_passes.paddle_internals.private import _pir_ops

# For an op's free sizes: primes, which no rounding keeps, in a rising and in a falling order.
_TRIALS = ((211, 223, 227, 229, 233, 239, 241), (9029, 9013, 9011, 9007, 9001, 8999, 8971))


def size_of(sizes: KnownSizes, op: Operation, slot: int, axis: int) -> Size | None:
    if (defined := definition(name := ops.short_name(op).rstrip("_"))) is None:
        return None

    def placeholder(value: Value) -> Any:
        if is_tensor(value):
            return _Placeholder(sizes(value), dtype_name(value.dtype))
        is_packed = value.initialized() and ops.is_packed(value)
        return tuple(map(placeholder, ops.inputs(value.get_defining_op()))) if is_packed else None

    given = {
        key: tuple(each) if isinstance(each, list) else each for key, each in op.attrs().items()
    }
    for key, value in ops.named_operands(op).items():
        known = sizes.contents(value) if key in defined.tensor_attributes else None
        if known is None or None in known:
            given[key] = placeholder(value)
        else:
            given[key] = tuple(known) if key in defined.lists else known[0]
    arguments = tuple(map(given.get, defined.parameters))
    function, free = _ResultAxis(name, arguments, slot, axis), _free_in(arguments)
    declared, trials = result_slots(op)[slot].shape[axis], [each[: len(free)] for each in _TRIALS]
    try:
        found = [function(*trial) for trial in trials]
    except _FromData:  # No formula, which would be that of every op like it.
        return None
    except ValueError:
        return derive(function, *free) if declared < 0 else declared
    options: dict[tuple[int, ...], Size] = {(declared, declared): declared} | dict(
        zip(zip(*trials, strict=True), free, strict=False)
    )
    # Most axes have the declared size, or one of the operands'.
    return options.get(tuple(found), derive(function, *free))


class _FromData(ValueError):
    """Paddle leaves the size free even for fixed shapes."""


class _Placeholder(NamedTuple):
    shape: tuple[Size, ...]
    dtype: str


@dataclass(frozen=True)
class _ResultAxis:
    """Call it with the op's free sizes. It refers to no program, so equal ops share its work."""

    op_name: str
    arguments: tuple[Any, ...]
    """Of the op's builder: attributes, sizes, placeholders, and tuples of those."""
    slot: int
    axis: int

    def __call__(self, *sizes: float) -> int:
        with suppress(IndexError):
            if (size := _shapes(self.op_name, self.arguments, sizes)[self.slot][self.axis]) >= 0:
                return size
            raise _FromData
        raise ValueError(f"Paddle does not know the shape that {self.op_name} gives")


@functools.lru_cache(maxsize=4096)
def _shapes(name: str, arguments: tuple[Any, ...], sizes: tuple[float, ...]) -> Sequence[list[int]]:
    numbers = dict(zip(_free_in(arguments), sizes, strict=True))
    with builder.editing(program := builder.new_program()):
        try:
            getattr(_pir_ops, name)(*_built(arguments, numbers))
        except Exception:  # Paddle refuses these sizes, in any of several ways.
            return []
    op = next(op for op in reversed(ops.ops_of(program)) if op.name() not in ops.UNPACKING)
    return [list(value.shape) if is_tensor(value) else [] for value in result_slots(op)]


def _built(argument: Any, numbers: Mapping[Formula, float]) -> Any:
    if isinstance(argument, _Placeholder):
        # A CPU build refuses the dtypes that it has no kernel for.
        dtype = "float32" if argument.dtype in HALVES else argument.dtype
        return builder.feed("", TensorType(tuple(_built(argument.shape, numbers)), dtype))
    if isinstance(argument, tuple):
        return [_built(each, numbers) for each in argument]
    return numbers[argument] if isinstance(argument, Formula) else argument


def _free_in(arguments: tuple[Any, ...]) -> list[Formula]:
    nested = (_free_in(each) if isinstance(each, tuple) else [each] for each in arguments)
    return list(dict.fromkeys(n for each in nested for n in each if isinstance(n, Formula)))
