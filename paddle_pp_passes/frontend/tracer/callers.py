"""Whose code is running: the user's, which is traced as it is, or a library's."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from paddle_pp_passes.ir import ops

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE = Path(__file__).parents[2]
_TRACER = f"{Path(__file__).parent}{os.sep}"
_MODELS = f"{_PACKAGE / 'models'}{os.sep}"
# Paddle's functions call into these.
_HELPERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("numpy", "opt_einsum"))
# These build the program, and know what -1 means in a type.
_PADDLES_CORE = (
    *("autograd", "base", "decomposition", "distributed/auto_parallel", "framework", "jit"),
    *("pir", "static", "tensor/einsum", "utils"),
)


@functools.cache
def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD) and "-packages" not in path


@functools.cache
def is_users(path: str) -> bool:
    """The built-in models count as the user's, and so do libraries of models."""
    if path.startswith((*ops.LIBRARY_FOLDERS, f"{_PACKAGE}{os.sep}")):
        return path.startswith(_MODELS)
    return not is_standard(path) and not any(folder in path for folder in _HELPERS)


@functools.cache
def is_paddles_maths(path: str) -> bool:
    """Paddle's functions of tensors, its layers and its models."""
    if not path.startswith(ops.LIBRARY_FOLDERS[0]):
        return False
    inner = Path(path).relative_to(ops.LIBRARY_FOLDERS[0]).as_posix()
    return inner == "base/variable_index.py" or not inner.startswith(_PADDLES_CORE)


def is_users_own(item: object) -> bool:
    """For a class, a function or a module."""
    name = (
        item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", "builtins")
    )
    if path := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
        return is_users(path)
    return str(name).partition(".")[0] not in (*sys.stdlib_module_names, "paddle", "numpy")


@functools.cache
def _is_between(path: str) -> bool:
    return is_standard(path) or _HELPERS[0] in path


def user_frame(depth: int = 1) -> FrameType | None:
    """The caller of the function that asks, if it is the user's, past Python's and NumPy's code."""
    frame = sys._getframe(depth + 1)
    while frame.f_back and _is_between(frame.f_code.co_filename):
        frame = frame.f_back
    return frame if is_users(frame.f_code.co_filename) else None


def asking_frame() -> FrameType:
    """The innermost one that is not the tracer's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_TRACER):
        frame = frame.f_back
    return frame


def current_line() -> str:
    return next(user_lines(traceback.walk_stack(sys._getframe())), "")


def user_lines(frames: Iterable[tuple[FrameType, int]]) -> Iterator[str]:
    for frame, number in frames:
        if is_users(frame.f_code.co_filename) and number:
            yield line_of(frame.f_code, number)


def line_of(code: CodeType, number: int) -> str:
    source = linecache.getline(code.co_filename, number).strip()
    return f'  File "{code.co_filename}", line {number}, in {code.co_name}: {source}'
