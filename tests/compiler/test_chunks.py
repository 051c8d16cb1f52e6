"""`auto` also chooses how many stages each rank has."""

from dataclasses import replace
from functools import partial

import pytest

from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.models.gpt import GPT, GPTConfig
from paddle_pp_passes.passes.partition.fit_schedule import SCHEDULE_SEARCH
from tests.support.problems import tokens
from tests.support.reference import Problem, assert_trains_like_plain_paddle

WIDE = Problem(lambda: GPT(GPTConfig(32, 256, 2, 4, 128)), partial(tokens, length=128)).fixed()
JOB = {"microbatch_size": 4, "pp_degree": 2, "hardware": "cpu", "fused_kernels": False}


def test_a_short_batch_gets_two_stages_per_rank_within_the_same_memory():
    chosen, single = (WIDE.compile(accumulate_steps=2, vpp_degree=n, **JOB) for n in (None, 1))
    assert (chosen.num_stages, single.num_stages) == (4, 2)
    assert estimate_step_time(chosen).seconds < 0.95 * estimate_step_time(single).seconds
    assert estimate_memory(chosen).peak_bytes <= estimate_memory(single).peak_bytes


@pytest.mark.parametrize(
    "options", [{"accumulate_steps": 64}, {"accumulate_steps": 2, "split_points": ("layers.1",)}]
)
def test_a_long_batch_and_named_cuts_keep_one(options):
    assert WIDE.compile(**JOB, **options).num_stages == 2


def test_the_choice_keeps_to_a_memory_limit():
    limit = estimate_memory(WIDE.compile(accumulate_steps=2, vpp_degree=1, **JOB)).peak_bytes
    unit = WIDE.compile(accumulate_steps=2, memory_limit=limit, **JOB)
    assert estimate_memory(unit).peak_bytes <= limit


def test_gradients():
    pipe, _ = assert_trains_like_plain_paddle(WIDE, samples=8, accumulate_steps=2, **JOB)
    assert pipe._training.num_stages == 4


def test_the_sum_of_a_tied_weights_gradients_counts_against_a_placement():
    search = WIDE.compile(accumulate_steps=2, vpp_degree=2, **JOB).get(SCHEDULE_SEARCH)
    assert {each.placement: each.extra_seconds > 0 for each in search.options} == {
        (0, 1, 1, 0): False,
        (0, 1, 0, 1): True,
    }
    for free in search.options:
        options = tuple(
            each._replace(extra_seconds=1.0 * (each != free)) for each in search.options
        )
        assert replace(search, options=options).best(()).schedule.placement == free.placement
