"""Our fused CPU kernels give plain Paddle's gradients, and keep the estimate exact."""

import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir import ops
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from paddle_pp_passes.targets.cpu.native import library, usage
from tests.analysis.memory.probes import estimated_and_measured
from tests.support import documents
from tests.support.commands import ROOT
from tests.support.problems import SMALL_GPT, gpt_problem, tokens
from tests.support.reference import (
    Problem,
    assert_same_change,
    assert_trains_like_plain_paddle,
    clipped_adamw,
    sgd,
    weights_of,
)

# More queries than one block of the attention kernel has.
LLAMA = Problem(
    lambda: Llama(LlamaConfig(32, 24, 2, 4, 80, 40, 2, initializer_range=0.2)),
    lambda rng, samples: tokens(rng, samples, length=70),
)


class CrossAttention(nn.Layer):
    """Paddle's own layer: no mask, and other keys than queries. Some weights are frozen."""

    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiHeadAttention(8, 2), nn.LayerNorm(8)
        self.norm.weight.stop_gradient = True
        self.attention.k_proj.weight.stop_gradient = self.attention.k_proj.bias.stop_gradient = True
        self.first_norm = nn.LayerNorm(8)

    def forward(self, x, memory):
        hidden = self.attention(self.first_norm(x), memory, memory)
        return (self.norm(F.gelu(hidden * 30, approximate=True)) * x).mean()


CROSS = Problem(
    CrossAttention,
    lambda rng, n: tuple(rng.standard_normal((n, length, 8), np.float32) for length in (5, 3)),
).fixed()


@pytest.fixture(autouse=True)
def _for_models_of_any_size(monkeypatch):
    if reason := library.load():
        assert "no C++ compiler" in reason
        pytest.skip(reason)
    monkeypatch.setattr(usage, "LEAST_PARAMETERS", 0)


def kernels(unit):
    names = (ops.short_name(op).rstrip("_") for op in ops.ops_of(unit.program))
    return Counter(name.removeprefix("pp_") for name in names if name.startswith("pp_"))


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (
            SMALL_GPT,
            {"attention": 2, "layer_norm": 5, "gelu": 2, "add_product": 1, "add_linear": 12},
        ),
        (
            LLAMA,
            {
                "attention": 2,
                "rms_norm": 5,
                "swiglu": 2,
                "rotate": 4,
                "add_lookups": 1,
                "add_product": 15,
            },
        ),
        (CROSS, {"attention": 1, "layer_norm": 2, "gelu": 1, "add_linear": 3}),
    ],
    ids=["GPT", "Llama", "cross-attention"],
)
@pytest.mark.parametrize("options", [{"schedule_mode": "ZBH1"}, {"recompute": True}], ids=str)
def test_gradients(problem, expected, options):
    pipe, _ = assert_trains_like_plain_paddle(problem, sgd, pp_degree=2, **options)
    found = kernels(pipe._training)
    assert "recompute" in options or {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("is_fixed", [False, True])
def test_documents_and_windows(is_fixed):
    problem = documents.documents_problem(*documents.WITH_ENDS, *documents.LOOKALIKES, length=150)
    pipe, _ = assert_trains_like_plain_paddle(problem.fixed() if is_fixed else problem, samples=6)
    found = kernels(pipe._training)
    assert (found["document_attention"], found["attention"]) == (len(documents.WITH_ENDS), 0)


class Dropped(nn.Layer):
    """The weight's gradient is the backward's mask, and the loss sums the forward's."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([2, 20_000])

    def forward(self, x):
        first, second = self.weight.unbind()
        return (F.dropout(x * first, 0.25) + F.dropout(x * second, 0.25)).sum()


def test_dropout_draws_independent_masks_and_the_same_in_its_backward():
    problem = Problem(Dropped, lambda _, n: (np.ones((n, 20_000), np.float32),))
    pipe, masks = problem.pipeline(accumulate_steps=1, seed=1), []
    assert kernels(pipe._training)["dropout"] == 2
    for _ in range(2):
        before = pipe.state_dict()["weight"].numpy()
        loss = pipe.step(*problem.batch(1))
        factors = before - pipe.state_dict()["weight"].numpy()
        np.testing.assert_allclose(factors, (factors > 1) / 0.75, atol=1e-6)
        assert loss == pytest.approx((before * factors).sum(), rel=1e-4, abs=1e-3)
        masks.extend(factors > 1)
    assert np.mean(masks, 1) == pytest.approx(0.75, abs=0.015)
    masks.append(np.roll(masks[0], 1))
    assert np.corrcoef(masks) == pytest.approx(np.eye(5), abs=0.03)


def test_dropout_is_the_same_when_it_is_recomputed():
    problem = gpt_problem(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    pipes = [
        problem.pipeline(accumulate_steps=2, seed=1, **options)
        for options in ({}, {"pp_degree": 2, "schedule_mode": "ZBH1", "recompute": True})
    ]
    assert kernels(pipes[0]._training)["dropout"] == 7 < kernels(pipes[1]._training)["dropout"]
    for pipe in pipes:
        pipe.step(*problem.batch(4))
    assert_same_change(weights_of(problem.model()), *map(weights_of, pipes))


def test_adamw_and_evaluation():
    pipe, model = assert_trains_like_plain_paddle(SMALL_GPT, clipped_adamw, steps=3)
    assert kernels(pipe._training)["adamw"] == len(model.parameters())
    batch = SMALL_GPT.batch(3)
    assert pipe.evaluate(*batch) == pytest.approx(float(model(*map(paddle.to_tensor, batch))), 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "layout", [{"mp_degree": 2}, *({"dp_degree": 2, "sharding_stage": n} for n in (1, 3))], ids=str
)
def test_split_and_sharded_weights(layout):
    pipe, _ = assert_trains_like_plain_paddle(SMALL_GPT, clipped_adamw, steps=2, **layout)
    assert kernels(pipe._training)["attention"] == 2


@pytest.mark.parametrize("problem", [SMALL_GPT, LLAMA], ids=["GPT", "Llama"])
def test_the_estimate_is_exact(problem):
    options = {"schedule_mode": "ZBH1", "accumulate_steps": 2}
    estimated, measured = estimated_and_measured(
        problem, clipped_adamw, problem.batch(4), **options
    )
    assert estimated == measured


def test_attention_with_dropout_and_the_options_keep_paddles_kernels():
    dropping = gpt_problem(attention_probs_dropout_prob=0.1)
    for unit in (dropping.compile(), SMALL_GPT.compile(flash_attention=False)):
        assert kernels(unit)["layer_norm"] and not kernels(unit)["attention"]
    assert not kernels(SMALL_GPT.compile(fused_kernels=False))


def test_a_nan_among_the_keys_is_not_lost():
    x, memory = CROSS.batch(2)
    memory[0, 0, 0] = np.nan
    with pytest.raises(RunError, match="not finite"):
        CROSS.pipeline().step(x, memory)


@pytest.mark.parametrize(("compiler", "warns"), [("no-such-compiler", False), ("false", True)])
def test_without_a_working_compiler_paddles_kernels_serve(monkeypatch, compiler, warns):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not kernels(SMALL_GPT.compile())
    assert any("could not be built" in str(each.message) for each in caught) == warns


def test_the_kernels_load_in_a_process_that_already_has_python_ops():
    script = (
        "from paddle_pp_passes.targets.cpu.native import library\n"
        "from tests.support.problems import SMALL_MLP\n"
        "SMALL_MLP.pipeline(pp_degree=2).step(*SMALL_MLP.batch(2))\n"
        "assert library.load() is None"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=150)
