"""Ops that sum, search, sort or factorise along axes."""

from __future__ import annotations

import math

from paddle_pp_passes.ir.traits.call import SizedOp, operand
from paddle_pp_passes.ir.traits.entry import CountRule, Entries, InPlace, OpTraits, each
from paddle_pp_passes.ir.values import ITEM_BYTES, Value, dtype_name


def _width(call: SizedOp, value: Value | None = None) -> float:
    """Of an element of `value`, or else of an index, in elements of the first operand."""
    first = ITEM_BYTES[dtype_name(operand(call.op, 0).dtype)]
    return ITEM_BYTES["int64" if value is None else dtype_name(value.dtype)] / first


def _is_transposed(call: SizedOp) -> bool:
    """These kernels work along the last axis, so they first move any other there."""
    rank = len(call.shape("x"))
    return bool(rank and call.attribute("axis") % rank != rank - 1)


def _selection_scratch(call: SizedOp) -> float:
    """Transposed copies of the input, of the values and of their indices."""
    value, selected = _width(call, operand(call.op, "x")), math.prod(call.output_shape)
    return _is_transposed(call) * (call.size("x") * value + selected * (value + _width(call)))


def _one_selected_grad_scratch(call: SizedOp) -> float:
    """It gets a dropped axis back by copying."""
    copies = (not call.attribute("keepdim")) * call.size("out_grad") * (1 + _width(call))
    return _selection_scratch(call) or copies


def _median_scratch(call: SizedOp) -> float:
    """A transposed copy, and each row in order with its indices: half of it, if no NaN counts."""
    size, rows = call.size("x"), math.prod(call.output_shape)
    ordered = size if "nanmedian" in call.op.name() or not size else rows * (size // rows // 2 + 1)
    return size * bool(call.attribute("axis")) + ordered * (1 + _width(call))


def _sum_scratch(call: SizedOp) -> float:
    """It casts the whole input to the result's dtype."""
    result = call.op.result(0)
    return call.size(0) * _width(call, result) * (result.dtype != operand(call.op, 0).dtype)


def _real_fft_scratch(call: SizedOp) -> int:
    """The complex half from which it mirrors a whole spectrum."""
    shape = call.shape("x")
    shape[call.attribute("axes")[-1]] = shape[call.attribute("axes")[-1]] // 2 + 1
    return 0 if call.attribute("onesided") else 2 * math.prod(shape)


def _real_fft_grad_scratch(call: SizedOp) -> int:
    """The complex gradient, and the spectrum's, padded to the whole."""
    return 2 * call.size("x") * (2 if call.attribute("onesided") else 1)


def _copies(count: int) -> CountRule:
    return lambda call: count * call.size(0)


def _kron_grad_scratch(call: SizedOp) -> int:
    return call.size("out_grad") * (call.wants(0) + call.wants(1))


ENTRIES: Entries = [
    ("sum", OpTraits(scratch=_sum_scratch, legacy_names=("reduce_sum",))),
    *each("argsort topk", OpTraits(scratch=_selection_scratch, grad_scratch=_selection_scratch)),
    ("kthvalue", OpTraits(scratch=_selection_scratch, grad_scratch=_one_selected_grad_scratch)),
    (
        "mode",
        OpTraits(scratch=_selection_scratch, grad_scratch=_one_selected_grad_scratch, drains=True),
    ),
    *each(
        "median nanmedian",
        OpTraits(
            scratch=_median_scratch,
            grad_scratch=lambda call: 2 * call.size("x") * bool(call.attribute("axis")),
            drains=True,
        ),
    ),
    ("fft_r2c", OpTraits(scratch=_real_fft_scratch, grad_scratch=_real_fft_grad_scratch)),
    ("logcumsumexp", OpTraits(grad_scratch=_copies(3))),
    ("cross", OpTraits(grad_scratch=_copies(2))),
    ("kron", OpTraits(grad_scratch=_kron_grad_scratch)),
    *each("cumprod cumsum renorm", OpTraits(in_place=InPlace())),
    *each(
        """all allclose amax amin any argmax argmin clip_by_norm cummax cummin dist dot equal_all
        fft_c2c fft_c2r frobenius_norm l1_norm logsumexp max max_with_index mean mean_all min
        min_with_index multi_dot nansum norm p_norm prod reduce_as searchsorted squared_l2_norm std
        stft trace triangular_solve var variance""",
        OpTraits(),
    ),
    # The host fetches a count, a range or the solver's status.
    *each(
        """bincount cholesky cholesky_solve det eig eigh eigvals eigvalsh histogram inverse lstsq lu
        lu_solve lu_unpack matrix_power matrix_rank qr slogdet slogdet_v2 solve svd svdvals""",
        OpTraits(drains=True),
    ),
]
