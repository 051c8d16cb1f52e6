"""Checkpoints, lazy weights, dropout masks and bad batches of a split model."""

import json

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import paddle_pp_passes as pp
from paddle_pp_passes.errors import ConfigError, RunError
from tests.analysis.memory.probes import estimated_and_measured
from tests.passes.tensor_parallel.test_split_choice import Chain
from tests.support.placements import splits_of
from tests.support.problems import vectors
from tests.support.reference import (
    Problem,
    assert_same_weights,
    clipped_adamw,
    sgd,
    weights_of,
)
from tests.support.threads import on_ranks
from tests.support.transformers import BLOCKS, language_problem

PACKED = language_problem(BLOCKS["packed_chunks"][0], vocabulary=21)


def test_a_checkpoint_with_packed_and_padded_weights_loads_at_other_degrees(tmp_path):
    def step(number, mp_degree, **options):
        pipe = PACKED.pipeline(clipped_adamw, mp_degree=mp_degree, schedule_mode="1F1B", **options)
        if number:
            pipe.load(tmp_path / str(number))
        pipe.step(*PACKED.batch(2, seed=number))
        pipe.save(tmp_path / str(number + 1))
        return weights_of(pipe)

    on_ranks(2, step, 0, 2, sequence_parallel=True)
    on_ranks(4, step, 1, 4)
    resumed = step(2, 1)
    unbroken = PACKED.pipeline(clipped_adamw, schedule_mode="1F1B")
    for number in range(3):
        unbroken.step(*PACKED.batch(2, seed=number))
    assert_same_weights(resumed, weights_of(unbroken))
    manifests = (json.loads((tmp_path / n / "checkpoint.json").read_text()) for n in "123")
    assert [each["format_version"] for each in manifests] == [3, 3, 3]


@pytest.mark.parametrize("mp_degree", [1, 2])
def test_the_second_format_version_resumes(mp_degree, request):
    """Release cd0b3cc wrote it on 2 × 2 ranks: packed, padded and sharded."""

    def resume():
        options = {"mp_degree": mp_degree, "accumulate_steps": 4, "schedule_mode": "1F1B"}
        pipe = PACKED.pipeline(clipped_adamw, **options)
        pipe.load(request.path.parent / "checkpoint_v2")
        return [pipe.step(*PACKED.batch(8, number)) for number in (2, 3)]

    losses = on_ranks(2, resume)[0] if mp_degree > 1 else resume()
    np.testing.assert_allclose(losses, [3.235812187194824, 3.0473532676696777], rtol=1e-6)


def test_lazy_weights_do_not_depend_on_the_degree():
    def first_weights(mp_degree):
        with paddle.LazyGuard():
            model = PACKED.model()
        options = {"mp_degree": mp_degree, "seed": 1, "schedule_mode": "1F1B"}
        return weights_of(pp.Pipeline(model, sgd(model), PACKED.input_spec(), **options))

    np.testing.assert_equal(on_ranks(2, first_weights, 2)[0], first_weights(1))


class OnceSplitByHand(Chain):
    def forward(self, x, y):
        return F.mse_loss(self.layers[1](self.layers[0](x).tanh()), y)

    def tensor_parallel_axes(self, degree):
        return {"layers.0.weight": -1, "layers.0.bias": 0, "layers.1.weight": 0}


@pytest.mark.parametrize("mp_degree", [1, 2])
def test_a_checkpoint_of_a_model_that_split_itself_resumes(mp_degree, request):
    problem = Problem(lambda: OnceSplitByHand(6), vectors)

    def resume():
        pipe = problem.pipeline(clipped_adamw, mp_degree=mp_degree, schedule_mode="1F1B")
        assert bool(splits_of(pipe._training)) == (mp_degree > 1)
        pipe.load(request.path.parent / "checkpoint_split_by_hand")
        return [pipe.step(*problem.batch(2, seed=number)) for number in (2, 3)]

    losses = on_ranks(2, resume)[0] if mp_degree > 1 else resume()
    # The next two losses of the run on two ranks that saved it.
    np.testing.assert_allclose(losses, [1.9420932531356812, 1.3792600631713867], rtol=1e-6)


class Masks(nn.Layer):
    """Each weight's gradient is a count of the elements that one dropout kept."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2, 64), nn.Linear(64, 64)
        self.inner = self.create_parameter([64])
        self.outer = self.create_parameter([2, 64])

    def forward(self, x):
        inner = F.dropout(self.up(x) * 0 + self.inner)
        outer = F.dropout(self.down(inner) * 0 + self.outer)
        return inner[:, :1].sum() + outer.sum()


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_masks_differ_on_parts_and_agree_on_whole_values(sequence_parallel):
    problem = Problem(Masks, lambda _, samples: (np.ones((samples, 2, 2), np.float32),), ())

    def step():
        options = {"mp_degree": 2, "sequence_parallel": sequence_parallel}
        pipe = problem.pipeline(microbatch_size=1, schedule_mode="1F1B", **options)
        before = weights_of(pipe)
        pipe.step(*problem.batch(1))
        (store,) = pipe._state.stores().values()
        kept = {key: np.round(before[key] - own) for key, own in weights_of(pipe).items()}
        return kept["inner"].reshape(2, -1), kept["outer"], store.read("outer")

    (inner, outer, first), (*_, second) = on_ranks(2, step)
    assert set(inner.flat) == set(outer.flat) == {0, 2}
    assert (inner[0] != inner[1]).any()
    assert (outer[0] != outer[1]).any()
    np.testing.assert_array_equal(first, second)


def test_a_length_that_does_not_divide_is_refused_and_loses_nothing():
    def run():
        pipe = PACKED.pipeline(mp_degree=2, sequence_parallel=True, schedule_mode="1F1B")
        with pytest.raises(ConfigError, match="this batch's sequence length 7"):
            pipe.step(*(each[:, :7] for each in PACKED.batch(2)))
        assert np.isfinite(pipe.step(*PACKED.batch(2)))

    on_ranks(2, run)


@pytest.mark.parametrize("argument", [0, 1], ids=["token", "label"])
def test_an_id_in_the_padding_is_refused(argument):
    batch = PACKED.batch(2)
    batch[argument][0, 0] = 21
    with pytest.raises(RunError, match="an op failed"):
        on_ranks(2, lambda: PACKED.pipeline(mp_degree=2, schedule_mode="1F1B").step(*batch))


def test_weights_that_stay_whole_are_announced():
    problem = language_problem(BLOCKS["three_heads"][0])
    with pytest.warns(UserWarning, match=r"4 weight\(s\) stay whole, such as block.q.weight"):
        on_ranks(2, problem.pipeline, mp_degree=2, schedule_mode="1F1B")


@pytest.mark.ranks(2)
def test_the_memory_estimate_holds_under_sequence_parallelism():
    options = {"mp_degree": 2, "sequence_parallel": True, "accumulate_steps": 2}
    estimated, measured = estimated_and_measured(PACKED, clipped_adamw, PACKED.batch(4), **options)
    np.testing.assert_allclose(estimated[0], measured[0], rtol=0.002)
    assert estimated[1] == measured[1]
