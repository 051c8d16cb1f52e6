"""What an estimate says, and what it refuses. Nothing here runs a step unless it must."""

import gc
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_pp_passes as pp
from paddle_pp_passes.analysis.memory import MemoryUse, estimate_memory
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import ConfigError, DataError, MemoryLimitError
from paddle_pp_passes.ir.facts import Fact
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes import new_pass, run_passes
from tests.analysis.memory.probes import allocated_bytes, take_peak_bytes
from tests.analysis.memory.zoo import Apply, SideBySide
from tests.support import problems
from tests.support.reference import Problem, clipped_adamw, sgd, weights_of

WIDTH = 64
FREE_MLP = Problem(partial(problems.MLP, 4, WIDTH), partial(problems.vectors, width=WIDTH))
MLP = FREE_MLP.fixed()
HALVES = {"pp_degree": 2, "split_points": ("layers.2",)}
LAYER_BYTES = 4 * (WIDTH * WIDTH + WIDTH)


def compile_unit(problem, make_optimizer=sgd, microbatch_size=2, **options):
    model, spec = problem.model(), problem.input_spec(microbatch_size)
    return Compiler(model, make_optimizer(model), spec, PipelineOptions(**options)).training()


def test_a_report_adds_up():
    unit = compile_unit(MLP, clipped_adamw, 32, **HALVES, dp_degree=3, accumulate_steps=4)
    report = estimate_memory(unit)
    assert [(r.rank, r.pipeline_rank) for r in report.ranks] == [(r, r % 2) for r in range(6)]
    for rank in report.ranks:
        assert sum(rank.breakdown.values()) == rank.peak_bytes
        assert rank.breakdown[MemoryUse.WEIGHTS] == 2 * LAYER_BYTES
        assert rank.breakdown[MemoryUse.GRADIENTS] == pytest.approx(2 * LAYER_BYTES, rel=0.01)
        assert rank.breakdown[MemoryUse.OPTIMIZER] == pytest.approx(4 * LAYER_BYTES, rel=0.01)
        assert rank.microbatches_held == 2 - rank.pipeline_rank
        assert [job.name for job in rank.jobs] == list(map(str, unit.plans[rank.rank % 2].jobs))
        assert [job.entry_bytes for job in rank.jobs[1:]] == [j.exit_bytes for j in rank.jobs[:-1]]
        assert rank.jobs[-1].exit_bytes == rank.resident_bytes
        assert max(job.peak_bytes for job in rank.jobs) == rank.peak_bytes
    largest = [(t.name, t.layer, t.copies) for t in report.ranks[0].largest]
    assert ("layers.1.weight", "layers.1", 1) in largest
    # Both micro-batches hold the first layer's result, which lives where its product was made.
    assert ("fc", "layers.0", 2) in largest


def test_what_a_stage_holds_for_one_microbatch():
    unit = compile_unit(MLP, sgd, 32, **HALVES, accumulate_steps=2, schedule_mode="ZBH1")
    activation = 32 * WIDTH * 4
    left = {job.name: job.left_bytes for job in estimate_memory(unit).ranks[1].jobs}
    labels = activation  # The forward frees them.
    # Its input, two tanh results and the loss's differences.
    assert (left["1RECV_F0"] + left["1F0"] + labels) // activation == 4
    # Each layer's input, and the gradient of its output.
    assert -left["1W0"] == 4 * activation


def test_only_fthenb_grows_with_the_number_of_microbatches():
    def held(schedule_mode, count):
        unit = compile_unit(MLP, **HALVES, accumulate_steps=count, schedule_mode=schedule_mode)
        rank = estimate_memory(unit).ranks[0]
        return rank.peak_bytes - rank.resident_bytes - rank.breakdown[MemoryUse.INPUTS]

    assert held("1F1B", 16) == held("1F1B", 4)
    assert held("FThenB", 16) - held("FThenB", 4) == 12 * 2 * (2 * WIDTH * 4)


def test_messages_count_as_staging_on_cpu_and_as_sends_in_flight_on_gpu():
    options = {"pp_degree": 2, "accumulate_steps": 5, "schedule_mode": "FThenB"}
    options["split_points"] = ("layers.2",)  # Each device's costs would choose other cuts.
    message = 32 * WIDTH * 4
    cpu, gpu = (
        estimate_memory(compile_unit(MLP, sgd, 32, device=device, **options)).ranks
        for device in ("cpu", "gpu")
    )
    # All five can have arrived before the first is taken, and one of its own is on the way out.
    assert cpu[1].staging_bytes == 6 * message
    assert (cpu[0].breakdown[MemoryUse.SENDS], gpu[0].staging_bytes) == (0, 0)
    sent = {job.name: job.entry_bytes for job in gpu[0].jobs}
    unsent = {job.name: job.entry_bytes for job in cpu[0].jobs}
    assert (sent["0F4"] - sent["0F0"]) // message == (unsent["0F4"] - unsent["0F0"]) // message + 4
    assert gpu[0].peak_bytes % 256 == 0


