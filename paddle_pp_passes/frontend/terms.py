"""Reading a traced loss as a sum of terms, and what each of those is a mean over."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from enum import Enum, Flag, auto
from typing import NamedTuple

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.traits.work import is_product
from paddle_pp_passes.ir.values import FREE, Operation, Program, Value, ValueId, is_float, value_id

_READS_SHAPE = frozenset({"shape", "shape64", "numel", "full_like"})
_SELECTS = frozenset({"masked_select", "nonzero"})
_MOVES = frozenset({"cast", "assign", "reshape", "squeeze", "unsqueeze", "flatten", "share_data_"})
_ADDS = frozenset({"add", "subtract", "add_n", "combine", "stack", "concat"})
_MEANS = frozenset({"mean", "mean_all"})
_LOSSES = frozenset({"cross_entropy_with_softmax", "nll_loss"})
_LARGEST_EPSILON = 1e-3


class Dependence(Flag):
    """What a value depends on."""

    NOTHING = 0
    SIZES = auto()
    BATCH = auto()
    LABELS = auto()
    SELECTION = auto()
    """A number of elements that the labels decide."""
    MODEL = auto()
    """Anything that is not known before the step, such as a parameter."""


class Over(Enum):
    """What a term is a mean over."""

    SAMPLES = auto()
    COUNT = auto()
    """It is divided by `Term.basis`, or by 1 where that is 0."""
    SELECTED = auto()
    """The elements of `Term.basis`, which the labels have picked."""
    NOTHING = auto()
    """It is a sum over the batch."""
    LABELS = auto()
    """Its form is not known, so the user's word holds: the labels that are not ignored."""


class Term(NamedTuple):
    value: Value
    over: Over
    basis: Value | None = None


