"""The target that takes the place of "gpu": CUDA's, but for the calls that need its driver."""

from __future__ import annotations

from collections.abc import Mapping

from paddle_pp_passes.runtime.launch import tuning
from paddle_pp_passes.targets.cuda.target import CUDA, CUDAMachine

from . import driver


class VirtualGPU(CUDA):
    machine = f"{__name__}:VirtualMachine"
    backend = f"{__package__}.device:VirtualBackend"
    device = f"{__package__}.device:VirtualDevice"


class VirtualMachine(CUDAMachine):
    def device_count(self) -> int:
        from paddle.base import core

        return int(core.get_custom_device_count(driver.DEVICE_TYPE))

    def identity(self) -> None:
        """Its speed means nothing, so jobs are costed for the usual GPU."""

    def ranks_to_fill(self) -> None:
        return None

    def launch_environment(self, ranks: int, environment: Mapping[str, str]) -> dict[str, str]:
        """With the CPU's fast path, since its kernels do the work."""
        fast_path = tuning.rank_environment(ranks, environment)
        return fast_path | super().launch_environment(ranks, environment)

    def prepare_process(self, local_ranks: int) -> None:
        tuning.tune_process(local_ranks)
        super().prepare_process(local_ranks)

    def loading_mode(self) -> str:
        return "LAZY" if driver.loads_lazily() else "EAGER"
