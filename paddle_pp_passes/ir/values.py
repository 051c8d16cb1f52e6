"""Values and their types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import paddle

from paddle_pp_passes.ir.pir_types import OpBlock as OpBlock
from paddle_pp_passes.ir.pir_types import Operation as Operation
from paddle_pp_passes.ir.pir_types import Program as Program
from paddle_pp_passes.ir.pir_types import Value as Value
from paddle_pp_passes.paddle_internals.private import data_feeder

ValueId: TypeAlias = int

ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "float32": 4,
    "int64": 8,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
_DTYPE_NAMES = {getattr(paddle, name): name for name in ITEM_BYTES}
HALVES = ("float16", "bfloat16")
FREE = -1


@dataclass(frozen=True)
class TensorType:
    """A dense tensor's shape, in which `FREE` marks a size known only at run time, and dtype."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def is_static(self) -> bool:
        return FREE not in self.shape

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def numel(self) -> int:
        if not self.is_static:
            raise ValueError(f"{self} has no fixed size")
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]

    @property
    def numpy_dtype(self) -> np.dtype:
        return numpy_dtype(self.dtype)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size == FREE else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]"


def dtype_name(dtype: object) -> str:
    """The plain name of a Paddle dtype."""
    return _DTYPE_NAMES.get(dtype) or str(data_feeder.convert_dtype(dtype))


def numpy_dtype(name: str) -> np.dtype:
    """NumPy has no bfloat16; Paddle passes its bits as uint16."""
    return np.dtype("uint16" if name == "bfloat16" else name)


# Paddle's own method, with no wrapper: every pass calls it several times for each op.
value_id: Callable[[Value], ValueId] = paddle.pir.Value.hash
"""A dictionary key for a value, whose own `==` builds an op.

It is an address, so a table of them must not outlast the erasure of an op that it covers.
"""


is_present: Callable[[Value], bool] = paddle.pir.Value.initialized
"""False for an absent operand, and for a result that is not computed."""
is_vector: Callable[[Value], bool] = paddle.pir.Value.is_combine


def type_of(value: Value) -> TensorType:
    return TensorType(tuple(value.shape), dtype_name(value.dtype))


def is_tensor(value: Value) -> bool:
    """False for absent operands, and for vectors, arrays, stacks and sparse rows."""
    return bool(value.initialized() and value.is_dense_tensor_type())


def tensors_among(values: Iterable[Value]) -> list[Value]:
    """Those for which `is_tensor` holds, with no call of Python's for each."""
    return list(filter(paddle.pir.Value.is_dense_tensor_type, filter(is_present, values)))


def is_float(value: Value) -> bool:
    return is_tensor(value) and "float" in dtype_name(value.dtype)


def users(value: Value) -> list[Operation]:
    """The ops of `value`'s own block that use it, directly or inside their regions."""
    all_users = value.all_used_ops_in_same_block()
    if len(all_users) < 2:
        return all_users
    found = {op.id(): op for op in all_users}
    return [found[key] for key in sorted(found)]
