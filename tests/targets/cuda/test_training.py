"""Training on GPUs, real or virtual, against plain Paddle."""

from itertools import pairwise

import numpy as np
import pytest

from paddle_pp_passes.ir.step import state
from paddle_pp_passes.schedule import SCHEDULE_NAMES
from tests.support.gpus import no_host_waits
from tests.support.llama import llama_problem
from tests.support.plans import TANGLE
from tests.support.problems import MLP, SMALL_GPT, SMALL_MLP, gpt_problem, tokens, vectors
from tests.support.reference import (
    Problem,
    assert_same_change,
    assert_same_weights,
    assert_trains_like_plain_paddle,
    clipped_adamw,
    cut,
    plain_loss,
    plain_step,
    sgd,
    slow_sgd,
    weights_of,
)

GPT = SMALL_GPT.fixed()
# Each weight's gradient, as a share of its norm: a few roundings to 8 and to 11 bits.
HALF_TOLERANCE = {"bfloat16": 16 * 2.0**-8, "float16": 16 * 2.0**-11}


def assert_trains_with_no_host_wait(problem, make_optimizer=sgd, **options):
    with no_host_waits():
        return assert_trains_like_plain_paddle(
            problem, make_optimizer, steps=2, device="gpu", **options
        )


@pytest.mark.gpus(2)
@pytest.mark.parametrize("schedule_mode", SCHEDULE_NAMES)
def test_every_schedule(schedule_mode):
    options = {"pp_degree": 2, "schedule_mode": schedule_mode, "accumulate_steps": 4}
    assert_trains_with_no_host_wait(TANGLE.fixed(), **options)


@pytest.mark.gpus(4)
@pytest.mark.parametrize("sharding_stage", [0, 1, 2, 3])
def test_replicas_of_a_pipeline(sharding_stage):
    options = {"pp_degree": 2, "dp_degree": 2, "schedule_mode": "ZBH1"}
    assert_trains_with_no_host_wait(
        TANGLE.fixed(), clipped_adamw, sharding_stage=sharding_stage, **options
    )


@pytest.mark.gpus(4)
def test_a_pipeline_of_split_layers():
    assert_trains_with_no_host_wait(GPT, clipped_adamw, pp_degree=2, mp_degree=2)


@pytest.mark.gpus(2)
def test_dropout_makes_no_host_wait_and_its_masks_follow_the_seed():
    problem = gpt_problem(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2).fixed()
    batch, before = problem.batch(8), weights_of(problem.model())

    def after_a_step(**options):
        pipe = problem.pipeline(device="gpu", pp_degree=2, accumulate_steps=4, **options)
        with no_host_waits():
            pipe.step(*batch)
        return weights_of(pipe)

    expected = after_a_step(seed=1, schedule_mode="VPP")
    assert_same_change(before, after_a_step(seed=1, schedule_mode="ZBV", recompute=True), expected)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_same_change(before, after_a_step(seed=2, schedule_mode="1F1B"), expected)


def assert_step_rounds_like(dtype, pipe, problem, replicas, **waits):
    model = problem.model()
    batches = [problem.batch(4, seed=replica) for replica in range(replicas)]
    before = weights_of(model)
    expected = plain_step(model, sgd(model), [each for b in batches for each in cut(b, 2)])
    with no_host_waits(**waits):
        loss = pipe.step(*batches[pipe.dp_rank])
    np.testing.assert_allclose(loss, expected, rtol=HALF_TOLERANCE[dtype] / 16)
    found, wanted = weights_of(pipe), weights_of(model)
    norms = {key: np.linalg.norm(before[key] - wanted[key]) for key in wanted}
    errors = {
        key: np.linalg.norm(found[key] - wanted[key]) / (norm or 1)
        for key, norm in norms.items()
        if not key.endswith("key.bias")  # Softmax ignores it, so its gradient is only rounding.
    }
    assert 1e-4 < np.max(list(errors.values())) < HALF_TOLERANCE[dtype], errors


