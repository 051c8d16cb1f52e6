"""What sharding compiles to, and its budgets. Only the last test needs peers."""

import re
from collections import Counter
from pathlib import Path

import pytest

from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import ConfigError, MemoryLimitError
from paddle_pp_passes.ir import ops, views
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.split import readers
from paddle_pp_passes.ir.values import type_of
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.schedule import Kind, add_unshard_reshard, build_schedule, write_csv
from paddle_pp_passes.targets.cpu.communication import CommunicationOps
from paddle_pp_passes.training.config import load_config
from tests.passes.sharding.problems import LAYER_BYTES, MATRIX_BYTES, MODEL_BYTES, WIDE_MLP
from tests.support.problems import SMALL_GPT
from tests.support.reference import clipped_adamw

DEFAULTS = {"dp_degree": 4, "sharding_stage": 3, "accumulate_steps": 4}
PUBLIC_CONFIGS = Path(__file__).parents[4] / "shared/data/public_configs"


def compiled(problem=WIDE_MLP, rank=0, **options):
    model, options = problem.model(), PipelineOptions(**DEFAULTS | options)
    return Compiler(model, clipped_adamw(model), problem.input_spec(), options).training(rank)


def gathers(subprogram):
    """For each all-gather: its position, that of the last op that reads it, and its bytes."""
    all_ops = ops.ops_of(subprogram.program)
    at = {op.id(): position for position, op in enumerate(all_ops)}
    for op in (each for each in all_ops if each.name() == "pd_op.all_gather"):
        weights = [view.result(0) for view in readers(op.result(0)) if view.name() == views.BIND]
        last = max(at[reader.id()] for weight in weights for reader in readers(weight))
        yield at[op.id()], last, type_of(op.result(0)).nbytes


def most_gathered(plan):
    kept, most = {}, 0
    for job in plan.jobs:
        own = list(gathers(plan.programs[job.program]))
        if job.kind in (Kind.UNSHARD, Kind.RESHARD):
            kept[job.stage], own = sum(nbytes for *_, nbytes in own), []
        live = (sum(n for first, last, n in own if first <= now <= last) for now, *_ in own)
        most = max(most, sum(kept.values()) + max(live, default=0))
    return most


def traffic(plan, kinds=Kind):
    jobs = (job for job in plan.jobs if job.kind in kinds)
    return sum(nbytes for job in jobs for *_, nbytes in gathers(plan.programs[job.program]))


@pytest.mark.parametrize(
    ("mode", "policy"), [("1F1B", "prefetch"), ("ZBV", "prefetch"), ("VPP", "least_memory")]
)
@pytest.mark.parametrize("budget", [4096, 9000, 14000])
def test_gathered_bytes_never_pass_the_budget(mode, policy, budget):
    unit = compiled(
        SMALL_GPT, pp_degree=2, schedule_mode=mode, gather_policy=policy, gather_budget=budget
    )
    assert all(0 < most_gathered(plan) <= budget for plan in unit.plans.values())


