"""Each fused kernel on a GPU, against plain Paddle."""

import contextlib

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.models.gpt import GPT, GPTConfig
from tests.support import attention, documents
from tests.support.fusions import (
    HALF,
    assert_close,
    fused,
    gradients_after_a_step,
    kernels_in,
    plain_gradients,
)
from tests.support.gpus import no_host_waits
from tests.support.llama import llama_problem
from tests.support.problems import tokens, vectors
from tests.support.reference import (
    Problem,
    assert_trains_like_plain_paddle,
)
from tools.virtual_gpu import driver


def gpt(length=8, **settings):
    config = GPTConfig(32, 32, 2, 4, length, initializer_range=0.2, **settings)
    return Problem(lambda: GPT(config), lambda rng, n: tokens(rng, n, length), free_axes=(0, 1))


def llama(**settings):
    return llama_problem(head_dim=8, **settings)


@pytest.mark.gpus(1)
def test_every_form_of_attention():
    problem = attention.attention_problem(*attention.FORMS)
    pipe, gradients = gradients_after_a_step(problem, mix_precision=HALF)
    assert fused(pipe).count("flash attention") == len(attention.FORMS)
    assert_close(gradients, plain_gradients(problem))


@pytest.mark.gpus(1)
def test_documents_and_windows():
    problem = documents.documents_problem(*documents.WITH_ENDS, *documents.LOOKALIKES)
    pipe, gradients = gradients_after_a_step(problem, mix_precision=HALF)
    assert kernels_in(pipe._training).count("flashmask_attention") == len(documents.WITH_ENDS)
    assert_close(gradients, plain_gradients(problem))


@pytest.mark.gpus(1)
def test_paddles_transformer():
    pipe, gradients = gradients_after_a_step(attention.TRANSLATOR, mix_precision=HALF)
    assert fused(pipe).count("flash attention") == 3
    assert_close(gradients, plain_gradients(attention.TRANSLATOR))


@pytest.mark.gpus(1)
def test_llama_in_bfloat16():
    problem = llama(qk_norm=True, qkv_bias=True, tie_word_embeddings=True)
    pipe, gradients = gradients_after_a_step(problem, mix_precision={"dtype": "bfloat16"})
    assert set(fused(pipe)) >= {"flash attention", "RMS norm", "rotary embedding", "SwiGLU"}
    assert_close(gradients, plain_gradients(problem), "bfloat16")


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    ("problem", "fusions"),
    [
        (llama(), {"RMS norm", "rotary embedding", "SwiGLU", "packed products"}),
        (gpt(32).fixed(), {"causal softmax", "bias", "packed products"}),
        (attention.DECODER, {"RMS norm", "rotary embedding", "SwiGLU", "weight gradient"}),
    ],
    ids=["llama", "gpt", "decoder"],
)
def test_the_other_fusions_are_exact_in_float32(problem, fusions):
    options = {"device": "gpu", "fused_kernels": {"packed_products": True}}
    pipe, _ = assert_trains_like_plain_paddle(problem, accumulate_steps=2, **options)
    assert set(fused(pipe)) >= fusions


@pytest.mark.gpus(2)
def test_dropout_is_seeded_recomputed_and_never_stops_the_host():
    """The virtual kernel draws the same mask as its unfused dropout. CUDA's draws another."""
    problem = gpt(attention_probs_dropout_prob=0.4).fixed()
    options = {"mix_precision": HALF, "pp_degree": 2}
    _, plain = gradients_after_a_step(problem, **options)
    pipe, again = gradients_after_a_step(problem, recompute=True, schedule_mode="ZBH1", **options)
    with no_host_waits():
        pipe.step(*problem.batch(4))
    for key, gradient in plain.items():
        np.testing.assert_array_equal(again[key], gradient, err_msg=key)
    if driver.is_active():
        assert_close(plain, gradients_after_a_step(problem, fused_kernels=False, **options)[1])


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "options",
    [
        {"pp_degree": 2, "schedule_mode": "ZBV"},
        {"mp_degree": 2, "fused_kernels": {"packed_products": True}},
        {"mp_degree": 2, "sequence_parallel": True},
        {"dp_degree": 2, "sharding_stage": 1, "recompute": True},
        {"dp_degree": 2, "sharding_stage": 3},
    ],
    ids=str,
)
def test_fusions_compose_with_layouts(options):
    problem = llama(tie_word_embeddings=True, mlp_bias=True).fixed()
    pipe, gradients = gradients_after_a_step(problem, mix_precision=HALF, **options)
    assert {"flash attention", "weight gradient"} <= set(fused(pipe))
    assert_close(gradients, plain_gradients(problem, options.get("dp_degree", 1)))
    assert np.isfinite(pipe.evaluate(*problem.batch(4)))


class PaddedEncoder(nn.Layer):
    """With enough layers to be folded."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 16, 0.0, "gelu", normalize_before=True)
        self.encoder = nn.TransformerEncoder(layer, 8)

    def forward(self, x, keep, y):
        return F.mse_loss(self.encoder(x, (keep.unsqueeze([1, 2]) - 1) * 1e9), y)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("free_axes", "options"),
    [
        ((), {"pp_degree": 2, "schedule_mode": "ZBH1", "recompute": True}),
        ((0, 1), {"pp_degree": 2}),
        ((), {"mp_degree": 2}),
    ],
    ids=str,
)
def test_a_key_mask_composes_with_layouts(free_axes, options):
    problem = Problem(PaddedEncoder, attention.padded_sequences, free_axes)
    with contextlib.nullcontext() if free_axes else no_host_waits():
        pipe, gradients = gradients_after_a_step(problem, mix_precision=HALF, **options)
    assert "flashmask_attention" in kernels_in(pipe._training)
    assert_close(gradients, plain_gradients(problem))


class Joining(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(16, 8)

    def forward(self, x):
        return self.second(paddle.concat([self.first(x) * 3, x], -1))


class Joined(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList([Joining(), Joining()])

    def forward(self, x, y):
        return F.mse_loss(self.layers[1](self.layers[0](x)), y)


@pytest.mark.gpus(1)
def test_a_recomputed_concat_in_half_precision():
    problem = Problem(Joined, vectors)
    _, gradients = gradients_after_a_step(problem, mix_precision=HALF, recompute=True)
    assert_close(gradients, plain_gradients(problem))
