"""Where a mask or a gate is zero whatever the weights are, and which experts a router chose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import NamedTuple

import paddle

from paddle_pp_passes.analysis.patterns.constants import Constants, Counting
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits.axes import named_axes, operand_slots
from paddle_pp_passes.ir.values import FREE, Operation, Value, is_float, is_tensor
from paddle_pp_passes.passes.experts import roles
from paddle_pp_passes.passes.experts.batch import RowBatch, expert_slice, in_front
from paddle_pp_passes.passes.experts.copies import (
    VIEWS,
    Copies,
    NotRouted,
    before,
    first_operand,
    name_of,
)
from paddle_pp_passes.passes.experts.roles import AxisRole

_KEEP_ZEROS = (
    *("cast", "abs", "relu", "silu", "swish", "gelu", "tanh", "square", "leaky_relu", "swiglu"),
    *("transpose", "slice", "strided_slice", "split", "split_with_num", "expand", *VIEWS),
)
_PRODUCTS = ("multiply", "logical_and", "bitwise_and")
_SUMS = ("add", "logical_or", "bitwise_or")
_COPIES = ("assign", "share_data_", "cast")


def is_zero(value: Value) -> bool:
    """Then so are the gradients of all that it is made of."""
    name, op = name_of(value), value.get_defining_op()
    affine = Constants().affine(op) if name == "scale" else None
    if affine:
        return not affine[2] and (not affine[1] or is_zero(affine[0]))
    if name in (*_PRODUCTS, "matmul"):
        return any(map(is_zero, op.operands_source()))
    if name in (*_SUMS, "concat"):
        return all(map(is_zero, operand_slots(op)[: -1 if name == "concat" else None]))
    return is_zero(first_operand(value)) if name in _KEEP_ZEROS else Constants().number(value) == 0


class ChosenExperts(NamedTuple):
    """The experts for which a value may be other than zero."""

    experts: Value
    """Integers: the value's axes but that of the experts, and then an axis of slots."""
    is_in_range: bool
    is_distinct: bool = True
    """Whether no two slots of a position have the same expert."""
    apart: int | None = None
    """An axis along which no expert comes twice, if there is one slot."""
    is_exact: bool = True
    """Whether the value is sure to be above zero there."""


