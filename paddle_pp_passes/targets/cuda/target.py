"""NVIDIA GPUs as a target."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import cast

from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.runtime.paddle_version import require_paddle
from paddle_pp_passes.targets.base import Communicator, Machine, Target
from paddle_pp_passes.targets.cuda import environment as cuda_environment
from paddle_pp_passes.targets.cuda import footprint
from paddle_pp_passes.targets.registry import machine_for


class CUDA(Target):
    machine = "paddle_pp_passes.targets.cuda.target:CUDAMachine"
    backend = "paddle_pp_passes.targets.cuda.backend:CUDABackend"
    device = "paddle_pp_passes.targets.cuda.device:CUDADevice"
    name = "gpu"
    usual_hardware = "a100"
    alignment = 256
    has_streams = True
    has_own_memory = True
    # With fewer tokens, reading and writing the float32 accumulator outlasts the product.
    head_piece = (2048, 2**28)
    has_fused_kernels = True
    hardware_queues = cuda_environment.MOST_CONNECTIONS
    launch_queue = footprint.LAUNCH_QUEUE
    float_dtypes = ("float64", "float32", "float16", "bfloat16")

    def library_bytes(
        self, communicators: Sequence[Communicator], compute_capability: float | None
    ) -> dict[str, int]:
        nccl = footprint.nccl_bytes(communicators, compute_capability or 0)
        return {"NCCL": nccl, "CUDA's context": footprint.CONTEXT_BYTES}


class CUDAMachine(Machine):
    def require(self, ranks: int) -> None:
        require_paddle()
        if (found := self.device_count()) is None:
            raise SetupError(
                "the job asks for device gpu, but this Paddle is a CPU build; take "
                "paddlepaddle-gpu 3.3.1 by Paddle's install guide, or run on the CPU with "
                "-o Global.device=cpu"
            )
        if found < ranks:
            raise SetupError(
                f"the job needs {ranks} GPUs on this machine, and Paddle sees {found}; lower the "
                "degrees, or start it on several machines with paddle.distributed.launch --nnodes"
            )

    def device_count(self) -> int | None:
        """None if this build of Paddle has no such devices."""
        import paddle

        return int(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else None

    def ranks_to_fill(self) -> int | None:
        return self.device_count()

    def identity(self) -> str | None:
        import paddle

        if not self.device_count():
            return None
        return f"{paddle.__version__} {paddle.device.cuda.get_device_name(_own_gpu())}"

    def compute_capability(self) -> float | None:
        import paddle

        if not (paddle.is_compiled_with_cuda() and self.device_count()):
            return None
        major, minor = paddle.device.cuda.get_device_capability(_own_gpu())
        return float(f"{major}.{minor}")

    def driver_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        return cuda_environment.missing_settings(environment)

    def prepare_process(self, local_ranks: int) -> None:
        if self.loading_mode() is None:
            os.environ.update(self.driver_environment(os.environ))
        self.require(local_ranks)
        import paddle

        if not paddle.distributed.is_initialized():  # Or NCCL may have read its settings already.
            settings = cuda_environment.NCCL_SETTINGS
            os.environ.update(cuda_environment.missing_settings(os.environ, settings))

    def loading_mode(self) -> str | None:
        """How the driver loads kernels: EAGER, LAZY, or None if it has not started."""
        return cuda_environment.driver_loading_mode()


def _own_gpu() -> int:
    """The one that the launcher chose for this process. A host's GPUs may differ."""
    import paddle

    return int(paddle.distributed.ParallelEnv().device_id)


def cuda_machine() -> CUDAMachine:
    return cast(CUDAMachine, machine_for(CUDA.name))
