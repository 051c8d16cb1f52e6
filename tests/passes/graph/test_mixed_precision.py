"""Mixed precision runs for real as float64 over float32; half precision only compiles here."""

import numpy as np
import paddle
import pytest

import paddle_pp_passes as pp
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.traits.work import is_product
from paddle_pp_passes.ir.values import dtype_name
from tests.frontend.test_models import MODELS
from tests.support.problems import MLP, SMALL_CONVNET, SMALL_GPT, SMALL_MLP, vectors
from tests.support.reference import (
    Problem,
    assert_trains_like_plain_paddle,
    clipped_adamw,
    slow_sgd,
    weights_of,
)

FLOAT32 = {"dtype": "float32"}


@pytest.fixture
def float64():
    paddle.set_default_dtype("float64")
    yield
    paddle.set_default_dtype("float32")


def doubles(rng, samples):
    return tuple(array.astype("float64") for array in vectors(rng, samples))


DOUBLE_MLP = Problem(MLP, doubles)


def scale_of(pipe):
    (scale,) = {float(store.read(state.LOSS_SCALE)) for store in pipe._state.stores().values()}
    return scale


def product_dtypes(unit):
    """Of the factors. A fused weight gradient also takes its float32 accumulator."""
    products = filter(is_product, ops.ops_of(unit.program))
    return {dtype_name(value.dtype) for op in products for value in ops.inputs(op)[:2]}


@pytest.mark.parametrize("make_optimizer", [slow_sgd, clipped_adamw])
@pytest.mark.parametrize("options", [{}, {"schedule_mode": "ZBV", "recompute": True}], ids=str)
def test_the_gpt_trains_as_in_float64_to_float32s_precision(float64, make_optimizer, options):
    pipe, model = assert_trains_like_plain_paddle(
        SMALL_GPT, make_optimizer, steps=3, pp_degree=2, mix_precision=FLOAT32, **options
    )
    assert product_dtypes(pipe._training) == {"float32"}
    assert {array.dtype.name for array in weights_of(pipe).values()} == {"float64"}
    batch = SMALL_GPT.batch(3)
    expected = model(*map(paddle.to_tensor, batch))
    np.testing.assert_allclose(pipe.evaluate(*batch), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["tied", "skips", "frozen start", "if", "if in while", "in place"])
def test_other_models(float64, name):
    problem = Problem(MODELS[name], doubles)
    assert_trains_like_plain_paddle(problem, samples=12, pp_degree=2, mix_precision=FLOAT32)


def test_masters_keep_updates_that_the_compute_dtype_would_lose(float64):
    pipe = DOUBLE_MLP.pipeline(
        lambda model: paddle.optimizer.SGD(1e-10, model.parameters()), mix_precision=FLOAT32
    )
    before = weights_of(pipe)["layers.7.weight"]
    pipe.step(*DOUBLE_MLP.batch(2))
    assert 0 < np.abs(weights_of(pipe)["layers.7.weight"] - before).min() < 1e-9


def assert_an_overflow_on_the_first_stage_skips_the_step():
    precision = FLOAT32 | {"init_loss_scaling": 2.0**40, "incr_every_n_steps": 2}
    pipe, clean = (
        DOUBLE_MLP.pipeline(clipped_adamw, pp_degree=2, mix_precision=precision) for _ in "ab"
    )
    x, y = DOUBLE_MLP.batch(2)
    for each in (pipe, clean):  # So that a huge input meets no weight, and only its gradient.
        for store in each._state.stores().values():
            if "layers.0.weight" in store.states:
                store.fill("layers.0.weight", 0)
        each._state.refresh_working_copies()
    before = weights_of(pipe)
    assert np.isfinite(pipe.step(x * 1e35, y))
    np.testing.assert_equal(weights_of(pipe), before)
    assert scale_of(pipe) == 2.0**39
    for _ in range(2):
        assert pipe.step(x, y) == clean.step(x, y)
    np.testing.assert_equal(weights_of(pipe), weights_of(clean))
    assert (scale_of(pipe), scale_of(clean)) == (2.0**40, 2.0**41)
    return pipe


def test_an_overflow_skips_the_step_and_a_checkpoint_keeps_the_scale(float64, tmp_path):
    pipe = assert_an_overflow_on_the_first_stage_skips_the_step()
    pipe.save(tmp_path)
    resumed = DOUBLE_MLP.pipeline(clipped_adamw, mix_precision=FLOAT32)
    resumed.load(tmp_path)
    assert scale_of(resumed) == 2.0**40
    batch = DOUBLE_MLP.batch(2)
    assert resumed.step(*batch) == pipe.step(*batch)


@pytest.mark.ranks(2)
def test_an_overflow_skips_the_step_on_processes(float64):
    assert_an_overflow_on_the_first_stage_skips_the_step()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("problem", [SMALL_GPT, SMALL_CONVNET], ids=["GPT", "ConvNet"])
def test_half_precision_compiles(problem, dtype):
    unit = problem.compile(
        clipped_adamw,
        pp_degree=2,
        dp_degree=2,
        mp_degree=2 if problem is SMALL_GPT else 1,
        schedule_mode="ZBH1",
        recompute=True,
        device="gpu",
        mix_precision={"dtype": dtype},
    )
    assert product_dtypes(unit) == {dtype}
    assert {unit.states[update.gradient].type.dtype for update in unit.updates} == {"float32"}
    assert (state.LOSS_SCALE in unit.states) == (dtype == "float16")


def test_a_blacklisted_op_stays_wide():
    unit = SMALL_MLP.compile(mix_precision={"custom_black_list": ["matmul_v2"]})
    assert product_dtypes(unit) == {"float32"}


@pytest.mark.parametrize(
    ("dtype", "message"), [("float32", "not narrower"), ("float16", "no float16 kernels")]
)
def test_what_cannot_run_is_refused(dtype, message):
    with pytest.raises(pp.Error, match=message):
        SMALL_MLP.pipeline(mix_precision={"dtype": dtype}).step(*SMALL_MLP.batch(2))
