"""GPU plans, which compile on any machine, and ways to look into them."""

from dataclasses import replace

import paddle.nn.functional as F

from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.ir import ops
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.paddle_internals.prompt_frees import prompt_frees
from paddle_pp_passes.targets.cpu import python_ops
from tests.support.problems import MLP, vectors
from tests.support.reference import Problem, clipped_adamw


class Tangle(MLP):
    """Two tied weights, and values that skip stages: two alike, a scalar and a mask."""

    def forward(self, x, y):
        first, second, *rest = self.layers
        left, right = first(x).tanh(), second(x).sigmoid()
        level, mask = left.mean(), right > 0.5
        x = left * right
        for layer in rest:
            x = x + layer(x).tanh()
        x = F.linear(x + left, first.weight) + F.linear(x * right, second.weight)
        return F.mse_loss(x * mask.astype("float32") + level, y)


TANGLE = Problem(Tangle, vectors)


class Alone:
    """The connection of a CPU plan without peers. Its Python ops are methods of `handler`."""

    def __init__(self, plan, handler=None):
        self.plan, self._handler = plan, handler

    def run(self, positions, launch):
        with python_ops.handled_by(self._handler), prompt_frees():
            for position in positions:
                launch(position)


def compiler_for(problem, **options):
    model = problem.model()
    options = PipelineOptions(**{"device": "gpu", "accumulate_steps": 3, **options})
    return Compiler(model, clipped_adamw(model), problem.input_spec(), options)


def gpu_unit(problem, rank=0, **options):
    return compiler_for(problem, **options).training(rank)


def ops_in(unit, program, name=None):
    """Those of a sub-program, or only those of one kind."""
    (subprogram,) = (
        plan.programs[program] for plan in unit.plans.values() if program in plan.programs
    )
    return [op for op in ops.ops_of(subprogram.program) if name in (None, ops.short_name(op))]


def edit_jobs(unit, rank, edit):
    """`edit` changes a dictionary of the rank's jobs, which are under names such as 0F1."""
    jobs = {str(job): job for job in unit.plans[rank].jobs}
    edit(jobs)
    unit.plans[rank] = replace(unit.plans[rank], jobs=tuple(jobs.values()))
