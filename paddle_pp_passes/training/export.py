"""Turns a job's checkpoint into a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import CheckpointError, ConfigError
from paddle_pp_passes.models.pretrained import Pretrained, families, writing
from paddle_pp_passes.models.pretrained.weights import PretrainedWeight, digest_of
from paddle_pp_passes.runtime.checkpoint.format import Checkpoint
from paddle_pp_passes.training.adapters import Adapters
from paddle_pp_passes.training.data import exporting
from paddle_pp_passes.training.schema import TrainingConfig
from paddle_pp_passes.training.setup import adapt, built_in_model, family_of
from paddle_pp_passes.training.trainer import resume

# Of a model that was trained here. The defaults are the ids of some pretrained model's tokens.
_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_OWN_BASE = "base"


def export_to_hugging_face(
    checkpoint: Checkpoint,
    config: TrainingConfig,
    folder: Path,
    warn: Callable[[str], object],
    *,
    for_peft: bool = False,
) -> None:
    """`config` is the job that wrote `checkpoint`. Adapters are merged, unless `for_peft`."""
    section = config.Model
    if section.factory:
        raise ConfigError(
            f"the model comes from Model.factory {section.factory}, and only built-in and "
            "pretrained models have a Hugging Face form; export it without --format"
        )
    if for_peft and not section.lora:
        raise ConfigError("--format peft is for a job with Model.lora; use --format hf")
    source = Pretrained(section.pretrained) if section.pretrained else None
    try:
        with paddle.LazyGuard():
            model = built_in_model(config, source)
        base = source.locate(lambda: model)[1] if source and section.base else {}
    except CheckpointError as error:
        raise CheckpointError(
            f"the export needs the pretrained model's files, but {error}. If it "
            "has moved, name it in a job file's Model.pretrained, and pass that with --job"
        ) from None
    description: dict[str, Any] = (
        families.as_exported(source.config)
        if source
        else families.DESCRIBE[section.name](model.config) | _NO_SPECIAL_TOKENS
    )
    if source is None:
        families.require_equal(model.config, family_of(config, model))
    plain = _shapes(model)
    adapt(config, model)
    _check_weights(checkpoint, _shapes(model))
    if section.lora:
        resume.check_model(checkpoint, resume.architecture(config, model))

    kind = checkpoint.manifest.extra.get("data", {}).get("kind")
    text_files = exporting.text_files(config, kind, description, warn)
    # Small updates add up in the masters unseen, so those are another model than was evaluated.
    rounded = {} if section.lora else checkpoint.manifest.extra.get("rounded", {})
    family, read = family_of(config, model), _reader(checkpoint, base, rounded)
    adapters = section.lora and Adapters(section.lora, _shapes(model), read)
    base_folder = Path(section.base).expanduser() if section.base else None
    if not (adapters and for_peft):
        if base_folder and base_folder.resolve() == folder.resolve():
            raise ConfigError(f"{folder} is the base, which the checkpoint needs; choose another")
        tensors = writing.stored_tensors(family, plain, adapters.merged if adapters else read)
        writing.write_folder(folder, description, tensors, text_files)
        return
    if base_folder is None:  # Nobody else has this base, so it goes with the adapter.
        base_folder = folder / _OWN_BASE
        tensors = writing.stored_tensors(family, plain, read)
        writing.write_folder(base_folder, description, tensors, text_files)
    for key, weight in base.items():
        checkpoint.check_base(key, weight.digest())
    name = str(base_folder.resolve() if base_folder.is_dir() else section.base)
    writing.write_adapter(folder, *adapters.for_peft(family, name), text_files)


def _shapes(model: paddle.nn.Layer) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}


def _reader(
    checkpoint: Checkpoint, base: Mapping[str, PretrainedWeight], rounded: Mapping[str, str]
) -> Callable[[str], np.ndarray]:
    """For any key of the model's state. What comes from the base must be as in training."""
    weights = checkpoint.manifest.weights
    own_keys = {saved: key for key, weight in weights.items() for saved in weight.saved_keys}

    def read(key: str) -> np.ndarray:
        array = base[key].read() if key in base else None
        checkpoint.check_base(own_keys[key], None if array is None else digest_of(array))
        if array is None:
            array = checkpoint.read(own_keys[key])
        if dtype := rounded.get(own_keys[key]):
            tensor = paddle.to_tensor(array, place=paddle.CPUPlace())
            array = tensor.astype(dtype).astype("float32").numpy()
        return array

    return read


def _check_weights(checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> None:
    stored = {key: w.shape for w in checkpoint.manifest.weights.values() for key in w.saved_keys}
    for key in {**shapes, **stored}:
        if shapes.get(key) != stored.get(key):
            found, expected = (list(each.get(key, ())) or "absent" for each in (stored, shapes))
            raise CheckpointError(
                f"{checkpoint.folder} belongs to another model than the job's: {key} is {found} "
                f"there, and {expected} in the job"
            )
