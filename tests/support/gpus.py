"""Where tests marked `gpus(n)` run: on real GPUs with a GPU build, and else on virtual ones."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from paddle_pp_passes.targets.cuda.environment import SETTINGS
from tools.virtual_gpu import build, driver

TOOL = Path(__file__).parents[2] / "tools" / "virtual_gpu"


def require_virtual_gpus():
    try:
        build.plugin_folder()
    except build.Unavailable as reason:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(str(reason), pytrace=False)
        pytest.skip(str(reason))


def launch_prefix(count):
    """What goes before a command that needs that many GPUs."""
    import paddle

    settings = ["env", *(f"{name}={value}" for name, value in SETTINGS.items())]
    if paddle.is_compiled_with_cuda():
        if paddle.device.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")
        # TF32 rounds far above the tests' tolerances.
        return [*settings, "NVIDIA_TF32_OVERRIDE=0"]
    require_virtual_gpus()
    return [*settings, sys.executable, TOOL]


def fail_on_faults():
    if driver.is_active() and (faults := driver.take_faults()):
        pytest.fail("the virtual GPU found:\n" + "\n".join(faults), pytrace=False)


@contextmanager
def no_host_waits(*, but_for_counts=False):
    """Fails if a job in the block makes the host wait for the device. Real GPUs cannot tell.

    The step ends at OPTIMIZE, before which the host reads the loss and the gradient norm.
    A download of counts waits for its own stream alone.
    """
    if driver.is_active():
        driver.take_host_waits()
    yield
    if driver.is_active():
        waits = [wait for wait in driver.take_host_waits() if not wait.endswith("OPTIMIZE")]
        allowed = ("a copy to the host in", "a stream sync in") if but_for_counts else ()
        assert all(wait.startswith(allowed) for wait in waits), waits
