"""Replacing the forward patterns that a pass has found, for the targets' fusion passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from paddle_pp_passes.analysis.patterns.attention import Heads
from paddle_pp_passes.analysis.patterns.matching import made_by, ops_between, stops_a_gradient
from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcome, FusionOutcomes
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.replacement import Replacement, replace_ops
from paddle_pp_passes.ir.values import FREE, Operation, Program, Value, dtype_name


class Fuser:
    """Collects the patterns of a program that is not differentiated yet, then replaces them."""

    def __init__(self) -> None:
        self.outcomes = FusionOutcomes()
        self._replacements: list[Replacement] = []

    def refuse(self, fusion: str, anchor: Operation, obstacle: str) -> None:
        self.outcomes.append(FusionOutcome(fusion, labels.layer(anchor), obstacle))

    def fuse(
        self,
        fusion: str,
        anchor: Operation,
        old: Value,
        operands: Sequence[Value | None],
        insert: Callable[[], Value],
        obstacle: str | None = None,
        *,
        rounding: Sequence[Operation] | None = None,
    ) -> bool:
        """Have `insert` compute `old` from `operands`, if nothing stands in the way.

        `rounding` has the replaced ops that the kernel computes in its operands' dtype, if it
        computes the others in float32 anyway. Only their precision guards then count.
        """
        replaced = ops_between([each for each in operands if each is not None], old)
        if not obstacle and not old.stop_gradient and any(map(stops_a_gradient, replaced)):
            obstacle = "the model stops a gradient within it"
        self.outcomes.append(FusionOutcome(fusion, labels.layer(anchor), obstacle or None))
        if not obstacle:
            guarded = any(map(labels.keeps_precision, replaced if rounding is None else rounding))
            self._replacements.append(
                Replacement(
                    anchor,
                    lambda: [in_dtype_of(insert(), old)],
                    [old],
                    before=old.get_defining_op(),
                    keeps_precision=guarded,
                )
            )
        return not obstacle

    def apply(self, program: Program) -> None:
        """Within `builder.editing`."""
        if self._replacements:
            position = {op.id(): index for index, op in enumerate(ops.ops_of(program))}
            self._replacements.sort(key=lambda r: position[r.results[0].get_defining_op().id()])
            replace_ops(*self._replacements)
            ops.remove_dead_ops(program)


def adds_bias(product: Operation, addition: Operation) -> bool:
    """Whether the two are the forward of one linear layer."""
    if product.name() != "pd_op.matmul" or addition.name() != "pd_op.add":
        return False
    (x, weight), (summand, bias) = product.operands_source(), addition.operands_source()
    return bool(
        summand.is_same(product.result(0))
        and x.ndim >= weight.ndim == 2
        and FREE not in weight.shape
        and (bias.shape, bias.dtype) == (weight.shape[1:], summand.dtype)
        and not any(product.attrs()[name] for name in ("transpose_x", "transpose_y"))
        and labels.layer(product) == labels.layer(addition)
        and labels.role(addition) is labels.Role.FORWARD
    )


def fuse_bias(product: Operation, addition: Operation, linear: Callable[..., Value]) -> None:
    """`linear` takes the input, the weight and the bias."""
    operands = *product.operands_source(), addition.operand_source(1)
    results = addition.result(0), product.result(0)  # The bias's grad op reads the latter's shape.
    replace_ops(Replacement(product, lambda: [linear(*operands)] * 2, results, addition))
    addition.erase()
    product.erase()


def in_dtype_of(value: Value, like: Value) -> Value:
    return value if value.dtype == like.dtype else value.astype(dtype_name(like.dtype))


def transposed(value: Value, order: Sequence[int]) -> Value:
    """With no op where that undoes a transpose."""
    earlier = made_by(value, "transpose")
    if earlier and earlier.result(0).is_same(value) and not stops_a_gradient(earlier):
        first = earlier.attrs()["perm"]
        value, order = earlier.operand_source(0), [first[axis] % len(order) for axis in order]
    return value if list(order) == sorted(order) else value.transpose(list(order))


def in_kernel_layout(heads: Heads, like: Value) -> Value:
    """As [batch, sequence, heads, head size], in the dtype of `like`."""
    value = heads.value
    if heads.unscaled is not None:
        reshape = builder.clone(value.get_defining_op())
        reshape.operand(0).set_source(heads.unscaled)
        value = reshape.result(0)
    value = transposed(in_dtype_of(value, like), heads.axes)
    return value if len(heads.axes) == 4 else value.unsqueeze(2)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
