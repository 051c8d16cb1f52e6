"""The driver's settings: given to ranks, and refused where they could deadlock a plan."""

import os
from unittest import mock

import paddle
import pytest

from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.targets.cuda import device
from paddle_pp_passes.targets.cuda.environment import CONNECTIONS, LOADING, NCCL_SETTINGS, SETTINGS
from paddle_pp_passes.targets.cuda.target import CUDA, CUDAMachine
from tests.support.plans import gpu_unit
from tests.support.problems import SMALL_MLP


class Machine(CUDAMachine):
    def __init__(self, started_as=None):
        self._mode = started_as

    def loading_mode(self):
        return self._mode

    def device_count(self):
        return 8

    def check_environment(self, unit):
        with mock.patch.object(device, "cuda_machine", lambda: self):
            device.CUDADevice(CUDA()).check_environment(unit)


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in SETTINGS})


@pytest.fixture(scope="module")
def pipelined():
    cuts = ("layers.3", "layers.6")
    return gpu_unit(SMALL_MLP.fixed(), pp_degree=3, dp_degree=2, split_points=cuts)


def test_new_ranks_get_what_the_user_has_not_set():
    others = {LOADING: "EAGER", "NCCL_RUNTIME_CONNECT": "0", "NCCL_MAX_P2P_NCHANNELS": "2"}
    others |= {"FLAGS_cublas_allow_tf32": "0"}
    assert Machine().launch_environment(2, {}) == others | {CONNECTIONS: "32"}
    assert Machine().launch_environment(2, {CONNECTIONS: "16"}) == others


@pytest.mark.parametrize("has_groups", [False, True])
def test_a_script_gets_nccls_settings_unless_it_may_have_read_them(monkeypatch, has_groups):
    monkeypatch.setattr(paddle.distributed, "is_initialized", lambda: has_groups)
    Machine("LAZY").prepare_process(2)
    assert os.environ.keys() & SETTINGS.keys() == (set() if has_groups else NCCL_SETTINGS.keys())


def test_a_script_gets_them_if_cuda_has_not_started(pipelined):
    Machine().prepare_process(2)
    assert {name: os.environ[name] for name in SETTINGS} == SETTINGS
    Machine("EAGER").check_environment(pipelined)


@pytest.mark.parametrize("mode", ["LAZY", "EAGER"])
def test_a_script_in_which_cuda_has_started_is_refused(pipelined, mode):
    machine = Machine(mode)
    machine.prepare_process(2)
    with pytest.raises(SetupError, match=f"CUDA started .* {LOADING}=EAGER {CONNECTIONS}=32"):
        machine.check_environment(pipelined)


def test_settings_that_a_script_made_too_late_are_refused(pipelined):
    os.environ |= SETTINGS
    with pytest.raises(SetupError, match="CUDA started"):
        Machine("LAZY").check_environment(pipelined)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (LOADING, "LAZY", "set it to EAGER"),
        (CONNECTIONS, "1", "has 12 streams and communicators"),
        (CONNECTIONS, "11", "set it to 32"),
        (CONNECTIONS, "many", "is 'many'"),
    ],
)
def test_a_setting_that_can_deadlock_the_plan_is_refused(pipelined, name, value, message):
    os.environ[name] = value
    with pytest.raises(SetupError, match=message):
        Machine().check_environment(pipelined)


@pytest.mark.parametrize(
    "options", [{"dp_degree": 2}, {"pp_degree": 2, "stream_sync": "explicit"}], ids=str
)
def test_any_setting_serves_a_plan_that_leaves_no_send_open(options):
    os.environ |= {LOADING: "LAZY", CONNECTIONS: "1"}
    Machine("LAZY").check_environment(gpu_unit(SMALL_MLP.fixed(), **options))


def test_a_rank_with_more_streams_than_queues_meets_its_transfers_in_one_order(monkeypatch):
    def orders(**options):
        unit = gpu_unit(SMALL_MLP.fixed(), pp_degree=2, schedule_mode="1F1B", **options)
        return [list(map(str, plan.jobs)) for plan in unit.plans.values()]

    paired = orders(stream_sync="explicit")
    monkeypatch.setattr(CUDA, "hardware_queues", 9)  # Two links and the world, and Paddle's own.
    assert orders() != paired
    monkeypatch.setattr(CUDA, "hardware_queues", 8)
    assert orders() == paired
