"""Products of rows that are sorted by expert, each with its expert's matrix. Paddle has no such op.

These are Python ops, so that every build of Paddle can hold them, and a target may replace them.
`counts` is an int64 vector with each expert's number of rows.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import paddle

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import Operation, Value, dtype_name
from paddle_pp_passes.paddle_internals.private import core

PRODUCT = "py_op.pp_grouped_product"
TRANSPOSED = "py_op.pp_grouped_product_transposed"
"""The matrices are [experts, columns, inner]."""
OUTER = "py_op.pp_grouped_outer"


def product(rows: Value, matrices: Value, counts: Value, *, transposed: bool = False) -> Value:
    """[rows, inner] and [experts, inner, columns] give [rows, columns]."""
    shape = rows.shape[0], matrices.shape[1 if transposed else 2]
    return _insert(TRANSPOSED if transposed else PRODUCT, shape, rows, matrices, counts)


def outer(left: Value, right: Value, counts: Value) -> Value:
    """For each expert, `left.T @ right` over its rows."""
    return _insert(OUTER, (counts.shape[0], left.shape[1], right.shape[1]), left, right, counts)


def gradients(op: Operation, gradient: Value) -> list[tuple[Value, Value]]:
    """Insert those of a product's factors, each by an op of its own."""
    rows, matrices, counts = op.operands_source()
    is_transposed, found = op.name() == TRANSPOSED, []
    if not rows.stop_gradient:
        found.append((rows, product(gradient, matrices, counts, transposed=not is_transposed)))
    if not matrices.stop_gradient:
        factors = (gradient, rows) if is_transposed else (rows, gradient)
        found.append((matrices, outer(*factors, counts)))
    return found


def _insert(name: str, shape: tuple[int, ...], *operands: Value) -> Value:
    result = builder.python_op(name.partition(".")[2], _KERNELS[name], operands)
    builder.retype(result, dtype_name(operands[0].dtype))
    builder.reshape_type(result, shape)
    result.stop_gradient = all(each.stop_gradient for each in operands[:2])
    return result


def _kernel(name: str) -> Callable[..., paddle.Tensor]:
    def run(*tensors: paddle.Tensor) -> paddle.Tensor:
        first, second, counts = map(_widened, tensors)
        runs = [slice(*ends) for ends in pairwise([0, *np.cumsum(counts)])]
        if name == OUTER:
            result = np.stack([first[run].T @ second[run] for run in runs])
        else:
            matrices = second.swapaxes(1, 2) if name == TRANSPOSED else second
            result = np.concatenate([first[run] @ m for run, m in zip(runs, matrices, strict=True)])
        return core.eager.Tensor(value=_like(result, tensors[0]), place=tensors[0].place)

    return run


def _widened(tensor: paddle.Tensor) -> np.ndarray:
    array = np.asarray(tensor.get_tensor())
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def _like(array: np.ndarray, tensor: paddle.Tensor) -> np.ndarray:
    if tensor.dtype != paddle.bfloat16:
        return array
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


# Paddle keeps bare pointers to these.
_KERNELS = {name: _kernel(name) for name in (PRODUCT, TRANSPOSED, OUTER)}
