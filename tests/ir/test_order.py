"""A forward and a backward of different micro-batches that take turns, segment by segment."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import CompileError, VerificationError
from paddle_pp_passes.ir.step.order import reordered, segments_in_order
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.plan.verify import verify
from tests.analysis.memory.probes import estimated_and_measured
from tests.support.exchanges import Interleave, SendRowsHome, routed
from tests.support.gpus import no_host_waits
from tests.support.plans import ops_in
from tests.support.problems import gpt_problem
from tests.support.reference import assert_trains_like_plain_paddle, sgd

EVEN = routed(lambda _: [0, 0, 1, 1], 4)
UNEVEN = routed(lambda rng: rng.integers(0, rng.choice([1, 2]), 4), 4)
SIZES = {"microbatch_size": 4, "dp_degree": 2, "accumulate_steps": 3}


def passes(even=True):
    return [SendRowsHome(even=even), Interleave()]


def gpu_unit(extra, rank=0, problem=EVEN, rows=4):
    with paddle.LazyGuard():
        model = problem.model()
    options = PipelineOptions(device="gpu", hardware="h100", dp_degree=2, accumulate_steps=3)
    return Compiler(model, sgd(model), problem.input_spec(rows), options, extra).training(rank)


def names(unit):
    return " ".join(str(job) for job in unit.plans[0].jobs)


def test_an_order_is_a_list_of_segments():
    unit = gpu_unit(passes())
    assert names(unit).startswith("0F0 0B0[0:1] 0F1[0:1] 0B0[1:2] 0F1[1:2] 0B0[2:3] 0F1[2:3] ")
    with pytest.raises(CompileError, match="only once"):
        segments_in_order(unit.plans[0])
    (plan,) = gpu_unit(passes()[:1]).plans.values()
    first, second, *rest = order = segments_in_order(plan)
    assert reordered(plan, order) == plan
    for wrong in ([second, first, *rest], [first, *rest]):
        with pytest.raises(CompileError, match="all of them and in sequence"):
            reordered(plan, wrong)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("problem", [EVEN, UNEVEN], ids=["even", "uneven"])
def test_gradients_on_cpu_ranks(problem):
    extra = passes(problem is EVEN)
    assert_trains_like_plain_paddle(problem, steps=2, samples=12, extra_passes=extra, **SIZES)


@pytest.mark.gpus(2)
def test_gradients_on_gpus():
    options = {"extra_passes": passes(), "device": "gpu", **SIZES}
    with no_host_waits():
        assert_trains_like_plain_paddle(EVEN, steps=2, samples=12, **options)


@pytest.mark.gpus(4)
def test_a_tensor_parallel_pipeline_on_gpus():
    options = {"pp_degree": 2, "mp_degree": 2, "device": "gpu", "extra_passes": [Interleave()]}
    assert_trains_like_plain_paddle(gpt_problem(num_layers=2).fixed(), **options)


@pytest.mark.ranks(2)
def test_the_estimate_stays_exact():
    batch, peaks = EVEN.batch(12), []
    for extra in (passes()[:1], passes()):
        estimated, measured = estimated_and_measured(EVEN, sgd, batch, extra_passes=extra, **SIZES)
        assert estimated == measured
        peaks.append(measured[0])
    assert peaks[0] < peaks[1]


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ("0B0[1:2]", "0B0[2:3]", r"in job 0B0\[2:3\] reads .* which no earlier job makes"),
        (
            "0B0[1:2]",
            "0F1[1:2]",
            r"job 0B0\[1:2\] on rank 0 would meet .* job 0F1\[1:2\] on rank 1",
        ),
    ],
)
def test_the_verifier_refuses_a_wrong_order(one, other, message):
    units = [gpu_unit(passes(), rank) for rank in (0, 1)]
    verify(units)
    jobs, order = list(units[1].plans[0].jobs), names(units[1]).split()
    at, to = order.index(one), order.index(other)
    jobs[at], jobs[to] = jobs[to], jobs[at]
    units[1].plans[0] = replace(units[1].plans[0], jobs=tuple(jobs))
    with pytest.raises(VerificationError, match=message):
        verify(units)


def test_the_replay_hides_each_exchange_behind_the_other_jobs_products():
    rows, width = 32768, 4096
    large = routed(lambda _: np.arange(rows) * 2 // rows, rows, width)
    large = replace(
        large, make_batch=lambda rng, n: (*np.empty((2, n, width), "f4"), np.zeros(n, "i8"))
    )
    whole, paired = (gpu_unit(extra, 0, large, rows) for extra in (passes()[:1], passes()))
    each = CostModel(whole).seconds(ops_in(whole, "stage0.F", "all_to_all")[0])
    saved = estimate_step_time(whole).seconds - estimate_step_time(paired).seconds
    # Two pairs of jobs, each job with four exchanges. Half of those have a product to hide behind.
    assert 8 * each < saved < 16 * each
