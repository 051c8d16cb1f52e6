"""Finds the family of a config.json, and refuses the settings that are not implemented."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.models.pretrained import gpt2, llama
from paddle_pp_passes.models.pretrained.family import ModelFamily

_BY_MODEL_TYPE: dict[str, type[ModelFamily]] = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LlamaFamily,
    "mistral": llama.Mistral,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
}
# For each built-in model: from its config to a config.json.
DESCRIBE: dict[str, Callable[[Any], dict[str, Any]]] = {
    "GPT": gpt2.describe,
    "Llama": llama.describe,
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
