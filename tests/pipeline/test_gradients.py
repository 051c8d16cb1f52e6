"""Every layout and schedule gives plain Paddle's gradients."""

import numpy as np
import pytest

from paddle_pp_passes.schedule import SCHEDULE_NAMES, build_schedule, write_csv
from tests.support.problems import SMALL_CONVNET, SMALL_GPT, SMALL_MLP
from tests.support.reference import (
    assert_trains_like_plain_paddle,
    clipped_adamw,
    cut,
    plain_loss,
    slow_sgd,
)
from tests.support.sampling import one_in

MODELS = [pytest.param(SMALL_MLP, id="MLP"), pytest.param(SMALL_GPT, id="GPT")]
SCHEDULES = pytest.mark.parametrize("schedule_mode", SCHEDULE_NAMES)


def on_ranks(*sizes):
    return [pytest.param(size, marks=pytest.mark.ranks(size), id=f"{size}ranks") for size in sizes]


@one_in(
    2,
    problem=MODELS,
    pp_degree=[1, 2, 3, 4, *on_ranks(2, 3, 4)],
    make_optimizer=[slow_sgd, clipped_adamw],
)
def test_weights_after_several_steps(problem, pp_degree, make_optimizer):
    assert_trains_like_plain_paddle(problem, make_optimizer, steps=3, pp_degree=pp_degree)


@one_in(3, schedule_mode=SCHEDULE_NAMES, pp_degree=[2, 3, 4], accumulate_steps=[1, 2, 3, 7, 8])
def test_every_schedule_in_one_process(schedule_mode, pp_degree, accumulate_steps):
    assert_trains_like_plain_paddle(
        SMALL_MLP,
        schedule_mode=schedule_mode,
        pp_degree=pp_degree,
        accumulate_steps=accumulate_steps,
    )


@one_in(2, schedule_mode=SCHEDULE_NAMES, pp_degree=on_ranks(2, 3))
def test_every_schedule_on_processes(schedule_mode, pp_degree):
    problem, accumulate_steps = {2: (SMALL_GPT, 7), 3: (SMALL_MLP, 2)}[pp_degree]
    assert_trains_like_plain_paddle(
        problem,
        schedule_mode=schedule_mode,
        pp_degree=pp_degree,
        accumulate_steps=accumulate_steps,
    )


@SCHEDULES
def test_convolutions_and_batch_norm_statistics(schedule_mode):
    assert_trains_like_plain_paddle(
        SMALL_CONVNET, slow_sgd, steps=2, schedule_mode=schedule_mode, pp_degree=2
    )


def test_a_schedule_file(tmp_path):
    write_csv(build_schedule("ZBV", 2, 3), tmp_path / "own.csv")
    assert_trains_like_plain_paddle(SMALL_GPT, schedule_mode=tmp_path / "own.csv", pp_degree=2)


@pytest.mark.ranks(4)
@one_in(
    2,
    layout=[(2, 1, 2, "ZBV"), (1, 2, 2, "ZBH1"), (2, 2, 1, "1F1B")],
    max_memory_size=[0, 3000, "32MiB"],
)
def test_hybrid_layouts(layout, max_memory_size):
    dp_degree, mp_degree, pp_degree, schedule_mode = layout
    assert_trains_like_plain_paddle(
        SMALL_GPT,
        clipped_adamw if max_memory_size == 3000 else slow_sgd,
        steps=2,
        dp_degree=dp_degree,
        mp_degree=mp_degree,
        pp_degree=pp_degree,
        schedule_mode=schedule_mode,
        max_memory_size=max_memory_size,
    )


@pytest.mark.ranks(4)
@SCHEDULES
def test_every_schedule_with_replicas_that_stay_equal(schedule_mode):
    pipe, _ = assert_trains_like_plain_paddle(
        SMALL_MLP, slow_sgd, steps=2, dp_degree=2, pp_degree=2, schedule_mode=schedule_mode
    )
    (store,) = pipe._state.stores().values()
    held = {name: store.read(name).tolist() for name in store.states if "@" not in name}
    copies = pipe._peers.gather(held)
    assert held
    assert copies[:2] == copies[2:]


@pytest.mark.parametrize(
    ("schedule_mode", "pp_degree"),
    [("VPP", 1), ("1F1B", 3), ("ZBV", 3), pytest.param("VPP", 2, marks=pytest.mark.ranks(2))],
)
@pytest.mark.parametrize("problem", [SMALL_GPT, SMALL_CONVNET], ids=["GPT", "ConvNet"])
def test_evaluation_before_and_after_a_step(problem, schedule_mode, pp_degree):
    pipe = problem.pipeline(
        slow_sgd, schedule_mode=schedule_mode, pp_degree=pp_degree, accumulate_steps=3
    )
    model, batch = problem.model(), problem.batch(5)
    model.eval()
    for _ in range(2):
        model.set_state_dict(pipe.state_dict())
        expected = float(plain_loss(model, cut(batch, 1)))
        np.testing.assert_allclose(pipe.evaluate(*batch), expected, rtol=1e-5)
        pipe.step(*batch)
