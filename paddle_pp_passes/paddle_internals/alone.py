"""Letting code that builds a whole model believe that its process is the only one.

A library that finds peers loads its weights with collectives, over a process group of its own.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import paddle

from paddle_pp_passes.paddle_internals.patching import applied, around

_ALONE = {"rank": 0, "local_rank": 0, "world_size": 1, "nranks": 1}
_MADE_WHILE_LOADING = ".auto_generated.metadata"


def as_only_process() -> AbstractContextManager[None]:
    answers = [("paddle.distributed:ParallelEnv", name, value) for name, value in _ALONE.items()]
    return applied([*answers, around("paddle.distributed:load_state_dict", _load_through_links)])


def _load_through_links(
    load: Callable[..., Any], state_dict: Any, path: str, *args: Any, **kwargs: Any
) -> Any:
    """Paddle writes an index into the folder that it loads, over which the ranks would race."""
    if paddle.nn.initializer.lazy_init.lazy_init_helper().state:  # It would skip them, silently.
        raise RuntimeError("the weights to load are not initialized")
    if not Path(path).is_dir():
        return load(state_dict, path, *args, **kwargs)
    files = list(Path(path).absolute().iterdir())
    has_tensors = any(file.suffix == ".safetensors" for file in files)
    with tempfile.TemporaryDirectory(prefix="paddle-pp-weights-") as own:
        for file in files:
            if not (has_tensors and file.name.endswith(_MADE_WHILE_LOADING)):
                Path(own, file.name).symlink_to(file)
        return load(state_dict, own, *args, **kwargs)
