"""The virtual GPU catches faults that are planted in a plan after it was verified."""

import contextlib
import re

import numpy as np
import paddle
import pytest

from paddle_pp_passes.analysis.places import Places
from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.runtime.program_executor import ProgramExecutor
from paddle_pp_passes.targets.cuda import argument_places
from tests.support.plans import ops_in
from tests.support.problems import MLP, SMALL_MLP, vectors
from tests.support.reference import Problem
from tests.tools import hangs
from tools.virtual_gpu import driver

pytestmark = pytest.mark.gpus(2)


def pipeline(problem=None, **options):
    if not driver.is_active():
        pytest.skip("a real GPU reports no faults")
    options = {"schedule_mode": "1F1B", "split_points": ("layers.4",), **options}
    problem = problem or SMALL_MLP.fixed()
    return problem.pipeline(device="gpu", pp_degree=2, accumulate_steps=3, **options)


def assert_a_step_finds(pipe, rank, pattern):
    with contextlib.suppress(RunError):  # A race may read memory that is still NaN.
        pipe.step(*SMALL_MLP.batch(6))
    faults = driver.take_faults()
    if pipe.rank == rank:
        assert any(re.fullmatch(f"rank {rank}: {pattern}", fault) for fault in faults), faults
    else:
        assert faults == []


def test_a_dropped_event():
    pipe = pipeline()
    for op in ops_in(pipe._training, "stage1.RECV_F"):
        streams.await_events(op, ())
    race = r"race: \w+ in job 1F0 reads memory that recv in job 1RECV_F0 writes on another .*"
    assert_a_step_finds(pipe, 1, race)


def test_a_dropped_alias():
    pipe = pipeline()
    (alias,) = ops_in(pipe._training, "stage0.SEND_F", "share_data")
    alias.result(0).replace_all_uses_with(alias.operand_source(0))
    alias.erase()
    race = r"race: \w+ in job 0B0 may be given freed memory that send in job 0SEND_F0 still .*"
    assert_a_step_finds(pipe, 0, race)


def test_a_device_sync_that_does_not_deadlock(monkeypatch):
    pipe = pipeline(schedule_mode="FThenB", record_times=True)
    hangs.sync_at_each_event(monkeypatch.setattr)
    driver.take_host_waits()
    pipe.step(*SMALL_MLP.batch(6))
    assert f"a device sync in job {pipe.rank}B2" in driver.take_host_waits()


class DividedBySize(MLP):
    def forward(self, x, y):
        for layer in self.layers:
            x = layer(x).tanh()
        return (x - y).square().sum() / x.shape[0]


def test_a_host_value_that_is_declared_on_the_device(monkeypatch):
    def without_host_variables(plan):
        places = Places(plan)
        places.host_variables = set()
        return places

    pipe = pipeline(Problem(DividedBySize, vectors))
    if pipe.rank == 1:
        monkeypatch.setattr(argument_places, "Places", without_host_variables)
        monkeypatch.setattr(ProgramExecutor, "_find_strays", lambda *_: {})  # It would copy it.
    assert_a_step_finds(
        pipe, 1, "host pointer: input 1 of divide_grad in job 1B0 is in host memory"
    )


def test_a_kernel_that_runs_past_the_end_of_its_tensors():
    place = pipeline()._state.place
    scores = paddle.to_tensor(np.zeros((1, 3, 32, 32), "float32"), place=place)
    paddle._C_ops.fused_softmax_mask_upper_triangle(scores)
    found = [fault.partition("triangle outside a job ")[2] for fault in driver.take_faults()]
    assert found == [f"{verb} past the end of a tensor" for verb in ("reads", "writes")]


def test_a_write_past_the_end_of_device_memory():
    place = pipeline()._state.place
    whole = paddle.to_tensor(np.zeros(64, "float32"), place=place)
    whole.get_tensor()._set_dims([65])
    paddle._C_ops.fill_diagonal_(whole.as_strided([2, 2], [63, 1]), 1.0, 0, False)
    assert any("writes past the end of a tensor" in fault for fault in driver.take_faults())


def test_a_misaligned_view():
    pipe = pipeline()
    (store,) = pipe._state.stores().values()
    if pipe.rank == 0:
        bucket = paddle.base.core.DenseTensor()
        bucket.set(np.zeros(9, "float32"), store.place)
        store.tensor("layers.0.bias")._share_data_with(bucket._slice(1, 9))
    assert_a_step_finds(pipe, 0, r"misaligned view: \w+ in job 0F0 uses a tensor that starts 4 .*")
