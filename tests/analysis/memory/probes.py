"""Reading Paddle's allocator around a step, and around each op of a program."""

import gc
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import paddle

from paddle_pp_passes.analysis.memory.buffers import RankBuffers
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.runtime.executor import Executor, in_program_order
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.targets.cpu import python_ops
from paddle_pp_passes.targets.registry import target_for
from tests.support.plans import Alone

CPU, DEVICE = target_for("cpu"), device_for("cpu")
allocated_bytes, take_peak_bytes = DEVICE.allocated_bytes, DEVICE.take_peak_bytes


def estimated_and_measured(problem, make_optimizer, batch, **options):
    """This rank's (peak, resident) bytes in a second step, twice."""
    gc.collect()
    baseline = allocated_bytes()
    pipe = problem.pipeline(make_optimizer, **options)
    own = pipe.estimate_memory(*batch).ranks[pipe.rank]
    pipe.step(*batch)
    take_peak_bytes()
    pipe.step(*batch)
    measured = take_peak_bytes() - baseline, allocated_bytes() - baseline
    pipe.close()
    return (own.peak_bytes, own.resident_bytes), measured


class Miss(NamedTuple):
    op: str
    layer: str
    missing_bytes: int
    operand_bytes: int
    shapes: list


class _Readings(list):
    def read_allocator(self):
        self.append((take_peak_bytes(), allocated_bytes()))


def misses_by_op(unit, x):
    """Run a one-rank, one-micro-batch unit on `x`; return the ops whose peak was mispredicted."""
    (plan,) = unit.plans.values()
    shapes = PlanSizes(unit).given({"@input0": x.shape})
    readings = iter(_run_with_probes(unit, plan, x))
    misses = []
    buffers = RankBuffers(unit, 0)
    for job, run in zip(plan.jobs, buffers.runs([shapes]), strict=True):
        block = buffers.blocks[job.program]
        _, start = next(readings)
        for op, expected in zip(block.ops, run.bytes_by_op, strict=True):
            if (missing := next(readings)[0] - start - expected) != 0:
                operands = [shapes(v) for v in ops.inputs(op) if v.is_dense_tensor_type()]
                largest = 4 * max(map(np.prod, operands), default=0)
                misses.append(
                    Miss(ops.short_name(op), labels.layer(op), missing, largest, operands)
                )
    return misses


def _run_with_probes(unit, plan, x):
    programs = {}
    for name, subprogram in plan.programs.items():
        programs[name] = replace(subprogram, program=subprogram.program.clone())
        with builder.editing(programs[name].program):
            for op in [*ops.ops_of(programs[name].program), None]:
                with builder.inserting(Label(), before=op):
                    python_ops.call("read_allocator", ())
    store, readings = StateStore(paddle.CPUPlace()), _Readings()
    store.allocate(unit.states_of(0))
    feeds = {"@input0": x, "@weight": np.ones(())}
    for op in ops.ops_of(unit.program):
        if ops.feed_name(op) == "@seeds":
            feeds["@seeds"] = np.ones(op.result(0).shape, np.int32)
    with in_program_order():
        executor = Executor(
            Alone(replace(plan, programs=programs), readings), store.scope, device_for("cpu")
        )
        executor.run_to_totals([feeds])
        executor.update()
    executor.close()
    store.release()
    return readings