def test_a_larger_budget_gathers_less_often():
    budgets = ("least", MODEL_BYTES * 3 // 4, MODEL_BYTES)
    each_job, partly_kept, kept = (traffic(compiled(gather_budget=b).plans[0]) for b in budgets)
    assert each_job > 7 * MODEL_BYTES > partly_kept > kept == MODEL_BYTES


def test_a_stage_stays_gathered_for_its_run_of_microbatches():
    options = {"schedule_mode": "LoopedBFS", "split_points": ["layers.4"]}
    (plan,) = compiled(gather_budget=MODEL_BYTES // 2, **options).plans.values()
    order = [str(job) for job in plan.jobs if job.microbatch in (None, 0)]
    assert " ".join(order).startswith(
        "0UNSHARD 0F0 0RESHARD 1UNSHARD 1F0 1B0 1RESHARD 0UNSHARD 0B0 0RESHARD"
    )
    assert traffic(plan) == traffic(plan, [Kind.UNSHARD])


def test_the_weight_half_of_a_backward_gathers_no_matrix():
    plan = compiled(schedule_mode="ZBH1", pp_degree=2, gather_budget="least").plans[1]
    assert traffic(plan, [Kind.I]) > 0 == traffic(plan, [Kind.W])


def test_all_replicas_communicate_alike():
    def communication(rank):
        plan = compiled(SMALL_GPT, rank, dp_degree=3, max_memory_size=500).plans[0]
        return [
            (op.name(), collectives.ring_id(op), type_of(op.result(0)))
            for job in plan.jobs
            for op in ops.ops_of(plan.programs[job.program].program)
            if op.name() in collectives.COMMUNICATION
        ]

    assert communication(0) == communication(2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_gpu_plan_keeps_buckets_within_the_fusion_budget(stage):
    unit = compiled(
        SMALL_GPT, sharding_stage=stage, device="gpu", mix_precision={}, max_memory_size=4096
    )
    subprograms = unit.plans[0].programs.values()
    moved = Counter(
        (ops.short_name(op), type_of(whole).dtype, type_of(whole).nbytes <= 4096)
        for op in (op for subprogram in subprograms for op in ops.ops_of(subprogram.program))
        if op.name() in ("pd_op.all_gather", "pd_op.reduce_scatter")
        for whole in [op.result(0) if op.name() == "pd_op.all_gather" else op.operand_source(0)]
    )
    assert {("all_gather", "bfloat16", True), ("reduce_scatter", "float32", True)} <= moved.keys()
    assert all(fits for *_, fits in moved)


@pytest.mark.parametrize("stage", [2, 3])
def test_compute_waits_for_a_matrixs_sum_only_when_the_next_matrix_is_whole(stage):
    unit = compiled(sharding_stage=stage, device="gpu", max_memory_size=MATRIX_BYTES)
    plan = unit.plans[0]
    (backward,) = {job.program for job in plan.jobs if job.kind is Kind.B}
    story = ""
    for op in ops.ops_of(plan.programs[backward].program):
        if op.name() == "pd_op.matmul_grad":
            story += "p"
        elif op.name() == "pd_op.reduce_scatter":
            story += "s" * (type_of(op.operand_source(0)).nbytes == MATRIX_BYTES)
        elif op.name() == "pd_op.add_" and type_of(op.result(0)).nbytes == MATRIX_BYTES // 4:
            story += "a" if streams.stream(op) else "w"
    # A product, the wait for the matrix before, and this one's sum. Nothing awaits the last.
    assert re.fullmatch("ps(p(ws|sw)){3,}a", story), story


def test_too_small_a_budget_is_refused_with_the_least_that_works():
    with pytest.raises(MemoryLimitError, match=r"layers\.0\.weight") as refusal:
        compiled(gather_budget=MATRIX_BYTES - 1)
    least = int(re.search(r"least budget that works is (\d+)", str(refusal.value))[1])
    assert most_gathered(compiled(gather_budget=least).plans[0]) == least == MATRIX_BYTES


def test_a_budget_below_what_a_schedule_file_keeps_is_refused(tmp_path):
    write_csv(add_unshard_reshard(build_schedule("1F1B", 1, 4)), tmp_path / "own.csv")
    with pytest.raises(MemoryLimitError, match=f"UNSHARD.* {MODEL_BYTES} bytes"):
        compiled(schedule_mode=tmp_path / "own.csv", gather_budget=MODEL_BYTES - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding_degree": 3}, "sharding_degree 3 does not divide dp_degree 4"),
        ({"sharding_stage": 4}, "sharding_stage=4"),
        ({"gather_budget": -1}, "cannot be negative"),
        ({"gather_policy": "fast"}, "fast_free"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        WIDE_MLP.pipeline(**DEFAULTS | options)


def test_a_memory_limit_sets_the_budget():
    def peak_and_traffic(limit):
        unit = compiled(memory_limit=limit)
        return estimate_memory(unit).peak_bytes, traffic(unit.plans[0])

    leanest, most_traffic = peak_and_traffic(0)
    peak, less_traffic = peak_and_traffic(leanest + MODEL_BYTES // 2)
    assert leanest < peak <= leanest + MODEL_BYTES // 2
    assert most_traffic > less_traffic > peak_and_traffic("1GiB")[1] == MODEL_BYTES


@pytest.mark.skipif(not PUBLIC_CONFIGS.is_dir(), reason="needs the public job files")
@pytest.mark.parametrize(
    ("file", "overrides", "replicas"),
    [
        ("paddlefleetx/auto/pretrain_gpt_1.3B_dp8.yaml", [], 8),
        ("paddlefleetx/pretrain_gpt_175B_mp8_pp16.yaml", ["Distributed.dp_degree=3"], 12),
    ],
)
def test_job_files_count_the_degrees_as_their_project_does(file, overrides, replicas):
    overrides = [*overrides, "Distributed.sharding.sharding_degree=4"]
    options = load_config(PUBLIC_CONFIGS / file, overrides, warn=lambda _: None).pipeline_options()
    assert (options.dp_degree, options.sharding_degree) == (replicas, 4)


@pytest.mark.ranks(4)
def test_the_executor_communicates_in_the_planned_order(monkeypatch):
    pipe = WIDE_MLP.pipeline(**DEFAULTS, gather_budget=3 * LAYER_BYTES)
    called = []

    def record(kind):
        real = getattr(CommunicationOps, kind)

        def recorded(self, *arguments):
            called.extend([kind] if arguments else [])  # Without, it is the wait that ends a step.
            return real(self, *arguments)

        monkeypatch.setattr(CommunicationOps, kind, recorded)

    for kind in ("all_gather", "reduce_scatter", "wait"):
        record(kind)
    pipe.step(*WIDE_MLP.batch(8))
    plan = pipe._training.cpu_plans[0]
    names = (
        op.name() for job in plan.jobs for op in ops.ops_of(plan.programs[job.program].program)
    )
    assert called == re.findall("pp_(all_gather|reduce_scatter|wait)", " ".join(names))
    assert called.index("wait") > 1
