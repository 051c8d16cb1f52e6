"""A script for virtual GPUs, which plants the hang that its argument names."""

import sys
import time

import paddle

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.runtime.device import device_for
from tests.support.problems import SMALL_MLP, gpt_problem
from tools.virtual_gpu import driver

OPTIONS = {"device": "gpu", "pp_degree": 2, "accumulate_steps": 4}


def sync_at_each_event(set_attribute=setattr):
    kind = type(device_for("gpu").new_event())
    record = kind.record
    set_attribute(kind, "record", lambda event: (paddle.device.synchronize(), record(event)))


def device_sync():
    pipe = SMALL_MLP.fixed().pipeline(schedule_mode="1F1B", record_times=True, **OPTIONS)
    sync_at_each_event()
    pipe.step(*SMALL_MLP.batch(8))


def seed_on_the_device():
    problem = gpt_problem(num_layers=4, hidden_dropout_prob=0.1).fixed()
    pipe = problem.pipeline(schedule_mode="ZBV", **OPTIONS)
    for plan in pipe._training.plans.values():
        for program in (each.program for each in plan.programs.values()):
            for op in (op for op in ops.ops_of(program) if op.name() == "pd_op.dropout"):
                with builder.editing(program), builder.inserting(Label.of(op), before=op):
                    op.operand(1).set_source(paddle.full([1], 7, "int32"))
    pipe.step(*problem.batch(8))


def stalled_peer():
    """Of three. The host of rank 0 runs ahead as a real one does, to the step's device sync."""
    pipe = SMALL_MLP.fixed().pipeline(schedule_mode="1F1B", **OPTIONS | {"pp_degree": 3})
    pipe.step(*SMALL_MLP.batch(8))
    print("waits:", driver.take_host_waits(), flush=True)
    pipe._peers.timeout = 1  # Only now, since a busy machine starts its ranks seconds apart.
    if pipe.rank == 0:
        driver.run_ahead()
    elif pipe.rank == 2:
        time.sleep(600)
    try:
        pipe.step(*SMALL_MLP.batch(8))
    except RunError as error:
        print(f"RunError: {error}", flush=True)
        time.sleep(600 * pipe.rank)  # Rank 0 ends the job, since the launcher shows its output.


if __name__ == "__main__":
    globals()[sys.argv[1]]()
