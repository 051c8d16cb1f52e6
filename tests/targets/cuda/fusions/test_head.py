"""The head in pieces, and the copies that the backward does without, against plain Paddle."""

import paddle.nn.functional as F
import pytest

from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits.work import launches_nothing
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from paddle_pp_passes.targets.cpu.nans import KeepNaNs
from paddle_pp_passes.targets.cuda.fusions import packing
from paddle_pp_passes.targets.cuda.fusions.copies import KeepOneShape
from tests.support import heads
from tests.support.fusions import (
    HALF,
    assert_close,
    fused,
    gradients_after_a_step,
    kernels_in,
    plain_gradients,
)
from tests.support.gpus import no_host_waits
from tests.support.heads import head_problem
from tests.support.llama import llama_problem
from tests.support.problems import gpt_problem, tokens
from tests.support.reference import Problem

BFLOAT = {"dtype": "bfloat16"}
LLAMA = llama_problem(1, head_dim=8)


def assert_trains_in_pieces(problem, precision, **options):
    with no_host_waits():
        pipe, gradients = gradients_after_a_step(
            problem, mix_precision=precision, fused_kernels={"head_pieces": 3}, **options
        )
    expected = plain_gradients(problem, options.get("dp_degree", 1))
    assert_close(gradients, expected, precision["dtype"])
    assert "head in pieces" in fused(pipe)
    return pipe


@pytest.mark.gpus(1)
@pytest.mark.parametrize("problem", [LLAMA.fixed(), LLAMA], ids=["fixed", "free"])
def test_each_piece_rounds_its_gradient_and_adds_to_the_accumulator(problem):
    pipe = assert_trains_in_pieces(problem, BFLOAT)
    assert fused(pipe).count("loss's gradient") == 3
    assert fused(pipe).count("weight gradient") >= 3 + 2
    assert "cross_entropy_with_softmax_grad" not in kernels_in(pipe._training)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("loss", [heads.with_z_loss, heads.rooted])
def test_pieces_carry_the_loss_scale(loss):
    assert_trains_in_pieces(head_problem(loss), HALF)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "layout",
    [
        {"pp_degree": 2, "schedule_mode": "ZBH1"},
        {"mp_degree": 2, "sequence_parallel": True},
        {"dp_degree": 2, "sharding_stage": 2, "schedule_mode": "ZBH1"},
        {"dp_degree": 2, "sharding_stage": 3},
        {"cp_degree": 2, "offload": ["activations"]},
    ],
    ids=str,
)
def test_a_tied_head_trains_in_pieces_on_two_gpus(layout):
    assert_trains_in_pieces(gpt_problem(1).fixed(), BFLOAT, **layout)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "layout",
    [
        {"mp_degree": 2, "sequence_parallel": True, "recompute": True},
        {"mp_degree": 2, "sequence_parallel": True, "schedule_mode": "ZBH1"},
        {"pp_degree": 2, "split_points": ["layers.0.self_attn.k_proj"]},
    ],
    ids=str,
)
def test_input_gradients_alone_may_be_one_product(layout, monkeypatch):
    monkeypatch.setattr(packing, "_seconds_saved", lambda *_: 0)
    monkeypatch.setattr(packing, "_bytes_saved_backward", lambda *_: 1)
    pipe = assert_trains_in_pieces(LLAMA.fixed(), BFLOAT, **layout)
    assert fused(pipe).count("packed input gradients") == 2


def test_another_ignored_label_keeps_the_plain_gradient_kernel():
    def loss(model, x, labels):
        return F.cross_entropy(model.head(x), labels, ignore_index=3)

    unit = head_problem(loss).compile(device="gpu", mix_precision=BFLOAT)
    (outcome,) = (each for each in outcomes_of(unit) if each.fusion == "loss's gradient")
    assert "-100" in outcome.obstacle


def test_attentions_result_waits_for_the_backward_in_one_shape(monkeypatch):
    def kept():
        options = {"accumulate_steps": 8, "schedule_mode": "FThenB", "mix_precision": BFLOAT}
        unit = LLAMA.fixed().compile(microbatch_size=64, device="gpu", **options)
        return estimate_memory(unit).peak_bytes

    once = kept()
    monkeypatch.setattr(KeepOneShape, "run", lambda self, unit: None)
    assert kept() - once >= 7 * (64 * 6 * 32 * 2)


def with_large_head(length=16, **settings):
    config = LlamaConfig(
        96, 16, 2, 2, length, ffn_hidden_size=24, initializer_range=0.2, **settings
    )
    return Problem(lambda: Llama(config), lambda rng, n: tokens(rng, n, length), (0, 1)).fixed()


def ops_in_jobs(unit, name):
    programs = (each.program for plan in unit.plans.values() for each in plan.programs.values())
    return [op for each in programs for op in ops.ops_of(each) if ops.short_name(op) == name]


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("precision", "pieces", "layout"),
    [
        (HALF, 1, {"pp_degree": 2, "schedule_mode": "ZBH1"}),
        (BFLOAT, 2, {"dp_degree": 2, "sharding_stage": 2, "offload": ["activations"]}),
        (BFLOAT, 2, {"dp_degree": 2, "sharding_stage": 3}),
    ],
    ids=str,
)
def test_the_heads_product_writes_float32_logits(precision, pieces, layout, monkeypatch):
    # The virtual GPU's guard for its CPU softmax would be a second reader of the logits.
    monkeypatch.setattr(KeepNaNs, "run", lambda self, unit: None)
    problem = with_large_head()
    with no_host_waits():
        pipe, gradients = gradients_after_a_step(
            problem, mix_precision=precision, fused_kernels={"head_pieces": pieces}, **layout
        )
    expected = plain_gradients(problem, layout.get("dp_degree", 1))
    assert_close(gradients, expected, precision["dtype"])
    losses = ops_in_jobs(pipe._training, "cross_entropy_with_softmax")
    assert fused(pipe).count("float32 logits") == len(losses) >= pieces


@pytest.mark.parametrize(
    "problem",
    [with_large_head(tie_word_embeddings=True), with_large_head(length=7), LLAMA],
    ids=["tied", "unaligned", "free"],
)
def test_other_heads_keep_their_cast(problem):
    unit = problem.compile(device="gpu", mix_precision=BFLOAT)
    assert "float32 logits" not in [each.fusion for each in outcomes_of(unit)]


def test_the_backward_reads_attentions_result_without_a_copy():
    unit = LLAMA.fixed().compile(device="gpu", mix_precision=BFLOAT)
    (gradient,) = ops_in_jobs(unit, "flash_attn_grad")
    reshape = gradient.operand_source(gradient.get_input_names().index("out")).get_defining_op()
    assert ops.short_name(reshape) == "reshape"
    assert launches_nothing(reshape)
