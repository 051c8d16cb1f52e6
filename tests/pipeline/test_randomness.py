"""Dropout follows from the seed alone."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.schedule import SCHEDULE_NAMES
from tests.support.problems import gpt_problem
from tests.support.reference import Problem, assert_same_change, weights_of

DROPPING_GPT = gpt_problem(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)


class MaskRecorder(nn.Layer):
    """Row `i` of the table's gradient is the mask that sample `i` met."""

    def __init__(self, draw):
        super().__init__()
        self.table = nn.Embedding(4, 64, weight_attr=nn.initializer.Constant(0))
        self.draw = draw

    def forward(self, ids):
        return self.draw(self.table(ids)).sum() / ids.shape[0]


def in_a_branch(x):
    return F.dropout(x) if x.sum() > -1e9 else x


DRAWS = {
    "dropout": F.dropout,
    "dropout in a branch": in_a_branch,
    "noise": lambda x: x * (paddle.rand(x.shape) > 0.5).astype("float32"),
}


def masks_of_two_steps(draw, **options):
    problem = Problem(lambda: MaskRecorder(DRAWS[draw]), lambda rng, n: (np.arange(n),))
    pipe = problem.pipeline(**options)
    ids = np.array_split(np.arange(4), options.get("dp_degree", 1))[pipe.dp_rank]
    tables = [weights_of(pipe)["table.weight"]]
    for _ in range(2):
        pipe.step(ids)
        tables.append(weights_of(pipe)["table.weight"])
    return [tuple(row) for change in np.diff(tables, axis=0) for row in change != 0]


@pytest.mark.parametrize("draw", DRAWS)
def test_masks_repeat_with_the_seed_and_differ_between_micro_batches_and_steps(draw):
    masks = masks_of_two_steps(draw, accumulate_steps=4, seed=1)
    assert len(set(masks)) == 8
    assert 0.4 < np.mean(masks) < 0.6
    assert masks == masks_of_two_steps(draw, accumulate_steps=4, seed=1)
    assert not set(masks) & set(masks_of_two_steps(draw, accumulate_steps=4, seed=2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("draw", DRAWS)
def test_masks_differ_between_replicas(draw):
    assert len(set(masks_of_two_steps(draw, dp_degree=2, accumulate_steps=2))) == 8


def one_step(**options):
    pipe = DROPPING_GPT.pipeline(accumulate_steps=3, **options)
    return pipe.step(*DROPPING_GPT.batch(6)), weights_of(pipe)


@pytest.fixture(scope="module")
def unsplit():
    return one_step()


@pytest.mark.parametrize(
    "options",
    [{"schedule_mode": name, "recompute": True} for name in SCHEDULE_NAMES]
    + [{"recompute": True, "recompute_granularity": g} for g in ("full_attn", "core_attn")]
    + [{"recompute": True, "no_recompute_layers": [0]}, {"recompute": False}],
    ids=str,
)
def test_neither_the_schedule_nor_recomputation_changes_a_mask(unsplit, options):
    loss, weights = one_step(pp_degree=2, **options)
    np.testing.assert_allclose(loss, unsplit[0], rtol=1e-6)
    assert_same_change(weights_of(DROPPING_GPT.model()), weights, unsplit[1])


@pytest.mark.ranks(2)
def test_tensor_parallel_ranks_keep_their_shared_weights_equal():
    model = DROPPING_GPT.model()
    pipe = DROPPING_GPT.pipeline(mp_degree=2)
    pipe.step(*DROPPING_GPT.batch(2))
    (store,) = pipe._state.stores().values()
    ours, theirs = pipe._peers.gather(store.read("layers.0.norm1.weight").tolist())
    assert ours == theirs != model.layers[0].norm1.weight.tolist()
