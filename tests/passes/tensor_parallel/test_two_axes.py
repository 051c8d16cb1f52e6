"""Weights that lie on two mesh axes at once: four tensor-parallel ranks, seen as two by two."""

import numpy as np
import pytest

from paddle_pp_passes.passes.tensor_parallel.split_model import TensorParallel, split_over
from paddle_pp_passes.passes.tensor_parallel.summary import TENSOR_PARALLEL
from tests.passes.tensor_parallel.test_split_choice import chain
from tests.passes.tensor_parallel.test_split_states import PACKED
from tests.support.reference import (
    assert_same_weights,
    assert_trains_like_plain_paddle,
    clipped_adamw,
    weights_of,
)
from tests.support.threads import on_ranks

CROSSED = {"layers.0.weight": "row", "layers.1.weight": "column"}
SHARDED = {"dp_degree": 2, "sharding_stage": 3}


def split_twice(patch, second_styles):
    def run(self, unit):
        across, along = unit.mesh.tensor.cut(2)
        split_over(unit, across, {}, with_sequence=self.sequence_parallel)
        unit.put(TENSOR_PARALLEL, split_over(unit, along, second_styles))

    patch.setattr(TensorParallel, "run", run)


@pytest.mark.parametrize(
    ("problem", "second_styles", "options", "key", "axes"),
    [
        (chain(12), CROSSED, {}, "layers.0.weight", [1, 0]),
        (chain(12), CROSSED, SHARDED, "layers.1.weight", [0, 1]),
        (PACKED, {}, {}, "block.qkv.weight", [1, 1]),
        (PACKED, {}, SHARDED | {"sequence_parallel": True}, "block.qkv.weight", [1, 1]),
    ],
    ids=["rows and columns", "sharded too", "one axis twice", "partial gradients"],
)
def test_trains_and_resumes_in_another_layout(problem, second_styles, options, key, axes, tmp_path):
    options = {"mp_degree": 4, "schedule_mode": "1F1B", "accumulate_steps": 1} | options
    batch, ranks = problem.batch(2, seed=9), 4 * options.get("dp_degree", 1)

    def go_on(pipe, load, save):
        pipe.load(tmp_path / load)
        losses = [pipe.evaluate(*batch), pipe.step(*batch)]
        pipe.save(tmp_path / save)
        return losses, weights_of(pipe)

    def train():
        pipe, _ = assert_trains_like_plain_paddle(problem, clipped_adamw, steps=2, **options)
        unit = pipe._training
        sharded = {each.name: each for bucket in unit.sharding.buckets for each in bucket.weights}
        weight = (unit.states | sharded)[key]
        assert [split.axis for _, split in weight.placement.splits] == axes
        assert 4 * weight.type.numel == unit.model.weights[key].full_type.numel
        pipe.save(tmp_path / "first")
        return go_on(pipe, "first", "second")

    def elsewhere():
        pipe = problem.pipeline(clipped_adamw, mp_degree=2, schedule_mode="1F1B")
        return go_on(pipe, "first", "third")

    with pytest.MonkeyPatch.context() as patch:
        split_twice(patch, second_styles)
        losses, weights = on_ranks(ranks, train)[0]
    other_losses, other_weights = on_ranks(2, elsewhere)[0]
    np.testing.assert_allclose(other_losses, losses, rtol=1e-5)
    assert_same_weights(other_weights, weights)
