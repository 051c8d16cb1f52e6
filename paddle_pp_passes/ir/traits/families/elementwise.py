"""Ops that treat each element by itself."""

from __future__ import annotations

import math
from dataclasses import replace

from paddle_pp_passes.ir.traits.call import SizedOp
from paddle_pp_passes.ir.traits.entry import Entries, Family, InPlace, OpTraits, Precision, each
from paddle_pp_passes.ir.values import ITEM_BYTES, Operation, dtype_name


def _broadcast_grad_scratch(call: SizedOp) -> int:
    """Unless one operand is a run of the other's axes, gradients are summed in copies."""
    x, y = call.shape(0), call.shape(1)
    larger, smaller = (x, y) if len(x) >= len(y) else (y, x)
    aligned = list(zip(larger[len(larger) - len(smaller) :], smaller, strict=True))
    while aligned and aligned[-1][1] == 1:
        aligned.pop()
    return 0 if all(a == b for a, b in aligned) else sum(map(math.prod, _wanted_shapes(call)))


def _add_grad_scratch(call: SizedOp) -> int:
    is_copy = _wanted_shapes(call) == [call.output_shape]
    return 0 if is_copy else _broadcast_grad_scratch(call)


def _wanted_shapes(call: SizedOp) -> list[list[int]]:
    return [call.shape(index) for index in range(2) if call.wants(index)]


def _masked_fill_scratch(call: SizedOp) -> float:
    """The mask, of one byte an element, and the input are each expanded to the result's shape."""
    output, item_bytes = call.output_shape, ITEM_BYTES[dtype_name(call.op.operand_source(0).dtype)]
    return math.prod(output) * ((call.shape(1) != output) / item_bytes + (call.shape(0) != output))


def _broadcast_variant(op: Operation) -> str | None:
    if op.operand_source(0).shape == op.operand_source(1).shape:
        return None
    if not op.name().rstrip("_").endswith("_grad"):
        return "broadcast"
    # A gradient is slow only where it sums over the broadcast axes.
    whole = op.operands_source()[-1].shape
    return "broadcast" if any(v.initialized() and v.shape != whole for v in op.results()) else None


def _gelu_variant(op: Operation) -> str | None:
    return "approximate" if op.attrs()["approximate"] else None


_PLAIN = OpTraits(family=Family.ELEMENTWISE)
# By which of the op and its grad op the executor can run in place.
_FORWARD = replace(_PLAIN, in_place=InPlace())
_BACKWARD = replace(_PLAIN, grad_in_place=InPlace("out_grad"))
_BOTH = replace(_BACKWARD, in_place=InPlace())
_BINARY = replace(_PLAIN, grad_scratch=_broadcast_grad_scratch)
_ARITHMETIC = replace(
    _BINARY, in_place=InPlace(), variant=_broadcast_variant, separates_gradients=True
)
_FOLLOWS = Precision.FOLLOWS

ENTRIES: Entries = [
    (
        "add",
        replace(
            _ARITHMETIC,
            grad_in_place=InPlace("out_grad", trusts_free_axes=True),
            grad_scratch=_add_grad_scratch,
            precision=_FOLLOWS,
            legacy_names=("elementwise_add",),
        ),
    ),
    ("subtract", replace(_ARITHMETIC, grad_in_place=InPlace("out_grad"), precision=_FOLLOWS)),
    (
        "multiply",
        replace(_ARITHMETIC, precision=_FOLLOWS, legacy_names=("elementwise_mul",)),
    ),
    ("divide", replace(_ARITHMETIC, legacy_names=("elementwise_div",))),
    *each("maximum minimum", replace(_BINARY, precision=_FOLLOWS)),
    *each("elementwise_pow fmax fmin", _BINARY),
    ("remainder", replace(_BINARY, in_place=InPlace())),
    ("scale", replace(_FORWARD, precision=_FOLLOWS)),
    ("cast", replace(_FORWARD, precision=Precision.ANY)),
    ("where", replace(_PLAIN, in_place=InPlace("x"), precision=_FOLLOWS)),
    (
        "masked_fill",
        replace(_BOTH, scratch=_masked_fill_scratch, grad_scratch=_masked_fill_scratch),
    ),
    ("gelu", replace(_PLAIN, precision=_FOLLOWS, variant=_gelu_variant)),
    *each("relu leaky_relu silu sigmoid tanh", replace(_BOTH, precision=_FOLLOWS)),
    *each("relu6 swish", replace(_BACKWARD, precision=_FOLLOWS)),
    *each(
        """acos acosh asin asinh atan atanh bce_loss ceil clip copysign cos cosh elu exp expm1
        floor hardtanh log log10 log1p log2 pow reciprocal rint round rsqrt sin sinh sqrt square tan
        thresholded_relu""",
        _BOTH,
    ),
    *each(
        """abs assign bitwise_and bitwise_not bitwise_or bitwise_xor digamma equal erf erfinv fill
        floor_divide gammaln greater_equal greater_than i0 lerp less_equal less_than lgamma
        logical_and logical_not logical_or logical_xor logit not_equal trunc""",
        _FORWARD,
    ),
    *each(
        """celu hardshrink hardsigmoid hardswish logsigmoid mish softplus softshrink softsign
        tanh_shrink""",
        _BACKWARD,
    ),
    *each(
        """add_n angle atan2 bitwise_left_shift bitwise_right_shift complex conj gammaincc heaviside
        hinge_loss huber_loss i0e i1 i1e imag isclose isfinite isinf isnan log_loss nextafter
        polygamma real selu sign soft_relu stanh trunc_divide""",
        _PLAIN,
    ),
]
