"""The settings of the built-in Llama. Importing this needs no Paddle."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.models import rotary

LATENT_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim")
BALANCING_KEYS = ("router_aux_loss_coef", "router_bias_update_rate")
EXPERT_KEYS = (
    *("num_experts", "num_experts_per_tok", "expert_hidden_size", "num_shared_experts"),
    *("dense_layers", "router_scoring", "router_normalize", "router_scale", "router_groups"),
    *("router_top_groups", "router_bias"),
)


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    ffn_hidden_size: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float = 10000.0
    rope_scaling: rotary.RotaryScaling | None = None
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    initializer_range: float = 0.02
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    """Whether each head's queries and keys are normalised before they are rotated."""
    sliding_window: int | None = None
    """How many positions a token attends to, its own included."""
    pad_token_id: int | None = None
    """The lookup gives this token's row no gradient."""
    rope_interleaved: bool = False
    """Whether a feature turns with its neighbour, and not with its like in the other half."""

    kv_lora_rank: int | None = None
    """With it, attention is latent: keys and values are made from so many features."""
    q_lora_rank: int | None = None
    qk_rope_head_dim: int | None = None
    """How many of a latent head's `head_dim` features are rotated."""
    v_head_dim: int | None = None
    attention_sharpening: float = 1.0
    """A further factor of latent attention's scores."""

    num_experts: int | None = None
    num_experts_per_tok: int = 2
    expert_hidden_size: int | None = None
    num_shared_experts: int = 0
    dense_layers: tuple[int, ...] = ()
    """Those that have one MLP, and no experts."""
    router_scoring: Literal["softmax", "sigmoid"] = "softmax"
    router_normalize: bool = True
    """Whether a token's gates are divided by their sum, which counts as at least the following."""
    router_least_sum: float = 1e-20
    router_scale: float = 1.0
    router_groups: int = 1
    router_top_groups: int = 1
    """A token's experts come from so many groups, which are ranked by their two best scores."""
    router_bias: bool = False
    """Whether a bias is added to the scores to choose the experts, though not to gate them."""
    router_bias_update_rate: float = 0.001
    microbatches_per_step: int = 1
    """The bias moves once in so many calls, by their summed load."""
    router_aux_loss_coef: float = 0.001

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ConfigError(
                f"num_attention_heads {heads} does not divide hidden_size {self.hidden_size}"
            )
        if heads % self.key_value_heads:
            raise ConfigError(
                f"num_key_value_heads {self.key_value_heads} does not divide "
                f"num_attention_heads {heads}"
            )
        if self.rotary_size % 2:
            key = "qk_rope_head_dim" if self.qk_rope_head_dim else "head_dim"
            raise ConfigError(
                f"rotary embedding turns pairs of features, but a head has {self.rotary_size}; "
                f"make {key if getattr(self, key) else 'hidden_size / num_attention_heads'} even"
            )
        self._check_latent_attention()
        self._check_experts()

    def _check_latent_attention(self) -> None:
        if self.kv_lora_rank is None:
            self._require_unset(LATENT_KEYS, "needs kv_lora_rank")
            return
        self._require_unset(("qk_norm",), "does not apply to latent attention")
        if self.key_value_heads != self.num_attention_heads:
            raise ConfigError(
                f"latent attention has keys for each of its {self.num_attention_heads} heads, "
                f"but num_key_value_heads is {self.key_value_heads}"
            )
        if self.rotary_size >= self.head_size:
            raise ConfigError(
                f"latent attention needs a qk_rope_head_dim below head_dim {self.head_size}"
            )

    def _check_experts(self) -> None:
        if (count := self.num_experts) is None:
            self._require_unset((*EXPERT_KEYS, *BALANCING_KEYS), "needs num_experts")
            return
        if not self.router_bias:
            self._require_unset(("router_bias_update_rate",), "needs a router with a bias")
        if absent := [layer for layer in self.dense_layers if layer >= self.num_layers]:
            raise ConfigError(f"dense_layers has {absent[0]}, but num_layers is {self.num_layers}")
        groups, top = self.router_groups, self.router_top_groups
        if count % groups or count < 2 * groups:
            raise ConfigError(
                f"num_experts {count} must make router_groups {groups} equal groups of two or more"
            )
        if top > groups:
            raise ConfigError(f"router_top_groups {top} is more than router_groups {groups}")
        if self.num_experts_per_tok > count // groups * top:
            raise ConfigError(
                f"num_experts_per_tok {self.num_experts_per_tok} is more than the "
                f"{count // groups * top} experts that a token can choose from"
            )

    def _require_unset(self, keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if getattr(self, key) != getattr(LlamaConfig, key):
                raise ConfigError(f"{key} {reason}")

    def function(self) -> dict[str, Any]:
        """The settings that the logits depend on, with no default left open."""
        sparse = self.sparse_layers
        found = asdict(self) | {
            **{"num_key_value_heads": self.key_value_heads, "head_dim": self.head_size},
            **{"v_head_dim": self.value_size, "expert_hidden_size": self.expert_size},
            "ffn_hidden_size": self.mlp_size if len(sparse) < self.num_layers else None,
            "dense_layers": sorted(set(self.dense_layers)),
        }
        unused = (*BALANCING_KEYS, "microbatches_per_step", "hidden_dropout_prob")
        return found | dict.fromkeys((*unused, *(() if sparse else EXPERT_KEYS)))

    @property
    def sparse_layers(self) -> list[int]:
        """Those that have experts."""
        layers = range(self.num_layers if self.num_experts else 0)
        return [layer for layer in layers if layer not in self.dense_layers]

    @property
    def expert_size(self) -> int:
        return self.expert_hidden_size or self.mlp_size

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim or self.head_size

    @property
    def value_size(self) -> int:
        return self.v_head_dim or self.head_size

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def mlp_size(self) -> int:
        """By default the three matrices weigh about as much as a GPT's two."""
        return self.ffn_hidden_size or 64 * math.ceil(8 * self.hidden_size / 3 / 64)
