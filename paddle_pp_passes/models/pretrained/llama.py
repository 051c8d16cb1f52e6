"""Hugging Face's Llama, Mistral, Qwen 2, Qwen 3 and ERNIE 4.5, as the built-in Llama."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import pydantic

from paddle_pp_passes.models import rotary
from paddle_pp_passes.models.pretrained.family import (
    Dimension,
    ModelFamily,
    Positive,
    Probability,
    StoredAs,
    stock_code,
)

if TYPE_CHECKING:
    import paddle

    from paddle_pp_passes.models.llama_config import LlamaConfig

# For each field of LlamaConfig that all these families have, its key in config.json.
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "rms_norm_eps": "rms_norm_eps",
    "tie_word_embeddings": "tie_word_embeddings",
    "attention_probs_dropout_prob": "attention_dropout",
    "initializer_range": "initializer_range",
}
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_MATRICES = ("_proj.weight", "_proj_with_mqa.weight")


class Rope(pydantic.BaseModel):
    """`rope_parameters`, which was `rope_scaling` before `transformers` 5."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = pydantic.Field(
        "default", validation_alias=pydantic.AliasChoices("rope_type", "type")
    )
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Dimension | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: Positive | None = None
    beta_fast: Positive | None = None
    attention_factor: Positive | None = None
    truncate: bool = True

    partial_rotary_factor: Literal[1, None] = None
    mscale: None = None
    mscale_all_dim: None = None
    # Settings for one kind of layer.
    full_attention: None = None
    sliding_attention: None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Rope:
        needed = [] if self.rope_type == "default" else ["factor"]
        needed += ["low_freq_factor", "high_freq_factor"] if self.rope_type == "llama3" else []
        if missing := [key for key in needed if getattr(self, key) is None]:
            raise ValueError(f"{self.rope_type} needs {missing[0]}")
        return self

    def scaling(self, original_positions: int) -> rotary.RotaryScaling | None:
        if self.rope_type == "default":
            return None
        given = self.model_dump(exclude_none=True)
        factor = given["factor"]
        if self.rope_type == "linear":
            return rotary.RotaryScaling(factor)
        if self.rope_type == "llama3":
            low, high = given["low_freq_factor"], given["high_freq_factor"]
            return rotary.Llama3Scaling(factor, original_positions, low, high)
        keys = given.keys() & {"beta_slow", "beta_fast", "attention_factor", "truncate"}
        return rotary.YarnScaling(factor, original_positions, **{key: given[key] for key in keys})


class LlamaLike(ModelFamily):
    built_in: ClassVar[str] = "Llama"
    prefix: ClassVar[str] = "model."
    derived: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)

    vocab_size: Dimension = 32000
    hidden_size: Dimension = 4096
    intermediate_size: Dimension = 11008
    num_hidden_layers: Dimension = 32
    num_attention_heads: Dimension = 32
    num_key_value_heads: Dimension | None = None
    head_dim: Dimension | None = None
    max_position_embeddings: Dimension = 2048
    original_max_position_embeddings: Dimension | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_dropout: Probability = 0.0
    pad_token_id: pydantic.StrictInt | None = None
    rope_theta: Positive = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    hidden_act: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: Literal[1, None] = None
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True, None] = None
    layer_types: list[Literal["full_attention"]] | None = None
    auto_map: None = None  # The repository's own code, which may compute anything.

    @property
    def _rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def _original_positions(self) -> int:
        return (
            self.original_max_position_embeddings
            or self._rope.original_max_position_embeddings
            or self.max_position_embeddings
        )

    @property
    def positions(self) -> int:
        """Some files count the positions before rotary scaling, and some after."""
        factor = self._rope.factor if self._rope.rope_type in ("linear", "yarn") else None
        return max(self.max_position_embeddings, int(self._original_positions * (factor or 1)))

    def settings(self) -> dict[str, Any]:
        pad = self.pad_token_id
        return {
            # As in PyTorch, a negative one counts from the end.
            "pad_token_id": pad + self.vocab_size if pad and pad < 0 else pad,
            "rope_theta": self._rope.rope_theta or self.rope_theta,
            "rope_scaling": self._rope.scaling(self._original_positions),
            **{field: getattr(self, key) for field, key in _KEYS.items()},
        }

    def stored_as(self, key: str) -> StoredAs:
        if key == _HEAD:
            return StoredAs(key, transposed=True)
        if key == _EMBEDDING and self.tie_word_embeddings:
            return StoredAs(self.prefix + key, tied_name=_HEAD)
        return StoredAs(self.prefix + key, transposed=key.endswith(_MATRICES))

    def initialize(self, model: paddle.nn.Layer) -> None:
        table, pad = model.embed_tokens.weight, self.settings()["pad_token_id"]
        draw = table._init_func

        def draw_all_but_padding(parameter: paddle.Tensor, block: object = None) -> None:
            draw(parameter, block)
            rows = parameter.numpy()
            rows[pad : pad + 1] = 0
            parameter.set_value(rows)

        if pad is not None:
            table.set_init_func(draw_all_but_padding)


