"""Finds the family of a config.json, and refuses the settings that are not implemented."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from paddle_pp_passes.errors import CheckpointError, ConfigError
from paddle_pp_passes.models.llama_config import LlamaConfig
from paddle_pp_passes.models.pretrained import gpt2, llama, mixtures
from paddle_pp_passes.models.pretrained.family import ModelFamily

_BY_MODEL_TYPE: dict[str, type[ModelFamily]] = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LlamaFamily,
    "mistral": llama.Mistral,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "ernie4_5": llama.Ernie,
    "mixtral": mixtures.Mixtral,
    "qwen3_moe": mixtures.Qwen3MoE,
    "ernie4_5_moe": mixtures.ErnieMoE,
    "deepseek_v3": mixtures.DeepSeekV3,
}
# For each built-in model: from its config to a config.json.
DESCRIBE: dict[str, Callable[[Any], dict[str, Any]]] = {
    "GPT": gpt2.describe,
    "Llama": mixtures.describe,
}
_WAY_ROUND = "Model.factory takes other architectures"


def parse(config: Mapping[str, Any], model_name: str) -> ModelFamily:
    model_type = str(config.get("model_type", "gpt2"))
    if model_type not in _BY_MODEL_TYPE:
        raise CheckpointError(
            f"{model_name} has the model_type {model_type!r}, and Model.pretrained takes "
            f"{', '.join(_BY_MODEL_TYPE)}; {_WAY_ROUND}"
        )
    family = _BY_MODEL_TYPE[model_type]
    try:
        return family.model_validate(config)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    key, value = ".".join(map(str, problem["loc"])), reprlib.repr(problem["input"])
    if problem["type"] in ("literal_error", "none_required"):
        expected = problem.get("ctx", {}).get("expected", "empty")
        raise CheckpointError(
            f"{model_name} is not a plain {family.title}: its {key} is {value}, not {expected}; "
            + _WAY_ROUND
        )
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise CheckpointError(f"the config.json of {model_name} has {key} {value}; {reason}")


def require_equal(config: Any, family: ModelFamily) -> None:
    """Refuse a built-in model's `config` if the `family` that describes it computes otherwise."""
    if not isinstance(config, LlamaConfig):
        return
    ours, theirs = config.function(), LlamaConfig(**family.settings()).function()
    for key in ours:
        if ours[key] != theirs[key]:
            raise ConfigError(
                f"no architecture of transformers computes this model: the nearest, "
                f"{family.title}, would have Model.{key} {theirs[key]}, not {ours[key]}; "
                "export it without --format"
            )


def as_exported(config: Mapping[str, Any]) -> dict[str, Any]:
    """A source's config.json, without what tells of code and layers that an export lacks."""
    none = dict.fromkeys(config.keys() & {"num_nextn_predict_layers", "num_mtp_layers"}, 0)
    return {key: value for key, value in config.items() if key != "auto_map"} | none
