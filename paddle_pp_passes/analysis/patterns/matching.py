"""Steps along def-use edges that every pattern takes."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.sizes import Sizes
from paddle_pp_passes.ir.split import producers, readers, tensor_inputs
from paddle_pp_passes.ir.values import ITEM_BYTES, Operation, Value, dtype_name, is_float, value_id


def source(value: Value) -> Value:
    """`value`, before any casts that lost nothing."""
    while (op := value.get_defining_op()) is not None and is_copy(op):
        earlier = op.operand_source(0)
        before, after = dtype_name(earlier.dtype), dtype_name(value.dtype)
        if before != after and ITEM_BYTES[before] >= ITEM_BYTES[after]:
            break
        value = earlier
    return value


def is_copy(op: Operation) -> bool:
    """A cast between floats, or the copy that capture gives each operand of an einsum."""
    if op.name() == "pd_op.assign":
        return [reader.name() for reader in readers(op.result(0))] == ["pd_op.einsum"]
    return op.name() == "pd_op.cast" and is_float(op.operand_source(0)) and is_float(op.result(0))


def made_by(value: Value, *names: str) -> Operation | None:
    """The op that made `source(value)`, if it has one of these short names."""
    op = source(value).get_defining_op()
    return op if op is not None and ops.short_name(op) in names else None


def is_same(first: Value, second: Value) -> bool:
    return source(first).is_same(source(second))


def content_readers(value: Value) -> list[Operation]:
    """The ops that read more of `value` than its shape."""
    return [op for op in readers(value) if not _reads_only_shapes(op)]


def _reads_only_shapes(op: Operation) -> bool:
    return ops.short_name(op) in ("shape", "shape64", "full_like")


def only_reader(value: Value, *names: str) -> Operation | None:
    """The one op that reads `value`, through any float casts, if it has one of these names."""
    found = content_readers(value)
    if len(found) != 1:
        return None
    if is_copy(found[0]):
        return only_reader(found[0].result(0), *names)
    return found[0] if ops.short_name(found[0]) in names else None


def ops_between(operands: Sequence[Value], result: Value) -> list[Operation]:
    """The ops of a pattern: those whose floats flow into `result`, back to its `operands`."""
    ends = set(map(value_id, operands))

    def is_inner(value: Value) -> bool:
        if value_id(value) in ends or not (is_float(value) or value.is_combine()):
            return False
        return not (ops.is_source(op := value.get_defining_op()) or _reads_only_shapes(op))

    return [op for op in producers([result], is_inner).values() if op.name() not in ops.UNPACKING]


def stops_a_gradient(op: Operation) -> bool:
    """As under `no_grad`, or where the model has set a result's `stop_gradient`."""
    used = (value for value in ops.tensor_results(op) if is_float(value) and not value.use_empty())
    is_stopped = any(value.stop_gradient for value in used)
    return is_stopped and not all(value.stop_gradient for value in tensor_inputs(op))


def other_operand(op: Operation, value: Value) -> Value:
    """Of a binary op that reads `value`, perhaps through casts."""
    first, second = op.operands_source()
    return second if before_casts(first).is_same(before_casts(value)) else first


def before_casts(value: Value) -> Value:
    while (op := value.get_defining_op()) is not None and is_copy(op):
        value = op.operand_source(0)
    return value


def integers(value: Value) -> list[int | None]:
    """The entries of an operand that lists sizes or axes; None for those known only at run time."""
    op = value.get_defining_op()
    name = "" if op is None else ops.short_name(op)
    if name == "full_int_array":
        return list(op.attrs()["value"])
    if name == "full" and value.shape in ([], [1]):
        return [int(op.attrs()["value"])]
    if name in ("combine", "stack"):
        return [entry for part in op.operands_source() for entry in integers(part)]
    return [None] * (value.shape[0] if value.is_dense_tensor_type() and value.shape else 1)


def is_last_axis(axes: list[int | None], value: Value) -> bool:
    return axes in ([-1], [value.ndim - 1])


def declare(value: Value, sizes: Sizes) -> None:
    """Put into `value`'s type the fixed sizes that tracing took for free."""
    if (shape := sizes.declared(value)) != tuple(value.shape):
        builder.reshape_type(value, shape)
        if (op := value.get_defining_op()).name() in ("pd_op.transpose", "pd_op.cast"):
            declare(op.operand_source(0), sizes)  # A rewrite may take that in its place.