class LlamaFamily(LlamaLike):
    title: ClassVar[str] = "Llama"

    attention_bias: bool = False
    mlp_bias: bool = False

    def settings(self) -> dict[str, Any]:
        biases = dict.fromkeys(("qkv_bias", "output_bias"), self.attention_bias)
        return super().settings() | biases | {"mlp_bias": self.mlp_bias}


class Mistral(LlamaLike):
    title: ClassVar[str] = "Mistral"

    intermediate_size: Dimension = 14336
    num_key_value_heads: Dimension | None = 8
    max_position_embeddings: Dimension = 131072
    sliding_window: Dimension | None = 4096
    layer_types: None = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"sliding_window": self.sliding_window}


class _Qwen(LlamaLike):
    vocab_size: Dimension = 151936
    intermediate_size: Dimension = 22016
    num_key_value_heads: Dimension | None = 32
    max_position_embeddings: Dimension = 32768
    use_sliding_window: Literal[False] = False


class Qwen2(_Qwen):
    title: ClassVar[str] = "Qwen 2"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"qkv_bias": True}


class Qwen3(_Qwen):
    title: ClassVar[str] = "Qwen 3"

    head_dim: Dimension | None = 128
    attention_bias: bool = False

    def settings(self) -> dict[str, Any]:
        biases = dict.fromkeys(("qkv_bias", "output_bias"), self.attention_bias)
        return super().settings() | biases | {"qk_norm": True}


class Ernie(LlamaLike):
    title: ClassVar[str] = "ERNIE 4.5"

    vocab_size: Dimension = 103424
    hidden_size: Dimension = 1024
    intermediate_size: Dimension = 3072
    num_hidden_layers: Dimension = 18
    num_attention_heads: Dimension = 16
    num_key_value_heads: Dimension | None = 2
    head_dim: Dimension | None = 128
    max_position_embeddings: Dimension = 131072
    rms_norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    pad_token_id: pydantic.StrictInt | None = 0
    rope_theta: Positive = 500000.0
    use_bias: bool | None = False

    attention_dropout: Literal[0] = 0
    use_rmsnorm: Literal[True] = True
    compression_ratio: Literal[1] = 1
    auto_map: Annotated[None, stock_code("Ernie4_5_?(Moe)?")] = None

    def settings(self) -> dict[str, Any]:
        biases = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), bool(self.use_bias))
        return super().settings() | biases | {"rope_interleaved": True}


def named(model_type: str, class_prefix: str) -> dict[str, Any]:
    return {"model_type": model_type, "architectures": [f"{class_prefix}ForCausalLM"]}


def describe(config: LlamaConfig) -> dict[str, Any]:
    """The config.json that comes nearest to a built-in Llama without experts."""
    kind = named("qwen3", "Qwen3") if config.qk_norm else named("llama", "Llama")
    if config.rope_interleaved and not config.kv_lora_rank:
        kind = named("ernie4_5", "Ernie4_5") | {"pad_token_id": None}
    return {
        **kind,
        **{key: getattr(config, field) for field, key in _KEYS.items()},
        "num_key_value_heads": config.key_value_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.mlp_size,
        "rope_theta": config.rope_theta,
    }
