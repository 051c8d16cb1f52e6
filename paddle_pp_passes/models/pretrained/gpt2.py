"""Hugging Face's GPT-2, as the built-in GPT."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from paddle_pp_passes.models.pretrained.family import (
    Dimension,
    ModelFamily,
    Positive,
    Probability,
    StoredAs,
)

if TYPE_CHECKING:
    from paddle_pp_passes.models.gpt import GPTConfig

# For each field of GPTConfig, its key in config.json.
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "n_embd",
    "num_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "ffn_hidden_size": "n_inner",
    "hidden_dropout_prob": "resid_pdrop",
    "attention_probs_dropout_prob": "attn_pdrop",
    "layer_norm_epsilon": "layer_norm_epsilon",
    "initializer_range": "initializer_range",
}
_RENAMES = {
    "word_embeddings": "wte",
    "position_embeddings": "wpe",
    "final_norm": "ln_f",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attention.output": "attn.c_proj",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_PACKED = ("attention.query", "attention.key", "attention.value")


class GPT2(ModelFamily):
    title: ClassVar[str] = "GPT-2"
    built_in: ClassVar[str] = "GPT"
    prefix: ClassVar[str] = "transformer."
    derived: ClassVar[tuple[str, ...]] = (".attn.bias", ".attn.masked_bias")

    vocab_size: Dimension = 50257
    n_embd: Dimension = 768
    n_layer: Dimension = 12
    n_head: Dimension = 12
    n_positions: Dimension = 1024
    n_inner: Dimension | None = None
    resid_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1
    layer_norm_epsilon: Positive = 1e-5

    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    tie_word_embeddings: Literal[True] = True
    add_cross_attention: Literal[False] = False

    @property
    def positions(self) -> int:
        return self.n_positions

    def settings(self) -> dict[str, Any]:
        return {field: getattr(self, key) for field, key in _KEYS.items()}

    def stored_as(self, key: str) -> StoredAs:
        layer, _, kind = key.rpartition(".")
        block = self.prefix
        if layer.startswith("layers."):
            _, number, layer = layer.split(".", 2)
            block += f"h.{number}."
        if layer in _PACKED:
            name = f"{block}attn.c_attn.{kind}"
            return StoredAs(name, part=_PACKED.index(layer), parts=len(_PACKED))
        tied_name = "lm_head.weight" if layer == "word_embeddings" else None
        return StoredAs(f"{block}{_RENAMES[layer]}.{kind}", tied_name=tied_name)


def describe(config: GPTConfig) -> dict[str, Any]:
    """The config.json of a built-in GPT."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "embd_pdrop": config.hidden_dropout_prob,
        **{key: getattr(config, field) for field, key in _KEYS.items()},
    }
