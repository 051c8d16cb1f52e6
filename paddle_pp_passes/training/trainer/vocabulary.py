"""Keeps bytes from a factory's model that has learned another vocabulary."""

from __future__ import annotations

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.training.data.datasets import TrainingData
from paddle_pp_passes.training.schema import TrainingConfig

# Bytes, and perhaps a few special tokens.
_BYTE_VOCABULARIES = range(256, 273)


def require_tokenizer(config: TrainingConfig, model: paddle.nn.Layer, data: TrainingData) -> None:
    has_text = any(each.kind not in ("factory", "tokenized") for each in data.sources)
    if config.Model.factory and not config.Model.tokenizer and has_text and _is_pretrained(model):
        raise ConfigError(
            f"the model from {config.Model.factory} seems to be pretrained, and would get the "
            "text's bytes as token ids; name its tokenizer in Model.tokenizer, or set that to "
            "'bytes' if they are its tokens"
        )


def _is_pretrained(model: paddle.nn.Layer) -> bool:
    """A model is lazy unless its factory loads or sets weights."""
    layers = model.sublayers(include_self=True)
    has_weights = any(each._is_initialized() for each in model.parameters())
    is_from_library = any(hasattr(type(each), "from_pretrained") for each in layers)
    rows = [each.weight.shape[0] for each in layers if isinstance(each, paddle.nn.Embedding)]
    has_other_tokens = max(rows, default=0) > 256 and not set(rows) & set(_BYTE_VOCABULARIES)
    return has_weights + is_from_library + has_other_tokens >= 2
