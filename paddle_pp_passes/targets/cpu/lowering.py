"""Swapping a plan's communication ops for Python ops, which the CPU runtime serves over gloo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import builder, labels, ops, views
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import SubProgram, tensor_inputs
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value, ValueId, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.targets.cpu import python_ops


@register_pass
class LowerToCPU(Pass):
    """Jobs, their order and their skip-GC sets stay those of the GPU plan.

    A collective on a stream of its own runs in the background, and the first op that touches its
    buffer, in this job or a later one, waits for it.
    """

    name: ClassVar[str] = "pp_lower_to_cpu"
    requires = (Fact.JOBS, Fact.SKIP_GC)
    provides = (Fact.CPU_PLANS,)
    conflicts = ()

    pipeline_ranks: tuple[int, ...] | None = None
    """The ranks that this process will run; by default all."""

    def run(self, unit: Unit) -> None:
        for rank in unit.plans if self.pipeline_ranks is None else self.pipeline_ranks:
            unit.cpu_plans[rank] = _lower_plan(unit, unit.plans[rank])


def _lower_plan(unit: Unit, plan: RankPlan) -> RankPlan:
    last_runs = {job.program: index for index, job in enumerate(plan.jobs)}
    first_runs = {job.program: index for index, job in reversed(list(enumerate(plan.jobs)))}
    started_at: dict[str, int] = {}
    for name, subprogram in plan.programs.items():
        for buffer in _written_in_background(subprogram, unit.buffer_of):
            started_at[buffer] = min(first_runs[name], started_at.get(buffer, first_runs[name]))
    programs = {}
    for name, subprogram in plan.programs.items():
        busy = {buffer for buffer, index in started_at.items() if index < last_runs[name]}
        programs[name] = _lower_subprogram(subprogram, busy, unit.buffer_of)
    return replace(plan, programs=programs)


def _is_background(op: Operation) -> bool:
    return op.name() in collectives.COLLECTIVES and streams.stream(op) is not None


def _is_lowered(op: Operation) -> bool:
    is_ordering = streams.only_orders(op) or streams.affects_order(op)  # Any region is, too.
    return is_ordering or op.name() in collectives.COMMUNICATION


def _keeps_gather(op: Operation) -> bool:
    """True where an UNSHARD binds a state to a gather's result; only its readers need to wait."""
    return op.name() in (views.BIND, views.SAME_VARIABLE) and labels.job(op) is Kind.UNSHARD


def _buffer_names(subprogram: SubProgram, buffer_of: Callable[[str], str]) -> dict[ValueId, str]:
    """The scope's buffer that each named value, or in-place result of one, lives in."""
    names = {value_id(value): buffer_of(name) for name, value in subprogram.named_values().items()}
    roots = ops.alias_roots(ops.ops_of(subprogram.program))
    rooted = {key: names[value_id(root)] for key, root in roots.items() if value_id(root) in names}
    return rooted | names


def _written_in_background(subprogram: SubProgram, buffer_of: Callable[[str], str]) -> set[str]:
    started = (
        op for op in ops.ops_of(subprogram.program) if _is_background(op) or _keeps_gather(op)
    )
    results = [value_id(value) for op in started for value in op.results()]
    names = _buffer_names(subprogram, buffer_of) if results else {}
    return {names[result] for result in results if result in names}


def _lower_subprogram(
    subprogram: SubProgram, busy: set[str], buffer_of: Callable[[str], str]
) -> SubProgram:
    if not busy and not any(map(_is_lowered, ops.ops_of(subprogram.program))):
        return subprogram
    program = streams.without_ordering(subprogram.program)
    all_ops = ops.ops_of(program)
    names = _buffer_names(replace(subprogram, program=program), buffer_of)
    pending: set[str | ValueId] = set(busy - subprogram.shape_inputs)
    with builder.editing(program):
        for op in (each for each in all_ops if not _keeps_gather(each)):
            for value in tensor_inputs(op) if pending and not ops.output_name(op) else ():
                if (buffer := names.get(value_id(value), value_id(value))) in pending:
                    pending.remove(buffer)
                    with builder.inserting(Label.of(op), before=op):
                        python_ops.call("wait", (), value)
            if _is_background(op):
                name = names.get(value_id(op.result(0)))
                result = value_id(_swap(op, in_background=True))
                pending.add(names.setdefault(result, name) if name else result)
                continue
            for inner in list(ops.nested_ops(op)):
                if inner.name() in collectives.COMMUNICATION:
                    _swap(inner, in_background=False)
    # Only now: a new value could get the id of an erased one, which the tables above still hold.
    for replaced in [inner for op in all_ops for inner in ops.nested_ops(op)]:
        if replaced.name() in collectives.COMMUNICATION:
            replaced.erase()
    return replace(subprogram, program=program)


def _swap(op: Operation, *, in_background: bool) -> Value:
    """Leave `op` unused, and return what stands for its result."""
    ring, kind = collectives.ring_id(op), collectives.collective(op.name()).on_cpu
    with builder.inserting(Label.of(op), before=op):
        if op.name() == collectives.SEND:
            result = python_ops.call("send", (ring,), op.operand_source(0))
        elif op.name() == collectives.RECEIVE:
            result = python_ops.call("receive", (ring,), like=op.result(0))
        elif op.name() in collectives.ALL_REDUCES:
            result = op.operand_source(0) if ops.aliases(op) else builder.copy(op.operand_source(0))
            python_ops.call(str(kind), (ring, in_background, collectives.reduce_type(op)), result)
        elif kind:
            value = op.operand_source(0)
            result = python_ops.call(kind, (ring, in_background), value, like=op.result(0))
        else:
            raise CompileError(f"{ops.describe(op)} cannot run on the CPU")
    if op.num_results():
        op.result(0).replace_all_uses_with(result)
    return result
