"""RMS norm, SwiGLU and rotary embedding, each found from its rarest op."""

from __future__ import annotations

from typing import NamedTuple

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.analysis.patterns.matching import (
    declare,
    integers,
    is_last_axis,
    is_same,
    made_by,
    only_reader,
    other_operand,
    source,
)
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.sizes import Size, Sizes
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.values import FREE, Operation, Value, is_float


class RMSNorm(NamedTuple):
    """`x / sqrt(mean(x ** 2) + epsilon) * weight`, over the last axis."""

    result: Value
    x: Value
    weight: Value | None
    epsilon: float


class SwiGLU(NamedTuple):
    """`silu(gate) * up`, where both have one shape."""

    result: Value
    gate: Value
    up: Value


class Rotation(NamedTuple):
    """`x * cos + concat([-second half of x, first half of x]) * sin`."""

    result: Value
    x: Value
    cos: Value
    sin: Value
    sizes: list[Size]
    angle_sizes: list[Size]
    """Those of `cos` and `sin`, with as many axes as `x` has."""

    @property
    def kernel_order(self) -> list[int]:
        """The axes of the batch, the sequence, the heads and the features; none if unclear."""
        for order in ([0, 1, 2, 3], [0, 2, 1, 3]):
            batch, length, _, width = (self.sizes[axis] for axis in order)
            angles = [self.angle_sizes[axis] for axis in order]
            if not (isinstance(batch, int) or isinstance(angles[0], int)):
                batch = angles[0]  # Perhaps another feed's, but all have the same samples.
            if angles in ([1, length, 1, width], [batch, length, 1, width]):
                return order
        return []


def find_rms_norm(root: Operation, constants: Constants) -> RMSNorm | None:
    """`root` is a square root or its reciprocal."""
    shifted = constants.affine(source(root.operand_source(0)).get_defining_op())
    mean = made_by(shifted[0], "mean") if shifted and shifted[1] == 1 else None
    x = None if mean is None else _base_of_square(mean.operand_source(0))
    if shifted is None or mean is None or x is None or x.shape[-1:] in ([], [FREE]):
        return None
    if not (is_last_axis(integers(mean.operand_source(1)), x) and mean.attrs()["keepdim"]):
        return None
    divides = ops.short_name(root) == "sqrt"
    scaling = only_reader(root.result(0), "divide" if divides else "multiply")
    if scaling is None or not is_same(other_operand(scaling, root.result(0)), x):
        return None
    if divides and not is_same(scaling.operand_source(0), x):
        return None
    result = scaling.result(0)
    if weighting := only_reader(result, "multiply"):
        weight = other_operand(weighting, result)
        if weight.shape == x.shape[-1:] and x.ndim > 1:
            return RMSNorm(weighting.result(0), x, source(weight), shifted[2])
    return RMSNorm(result, x, None, shifted[2])


def _base_of_square(value: Value) -> Value | None:
    op = made_by(value, "square", "pow", "multiply")
    if op is None:
        return None
    name, x = ops.short_name(op), op.operand_source(0)
    if name == "pow" and op.attrs()["y"] != 2:
        return None
    return None if name == "multiply" and not is_same(*op.operands_source()) else source(x)


def find_swiglu(activation: Operation, sizes: Sizes) -> SwiGLU | None:
    """`activation` is `silu`, or `swish`, which is the same."""
    product = only_reader(activation.result(0), "multiply")
    if product is None:
        return None
    gate, up = activation.operand_source(0), other_operand(product, activation.result(0))
    is_alike = is_float(up) and gate.ndim and sizes(gate) == sizes(up)
    return SwiGLU(product.result(0), source(gate), source(up)) if is_alike else None


def find_rotation(concat: Operation, constants: Constants, sizes: Sizes) -> Rotation | None:
    *parts, axis = tensor_inputs(concat)
    turned = concat.result(0)
    if len(parts) != 2 or turned.ndim != 4 or not is_last_axis(integers(axis), turned):
        return None
    negated = constants.scaling(parts[0])
    if negated is None or negated[1] != -1:
        return None
    x, twin = _whole_of_half(negated[0], 1), _whole_of_half(parts[1], 0)
    sine_term = only_reader(turned, "multiply")
    total = sine_term and only_reader(sine_term.result(0), "add")
    if x is None or twin is None or not is_same(x, twin) or not sine_term or not total:
        return None
    cosine_term = made_by(other_operand(total, sine_term.result(0)), "multiply")
    if cosine_term is None or not any(is_same(x, each) for each in cosine_term.operands_source()):
        return None
    cos, sin = other_operand(cosine_term, x), other_operand(sine_term, turned)
    if cos.ndim > 4 or sizes(cos) != sizes(sin):
        return None
    declare(x, sizes)
    return Rotation(
        total.result(0), x, cos, sin, list(sizes(x)), [*[1] * (4 - cos.ndim), *sizes(cos)]
    )


def _whole_of_half(half: Value, index: int) -> Value | None:
    """The value of whose last axis this is the first or the second half."""
    op = made_by(half, "slice", "split")
    if op is None:
        return None
    if op.name() in ops.UNPACKING:
        split = made_by(op.operand_source(0), "split", "split_with_num")
        if split is None or op.num_results() != 2 or not op.result(index).is_same(source(half)):
            return None
        whole, axes, starts = split.operand_source(0), integers(split.operands_source()[-1]), None
    else:
        whole, axes = op.operand_source(0), op.attrs()["axes"]
        starts = integers(op.operand_source(1))
    width = half.shape[-1]
    is_half = whole.ndim == half.ndim and whole.shape[-1] == 2 * width > 0
    begins_right = starts in (None, [index * width], [(index - 2) * width])
    return source(whole) if is_half and is_last_axis(axes, whole) and begins_right else None
