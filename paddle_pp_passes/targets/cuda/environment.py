"""The settings of CUDA's driver and of NCCL that a plan with overlapped transfers needs.

The driver reads its own when it starts, which importing Paddle's GPU build already causes. NCCL
reads its own at the first communicator.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.hardware.description import ALL_TO_ALL_CHANNELS, MAX_P2P_CHANNELS

LOADING, CONNECTIONS = "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS"
_DEFAULT_CONNECTIONS, MOST_CONNECTIONS = 8, 32
DRIVER_SETTINGS = {LOADING: "EAGER", CONNECTIONS: str(MOST_CONNECTIONS)}

RUNTIME_CONNECT, P2P_CHANNELS = "NCCL_RUNTIME_CONNECT", "NCCL_MAX_P2P_NCHANNELS"
# From NCCL 2.22 on, each algorithm is otherwise connected at its first use, while the host waits.
NCCL_SETTINGS = {RUNTIME_CONNECT: "0", P2P_CHANNELS: str(MAX_P2P_CHANNELS)}

# So that float32 products are in float32, whatever this build's default is.
PADDLE_SETTINGS = {"FLAGS_cublas_allow_tf32": "0"}

SETTINGS = DRIVER_SETTINGS | NCCL_SETTINGS | PADDLE_SETTINGS

_MODES = {1: "EAGER", 2: "LAZY"}  # CUmoduleLoadingMode
_WAY_ROUND = 'or use stream_sync="explicit", which overlaps nothing'


def missing_settings(
    environment: Mapping[str, str], settings: Mapping[str, str] = SETTINGS
) -> dict[str, str]:
    return {name: value for name, value in settings.items() if not environment.get(name)}


def all_to_all_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """What a plan with an all-to-all changes, unless the user has set another number."""
    is_ours = environment.get(P2P_CHANNELS) == NCCL_SETTINGS[P2P_CHANNELS]
    return {P2P_CHANNELS: str(ALL_TO_ALL_CHANNELS)} if is_ours else {}


def connects_lazily(environment: Mapping[str, str]) -> bool:
    return environment.get(RUNTIME_CONNECT) != NCCL_SETTINGS[RUNTIME_CONNECT]


def driver_loading_mode() -> str | None:
    """None if the driver has not started in this process. Asking does not start it."""
    mode = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuModuleGetLoadingMode(ctypes.byref(mode))
    except (OSError, AttributeError):
        return None
    return None if failed else _MODES[mode.value]


def check_settings(environment: Mapping[str, str], loading_mode: str | None, queues: int) -> None:
    """For a plan that needs that many hardware queues, and a driver that started in that mode."""
    if (loading := environment.get(LOADING) or "EAGER").upper() != "EAGER":
        raise SetupError(
            f"{LOADING} is {loading!r}. Loading a kernel then waits for every stream, a blocked "
            f"send included, which can deadlock this plan; set it to EAGER, {_WAY_ROUND}"
        )
    queues, given = min(queues, MOST_CONNECTIONS), environment.get(CONNECTIONS)
    if given and not (given.strip().isdecimal() and int(given) >= queues):
        raise SetupError(
            f"{CONNECTIONS} is {given!r}, and this plan has {queues} streams and communicators. "
            "Two that share a hardware queue hold each other up, which can deadlock it; set it to "
            f"{MOST_CONNECTIONS}, {_WAY_ROUND}"
        )
    if loading_mode == "LAZY" or (not given and queues > _DEFAULT_CONNECTIONS):
        wanted = " ".join(f"{name}={value}" for name, value in DRIVER_SETTINGS.items())
        raise SetupError(
            "CUDA started in this process, as Paddle was imported, without the settings that keep "
            f"this plan from deadlocking; start the script with {wanted}, {_WAY_ROUND}"
        )