class Chooser:
    """Inserts the ops that list the choices. `axis` counts the experts, unless `copies` do."""

    def __init__(self, copies: Copies, batch: RowBatch) -> None:
        self._copies, self._batch = copies, batch

    def choice(self, value: Value, axis: int | None) -> ChosenExperts | None:
        if not is_tensor(value) or (op := value.get_defining_op()) is None:
            return None
        if axis is None and not self._copies.varies(value):
            return None
        name = name_of(value)
        rules: dict[tuple[str, ...], Callable[[Operation, int | None], ChosenExperts | None]] = {
            ("one_hot", "put_along_axis", "equal"): self._start,
            (*_PRODUCTS, *_SUMS, "divide", "scale", "where", "masked_fill"): self._elementwise,
            ("greater_than", "not_equal"): self._elementwise,
            (*_COPIES, "transpose", *VIEWS): self._rearranged,
            ("sum", "any", "max", "amax"): self._reduced,
            ("slice", "gather_nd", "gather", "index_select"): self._sliced,
            ("softmax",): self._softmax,
        }
        return next((rule(op, axis) for names, rule in rules.items() if name in names), None)

    def _start(self, op: Operation, axis: int | None, fill: float = 0) -> ChosenExperts | None:
        name, result = ops.short_name(op), op.result(0)
        if name == "one_hot" and axis == result.ndim - 1:
            return self._of_indices(op.operand_source(0), is_checked=True)
        if name == "put_along_axis":
            base, indices, put = op.operands_source()
            indices = _unexpanded(indices)
            fits = named_axes(op, "axis", result.ndim) == [axis] and op.attrs()["reduce"] != "mul"
            if axis is None or not fits or Constants().number(base) != fill:
                return None
            if _others(indices.shape, axis) != _others(result.shape, axis):
                return None
            found = _into_slots(self._of_indices(indices), [axis])
            wrapped = found.experts if found.is_in_range else found.experts % self._copies.count
            is_positive = (Constants().number(put) or 0) >= 1
            return found._replace(experts=wrapped, is_in_range=True, is_exact=is_positive)
        for indices, other in permutations(op.operands_source()) if name == "equal" else ():
            if self._copies.varies(indices) or indices.shape != _with_one(result.shape, axis):
                continue
            if axis is None and self._copies.is_index(before(other, "cast")):
                return self._of_indices(indices)
            if axis is not None and Constants().contents(other) == Counting(axis - result.ndim):
                return _into_slots(self._of_indices(indices), [axis])
        return None

    def _of_indices(self, indices: Value, *, is_checked: bool = False) -> ChosenExperts:
        made = before(indices, *_COPIES)
        op, name, apart = made.get_defining_op(), name_of(made), None
        is_top = name == "topk" and made.is_same(op.result(1))
        if is_top:
            apart = op.attrs()["axis"] % made.ndim
            is_checked |= op.operand_source(0).shape[apart] == self._copies.count
        experts = self._batch.outside(indices).astype("int64").unsqueeze(-1)
        return ChosenExperts(experts, is_checked, apart=apart, is_exact=not is_float(indices))

    def _elementwise(self, op: Operation, axis: int | None) -> ChosenExperts | None:
        name, result, operands = ops.short_name(op), op.result(0), op.operands_source()

        def of(value: Value) -> ChosenExperts | None:
            return self.choice(value, axis) if value.shape == result.shape else None

        if name in _SUMS:
            first, second = map(of, operands)
            if first is None or second is None:
                return None
            both = paddle.concat([first.experts, second.experts], -1)
            return ChosenExperts(
                both, first.is_in_range and second.is_in_range, False, is_exact=False
            )
        if name in ("greater_than", "not_equal"):
            return of(operands[0]) if is_zero(operands[1]) else None
        sources: Sequence[Value | None]
        if name == "scale":
            sources = operands[:1] if op.attrs()["bias"] == 0 else []
        elif name == "where":
            sources = operands[:2] if is_zero(operands[2]) else []
        elif name == "masked_fill":
            sources = [operands[0], _negated(operands[1])] if is_zero(operands[2]) else []
        else:
            sources = operands[:1] if name == "divide" else operands
        found = next(filter(None, (of(each) for each in sources if each is not None)), None)
        return found and found._replace(is_exact=False)

    def _softmax(self, op: Operation, axis: int | None) -> ChosenExperts | None:
        """Of scores that are minus infinity for the experts that were not chosen."""
        scores = before(op.operand_source(0), "cast")
        name, made, found = name_of(scores), scores.get_defining_op(), None
        if named_axes(op, "axis", scores.ndim) != [axis]:
            return None
        if name == "put_along_axis":
            found = self._start(made, axis, -float("inf"))
        elif name in ("where", "masked_fill"):
            mask = made.operand_source(0) if name == "where" else _negated(made.operand_source(1))
            if Constants().number(made.operand_source(2)) == -float("inf") and mask is not None:
                found = self.choice(mask, axis) if mask.shape == scores.shape else None
        return found and found._replace(is_exact=False)

    def _rearranged(self, op: Operation, axis: int | None) -> ChosenExperts | None:
        given, result = op.operand_source(0), op.result(0)
        if given.shape == result.shape and ops.short_name(op) != "transpose":
            return self.choice(given, axis)
        if ops.short_name(op) == "transpose":
            order = named_axes(op, "perm", result.ndim) or []
            earlier = None if axis is None else order.pop(axis)
            if (found := self.choice(given, earlier)) is None:
                return None
            order = [sorted(order).index(each) for each in order]
            apart = None if found.apart is None else order.index(found.apart)
            return found._replace(
                experts=found.experts.transpose([*order, len(order)]), apart=apart
            )
        own = tuple(AxisRole.EXPERT if at == axis else AxisRole.TOKEN for at in range(result.ndim))
        try:
            earlier_roles = roles.before_view(op, own)
        except NotRouted:
            return None
        found = self.choice(given, None if axis is None else earlier_roles.index(AxisRole.EXPERT))
        return found and _reshaped(found, _others(result.shape, axis))

    def _reduced(self, op: Operation, axis: int | None) -> ChosenExperts | None:
        given, result = op.operand_source(0), op.result(0)
        where = 1 if ops.short_name(op) in ("sum", "max") else "axis"
        reduced = named_axes(op, where, given.ndim)
        if not reduced or any(given.shape[each] == FREE for each in reduced):
            return None
        kept = [at for at in range(given.ndim) if at not in reduced or result.ndim == given.ndim]
        earlier = None if axis is None else kept[axis]
        if (found := self.choice(given, earlier)) is None:
            return None
        others = _others(list(range(given.ndim)), earlier)
        found = _into_slots(found, list(map(others.index, reduced)))
        return _reshaped(found, _others(result.shape, axis))

    def _sliced(self, op: Operation, axis: int | None) -> ChosenExperts | None:
        given = op.operand_source(0)
        if axis is not None or self._copies.varies(given):
            keeps_all = ops.short_name(op) == "slice" and roles.numel(given.shape) != FREE
            is_view = keeps_all and roles.numel(given.shape) == roles.numel(op.result(0).shape)
            return self._rearranged(op, axis) if is_view else None
        earlier = expert_slice(op, self._copies)
        if earlier is None or given.shape[earlier] != self._copies.count:
            return None
        found = self.choice(given, earlier)
        return found and _reshaped(found, op.result(0).shape)


