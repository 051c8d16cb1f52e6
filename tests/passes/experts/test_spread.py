"""Expert parallelism trains like plain Paddle. No token goes to the last expert."""

import pytest

from tests.support import mixtures
from tests.support.mixtures import problem
from tests.support.reference import assert_trains_like_plain_paddle, clipped_adamw, sgd


def train(task, optimizer=sgd, **options):
    pipe, _ = assert_trains_like_plain_paddle(task, optimizer, accumulate_steps=2, **options)
    pipe.close()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("form", [*mixtures.STACKED, mixtures.zero_token])
def test_each_form_in_a_pipeline(form):
    train(problem(form), dp_degree=2, ep_degree=2, pp_degree=2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ep_degree", [1, 2, 4])
@pytest.mark.parametrize("free_axes", [(), (0, 1)])
def test_with_tensor_parallelism(ep_degree, free_axes):
    task = problem(mixtures.stacked_loop, free_axes=free_axes)
    train(task, clipped_adamw, steps=2, dp_degree=2, mp_degree=2, ep_degree=ep_degree)


@pytest.mark.gpus(4)
def test_on_gpus():
    train(
        problem(mixtures.stacked_loop).fixed(), dp_degree=2, ep_degree=2, pp_degree=2, device="gpu"
    )
