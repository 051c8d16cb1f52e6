"""`python tools/virtual_gpu COMMAND`: its exit status, its refusals, and runs that hang."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.support.commands import Started, losses, tiny
from tests.support.gpus import TOOL, require_virtual_gpus
from tools.virtual_gpu import build

pytestmark = pytest.mark.virtual_gpu


def run(folder, *command, **environment):
    with Started(folder, TOOL, *command, **environment) as started:
        return started.result(170)


def hang(folder, name, ranks=2, **environment):
    require_virtual_gpus()
    launch = ["python", "-m", "paddle.distributed.launch", "--host", "127.0.0.1"]
    script = Path(__file__).with_name("hangs.py")
    return run(folder, *launch, "--nproc_per_node", ranks, script, name, **environment)


def test_a_device_sync_between_jobs_is_a_deadlock(tmp_path):
    result = hang(tmp_path, "device_sync")
    assert result.status != 0
    wait = r"rank \d: deadlock: a device sync in job \w+ waits for send in job \dSEND_[FB]\d"
    assert re.search(wait, result.errors), result


def test_a_dropout_seed_on_the_device_is_a_deadlock(tmp_path):
    result = hang(tmp_path, "seed_on_the_device")
    assert result.status != 0
    wait = r"rank \d: deadlock: the blocking copy of dropout in job \dF\d waits for send in job"
    assert re.search(wait, result.errors), result


def test_a_stalled_peer_ends_the_script_with_the_job_and_the_peer(tmp_path):
    result = hang(tmp_path, "stalled_peer", ranks=3, NCCL_RUNTIME_CONNECT="1")
    # On the way: where NCCL connects lazily, the warm-up has left nothing for the first step.
    waits = re.search("waits: .*", result.output)[0]
    assert "OPTIMIZE" in waits and "connecting" not in waits
    assert result.status != 0
    error = (
        r"RunError: rank 0 has waited .* in job 0RECV_B0 for rank 1 on ring link 1>0, which is not "
        r"at fault\. The cause: rank 2 has stalled at .*hangs\.py:\d+, in stalled_peer"
    )
    assert re.search(error, result.output), result
    assert "deadlock" not in result.errors


def test_train_gives_its_ranks_the_drivers_settings_and_traces_a_step(tmp_path):
    require_virtual_gpus()
    job = tiny(
        "Global.device=gpu",
        "Engine.mix_precision={enable: true, dtype: bfloat16}",
        "Model.hidden_dropout_prob=0.1",
        "Distributed.pipeline.schedule_mode=1F1B",
        f"Engine.save_load.output_dir={tmp_path}",
    )
    train = ["python", "-m", "paddle_pp_passes", "train", "--trace", "trace.json", *job]
    result = run(tmp_path, "env", "-u", "CUDA_MODULE_LOADING", *train)
    assert result.status == 0, result
    assert len(losses(tmp_path)) == 4
    assert json.loads((tmp_path / "trace.json").read_text())


LAZY_AND_MISALIGNED = """
import paddle
from virtual_gpu import driver
from tests.support.problems import SMALL_MLP

pipe = SMALL_MLP.fixed().pipeline(device="gpu")
(store,) = pipe._state.stores().values()
bucket = paddle.zeros([9])
store.tensor("layers.0.bias")._share_data_with(bucket.get_tensor()._slice(1, 9))
for _ in range(2):
    pipe.step(*SMALL_MLP.batch(2))
    print(driver.take_host_waits())
"""


def test_a_lazy_first_launch_drains_and_a_fault_fails_a_command_that_succeeds(tmp_path):
    require_virtual_gpus()
    result = run(tmp_path, "python", "-c", LAZY_AND_MISALIGNED, CUDA_MODULE_LOADING="LAZY")
    first, second = result.output.splitlines()
    assert "the first launch of tanh in job 0F0" in first
    assert "first launch" not in second
    assert result.status == 1
    assert "virtual GPU: rank 0: misaligned view" in result.errors


@pytest.mark.parametrize(
    ("command", "status"),
    [(["true"], 0), (["sh", "-c", "exit 3"], 3), (["no-such-command"], 127), ([], 2)],
)
def test_the_exit_status_is_the_commands(tmp_path, command, status):
    require_virtual_gpus()
    assert run(tmp_path, *command).status == status


def test_sigterm_reaches_the_command(tmp_path):
    require_virtual_gpus()
    with Started(tmp_path, TOOL, "sh", "-c", "echo up; exec sleep 60") as started:
        started.wait_for_output("up")
        started.process.terminate()
        assert started.result().status == 128 + signal.SIGTERM


def test_a_damaged_plugin_is_built_again_and_a_sound_one_is_not(tmp_path, monkeypatch):
    require_virtual_gpus()
    outputs = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "_compile", lambda *a: outputs.append(a[-1].write_bytes(bytes(99))))
    file = build.plugin_folder() / build.LIBRARY
    sound = file.read_bytes()
    assert build.plugin_folder() == file.parent and len(outputs) == 1
    file.write_bytes(sound[1:])
    assert (build.plugin_folder() / build.LIBRARY).read_bytes() == sound


def test_without_a_compiler_it_says_what_to_install(tmp_path):
    require_virtual_gpus()
    result = run(tmp_path, "true", CXX="no-such-compiler", XDG_CACHE_HOME=str(tmp_path))
    assert result.status == 2
    assert "apt-get install g++" in result.errors


def test_another_build_of_paddle_is_refused(tmp_path):
    require_virtual_gpus()
    (tmp_path / "paddle" / "version").mkdir(parents=True)
    (tmp_path / "paddle" / "__init__.py").touch()
    version = "full_version, commit, cuda_version = '3.4.0', 'abc', 'False'"
    (tmp_path / "paddle" / "version" / "__init__.py").write_text(version)
    other = ["env", f"PYTHONPATH={tmp_path}", "python", TOOL, "true"]
    result = run(tmp_path, *other)
    assert result.status == 2
    assert "this is a CPU build of 3.4.0" in result.errors
