"""With `ignore_index`: weighting the micro-batches so that the loss is the unsplit batch's.

A loss that is one mean is multiplied by its own count, and the step divides by the sum of those.
If it adds up means with different counts, the runtime adds up each count before the step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from paddle_pp_passes.frontend.returned import (
    CountedLabels,
    Objective,
    Returned,
    checked_objective,
    is_any_tensor,
    weighted,
    widened,
)
from paddle_pp_passes.frontend.terms import Dependence, Over, Term, Terms
from paddle_pp_passes.ir import builder, own_gradient
from paddle_pp_passes.ir.step import state, step_count, totals
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import FREE, Value, ValueId, is_float, value_id


def weighted_as_a_whole(unit: Unit, returned: Returned, samples: Value, who: str) -> Objective:
    """`weighted`, within `builder.inserting`."""
    found, labels = checked_objective(returned.output, who), returned.labels
    assert labels is not None
    weighting = _Weighting(unit, labels, samples)
    weighting.drop_stand_ins(unless_for=(found.loss, *found.metrics.values()))
    if found.count is not None:
        return weighted(returned, samples, who)
    loss, count, kind = weighting.sum_and_count(found.loss, is_loss=True)
    metrics = {}
    for name, value in found.metrics.items():
        total, own_count, own_kind = weighting.sum_and_count(value, is_loss=False)
        if own_kind is None:
            total = widened(value) * count
        elif own_kind != kind:
            metrics[totals.count_name(name)] = own_count
        metrics[name] = total
    return Objective(loss, count, metrics)


def means_and_counts(
    unit: Unit, labels: CountedLabels, samples: Value
) -> Callable[[Value], tuple[Value, Value]]:
    """For a prediction: from a scalar output to what is averaged, and its weight in that."""
    weighting = _Weighting(unit, labels, samples)
    weighting.drop_stand_ins(unless_for=())  # They would show in the other outputs.

    def mean_and_count(output: Value) -> tuple[Value, Value]:
        total, count, _ = weighting.sum_and_count(output, is_loss=True)
        return (total / count).astype(output.dtype).reshape(output.shape), count

    return mean_and_count


class _Weighting:
    def __init__(self, unit: Unit, labels: CountedLabels, samples: Value) -> None:
        self._labels, self._samples = labels, samples
        self._counters = unit.get(step_count.TERM_COUNTERS)
        self._buffers = step_count.constant_buffers(unit.program, unit.model.buffer_keys())
        position = unit.model.signature.labels or 0
        rows = unit.model.input_types[position].shape[:1]
        fixed = rows[0] if rows and FREE not in rows else None
        self._terms = Terms(unit.program, state.input_name(position), self._buffers, fixed)
        # The backward of a hook or a PyLayer may need the step's count beforehand.
        self._counts_early = bool(own_gradient.all_in(unit.program))
        self._has_stand_ins = True

    def drop_stand_ins(self, unless_for: Sequence[Any]) -> None:
        """Let the model see its real labels, unless one of these outputs then may be NaN."""
        labels = self._labels
        self._has_stand_ins = any(
            _may_fail_without_labels(term) for each in unless_for for term in self._terms_of(each)
        )
        if not self._has_stand_ins:
            with builder.placed(after=labels.are_stand_ins.get_defining_op()):
                never = paddle.full([], False, "bool")
            labels.are_stand_ins.replace_all_uses_with(never)
            labels.are_stand_ins = never

    def _terms_of(self, output: Any) -> list[Term]:
        return list(self._terms.of(output)) if is_any_tensor(output) and is_float(output) else []

    def sum_and_count(self, output: Any, *, is_loss: bool) -> tuple[Value, Value, object]:
        """What a micro-batch adds to the step's totals, and what kind of count that is.

        That is None for a metric with no count of its own.
        """
        terms = self._terms_of(output)
        kinds = set(map(_kind, terms))
        if not kinds or (Over.NOTHING in kinds and not is_loss):
            return widened(output) * self._samples, self._samples, Over.SAMPLES if is_loss else None
        is_one_mean = len(kinds) == 1 and Over.NOTHING not in kinds
        parts = {value_id(term.value): self._finite(term) for term in terms}
        if is_one_mean:
            count, kind = self._count(terms, early=self._counts_early and is_loss), kinds.pop()
            kind = value_id(count) if kind is Over.SAMPLES else kind
        else:
            count, kind = self._samples, value_id(self._samples)
            for term in (term for term in terms if term.over is not Over.SAMPLES):
                key = value_id(term.value)
                parts[key] = self._finite(term) * self._share(term).astype(term.value.dtype)
        return widened(self._rebuilt(output, parts)) * count, count, kind

    def _rebuilt(self, value: Value, parts: dict[ValueId, Value]) -> Value:
        """`value`, made from `parts` in place of its terms."""
        if (operands := self._terms.linear_operands(value)) is None:
            return parts[value_id(value)]
        new = {value_id(each): self._rebuilt(each, parts) for each in operands}
        if all(new[value_id(each)].is_same(each) for each in operands):
            return value
        op = value.get_defining_op()
        return builder.clone(op, lambda old: new.get(value_id(old), old)).result(0)

    def _finite(self, term: Term) -> Value:
        """The term, but 0 where it is a mean over nothing."""
        value, op = term.value, term.value.get_defining_op()
        if term.over is Over.SELECTED and term.basis is not None:
            count = _elements(term.basis).clip(min=1).astype(value.dtype)
            value = (term.basis.sum() / count).reshape(value.shape)
        elif term.over is Over.COUNT and op.name() == "pd_op.divide":
            total, divisor = op.operands_source()
            value = total / (divisor + paddle.equal(divisor, 0).astype(divisor.dtype))
        return self._unless_stand_ins(value, term.value)

    def _unless_stand_ins(self, value: Value, origin: Value) -> Value:
        if not self._has_stand_ins or Dependence.LABELS not in self._terms.source(origin):
            return value
        return value * (~self._labels.are_stand_ins).astype(value.dtype)

    def _count(self, terms: Sequence[Term], *, early: bool) -> Value:
        """Of terms that share it. An `early` count is one that the batch alone decides."""
        _, over, basis = terms[0]
        is_too_late = early and basis is not None and Dependence.MODEL in self._terms.source(basis)
        if over is Over.SAMPLES:
            # Sequences may be longer in one micro-batch than in another.
            if is_too_late or len(terms) > 1 or basis is None or FREE not in basis.shape:
                return self._samples
            count = _elements(basis)
        elif basis is None or is_too_late:
            count = widened(self._labels.valid)
        else:
            count = _elements(basis) if over is Over.SELECTED else widened(basis)
            count = self._unless_stand_ins(count, basis)
        count = count * (self._samples > 0).astype("float64")
        count.stop_gradient = True
        return count

    def _share(self, term: Term) -> Value:
        """What makes the mean over the samples of a micro-batch's term that of the whole batch."""
        factor = self._sum_over_step("samples", self._samples) / self._samples.clip(min=1)
        if term.over is Over.NOTHING:
            return factor
        count = self._count([term], early=True)
        return factor * count / self._sum_over_step(str(len(self._counters)), count)

    def _sum_over_step(self, name: str, count: Value) -> Value:
        name = f"{step_count.FEED}_{name}"
        if name not in self._counters:
            self._counters[name] = step_count.counter(count, self._buffers)
        return builder.feed(name, state.SCALAR)


def _kind(term: Term) -> object:
    """Terms of one kind have the same count."""
    if term.basis is None or term.over is Over.SAMPLES:
        return term.over
    return term.over, value_id(term.basis)


def _may_fail_without_labels(term: Term) -> bool:
    is_in_branch = term.over is Over.COUNT and term.value.get_defining_op().name() != "pd_op.divide"
    return is_in_branch or term.over in (Over.LABELS, Over.SELECTED)


def _elements(value: Value) -> Value:
    """Counted on the device, where the count is needed."""
    return paddle.ones_like(value, "float64").sum()
