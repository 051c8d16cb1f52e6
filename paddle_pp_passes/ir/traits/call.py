"""An op with the sizes of its operands, as the table's rules see it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from paddle_pp_passes.ir.values import Operation, Value

ShapeOf = Callable[[Value], Sequence[int]]


def operand(op: Operation, slot: int | str) -> Value:
    """By position, or by its name in Paddle's definition."""
    return op.operand_source(slot if isinstance(slot, int) else op.get_input_names().index(slot))


def packed(op: Operation, slot: int | str) -> list[Value]:
    """The elements of a vector operand."""
    return operand(op, slot).get_defining_op().operands_source()


@dataclass(frozen=True)
class SizedOp:
    op: Operation
    shape_of: ShapeOf

    def shape(self, slot: int | str) -> list[int]:
        return list(self.shape_of(operand(self.op, slot)))

    def size(self, slot: int | str) -> int:
        return math.prod(self.shape(slot))

    def attribute(self, name: str) -> Any:
        return self.op.attrs()[name]

    def wants(self, result: int) -> bool:
        return self.op.result(result).initialized()

    @property
    def is_grad(self) -> bool:
        return self.op.name().rstrip("_").endswith("_grad")

    @property
    def output_shape(self) -> list[int]:
        """That of the forward op's first result."""
        return self.shape("out_grad") if self.is_grad else list(self.shape_of(self.op.result(0)))