def test_a_gpu_plan_has_no_cpu_scratch():
    problem = Problem(
        lambda: SideBySide([nn.Conv2D(3, 2, 5)]), lambda *a: problems.images(*a, 16)[:1]
    )
    cpu, gpu = (
        estimate_memory(compile_unit(problem.fixed(), device=device)).ranks[0]
        for device in ("cpu", "gpu")
    )
    assert cpu.breakdown[MemoryUse.SCRATCH] == 4 * (3 * 5 * 5) * (12 * 12)
    assert gpu.breakdown[MemoryUse.SCRATCH] == 0


def test_a_lazy_model_is_estimated_without_its_weights():
    gc.collect()
    with paddle.LazyGuard():
        model = problems.MLP(4, 50_000)
    before = allocated_bytes()
    take_peak_bytes()
    pipe = pp.Pipeline(model, sgd(model), [InputSpec([2, 50_000])] * 2, pp_degree=2)
    assert pipe.estimate_memory().ranks[1].resident_bytes > 4 * 10**10
    assert take_peak_bytes() - before < 2**20


def test_free_sizes_come_from_a_batch_and_are_never_guessed():
    pipe = FREE_MLP.pipeline(accumulate_steps=2, pp_degree=2)
    with pytest.raises(ConfigError, match=r"float32\[\?, 64\].*give a batch"):
        pipe.estimate_memory()
    with pytest.raises(DataError, match="needs 2 arrays"):
        pipe.estimate_memory(FREE_MLP.batch(4)[0])
    small, large = FREE_MLP.batch(8), FREE_MLP.batch(800)
    mixed = pipe.estimate_memory(microbatches=[FREE_MLP.batch(4), FREE_MLP.batch(400)])
    assert pipe.estimate_memory(*small).peak_bytes < mixed.peak_bytes
    assert mixed.peak_bytes < pipe.estimate_memory(*large).peak_bytes


def test_a_size_that_depends_on_the_data_counts_at_its_largest():
    model = SideBySide([Apply(lambda x: x.masked_select(x > 0).exp())])
    report = pp.Pipeline(model, sgd(model), [InputSpec([50, 20])]).estimate_memory()
    assert "masked_select" in report.caveats[0]
    assert ("exp", "float32[1000]") in [(t.name, t.type) for t in report.ranks[0].largest]


def test_the_pass_reads_states_off_a_plan_that_declares_none():
    unit = compile_unit(FREE_MLP, clipped_adamw, accumulate_steps=2)
    shapes = {"@input0": (3, WIDTH), "@input1": (3, WIDTH)}
    expected = estimate_memory(unit, [shapes]).ranks[0]
    unit.facts, unit.states = unit.facts - {Fact.MODEL}, {}
    run_passes([new_pass("pp_estimate_memory", {"feed_shapes": shapes})], unit)
    (rank,) = unit.results["pp_estimate_memory"].ranks
    assert (rank.peak_bytes, rank.resident_bytes) == (expected.peak_bytes, expected.resident_bytes)
    with pytest.raises(ConfigError, match=r"cannot have the shape \[3, 5\]"):
        estimate_memory(unit, [shapes | {"@input0": (3, 5)}])
    with pytest.raises(MemoryLimitError):
        run_passes(
            [new_pass("pp_estimate_memory", {"feed_shapes": shapes, "memory_limit": 9})], unit
        )


def test_a_job_that_cannot_fit_is_refused_with_remedies_that_work():
    options = {**HALVES, "accumulate_steps": 8, "microbatch_size": 256}
    peak = MLP.pipeline(schedule_mode="FThenB", **options).estimate_memory().peak_bytes
    MLP.pipeline(schedule_mode="FThenB", memory_limit=peak, **options)
    with pytest.raises(MemoryLimitError, match=r"(?s)rank 1 needs.*1 B more.*recompute.*1F1B"):
        MLP.pipeline(schedule_mode="FThenB", memory_limit=peak - 1, **options)
    MLP.pipeline(schedule_mode="1F1B", memory_limit=peak - 1, **options)


def test_with_free_sizes_each_larger_batch_is_checked():
    with pytest.raises(MemoryLimitError, match="whatever the batch"):
        FREE_MLP.pipeline(memory_limit=LAYER_BYTES)
    limit = FREE_MLP.pipeline(accumulate_steps=2).estimate_memory(*FREE_MLP.batch(200)).peak_bytes
    pipe = FREE_MLP.pipeline(accumulate_steps=2, memory_limit=limit)
    pipe.step(*FREE_MLP.batch(4))
    before = weights_of(pipe)
    with pytest.raises(MemoryLimitError, match="micro-batches of at most"):
        pipe.step(*FREE_MLP.batch(202))
    np.testing.assert_equal(weights_of(pipe), before)
    pipe.step(*FREE_MLP.batch(200))
    pipe.step_microbatches([FREE_MLP.batch(101), FREE_MLP.batch(1)])


@pytest.mark.ranks(2)
def test_all_replicas_refuse_a_batch_that_is_too_large_for_one():
    pipe = FREE_MLP.pipeline(dp_degree=2, memory_limit="1MiB")
    with pytest.raises(MemoryLimitError):
        pipe.step(*FREE_MLP.batch(2000 if pipe.dp_rank else 2))
    assert np.isfinite(pipe.step(*FREE_MLP.batch(2)))
