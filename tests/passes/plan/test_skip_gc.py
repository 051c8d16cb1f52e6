"""A job keeps exactly what a later job of its micro-batch reads."""

import pytest

from paddle_pp_passes.ir import ops
from paddle_pp_passes.runtime.program_executor import _tensors
from tests.support.plans import TANGLE, gpu_unit
from tests.support.problems import MLP, SMALL_CONVNET, SMALL_GPT, vectors
from tests.support.reference import Problem


def test_the_sets_of_a_two_layer_model():
    problem = Problem(lambda: MLP(depth=2), vectors).fixed()
    plan = gpu_unit(problem, pp_degree=2, split_points=("layers.1",)).plans[0]
    kept = {str(job): job.skip_gc for job in plan.jobs}
    # The product and the sum serve the backward only by their shapes.
    assert kept["0F1"] == {"@input0", "tanh#0"}
    assert kept["0SEND_F1"] == {"tanh#0"}
    assert kept["0RECV_B1"] == plan.programs["stage0.RECV_B"].outputs
    assert kept["0B1"] == kept["0OPTIMIZE"] == set()
    assert len(plan.programs["stage0.B"].shape_inputs) == 1


@pytest.mark.parametrize("schedule_mode", ["1F1B", "ZBV", "DualPipeV"])
def test_a_name_is_kept_only_if_a_later_job_reads_its_contents(schedule_mode):
    unit = gpu_unit(TANGLE, pp_degree=2, schedule_mode=schedule_mode, accumulate_steps=4)
    for plan in unit.plans.values():
        values = {name: subprogram.named_values() for name, subprogram in plan.programs.items()}
        read = {
            program: {
                name
                for name, value in named.items()
                if not value.persistable
                and name not in plan.programs[program].outputs
                and any(ops.needs_buffer(op, value) for op in value.all_used_ops())
            }
            for program, named in values.items()
        }
        for index, job in enumerate(plan.jobs):
            later = (
                read[each.program] for each in plan.jobs[index + 1 :] if each.scope == job.scope
            )
            assert job.skip_gc == values[job.program].keys() & set().union(*later), job


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (TANGLE, {"schedule_mode": "DualPipeV"}),
        (SMALL_CONVNET, {"schedule_mode": "ZBH1"}),
        (SMALL_GPT, {"schedule_mode": "VPP", "recompute": True}),
    ],
    ids=["skips", "ConvNet", "GPT"],
)
def test_nothing_of_a_microbatch_outlives_the_step(problem, options):
    pipe = problem.pipeline(pp_degree=2, accumulate_steps=3, **options)
    pipe.step(*problem.batch(6))
    executors = pipe._runner.steps[pipe._training].executors.values()
    assert list(map(allocated_variables, executors)) == [[], []]


def allocated_variables(executor):
    scopes = (
        scope for each in executor._programs.values() for scope in (each._parent, each._scope)
    )
    found = (pair for scope in scopes for pair in _tensors(scope))
    return [name for name, tensor in found if tensor._is_initialized() and tensor._numel()]
