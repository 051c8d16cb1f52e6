"""Replacing the ops whose CPU kernels are slow by faster ones with the same result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.replacement import replace_op
from paddle_pp_passes.ir.stencils import stencilled
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import FREE, Operation, Value, dtype_name
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.graph.rewriting import adds_bias, fuse_bias
from paddle_pp_passes.targets.cpu.native import library, usage

# Inserts what stands for each result of an op; nothing if the op is to stay.
_Rewrite = Callable[[Operation], Sequence[Value | None]]
_LAYER_NORM_GRAD = "pd_op.layer_norm_grad"
_CONSTANTS = ("pd_op.full", "pd_op.full_int_array")
_LARGEST_SHARED = 2**14
_PLAIN_READERS = frozenset(
    f"pd_op.{name}" for name in ("matmul", "reshape", "scale", "sum", "unsqueeze")
)


@register_pass
class CPUKernels(Pass):
    """Paddle's CPU kernels broadcast, and sum over leading axes, element by element.

    In a GPT that takes as long as all matrix products. A product with ones does the same sum, and
    `fc` adds a bias row by row.
    """

    name: ClassVar[str] = "pp_cpu_kernels"
    requires = (Fact.GRADIENTS,)
    optionally_requires = (Fact.MODEL,)
    conflicts = (Fact.STAGES,)
    _takes_folded = True

    fuse_linears: bool = True
    """Off where weights are gathered: the fused op needs a matrix and its bias at once."""
    own_kernels: bool = False
    """Whether the kernels of `native` may be used."""

    def run(self, unit: Unit) -> None:
        work = [op for op in ops.ops_of(unit.program) if not ops.is_source(op)]
        linears = [pair for pair in pairwise(work) if self.fuse_linears and _is_linear(*pair)]
        rewrites = dict(_REWRITES)
        nested = (inner for op in work for inner in ops.nested_ops(op))
        frozen_norms = [op for op in nested if _lacks_scale_gradient(op)]
        for op in frozen_norms:
            for weight, gradient in zip(op.operands_source()[1:3], op.results()[1:], strict=True):
                if weight.initialized():
                    gradient.set_type(weight.type())
        if self.own_kernels and usage.obstacle(unit) is None:
            rewrites["pd_op.add_grad"] = partial(_bias_gradient, sums_rows=True)
        for op in work:
            if (rewrite := rewrites.get(op.name())) and _has_cpu_dtype(op):
                if op.name() == _LAYER_NORM_GRAD and _is_by_row(op):
                    # W would hold two more activations for the ops in its place.
                    labels.mark(op, labels.Mark.EARLY)
                replace_op(op, rewrite)
        for product, addition in linears:
            if product.result(0).has_one_use():  # No gradient op needs its shape any more.
                fuse_bias(product, addition, builder.linear)
        if frozen_norms:
            ops.remove_dead_ops(unit.program)
        _share_constants(ops.ops_of(unit.program))


def _lacks_scale_gradient(op: Operation) -> bool:
    """Unless it makes that too, Paddle's kernel leaves the scale out of the input's gradient."""
    is_scaled = op.name() == _LAYER_NORM_GRAD and op.operand_source(1).initialized()
    return is_scaled and not op.result(1).initialized()


def _is_linear(product: Operation, addition: Operation) -> bool:
    is_float_layer = adds_bias(product, addition) and _has_cpu_dtype(addition)
    # Not free: `fc` would refuse that.
    return is_float_layer and product.operand_source(0).shape[-1] != FREE


def _share_constants(all_ops: Sequence[Operation]) -> None:
    """The executor makes each one anew for each micro-batch, at the cost of a small op."""
    first: dict[tuple[object, ...], Value] = {}
    for op in (each for each in all_ops if each.name() in _CONSTANTS):
        value = op.result(0)
        is_only_read = all(user.name() in _PLAIN_READERS for user in value.all_used_ops())
        if is_only_read and math.prod(value.shape) <= _LARGEST_SHARED:
            key = op.name(), repr(op.attrs()["value"]), str(value.type())
            if first.setdefault(key, value) is not value:
                value.replace_all_uses_with(first[key])
                op.erase()


def _has_cpu_dtype(op: Operation) -> bool:
    return {dtype_name(value.dtype) for value in ops.inputs(op)} in ({"float32"}, {"float64"})


def _bias_gradient(op: Operation, *, sums_rows: bool = False) -> list[Value | None]:
    *summands, gradient = op.operands_source()
    wanted = [
        value for value, result in zip(summands, op.results(), strict=True) if result.initialized()
    ]
    if len(wanted) != 1 or FREE in wanted[0].shape or len(gradient.shape) < 2:
        return []
    shape = [1] * (len(gradient.shape) - len(wanted[0].shape)) + wanted[0].shape
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    if sums_rows and wanted[0].shape == gradient.shape[-1:] and usage.are_float32(gradient):
        return [*library.call("pp_sum_rows", gradient)] * 2
    return [_sum_to_shape(gradient, axes, tuple(wanted[0].shape))] * 2 if axes else []


@stencilled
def _sum_to_shape(value: Value, axes: tuple[int, ...], shape: tuple[int, ...]) -> Value:
    is_row = axes == tuple(range(len(value.shape) - 1))
    total = _sum_of_rows(value) if is_row else value.sum(axes)
    return total if tuple(total.shape) == shape else total.reshape(shape)


def _is_by_row(op: Operation) -> bool:
    """Whether a layer norm's grad op has a weight, the last axis alone, and all its results."""
    x, scale, *_ = op.operands_source()
    is_last = op.attrs()["begin_norm_axis"] == len(x.shape) - 1 > 0 and x.shape[-1] != FREE
    return is_last and all(value.initialized() for value in (scale, *op.results()))


def _layer_norm_gradient(op: Operation) -> list[Value | None]:
    x, scale, _, _, variance, gradient = op.operands_source()
    if not _is_by_row(op):
        return []
    return _layer_norm_by_products(x, scale, variance, gradient, op.attrs()["epsilon"])


@stencilled
def _layer_norm_by_products(
    x: Value, scale: Value, variance: Value, gradient: Value, epsilon: float
) -> list[Value | None]:
    width = x.shape[-1]
    normalized = paddle.nn.functional.layer_norm(x, [width], epsilon=epsilon)
    weighted = gradient * normalized
    averaging = (scale / width).reshape([width, 1])
    along_x = normalized * paddle.matmul(weighted, averaging)
    scale_gradient = _sum_of_rows(weighted)
    centred = gradient * scale - along_x - paddle.matmul(gradient, averaging)
    x_gradient = centred * (variance + epsilon).rsqrt().unsqueeze(-1)
    return [x_gradient, scale_gradient, _sum_of_rows(gradient)]


def _sum_of_rows(value: Value) -> Value:
    """Over all axes but the last. The slow kernel gets only the partial sums."""
    rows = value.shape[-2] if value.shape[-2] != FREE else paddle.shape(value)[-2]
    sums = paddle.matmul(paddle.full([1, rows], 1, value.dtype), value)
    return sums.sum(list(range(len(value.shape) - 1)))


_REWRITES: dict[str, _Rewrite] = {
    "pd_op.add_grad": _bias_gradient,
    _LAYER_NORM_GRAD: _layer_norm_gradient,
}
