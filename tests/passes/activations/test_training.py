"""Automatic recomputation gives plain Paddle's gradients."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.errors import ConfigError
from tests.support.activations import assert_trains_within, dropped
from tests.support.llama import EXPERTS, llama_problem
from tests.support.problems import MLP, SMALL_GPT, SMALL_MLP, WIDTH, ConvNet, images, vectors
from tests.support.reference import Problem, assert_same_change, weights_of
from tests.support.sampling import share_of


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensor()[0]  # Not the true one.


class Awkward(nn.Layer):
    """No container of layers, and all that cannot simply run again."""

    def __init__(self):
        super().__init__()
        for n in range(12):
            setattr(self, f"linear{n}", nn.Linear(WIDTH, WIDTH))
        self.register_buffer("scale", paddle.ones([WIDTH]))

    def forward(self, x, y):
        for n in range(0, 12, 3):
            first, second, third = (getattr(self, f"linear{n + k}") for k in range(3))
            h = first(x).sin() * self.scale.sqrt()
            h[:, 0] = 0.5
            a, b = F.gelu(second(h)).chunk(2, -1)
            h = paddle.concat([b * a, Cube.apply(a.tanh())], -1)
            h = h.sin().add_(paddle.einsum("bi,bj->bi", h, x).cos())
            if h.mean() > 0.3:
                h = h.exp().log1p()
            x = x + third(F.silu(h)).tanh()
            self.scale.set_value(self.scale * 0.9 + 0.1 * h.detach().square().mean(0))
        return F.mse_loss(x, y)


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, x, y):
        return F.mse_loss(self.encoder(x.unsqueeze(1) * y.unsqueeze(2)).mean(1), y)


CASES = {
    "gpt": (SMALL_GPT, 0.0, {"pp_degree": 2, "fused_kernels": False}),
    "llama": (llama_problem(4), 0.5, {"pp_degree": 2, "schedule_mode": "auto", "vpp_degree": 1}),
    "split": (llama_problem(4), 0.2, {"pp_degree": 2, "schedule_mode": "ZBV"}),
    "experts": (llama_problem(**EXPERTS), 0.0, {"schedule_mode": "FThenB"}),
    "mlp": (Problem(lambda: MLP(16), vectors), 0.0, {}),
    "convolutions": (Problem(lambda: ConvNet(6), images), 0.0, {"schedule_mode": "FThenB"}),
    "awkward": (Problem(Awkward, vectors), 0.0, {"pp_degree": 2, "schedule_mode": "ZBH1"}),
    "paddle's own": (Problem(Encoder, vectors), 0.3, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_plain_paddles(case):
    problem, share, options = CASES[case]
    assert_trains_within(problem.fixed(), share, **options)


LAYOUTS = {
    "tensor": {"mp_degree": 2, "sequence_parallel": True},
    "context": {"cp_degree": 2},
    "experts": {"dp_degree": 2, "ep_degree": 2},
    "zero3": {"dp_degree": 2, "sharding_stage": 3},
}


def problem_for(layout):
    return llama_problem(1, **EXPERTS if layout == "experts" else {}).fixed()


@pytest.mark.ranks(2)
@share_of(2, "layout", LAYOUTS)
def test_on_cpu_ranks(layout):
    assert_trains_within(problem_for(layout), 0.0, schedule_mode="FThenB", **LAYOUTS[layout])


@pytest.mark.gpus(2)
@pytest.mark.parametrize("layout", ["tensor", "context", "experts"])
def test_on_gpus(layout):
    options = {"device": "gpu", "schedule_mode": "FThenB", **LAYOUTS[layout]}
    assert_trains_within(problem_for(layout), 0.0, **options)


@pytest.mark.gpus(2)
def test_with_offloading_on_gpus():
    options = {"device": "gpu", "pp_degree": 2, "offload": ["activations"]}
    pipe = assert_trains_within(llama_problem().fixed(), 0.0, schedule_mode="FThenB", **options)
    assert pipe.estimate_memory().ranks[0].host_bytes


@pytest.mark.gpus(2)
def test_experts_of_free_size_in_bfloat16_on_gpus():
    """With free sizes it recomputes all that it can."""
    problem = llama_problem(**EXPERTS)
    options = {"device": "gpu", "pp_degree": 2, "accumulate_steps": 2, "mix_precision": {}}
    pipes = [
        problem.pipeline(schedule_mode="ZBH1", recompute=each, **options)
        for each in (False, "auto")
    ]
    for pipe in pipes:
        pipe.step(*problem.batch(4))
    assert "swiglu" in dropped(pipes[1]._training)
    assert_same_change(weights_of(problem.model()), *map(weights_of, pipes))


def test_a_misspelt_choice_gets_one_line_with_the_right_ones():
    with pytest.raises(ConfigError, match=r"^Pipeline: recompute='atuo': .* false, 'auto' or .*$"):
        SMALL_MLP.pipeline(recompute="atuo")