class Terms:
    """Make it before the program is changed."""

    def __init__(
        self, program: Program, labels: str, buffers: Collection[str], fixed_samples: int | None
    ) -> None:
        """`labels` names a feed, and `buffers` the states that no step changes."""
        self._fixed_samples = fixed_samples
        self._sources: dict[ValueId, Dependence] = {}
        for op in ops.ops_of(program):
            found = self._source_of(op, labels, buffers)
            for value in ops.outputs(op) + ops.mutated(op):
                self._sources[value_id(value)] = found

    def source(self, value: Value) -> Dependence:
        return self._sources.get(value_id(value), Dependence.MODEL | Dependence.BATCH)

    def of(self, value: Value) -> Iterator[Term]:
        """But for those that are the same in all micro-batches, such as a penalty on weights."""
        if (parts := self.linear_operands(value)) is None:
            yield self._term(value)
        for part in parts or ():
            yield from self.of(part)

    def linear_operands(self, value: Value) -> list[Value] | None:
        """The varying scalars that `value` is a linear function of; None if it is a term."""
        if not self._varies(value):
            return []
        op = value.get_defining_op()
        name, operands = ops.short_name(op), ops.inputs(op)
        varying = [each for each in operands if self._varies(each)]
        if name in ("sum", *_MEANS):
            is_linear = _is_list_of_scalars(operands[0])
        elif name in ("scale", "divide"):
            is_first = len(varying) == 1 and varying[0].is_same(operands[0])
            is_linear = is_first and not self._divides_by_fixed_size(op)
        else:
            is_linear = name in _MOVES | _ADDS or (name == "multiply" and len(varying) == 1)
        return varying if is_linear and all(map(_holds_floats, varying)) else None

    def _varies(self, value: Value) -> bool:
        return bool(self.source(value) & (Dependence.BATCH | Dependence.SIZES))

    def _source_of(self, op: Operation, labels: str, buffers: Collection[str]) -> Dependence:
        if feed := ops.feed_name(op):
            return Dependence.BATCH | Dependence.LABELS if feed == labels else Dependence.BATCH
        if state := ops.state_name(op):
            return Dependence.NOTHING if state in buffers else Dependence.MODEL
        name, found = (
            ops.short_name(op),
            Dependence.MODEL if ops.is_random(op) else Dependence.NOTHING,
        )
        for value in ops.inputs(op):
            found |= self.source(value)
        if name in _SELECTS and Dependence.LABELS in found:
            return found | Dependence.SELECTION
        if name in _READS_SHAPE and Dependence.BATCH in found and Dependence.SELECTION not in found:
            return found & Dependence.MODEL | Dependence.SIZES
        return found

    def _term(self, value: Value) -> Term:
        op = value.get_defining_op()
        name, unknown = ops.short_name(op), Term(value, Over.LABELS)
        if name in ("sum", *_MEANS):
            x = op.operand_source(0)
            if self._has_a_batch_statistic(x):
                return unknown
            if name == "sum":
                return Term(value, Over.NOTHING)
            is_selected = Dependence.SELECTION in self.source(x) and FREE in x.shape
            return Term(value, Over.SELECTED if is_selected else Over.SAMPLES, x)
        if name in ("scale", "divide") and self._divides_by_fixed_size(op):
            return Term(value, Over.SAMPLES)
        if name == "divide" and Dependence.BATCH not in self.source(op.operand_source(1)):
            return Term(value, Over.SAMPLES)
        count = self._count_that_divides(op)
        return unknown if count is None else Term(value, Over.COUNT, count)

    def _count_that_divides(self, op: Operation) -> Value | None:
        """Also within `if count > 0`, or `where`."""
        if op.name() == ops.IF or op.name() == "pd_op.where":
            ends = [b.back().operands_source() for b in op.blocks()] if op.num_regions() else []
            choices = [value for end in ends for value in end] or op.operands_source()[1:]
            made = (_before_moves(each).get_defining_op() for each in filter(is_float, choices))
            counts = [c for each in made if (c := self._count_that_divides(each)) is not None]
            is_outside = len(counts) == 1 and value_id(counts[0]) in self._sources
            return counts[0] if is_outside else None
        if op.name() != "pd_op.divide":
            return None
        count = _without_floor(op.operand_source(1))
        if Dependence.MODEL in self.source(count) and not count.stop_gradient:
            return None  # The gradient would have a term for it.
        name = ops.short_name(count.get_defining_op())
        return count if name in ("sum", "numel", "slice") else None

    def _divides_by_fixed_size(self, op: Operation) -> bool:
        """A sum over `labels.size` and the like, which tracing has made a plain number."""
        number = _number(op.operand_source(1))
        summed = _before_moves(op.operand_source(0)).get_defining_op()
        if not (self._fixed_samples and number) or summed.name() != "pd_op.sum":
            return False
        share = (1 / number if op.name() == "pd_op.scale" else number) / self._fixed_samples
        return share >= 0.99 and abs(share - round(share)) < 1e-5 * share

    def _has_a_batch_statistic(self, value: Value) -> bool:
        """As in `(losses * mask / mask.sum()).sum()`."""
        waiting, seen = [value], set[ValueId]()
        while waiting:
            value = waiting.pop()
            if value_id(value) in seen or not (is_float(value) and self._varies(value)):
                continue
            if not value.ndim:
                return True
            seen.add(value_id(value))
            op = value.get_defining_op()
            if not is_product(op) and ops.short_name(op) not in _LOSSES:
                waiting += tensor_inputs(op)
        return False


def _holds_floats(value: Value) -> bool:
    return is_float(value) or ops.is_packed(value)


def _is_list_of_scalars(value: Value) -> bool:
    value = _before_moves(value)
    op = value.get_defining_op()
    is_list = ops.short_name(op) in ("stack", "concat") and ops.is_packed(op.operand_source(0))
    parts = ops.inputs(op.operand_source(0).get_defining_op()) if is_list else [value]
    return all(not _before_moves(part).ndim for part in parts)


def _before_moves(value: Value) -> Value:
    while ops.short_name(op := value.get_defining_op()) in _MOVES:
        value = op.operand_source(0)
    return value


def _number(value: Value) -> float | None:
    op = _before_moves(value).get_defining_op()
    return float(op.attrs()["value"]) if op.name() == "pd_op.full" else None


def _without_floor(divisor: Value) -> Value:
    """The count in `count + (count == 0)`, `count + 1e-8`, `count.clip(min=1)` and the like."""
    divisor = _before_moves(divisor)
    op = divisor.get_defining_op()
    name = ops.short_name(op)
    if name == "clip" or (name == "scale" and abs(op.attrs()["bias"]) <= _LARGEST_EPSILON):
        return _without_floor(op.operand_source(0))
    operands = op.operands_source() if name in ("add", "maximum") else []
    for count, floor in zip(operands, reversed(operands), strict=True):
        number, made = _number(floor), ops.short_name(_before_moves(floor).get_defining_op())
        if name == "maximum":
            is_floor = number is not None or made == "full_like"
        else:
            is_floor = made == "equal" or (number is not None and number <= _LARGEST_EPSILON)
        if is_floor:
            return _without_floor(count)
    return divisor
