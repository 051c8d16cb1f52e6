"""What the Python ops of `grouped.py` run: a product for each expert, on views of the operands.

The counts are in host memory. On a GPU these launch eager kernels on the compute stream, and wait
for nothing. On the CPU they use NumPy, unless the target has kernels of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import paddle
from paddle import Tensor

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.host_memory import view_of
from paddle_pp_passes.ir.values import dtype_name
from paddle_pp_passes.paddle_internals.private import core

_EAGER = core.eager.ops


def product(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return _product(rows, matrices, _sizes(counts, rows), is_transposed=False)


def transposed_product(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return _product(rows, matrices, _sizes(counts, rows), is_transposed=True)


def _product(rows: Tensor, matrices: Tensor, sizes: list[int], *, is_transposed: bool) -> Tensor:
    if _has_one_kernel(rows):
        return _batched(rows, matrices, sizes, False, is_transposed)
    result = _empty([rows.shape[0], matrices.shape[1 if is_transposed else 2]], rows)
    for expert, run in _runs(sizes):
        factors = rows._slice(*run), _matrix(matrices, expert)
        _multiply(*factors, result._slice(*run), False, is_transposed)
    return result


def outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    sizes = _sizes(counts, left)
    if _has_one_kernel(left):
        result = _batched(left, right, sizes, True, False)
    else:
        result = _empty([len(sizes), left.shape[1], right.shape[1]], left)
        for expert, run in _runs(sizes):
            _multiply(left._slice(*run), right._slice(*run), _matrix(result, expert), True, False)
    for expert in (expert for expert, size in enumerate(sizes) if not size):
        if result.place.is_cpu_place():
            view_of(result)[expert] = 0
        else:
            _EAGER.fill_(_matrix(result, expert), 0.0)
    return result


def add_outer(left: Tensor, right: Tensor, counts: Tensor, total: Tensor) -> Tensor:
    is_mixed = left.dtype != total.dtype
    with builder.without_autocast():
        for expert, run in _runs(_sizes(counts, left)):
            factors, own = (left._slice(*run), right._slice(*run)), _matrix(total, expert)
            _EAGER.fused_linear_param_grad_add(*factors, own, None, is_mixed, False)
    return total


def _sizes(counts: Tensor, rows: Tensor) -> list[int]:
    sizes: list[int] = np.asarray(counts.get_tensor()).tolist()
    if sum(sizes) != rows.shape[0]:  # No kernel checks it.
        raise ValueError(f"the experts' counts add up to {sum(sizes)}, not {rows.shape[0]} rows")
    return sizes


def _runs(sizes: Sequence[int]) -> Iterator[tuple[int, tuple[int, int]]]:
    """The experts that have rows, and where those begin and end."""
    runs = enumerate(pairwise(accumulate(sizes, initial=0)))
    return ((expert, run) for expert, run in runs if run[0] < run[1])


def _has_one_kernel(rows: Tensor) -> bool:
    """`batched_gemm` loops in C++. Only in bfloat16 does every version of it work."""
    return bool(rows.dtype == paddle.bfloat16 and rows.shape[0])


def _batched(first: Tensor, second: Tensor, sizes: list[int], *flips: bool) -> Tensor:
    with builder.without_autocast():
        return _EAGER.batched_gemm(first, second, sizes, *flips)


def _multiply(first: Tensor, second: Tensor, out: Tensor, *flips: bool) -> None:
    if out.place.is_cpu_place():
        a, b = view_of(first), view_of(second)
        np.matmul(a.T if flips[0] else a, b.T if flips[1] else b, out=view_of(out))
        return
    address = out.data_ptr()
    with builder.without_autocast():
        _EAGER.matmul(first, second, *flips, out=out)
    if out.data_ptr() != address:
        raise RuntimeError("this Paddle's matmul does not write into the view that it is given")


def _matrix(stack: Tensor, expert: int) -> Tensor:
    """Unlike an index, this is a view whatever Paddle's flags say."""
    view = stack._slice(expert, expert + 1)
    view.get_tensor()._set_dims(stack.shape[1:])
    return view


def _empty(shape: list[int], like: Tensor) -> Tensor:
    if like.place.is_cpu_place():
        return core.eager.Tensor(value=np.empty(shape, dtype_name(like.dtype)), place=like.place)
    return _EAGER.empty(shape, like.dtype, like.place)
