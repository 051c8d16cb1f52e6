"""The examples for DPO and an average of weights, against plain Paddle."""

import math

import numpy as np
import paddle
import pytest

from examples import dpo, ema
from paddle_pp_passes.errors import ConfigError
from tests.support.reference import assert_same_weights, weights_of

TWO = pytest.mark.ranks(2)


def layouts(*cases):
    return pytest.mark.parametrize(
        "options", [pytest.param(each, marks=TWO, id=str(each)) for each in cases]
    )


@layouts({"pp_degree": 2, "schedule_mode": "1F1B"}, {"mp_degree": 2})
def test_dpo_trains_the_policy_and_leaves_the_reference(options):
    pipe = dpo.train(2, **options)
    model, optimizer = dpo.build()
    before, batch = weights_of(model), list(map(paddle.to_tensor, dpo.load_pairs()))
    for _ in range(2):
        output = model(*batch)
        output["loss"].backward()
        norm = math.hypot(*(float(each.grad.norm()) for each in model.policy.parameters()))
        optimizer.step()
        optimizer.clear_grad()
    expected = {name: float(value) for name, value in output.items()} | {"grad_norm": norm}
    assert pipe.metrics == pytest.approx(expected, rel=1e-4)
    assert expected["loss"] < math.log(2) - 0.01
    assert_same_weights(found := weights_of(pipe), weights_of(model))
    for key in before:
        assert np.array_equal(found[key], before[key]) == key.startswith("reference.")


def test_dpo_learns_only_the_answers():
    tokens, labels = dpo.encode("Hé?", "No")
    (learned,) = np.nonzero(labels != dpo.IGNORED)
    assert bytes(labels[learned].tolist()) == b"No\n"
    assert bytes(tokens[learned].tolist()) == b"\nNo"


@layouts(
    {"pp_degree": 2, "schedule_mode": "1F1B"},
    {"mp_degree": 2, "tensor_parallel": {"2": "column", "4": "row"}},
    *({"dp_degree": 2, "sharding_stage": level} for level in (1, 3)),
)
def test_the_average_is_that_of_plain_paddles_weights(options, shared_folder):
    pipe, average = ema.train(3, **options)
    model, optimizer = ema.build()
    expected = weights_of(model)

    def loss(*batches):
        x, y = (paddle.to_tensor(np.concatenate(each)) for each in zip(*batches, strict=True))
        return paddle.nn.functional.mse_loss(model(x), y)

    for step in range(3):
        loss(*(ema.batch([step, each]) for each in range(options.get("dp_degree", 1)))).backward()
        optimizer.step()
        optimizer.clear_grad()
        last = weights_of(model)
        expected = {k: ema.DECAY * expected[k] + (1 - ema.DECAY) * last[k] for k in last}
    if options.get("sharding_stage") != 1:
        assert sum(each.size for each in average.weights.values()) < sum(
            map(np.size, last.values())
        )
    model.set_state_dict(expected)
    with average.in_use():
        assert_same_weights(weights_of(pipe), expected)
        assert pipe.evaluate(*ema.batch(9)) == pytest.approx(float(loss(ema.batch(9))), rel=1e-5)
        pipe.save(shared_folder)
    assert_same_weights(weights_of(pipe), last)
    pipe.load(shared_folder, weights_only=True)
    for name, resumed in pipe.local_weights():
        assert np.array_equal(resumed, average.weights[name])


@pytest.mark.gpus(2)
def test_new_local_weights_reach_the_working_copies():
    options = {"device": "gpu", "dp_degree": 2, "sharding_stage": 2, "mix_precision": {}}
    pipe, average = ema.train(1, **options)
    x, y = map(np.round, ema.batch(9))  # Exact in bfloat16.
    pipe.set_local_weights({name: 0 * each for name, each in average.weights.items()})
    assert pipe.evaluate(x, y) == pytest.approx(np.mean(y**2), rel=1e-5)


@TWO
def test_local_weights_that_do_not_fit_are_refused_on_all_ranks():
    pipe, average = ema.train(0, dp_degree=2)
    good, before = average.weights, weights_of(pipe)
    doubled = {name: 2 * each for name, each in good.items()}
    for message, bad in {
        "takes a dict": pipe.local_weights(),
        "0.bias is missing": {},
        "other is not a part": doubled | {"other": good["0.bias"]},
        "0.bias must be a tensor of float32": doubled | {"0.bias": good["0.bias"][:1]},
        "0.weight must be": doubled | {"0.weight": good["0.weight"].astype("float64")},
        "ranks 0 and 1 both hold 0.weight": good,
    }.items():
        with pytest.raises(ConfigError, match=message):
            pipe.set_local_weights(bad if pipe.rank else doubled)
    assert_same_weights(weights_of(pipe), before, tolerance=0)