def _unexpanded(indices: Value) -> Value:
    """`put_along_axis` expands them, and with a free size forgets the fixed ones too."""
    given = before(indices, "expand")
    pairs = zip(given.shape, indices.shape, strict=False)
    is_same = given.ndim == indices.ndim and all(a == b or (a > 1 and b == FREE) for a, b in pairs)
    return given if is_same else indices


def _into_slots(choice: ChosenExperts, axes: list[int]) -> ChosenExperts:
    shape = choice.experts.shape
    kept = [axis for axis in range(len(shape) - 1) if axis not in axes]
    merged = [axis for axis in axes if shape[axis] != 1]
    is_distinct = choice.is_distinct and merged in ([], [choice.apart] * (shape[-1] == 1))
    experts = in_front(choice.experts, [*kept, *axes]).flatten(len(kept))
    return choice._replace(experts=experts, is_distinct=is_distinct, apart=None)


def _reshaped(choice: ChosenExperts, shape: list[int]) -> ChosenExperts | None:
    *old, slots = choice.experts.shape
    if old == list(shape):
        return choice
    if [n for n in old if n != 1] == [n for n in shape if n != 1]:
        gone, new = ([at for at, n in enumerate(each) if n == 1] for each in (old, shape))
        experts = choice.experts.squeeze(gone) if gone else choice.experts
        return choice._replace(experts=experts.unsqueeze(new) if new else experts, apart=None)
    if list(shape).count(FREE) > 1:
        return None
    return choice._replace(experts=choice.experts.reshape([*shape, slots]), apart=None)


def _negated(mask: Value) -> Value | None:
    mask, op = before(mask, "cast"), before(mask, "cast").get_defining_op()
    is_negation = name_of(mask) in ("logical_not", "bitwise_not")
    is_test = name_of(mask) == "equal" and is_zero(op.operand_source(1))
    return first_operand(mask) if is_negation or is_test else None


def _others(shape: list[int], axis: int | None) -> list[int]:
    return [size for at, size in enumerate(shape) if at != axis]


def _with_one(shape: list[int], axis: int | None) -> list[int]:
    return [1 if at == axis else size for at, size in enumerate(shape)]
