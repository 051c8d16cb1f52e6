"""Checks that a usable Paddle is installed."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import warnings

from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.garbage import without_collection
from paddle_pp_passes.paddle_internals import names
from paddle_pp_passes.paddle_internals.patching import entries
from paddle_pp_passes.runtime import paddle_trial

OLDEST_PADDLE = NEWEST_PADDLE = (3, 3)
CHECKED_RELEASE = "3.3.1"
"""The tests run on it. Any other is examined before it is used."""

_LOG_LEVEL = "GLOG_minloglevel"
_INSTALL = (
    f"install it with pip install paddlepaddle=={CHECKED_RELEASE} setuptools, "
    f"or for GPUs take paddlepaddle-gpu {CHECKED_RELEASE} by Paddle's install guide"
)


def require_paddle() -> None:
    """Import Paddle, or raise `SetupError` if it is missing, broken, old or lacks a name."""
    try:
        with warnings.catch_warnings(), without_collection():
            warnings.filterwarnings("ignore", "No ccache found")
            import paddle
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "paddle"
        problem = "is not installed" if missing else f"cannot be imported ({error})"
        raise SetupError(f"PaddlePaddle {problem}; {_INSTALL}") from None
    check_version(version := getattr(paddle, "__version__", "of an unknown version"))
    if version != CHECKED_RELEASE:
        _check_names(version)


def require_working_paddle() -> None:
    """`require_paddle`, for running a plan. On another release, a small one is tried first."""
    require_paddle()
    import paddle

    if paddle.__version__ != CHECKED_RELEASE and (problem := paddle_trial.problem()):
        raise _unusable(paddle.__version__, f"fails a trial run of a small pipeline: {problem}")


@functools.cache
def _check_names(version: str) -> None:
    import paddle

    sources = names.sources(with_cuda=paddle.is_compiled_with_cuda())
    with without_collection():
        missing = names.missing_names(sources)
    if missing:
        listed = ", ".join(f"{name} ({where})" for name, where in missing.items())
        raise _unusable(version, f"lacks what this package uses: {listed}")


def _unusable(version: str, problem: str) -> SetupError:
    return SetupError(
        f"PaddlePaddle {version} {problem}. Release {CHECKED_RELEASE} works; {_INSTALL}"
    )


def require_quiet_paddle() -> None:
    """`require_paddle` for a process that shows on the screen: Paddle will log errors only."""
    warnings.filterwarnings("ignore", module=r"paddle\.")
    # It is read at the import. Ranks that start later log to files, in full.
    with entries(os.environ, {_LOG_LEVEL: os.environ.get(_LOG_LEVEL, "2")}):
        require_paddle()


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
            f"PaddlePaddle {version} is newer than any that this package was checked on. Before a "
            "long run, compare a step with plain Paddle's, by pipe.check or paddle-pp check",
            stacklevel=2,
        )
