"""The CPU's fast path: threads per rank, MKL's code path and glibc's allocator.

Each setting is an environment variable, and one that the user has set is left alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

_THREADS = "OMP_NUM_THREADS"
_MKL_PATH = "MKL_DEBUG_CPU_TYPE"
# Best first: a value of MKL_DEBUG_CPU_TYPE, and the instructions that its kernels use.
_MKL_PATHS = (
    ("7", {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}),
    ("5", {"avx2", "fma", "bmi2"}),
)
# By default glibc returns every freed tensor to the kernel, and the next one faults its pages in
# again. For each variable: its number for mallopt, and the value that keeps the pages.
_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**31 - 1),
    # The executor has a thread per job. With an arena each, none would reuse another's memory.
    "MALLOC_ARENA_MAX": (-8, 1),
}


def rank_environment(local_ranks: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `environment` for one of `local_ranks` ranks on this machine."""
    settings = {
        # Idle OpenMP threads otherwise spin for 200 ms, and each job has a team of its own.
        "KMP_BLOCKTIME": "0",
        _THREADS: environment.get("MKL_NUM_THREADS") or str(max(1, usable_cores() // local_ranks)),
    }
    user_chose_mkl_path = environment.keys() & {"MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"}
    if not user_chose_mkl_path and (path := mkl_code_path(_read("/proc/cpuinfo"))):
        settings[_MKL_PATH] = path
    if "glibc.malloc" not in environment.get("GLIBC_TUNABLES", ""):
        settings |= {name: str(value) for name, (_, value) in _ALLOCATOR.items()}
    return {name: value for name, value in settings.items() if name not in environment}


def tune_process(local_ranks: int) -> None:
    """Apply `rank_environment` to this process, as far as that still can be done.

    MKL reads its variables at its first call, so they are too late once Paddle has run a matmul.
    """
    settings = rank_environment(local_ranks, user_environment())
    threads = settings.pop(_THREADS, None)
    os.environ.update(settings)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for name in settings.keys() & _ALLOCATOR.keys():
            mallopt(*_ALLOCATOR[name])
    if threads and threads.isdigit():
        from paddle_pp_passes.paddle_internals.private import core

        core.set_num_threads(int(threads))


def user_environment() -> dict[str, str]:
    """This process's environment, without the thread count that Paddle's import puts there."""
    environment = dict(os.environ)
    if _paddle_set_the_threads():
        del environment[_THREADS]
    return environment


def mkl_code_path(cpuinfo: str) -> str | None:
    """The fastest MKL kernels that this processor can run, where MKL would not choose them."""
    flags = re.search(r"^flags\s*:(.*)$", cpuinfo, re.MULTILINE)
    if flags is None or "GenuineIntel" in cpuinfo:
        return None
    return next((path for path, needs in _MKL_PATHS if needs <= set(flags[1].split())), None)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := re.fullmatch(r"(\d+) (\d+)\n?", _read("/sys/fs/cgroup/cpu.max")):
        limits.append(math.ceil(int(quota[1]) / int(quota[2])))
    return min(limits)


def _paddle_set_the_threads() -> bool:
    """Whether OMP_NUM_THREADS is only the 1 that importing Paddle writes, here or in a launcher."""
    if "paddle" not in sys.modules or os.environ.get(_THREADS) != "1":
        return False
    # Paddle adds this variable just before, so a script's own assignment comes earlier in order.
    names = list(os.environ)
    if "CUSTOM_DEVICE_ROOT" not in names[: names.index(_THREADS)]:
        return False
    first_importer = os.getppid() if "PADDLE_LOG_DIR" in os.environ else os.getpid()
    with contextlib.suppress(psutil.Error):
        return _THREADS not in psutil.Process(first_importer).environ()
    return False


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
