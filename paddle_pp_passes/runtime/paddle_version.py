"""Checks that a usable Paddle is installed."""

from __future__ import annotations

import importlib.util
import os
import re
import warnings

from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.garbage import without_collection

OLDEST_PADDLE = NEWEST_PADDLE = (3, 3)

_LOG_LEVEL = "GLOG_minloglevel"
_INSTALL = (
    "install it with pip install 'paddlepaddle>=3.3,<3.4' setuptools, "
    "or for GPUs take paddlepaddle-gpu 3.3 by Paddle's install guide"
)


def require_paddle() -> None:
    """Import Paddle, or raise `SetupError` if it is missing, broken or too old."""
    try:
        with warnings.catch_warnings(), without_collection():
            warnings.filterwarnings("ignore", "No ccache found")
            import paddle
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "paddle"
        problem = "is not installed" if missing else f"cannot be imported ({error})"
        raise SetupError(f"PaddlePaddle {problem}; {_INSTALL}") from None
    check_version(getattr(paddle, "__version__", "of an unknown version"))


def require_quiet_paddle() -> None:
    """`require_paddle` for a process that shows on the screen: Paddle will log errors only."""
    warnings.filterwarnings("ignore", module=r"paddle\.")
    if _LOG_LEVEL in os.environ:
        return require_paddle()
    os.environ[_LOG_LEVEL] = "2"  # read at the import
    try:
        return require_paddle()
    finally:
        del os.environ[_LOG_LEVEL]  # ranks that start later log to files, in full


def require_paddle_installed() -> None:
    """The part of `require_paddle` that does not take a second."""
    if importlib.util.find_spec("paddle") is None:
        require_paddle()


def check_version(version: str) -> None:
    """Refuse a release older than `OLDEST_PADDLE`, and warn of a newer one than was tested.

    Builds from source call themselves 0.0.0.
    """
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if release < OLDEST_PADDLE and release != (0, 0):
        raise SetupError(f"PaddlePaddle {version} is too old; {_INSTALL}")
    if release > NEWEST_PADDLE:
        warnings.warn(
            f"PaddlePaddle {version} is newer than any that this package was checked on, and its "
            f"plans rely on details of Paddle's executor; to be safe, {_INSTALL}",
            stacklevel=2,
        )
