"""A plan that also measures every float tensor that its forward and backward make."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from paddle_pp_passes.analysis.places import Places
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.split import SubProgram, tensor_inputs
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.values import Operation, Value, dtype_name, is_tensor, users, value_id
from paddle_pp_passes.paddle_internals.private import _C_ops

# A float16 could not hold the square of 256.
_MEASURED_IN = {"float16": "float32"} | {each: each for each in ("bfloat16", "float32", "float64")}
_UNDEFINED = frozenset({"pd_op.empty", "pd_op.empty_like"})


class Gauge(NamedTuple):
    op: Operation
    position: int
    """Of the op in its program."""
    operands: tuple[int, ...]
    """The gauges of its operands, by their number in the program."""
    result: str
    element: int
    """Where in that result of the plan the tensor's sum of squares is."""


class GaugedPlan:
    def __init__(self, plan: RankPlan) -> None:
        self.gauges: dict[str, list[Gauge]] = {}
        """By program."""
        plan = plan.cloned()
        programs, places = dict(plan.programs), Places(plan)
        for name in dict.fromkeys(job.program for job in plan.jobs if _is_gauged(job)):
            self.gauges[name] = _insert_gauges(name, programs[name], places)
            results = self._results(name)
            programs[name] = replace(programs[name], outputs=programs[name].outputs | results)
        jobs = (replace(job, skip_gc=job.skip_gc | self._results(job.program)) for job in plan.jobs)
        self.plan = replace(plan, programs=programs, jobs=tuple(jobs))

    def _results(self, program: str) -> frozenset[str]:
        return frozenset(gauge.result for gauge in self.gauges.get(program, ()))


def _is_gauged(job: Job) -> bool:
    return job.kind.is_compute and job.microbatch is not None


def _insert_gauges(name: str, subprogram: SubProgram, places: Places) -> list[Gauge]:
    gauges: list[Gauge] = []
    squares: dict[str, list[Value]] = defaultdict(list)
    numbers: dict[object, int] = {}
    # Chosen first, since a gauge is a reader too.
    chosen = [(op, _worth_gauging(op, places)) for op in ops.ops_of(subprogram.program)]
    with builder.editing(subprogram.program):
        for position, (op, values) in enumerate(chosen):
            for value in values:
                operands = (numbers.get(value_id(each)) for each in tensor_inputs(op))
                known = tuple(number for number in operands if number is not None)
                dtype = _MEASURED_IN[dtype_name(value.dtype)]
                result = f"{state.result_name(0)}@{name}@{dtype}"
                numbers[value_id(value)] = len(gauges)
                gauges.append(Gauge(op, position, known, result, len(squares[result])))
                with builder.inserting(labels.Label.of(op), after=op):
                    squares[result].append(
                        builder.in_any_dtype(builder.squared_norm, value.astype(dtype))
                    )
        with builder.inserting(labels.Label()):
            for result, parts in squares.items():
                builder.output(_C_ops.concat(parts, 0).astype("float64"), result)
    return gauges


def _worth_gauging(op: Operation, places: Places) -> list[Value]:
    """Results that hold numbers, and that the compute stream can read without a wait."""
    is_given = ops.is_source(op) or op.name() in _UNDEFINED
    if is_given or streams.stream(op) or streams.only_orders(op):
        return []
    return [
        value
        for value in ops.outputs(op)
        if is_tensor(value)
        and dtype_name(value.dtype) in _MEASURED_IN
        and 0 not in value.shape
        and not places.is_on_host(value)
        and users(value)
        and _is_set(value)
    ]


def _is_set(value: Value) -> bool:
    """What an op makes only for its grad op, after its first result, may have no memory."""
    op = value.get_defining_op()
    if op.name() in ops.UNPACKING:
        return _is_set(op.operand_source(0))
    return traits_of(op).is_grad or value.is_same(op.result(0))
