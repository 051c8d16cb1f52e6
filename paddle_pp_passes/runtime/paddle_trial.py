"""Trying a small pipeline on a Paddle that was not checked, against its own dynamic mode.

Names that are all there may yet behave differently. The trial has a process of its own, so that a
crash is an answer too, and the caller's random numbers and modes stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

_TIMEOUT = 600
_TRIAL = "paddle_pp_passes.trial"
_PACKAGE = Path(__file__).parents[1]


@functools.cache
def problem() -> str | None:
    """What went wrong, if anything. A success is remembered for this build of Paddle."""
    import paddle

    from paddle_pp_passes.hardware.measured import cache_folder

    changed = max(path.stat().st_mtime for path in _PACKAGE.rglob("*.py"))
    build = repr((paddle.__version__, paddle.version.commit, paddle.__file__, changed))
    passed = cache_folder() / f"trial-{hashlib.sha256(build.encode()).hexdigest()[:12]}"
    if passed.exists() or getattr(sys.modules["__main__"].__spec__, "name", None) == _TRIAL:
        return None
    # As a process that no launcher has started, on the CPU.
    environment = {
        name: value for name, value in os.environ.items() if "PADDLE_TRAINER" not in name
    }
    environment |= {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    command = [sys.executable, "-m", _TRIAL]
    try:
        trial = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it has not ended in {_TIMEOUT} s"
    if trial.returncode:
        said = trial.stdout.strip() or f"it has crashed with status {trial.returncode}"
        return f"{said} (to repeat it: python -m {_TRIAL})"
    with contextlib.suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return None
