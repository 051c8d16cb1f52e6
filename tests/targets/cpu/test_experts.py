"""The experts' products on the CPU, by our kernels and by NumPy. One expert never gets a row."""

from collections import Counter

import pytest

from paddle_pp_passes.ir import ops
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from tests.analysis.memory.probes import estimated_and_measured
from tests.passes.experts.test_recognise import Turned
from tests.support import mixtures
from tests.support.problems import tokens
from tests.support.reference import Problem, assert_trains_like_plain_paddle, sgd
from tests.targets.cpu.test_native import _for_models_of_any_size, kernels  # noqa: F401


def products(pipe):
    """By the last letter of each program's name, which is its kind of job."""
    programs = (pair for plan in pipe._training.plans.values() for pair in plan.programs.items())
    names = ((n[-1], ops.short_name(op)) for n, each in programs for op in ops.ops_of(each.program))
    return Counter(
        (job, name.rstrip("_").removeprefix("pp_experts_"))
        for job, name in names
        if name.startswith(("pp_experts", "pp_grouped"))
    )


@pytest.mark.parametrize("free_axes", [(), (0, 1)])
def test_the_weights_gradients_go_straight_to_their_accumulators_in_w(free_axes):
    task = mixtures.problem(mixtures.dense_bmm, free_axes=free_axes)
    pipe, _ = assert_trains_like_plain_paddle(task, pp_degree=2, schedule_mode="ZBH1")
    assert products(pipe) == {
        ("F", "product"): 4,
        ("I", "product_transposed"): 4,
        ("W", "add_outer"): 4,
    }


def test_a_turned_matrix_and_a_gradient_that_is_stored():
    task = mixtures.problem(mixtures.masked_loop, make_expert=Turned, depth=1)
    pipe, _ = assert_trains_like_plain_paddle(task, fused_kernels={"weight_gradient": False})
    assert products(pipe).keys() == {("F", "product_transposed"), ("B", "product"), ("B", "outer")}


def llama(experts, inner):
    config = LlamaConfig(
        *(32, 64, 2, 2, 64),
        num_experts=experts,
        num_experts_per_tok=4,
        expert_hidden_size=inner,
        initializer_range=0.1,
    )
    return Problem(lambda: Llama(config), lambda rng, n: tokens(rng, n, length=64), ())


@pytest.mark.parametrize("experts", [6, 64], ids=["about the most for our loops", "a few"])
def test_any_number_of_rows_for_an_expert(experts, monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    pipe, _ = assert_trains_like_plain_paddle(llama(experts, 48), accumulate_steps=2)
    assert kernels(pipe._training)["swiglu_of_halves_grad"] == 2


@pytest.mark.parametrize("fused_kernels", [True, False])
def test_the_memory_estimate_is_exact(fused_kernels):
    task = llama(16, 64)
    options = {"accumulate_steps": 2, "fused_kernels": fused_kernels}
    estimated, measured = estimated_and_measured(task, sgd, task.batch(4), **options)
    assert estimated == measured
