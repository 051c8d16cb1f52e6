"""The replicas' gathers and sums, beside a step's first forward and its last backward."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import paddle_pp_passes as pp
from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.cost.utilisation import step_flops
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.errors import VerificationError
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.passes.plan.verify import verify
from paddle_pp_passes.passes.sharding.share_updates import LATE_GATHERS
from paddle_pp_passes.schedule import Kind
from tests.support.llama import EXPERTS, llama_problem
from tests.support.plans import ops_in
from tests.support.problems import MLP, SMALL_GPT, vectors
from tests.support.reference import Problem, assert_trains_like_plain_paddle, slow_sgd, weights_of
from tools.virtual_gpu import driver

SLOW_LINK = str(Path(__file__).parents[2] / "support" / "slow_link.yaml")
SLOW = {"device": "gpu", "hardware": SLOW_LINK, "dp_degree": 2, "max_memory_size": 1024}
ZERO = SLOW | {"sharding_stage": 1, "mix_precision": {}, "accumulate_steps": 2}
LLAMA = llama_problem().fixed()
SMALL = Problem(MLP, vectors).fixed()


def kinds_of(unit, rank=0):
    return "".join(job.kind.value[0] for job in unit.plans[rank].jobs)


def test_buckets_travel_between_the_parts_of_the_first_and_the_last_job():
    cut, whole = LLAMA.compile(**ZERO), LLAMA.compile(stream_sync="explicit", **ZERO)
    assert kinds_of(whole) == "UFBFBRTO"
    assert kinds_of(cut).startswith("UUFUFUF")
    assert kinds_of(cut).endswith("BRBRBRTO")
    assert not ops_in(cut, "stage0.OPTIMIZE", "all_gather")
    assert estimate_step_time(cut).seconds < estimate_step_time(whole).seconds
    assert step_flops(cut) == step_flops(whole)


def test_compute_waits_for_neither_sum_of_a_partly_sharded_bucket():
    options = ZERO | {"dp_degree": 4, "sharding_degree": 2, "pp_degree": 2, "schedule_mode": "VPP"}
    unit = LLAMA.compile(**options)
    (job,) = (j for j in unit.plans[1].jobs if j.kind is Kind.REDUCE_GRAD and j.stage == 3)
    assert ops_in(unit, job.program, "reduce_scatter")
    assert ops_in(unit, job.program, "all_reduce_")
    assert not any(
        streams.awaited_events(op) for op in ops_in(unit, job.program) if not streams.stream(op)
    )


def test_a_gather_and_a_scatter_share_their_links():
    unit = LLAMA.compile(**ZERO | {"sharding_stage": 3})
    model, plan = CostModel(unit, PlanSizes(unit)), unit.plans[0]
    calls = (
        op
        for job in plan.jobs
        for name in ("all_gather", "reduce_scatter")
        for op in ops_in(unit, job.program, name)
    )
    assert estimate_step_time(unit).seconds >= sum(map(model.seconds, calls))


def test_a_later_stages_weights_travel_under_an_earlier_ones_jobs():
    unit = LLAMA.compile(pp_degree=2, schedule_mode="VPP", **ZERO)
    jobs = [str(job) for job in unit.plans[1].jobs]
    assert jobs[:4] == ["1UNSHARD", "3UNSHARD", "1RECV_F0", "1F0"]


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (SMALL_GPT, {"pp_degree": 2, "schedule_mode": "ZBV", "accumulate_steps": 1}),
        (LLAMA, {"pp_degree": 2, "split_points": ["lm_head"], "fused_kernels": {"head_pieces": 2}}),
        (llama_problem(**EXPERTS).fixed(), {"dp_degree": 4, "ep_degree": 2, "sharding_stage": 2}),
    ],
    ids=["tied-free", "head", "experts"],
)
def test_each_working_copy_is_gathered_once_and_before_its_first_use(problem, options):
    unit = problem.compile(**ZERO | options)
    late = {flat.name for flat in unit.get(LATE_GATHERS)}
    for plan in unit.plans.values():
        gathered = []
        for job in plan.jobs:
            program = plan.programs[job.program]
            written = (v for op in ops.ops_of(program.program) for v in ops.mutated(op))
            gathered += [name for name in map(ops.state_of, written) if name in late]
            assert late & set(map(unit.buffer_of, program.states)) <= set(gathered)
        assert len(gathered) == len(set(gathered)) > 0


def test_a_forward_that_does_not_wait_for_its_weights_is_refused():
    unit = LLAMA.compile(**ZERO)
    (gate,) = (
        op
        for op in ops_in(unit, "stage0.UNSHARD#2")
        if not streams.stream(op) and streams.awaited_events(op)
    )
    streams.await_events(gate, ())
    with pytest.raises(VerificationError, match=r"reads @flat:.*@working, and no event orders"):
        verify([unit])


def test_a_gather_or_a_sum_that_is_out_of_place_is_refused():
    unit = LLAMA.compile(**ZERO)
    plan, kinds = unit.plans[0], kinds_of(unit)
    first, last = kinds.index("F"), kinds.rindex("B")
    for source, target, problem in [
        (0, first, r"0F0 reads @flat:.*@working before its update is gathered"),
        (last + 1, last, r"0B1 uses @flat:.* after the replicas have summed it"),
    ]:
        jobs = list(plan.jobs)
        jobs.insert(target, jobs.pop(source))
        unit.plans[0] = replace(plan, jobs=tuple(jobs))
        with pytest.raises(VerificationError, match=problem):
            verify([unit])


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("level", "collective", "job"), [(1, "all_gather", "0F0"), (0, "all_reduce", "0B1")]
)
def test_a_trace_shows_them_under_the_first_forward_and_the_last_backward(level, collective, job):
    pipe = SMALL.pipeline(slow_sgd, **ZERO | {"sharding_stage": level, "max_memory_size": 0})
    pipe.step(*SMALL.batch(4))
    if driver.is_active():
        with driver.tracing(bytes_per_second=2e3) as traced:
            pipe.step(*SMALL.batch(4))
        # The part that follows a job of collectives begins before they have ended.
        unit, kind = pipe._training, Kind.UNSHARD if level else Kind.REDUCE_GRAD
        own = [each.program for each in unit.plans[0].jobs if each.kind is kind]
        launched = sum(len(ops_in(unit, name, "all_gather")) for name in own[:2])
        calls = [each for each in traced if each.op == collective and "TOTALS" not in each.job]
        kernels = [each for each in traced if each.job == job and each.op != collective]
        if level:
            assert kernels[0].start < calls[launched - 1].end
        else:
            assert kernels[-1].start < calls[len(calls) // 2].end
    pipe.close()


def history(folder, **options):
    """All that a script sees of the weights, between steps of which the first overflows."""
    model, precision = SMALL.model(), {"dtype": "float16", "init_loss_scaling": 2.0**30}
    options = ZERO | {"mix_precision": precision | {"decr_ratio": 2.0**-24}} | options
    pipe = pp.Pipeline(model, slow_sgd(model), SMALL.input_spec(), **options)
    batch, seen = SMALL.batch(4, seed=pipe.dp_rank), []

    def read_own_weights():
        assert all(np.isfinite(w.numpy()).all() for w in model.parameters() if w._is_initialized())

    def step_and(read):
        seen.extend([pipe.step(*batch), read()])

    step_and(lambda: pipe.evaluate(*batch))
    step_and(lambda: [pipe.evaluate(*batch), pipe.evaluate(*batch)])
    step_and(lambda: np.array(pipe.predict(*batch)))
    step_and(lambda: pipe.rank and read_own_weights())
    step_and(lambda: pipe.save(folder))
    step_and(lambda: pipe.set_local_weights({k: v * 0.5 for k, v in pipe.local_weights()}))
    step_and(lambda: [pipe.load(folder), pipe.evaluate(*batch)])
    step_and(lambda: setattr(model.layers[0].bias, "stop_gradient", True))
    step_and(lambda: weights_of(pipe))
    seen.append(pipe.evaluate(*batch))
    pipe.step(*batch)
    pipe.close()
    return seen


@pytest.mark.gpus(2)
def test_all_that_reads_weights_between_steps_sees_the_updates(shared_folder):
    expected = history(shared_folder / "unsharded", sharding_stage=0)
    assert expected[1] != expected[3][0]
    np.testing.assert_equal(history(shared_folder / "sharded"), expected)


@pytest.mark.gpus(2)
def test_gradients_that_are_summed_within_the_last_backward():
    pipe, _ = assert_trains_like_plain_paddle(LLAMA, slow_sgd, steps=2, **SLOW)
    assert "BRBRB" in kinds_of(pipe._training)
    pipe.close()


@pytest.mark.gpus(4)
@pytest.mark.parametrize(
    "options",
    [{"pp_degree": 2, "schedule_mode": "ZBV"}, {"dp_degree": 4, "sharding_degree": 2}],
    ids=["ZBV", "hybrid"],
)
def test_gradients_on_four_gpus(options):
    options = SLOW | {"sharding_stage": 1, "max_memory_size": 0} | options
    pipe, _ = assert_trains_like_plain_paddle(SMALL, slow_sgd, steps=2, **options)
    assert sum(job.kind is Kind.REDUCE_GRAD for job in pipe._training.plans[0].jobs) > 2
    pipe.close()


@pytest.mark.gpus(4)
def test_late_gathers_change_no_bit_in_a_pipeline():
    seen = []
    for level in (0, 1, 2):
        options = ZERO | {"sharding_stage": level, "pp_degree": 2, "schedule_mode": "VPP"}
        pipe = SMALL.pipeline(slow_sgd, **options | {"accumulate_steps": 1})
        batch = SMALL.batch(2, seed=pipe.dp_rank)
        seen.append([pipe.step(*batch), pipe.step(*batch), pipe.evaluate(*batch)])
        pipe.close()
    assert seen[0] == seen[1] == seen[2]
