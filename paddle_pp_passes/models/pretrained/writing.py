"""Writes a folder that `transformers` or `peft` loads."""

from __future__ import annotations

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.models.pretrained.family import ModelFamily, StoredAs
from paddle_pp_passes.models.pretrained.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    TEXT_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    json_bytes,
)
from paddle_pp_passes.runtime.checkpoint.tensor_files import LazyArray, write_tensors

# What `transformers` could prefer to our files, or mix with them.
_REPLACED = (
    *TEXT_FILES,
    WEIGHTS_INDEX,
    "model-*-of-*.safetensors",
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
)


def stored_tensors(
    family: ModelFamily, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray]
) -> dict[str, LazyArray]:
    """Hugging Face's tensors in float32, from the built-in model's weights."""
    parts: dict[str, dict[int, str]] = defaultdict(dict)
    tensors, float32 = {}, np.dtype("float32")
    read_stack = functools.lru_cache(maxsize=1)(read)  # Its experts are written in a row.

    def cut(key: str, expert: int, part: int, parts: int) -> np.ndarray:
        return np.split(read_stack(key)[expert], parts, -1)[part].T

    for key, shape in shapes.items():
        form = family.stored_as(key)
        if not form.matrices:
            parts[form.name][form.part] = key
        for expert in range(shape[0] if form.matrices else 0):
            for part, name in enumerate(form.of_expert(expert)):
                make = functools.partial(cut, key, expert, part, len(form.matrices))
                tensors[name] = LazyArray(form.shape(shape), float32, make)

    def join(keys: list[str], form: StoredAs) -> np.ndarray:
        array = np.concatenate(list(map(read, keys)), -1) if len(keys) > 1 else read(keys[0])
        return array.T if form.transposed else array

    for name, by_place in parts.items():
        keys = [by_place[place] for place in sorted(by_place)]
        form = family.stored_as(keys[0])
        shape = form.shape(shapes[keys[0]])
        tensors[name] = LazyArray(shape, float32, functools.partial(join, keys, form))
    return tensors


def write_folder(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, LazyArray],
    text_files: Mapping[str, bytes],
) -> None:
    """Replaces a model that is there, once all is written. Other files stay."""
    # `transformers` loads in this dtype, under one key before release 5 and the other since.
    config = {**config, "torch_dtype": "float32", "dtype": "float32"}
    files = {**text_files, CONFIG: json_bytes(config)}
    _write(folder, WEIGHTS, tensors, files, (CONFIG, *_REPLACED))


def write_adapter(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, LazyArray],
    text_files: Mapping[str, bytes],
) -> None:
    """The same for a folder that `peft` loads."""
    if (folder / CONFIG).exists():  # `transformers` would put the adapter on that model.
        raise CheckpointError(f"{folder} holds a whole model; give the adapter another folder")
    files = {**text_files, ADAPTER_CONFIG: json_bytes(config)}
    _write(folder, ADAPTER_WEIGHTS, tensors, files, (ADAPTER_CONFIG, *TEXT_FILES))


def _write(
    folder: Path,
    weights: str,
    tensors: Mapping[str, LazyArray],
    files: Mapping[str, bytes],
    replaced: Sequence[str],
) -> None:
    """The config is the first of `replaced` and the last of `files`."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            draft = Path(name)
            write_tensors(draft / weights, tensors, {"format": "pt"})
            for file, content in files.items():
                (draft / file).parent.mkdir(exist_ok=True)
                (draft / file).write_bytes(content)
            # Until its config is back, the folder cannot be taken for a whole model.
            for stale in [old for pattern in replaced for old in folder.glob(pattern)]:
                stale.unlink()
            for file in (weights, *files):
                (folder / file).parent.mkdir(exist_ok=True)
                (draft / file).replace(folder / file)
    except OSError as error:
        raise CheckpointError(f"cannot write {folder}: {error.strerror or error}") from None
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
