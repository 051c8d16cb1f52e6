"""Compiling the kernels, once for each source, Paddle build and processor, and calling them."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import warnings
from pathlib import Path

import paddle

from paddle_pp_passes.hardware.measured import cache_folder
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.library_cache import built_once
from paddle_pp_passes.paddle_internals.private import _C_ops, core

_SOURCE = Path(__file__).with_name("source")
_PADDLE = Path(paddle.__file__).parent
_TIMEOUT = 600
_FLAGS = (
    *("-std=c++17", "-O3", "-march=native", "-mprefer-vector-width=512", "-fopenmp-simd"),
    # Unlike -ffast-math, these leave NaNs and infinities as they are.
    *("-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared"),
)
_SEARCH_FLAGS = ("-L", "-Wl,-rpath,")
_LIBRARIES = ("-lpaddle", "-lphi_core", "-lcommon", "-lmklml_intel")


@functools.cache
def load() -> str | None:
    """Register the ops with Paddle. Returns why that cannot be done, if it cannot."""
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not (_PADDLE / "libs" / "libmklml_intel.so").exists():
        return "this build of Paddle has no MKL"
    if shutil.which(compiler[0]) is None:
        return f"there is no C++ compiler ({compiler[0]})"
    try:
        core.load_op_meta_info_and_register_op(str(_built(compiler)))
    except (OSError, RuntimeError, ValueError, subprocess.SubprocessError) as error:
        details = getattr(error, "stderr", None) or str(error)
        reason = f"the fused CPU kernels could not be built: {details[:500]}"
        warnings.warn(f"{reason}\nPaddle's own are used, which are slower", stacklevel=2)
        return reason
    return None


def call(name: str, *arguments: Value | float) -> list[Value]:
    """Insert one of the ops. Its operands come first, then its attributes."""
    return list(_C_ops._run_custom_op(name, *arguments))


def _built(compiler: list[str]) -> Path:
    def run(*arguments: str, source: str = "") -> str:
        command = [*compiler, *_FLAGS, "-x", "c++", "-", *arguments]
        return subprocess.run(
            command, input=source, capture_output=True, text=True, check=True, timeout=_TIMEOUT
        ).stdout

    files = sorted(_SOURCE.iterdir())
    # The compiler's own macros name it, and each instruction set that it will use.
    tools = run("-E", "-dM"), _FLAGS, paddle.version.commit, _PADDLE
    key = repr((tools, [file.read_bytes() for file in files]))
    library = cache_folder() / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:12]}.so"

    def build(output: Path) -> None:
        run(
            *("-isystem", str(_PADDLE / "include"), f"-I{_SOURCE}", "-o", str(output)),
            *(f"{flag}{_PADDLE / f}" for flag in _SEARCH_FLAGS for f in ("libs", "base")),
            *_LIBRARIES,
            # As one unit, since most of the time goes into Paddle's headers.
            source="".join(f'#include "{f.name}"\n' for f in files if f.suffix == ".cc"),
        )

    return built_once(library, build)