@pytest.mark.gpus(2)
@pytest.mark.parametrize("layout", [{"pp_degree": 2}, {"mp_degree": 2}], ids=str)
def test_bfloat16(layout):
    precision = {"dtype": "bfloat16"}
    pipe = GPT.pipeline(device="gpu", accumulate_steps=2, mix_precision=precision, **layout)
    assert_step_rounds_like("bfloat16", pipe, GPT, replicas=1)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "layout", [{"pp_degree": 2}, {"dp_degree": 2, "sharding_stage": 3}], ids=str
)
def test_float16_skips_a_step_that_overflows_and_then_trains(layout):
    precision = {"dtype": "float16", "init_loss_scaling": 2.0**30, "decr_ratio": 2.0**-24}
    pipe = GPT.pipeline(device="gpu", accumulate_steps=2, mix_precision=precision, **layout)
    assert np.isfinite(pipe.step(*GPT.batch(4)))
    np.testing.assert_equal(weights_of(pipe), weights_of(GPT.model()))
    (store,) = pipe._state.stores().values()
    assert store.read(state.LOSS_SCALE) == 2.0**6
    assert_step_rounds_like("float16", pipe, GPT, layout.get("dp_degree", 1))


@pytest.mark.gpus(2)
def test_each_microbatch_has_its_own_shape():
    rng = np.random.default_rng(0)
    microbatches = [tokens(rng, *shape) for shape in ((1, 9), (3, 4), (2, 12))]
    pipe = SMALL_GPT.pipeline(device="gpu", pp_degree=2, accumulate_steps=3, schedule_mode="VPP")
    model = SMALL_GPT.model()
    before, expected = weights_of(model), plain_step(model, sgd(model), microbatches)
    np.testing.assert_allclose(pipe.step_microbatches(microbatches), expected, rtol=1e-5)
    assert_same_change(before, weights_of(pipe), weights_of(model))


class DividedBySize(MLP):
    """With a free batch, the divisor is a float that the host makes, and a later job reads."""

    def forward(self, x, y):
        for layer in self.layers:
            x = layer(x).tanh() * 2 / x.shape[0]
        return (x - y).square().sum() / x.shape[0]


@pytest.mark.gpus(2)
@pytest.mark.parametrize("options", [{"schedule_mode": "ZBH1"}, {"recompute": True}], ids=str)
def test_a_value_that_is_made_on_the_host(options):
    problem = Problem(lambda: DividedBySize(depth=4), vectors)
    assert_trains_like_plain_paddle(problem, device="gpu", pp_degree=2, **options)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "layout", [{"pp_degree": 2}, {"dp_degree": 2, "sharding_stage": 3}], ids=str
)
def test_evaluation(layout):
    problem = TANGLE.fixed()
    pipe, model = assert_trains_with_no_host_wait(problem, **layout)
    batch = problem.batch(6, seed=9)
    with no_host_waits():
        loss = pipe.evaluate(*batch)
    np.testing.assert_allclose(loss, float(plain_loss(model, cut(batch, 3))), rtol=1e-5)


@pytest.mark.gpus(2)
def test_resuming_in_another_layout(shared_folder):
    problem, batch = SMALL_MLP.fixed(), SMALL_MLP.batch(6)
    model = problem.model()
    optimizer = clipped_adamw(model)
    options = {"device": "gpu", "accumulate_steps": 3}
    layouts = [{"dp_degree": 2, "sharding_stage": 2}, {"pp_degree": 2}]
    for step, layout in enumerate(layouts):
        pipe = problem.pipeline(clipped_adamw, **options, **layout)
        if step:
            pipe.load(shared_folder / str(step - 1))
        expected = plain_step(model, optimizer, cut(batch, 3))
        np.testing.assert_allclose(pipe.step(*batch), expected, rtol=1e-5)
        pipe.save(shared_folder / str(step))
    assert_same_weights(weights_of(pipe), weights_of(model))


@pytest.mark.gpus(2)
def test_a_traced_step_is_the_real_step():
    options = {"pp_degree": 2, "schedule_mode": "1F1B", "record_times": True}
    pipe, _ = assert_trains_with_no_host_wait(SMALL_MLP.fixed(), **options)
    for row, wanted in zip(pipe.timeline().ranks, pipe._training.schedule.rows, strict=True):
        compute = [action for action in wanted if action.microbatch is not None]
        assert [span.job for span in row if span.job in compute] == compute
        assert all(first.start <= first.end <= then.start for first, then in pairwise(row))
        assert row[-1].end > row[0].start


@pytest.mark.gpus(2)
def test_a_llama_in_float32_and_bfloat16():
    problem, options = llama_problem().fixed(), {"pp_degree": 2, "schedule_mode": "ZBH1"}
    assert_trains_with_no_host_wait(problem, slow_sgd, **options)
    pipe = problem.pipeline(device="gpu", accumulate_steps=2, mix_precision={}, **options)
    assert_step_rounds_like("bfloat16", pipe, problem, replicas=1)
