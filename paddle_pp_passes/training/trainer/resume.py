"""What a checkpoint says of the job that wrote it, and whether another job may continue it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_pp_passes.errors import CheckpointError, Error
from paddle_pp_passes.ir.step.state import WORKING_SLOT
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.models.pretrained import Pretrained
from paddle_pp_passes.runtime.checkpoint.format import Checkpoint
from paddle_pp_passes.training.data.datasets import TrainingData
from paddle_pp_passes.training.data.templates import configured_tokenizer
from paddle_pp_passes.training.output import stored_config
from paddle_pp_passes.training.schema import TRAINING_KEYS, TrainingConfig
from paddle_pp_passes.training.setup import built_in_model

# Settings of a built-in model that leave its function alone, or that show in its weights' shapes.
_MAY_CHANGE = (
    *(*TRAINING_KEYS, "initializer_range", "max_position_embeddings", "pad_token_id"),
    *("vocab_size", "ffn_hidden_size", "num_key_value_heads", "head_dim", "microbatches_per_step"),
)


def describe_setup(
    config: TrainingConfig, model: paddle.nn.Layer, data: TrainingData
) -> dict[str, Any]:
    """A checkpoint's `extra`, but for its position."""
    return {
        "job": config.to_dict(),
        "model": architecture(config, model),
        "data": {
            "kind": data.sources[0].kind,
            "identity": data.identity,
            "transformers": importlib.metadata.version("transformers"),
        },
    }


def rounded_weights(unit: Unit) -> dict[str, str]:
    """The half-precision dtype of each weight whose master the model does not compute with."""
    copies = (each for each in unit.states.values() if each.slot == WORKING_SLOT)
    return {each.key: each.type.dtype for each in copies if each.key}


def position(checkpoint: Checkpoint) -> tuple[int, int]:
    """The steps and the samples that lie before a checkpoint."""
    extra = checkpoint.manifest.extra
    if not {"step", "samples"} <= extra.keys():
        raise CheckpointError(
            f"{checkpoint.folder} has no step and data position, so 'paddle-pp train' did not "
            "write it; load it with Pipeline.load, or save it with extra={'step': 0, 'samples': 0}"
        )
    return extra["step"], extra["samples"]


def check_resume(checkpoint: Checkpoint, config: TrainingConfig, now: dict[str, Any]) -> list[str]:
    """Refuse another model or optimizer, and return warnings. `now` is from `describe_setup`."""
    earlier = stored_config(checkpoint)
    if earlier is None:
        return []
    then = checkpoint.manifest.extra if "job" in checkpoint.manifest.extra else {}
    check_model(checkpoint, now["model"])
    theirs, ours = (given.Optimizer.name.removeprefix("Fused") for given in (earlier, config))
    if theirs != ours:
        raise CheckpointError(
            f"{checkpoint.folder} is from another optimizer: {theirs}, not {ours}; set "
            f"Optimizer.name to {theirs}, or export its weights and start a new run from them"
        )
    if "data" in then:
        _check_same_reading(checkpoint, earlier, config, now["data"])
    return list(_warnings(earlier, config, then.get("data"), now["data"]))


def _check_same_reading(
    checkpoint: Checkpoint, earlier: TrainingConfig, config: TrainingConfig, now: dict[str, Any]
) -> None:
    """Refuse other samples from the same keys, where an upgrade may be all that has changed."""
    then = checkpoint.manifest.extra["data"]
    theirs, ours = map(_keys_of_samples, (earlier, config))
    is_upgraded = then.get("transformers") != now["transformers"]
    if not is_upgraded or theirs != ours or then["identity"] == now["identity"]:
        return
    if then["kind"] == "text" and now["kind"] in ("documents", "chats"):
        raise CheckpointError(
            f"{checkpoint.folder} was trained on the characters of files that are now read as "
            "records; to go on as it was, rename them to .txt, or to go on with their records, "
            "give them another path in input_dir"
        )
    # A conversation keeps its place whatever its tokens are, and a window of text does not.
    if now["kind"] in ("text", "documents") and configured_tokenizer(config):
        back = (
            f"install transformers {then['transformers']}"
            if "transformers" in then
            else "copy the tokenizer's files to a folder, set tokenizer_class to TokenizersBackend "
            "in its tokenizer_config.json, and name that folder in Model.tokenizer"
        )
        onward = "give it another path in input_dir"
        if not config.Model.tokenizer:
            onward = f"set Model.tokenizer to {config.Model.pretrained}"
        raise CheckpointError(
            f"{checkpoint.folder} had {then['identity']}, and with transformers "
            f"{now['transformers']} the text has {now['identity']}, so all samples would shift. "
            f"To go on as it was, {back}. If the text has changed, or to go on with the new "
            f"tokens, {onward}"
        )


def _keys_of_samples(config: TrainingConfig) -> tuple[object, ...]:
    dataset, model = config.Data.Train.dataset.model_dump(), config.Model
    sizes = config.sequence_length, config.Engine.evaluates
    return dataset, sizes, model.pretrained, model.tokenizer


def check_model(checkpoint: Checkpoint, ours: dict[str, Any]) -> None:
    """Refuse a checkpoint that says that its model had another `architecture`."""
    extra, earlier = checkpoint.manifest.extra, stored_config(checkpoint)
    if earlier is None:
        return
    theirs = ("job" in extra and extra.get("model")) or _earlier_architecture(earlier)
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            raise CheckpointError(
                f"{checkpoint.folder} is another model's: its {key} is {theirs[key]!r}, not "
                f"{value!r}; continue with the job that wrote it"
            )


def _warnings(
    earlier: TrainingConfig, config: TrainingConfig, then: Any, now: Any
) -> Iterator[str]:
    if earlier.Global.seed != config.Global.seed:
        yield (
            f"the checkpoint's run had Global.seed {earlier.Global.seed}, not "
            f"{config.Global.seed}, so the data comes in another order, and some of it again"
        )
    if earlier.Model.args != config.Model.args:
        yield (
            f"the checkpoint's run had Model.args {earlier.Model.args}, not {config.Model.args}; "
            "make sure that they give the same model"
        )
    old, new = (given.Data.Train.dataset for given in (earlier, config))
    if then:
        before, after = then["identity"], now["identity"]
    else:
        before, after = (d.input_dir or d.factory or "the built-in text" for d in (old, new))
    if before != after or old.args != new.args:
        arguments = f", with the args {old.args}" if old.args != new.args else ""
        yield (
            f"the checkpoint's run had other training data ({before}{arguments}; now {after}), "
            "and its position is applied to this data"
        )


def architecture(config: TrainingConfig, model: paddle.nn.Layer) -> dict[str, Any]:
    adapters = {"LoRA scale": config.Model.lora.scale} if config.Model.lora else {}
    if config.Model.factory:
        return {"factory": config.Model.factory} | adapters
    settings = {k: v for k, v in dataclasses.asdict(model.config).items() if k not in _MAY_CHANGE}
    return dict(json.loads(json.dumps({"name": type(model).__name__, **settings}))) | adapters


def _earlier_architecture(given: TrainingConfig) -> dict[str, Any]:
    """For a checkpoint that has only the job file beside it."""
    if given.Model.factory:
        return {"factory": given.Model.factory}
    with contextlib.suppress(Error), paddle.LazyGuard():  # a pretrained model may have moved
        source = Pretrained(given.Model.pretrained) if given.Model.pretrained else None
        return architecture(given, built_in_model(given, source))
    return {}
