"""Saying where in a step, and where in the model, an op has failed."""

from __future__ import annotations

import re

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation

# Paddle's error quotes the op's call stack, which equal layers share. So each gets a number too.
_TAG = "paddle-pp op "
# A kernel's own faults, such as a bad address, are reported by some later call.
_LATE_CUDA_ERROR = re.compile(r"CUDA error\(7\d\d\)")


def tag_ops(plan: RankPlan) -> None:
    """Before the plan gets its executors."""
    for subprogram in plan.programs.values():
        for index, op in enumerate(ops.deep_ops(subprogram.program)):
            stack = op.callstack if op.has_attr("op_callstack") else []
            op.callstack = [*stack, f"  {_TAG}{index}"]


def op_failure(
    error: Exception, where: str, job: Job | None, plan: RankPlan, unit: Unit
) -> RunError:
    """For Paddle's `error`: a kernel refused its input, or memory ran out."""
    if job:
        where += f", {place_of(job)}"
        # A region quotes its own number too, which is below those of the ops that it holds.
        if numbers := re.findall(rf"{_TAG}(\d+)", str(error)):
            all_ops = ops.deep_ops(plan.programs[job.program].program)
            where += f", {locate(all_ops[max(map(int, numbers))], unit)}"
    text = f"an op failed {where}: {_summary(str(error))}"
    if _LATE_CUDA_ERROR.search(text):
        text += (
            " An earlier kernel may be at fault; to see which, run with "
            'CUDA_LAUNCH_BLOCKING=1 and stream_sync="explicit"'
        )
    return RunError(text)


def place_of(job: Job) -> str:
    microbatch = "" if job.microbatch is None else f"micro-batch {job.microbatch}, "
    return f"in {microbatch}job {job}"


def locate(op: Operation, unit: Unit) -> str:
    """`op`, its layer and the model's line. A backward op has the line of its forward op."""
    layer, origin = labels.layer(op), labels.origin(op)
    all_ops = [] if origin is None else ops.deep_ops(unit.program)
    kin = (each for each in all_ops if labels.origin(each) == origin)
    lines = (ops.describe(each).removeprefix(each.name()) for each in (op, *kin))
    return f"in {f'layer {layer}, ' if layer else ''}{op.name()}{next(filter(None, lines), '')}"


def _summary(message: str) -> str:
    """Paddle's message, without the call stack of the op's creation that comes before it."""
    lines = [line.strip() for line in re.split(rf"{_TAG}\d+", message)[-1].splitlines()]
    starts = [index for index, line in enumerate(lines) if "Error" in line.partition(":")[0]]
    kept = lines[max(starts, default=0) :]
    return " ".join(line for line in kept if line and not line.startswith("[operator <"))
