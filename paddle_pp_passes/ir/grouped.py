"""Products of rows that are sorted by expert, each with its expert's matrix.

`counts` is an int64 vector with each expert's number of rows. Paddle's one op for this takes them
as an attribute, so these are Python ops, whose kernels are in `grouped_kernels.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle

from paddle_pp_passes.ir import builder, grouped_kernels
from paddle_pp_passes.ir.values import Operation, Value, dtype_name

PRODUCT = "py_op.pp_grouped_product"
TRANSPOSED = "py_op.pp_grouped_product_transposed"
"""The matrices are [experts, columns, inner]."""
OUTER = "py_op.pp_grouped_outer"
ADD_OUTER = "py_op.pp_grouped_add_outer"
KEYS_BELOW = "pp_keys_below"

_KERNELS: dict[str, Callable[..., paddle.Tensor]] = {
    PRODUCT: grouped_kernels.product,
    TRANSPOSED: grouped_kernels.transposed_product,
    OUTER: grouped_kernels.outer,
    ADD_OUTER: grouped_kernels.add_outer,
}


def order(experts: Value, count: int) -> Value:
    """The stable order of a vector of numbers below `count`. A target may sort those faster."""
    found = paddle.argsort(experts, stable=True)
    found.get_defining_op().set_int_attr(KEYS_BELOW, count)
    return found


def product(rows: Value, matrices: Value, counts: Value, *, transposed: bool = False) -> Value:
    """[rows, inner] and [experts, inner, columns] give [rows, columns]."""
    shape = rows.shape[0], matrices.shape[1 if transposed else 2]
    return _insert(TRANSPOSED if transposed else PRODUCT, shape, rows, (rows, matrices, counts))


def outer(left: Value, right: Value, counts: Value) -> Value:
    """For each expert, `left.T @ right` over its rows."""
    shape = counts.shape[0], left.shape[1], right.shape[1]
    return _insert(OUTER, shape, left, (left, right, counts))


def add_outer(left: Value, right: Value, counts: Value, total: Value) -> Value:
    """Add `outer` to `total` in place, on a GPU. Half factors go unrounded into a float32 sum."""
    return _insert(ADD_OUTER, total.shape, total, (left, right, counts, total))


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


def _insert(name: str, shape: Sequence[int], like: Value, operands: Sequence[Value]) -> Value:
    result = builder.python_op(name.partition(".")[2], _KERNELS[name], operands)
    builder.retype(result, dtype_name(like.dtype))
    builder.reshape_type(result, tuple(shape))
    result.stop_gradient = all(each.stop_gradient for each in operands[:2])
    return result
