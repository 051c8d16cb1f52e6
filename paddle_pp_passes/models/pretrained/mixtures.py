"""Hugging Face's Mixtral, Qwen 3 MoE, ERNIE 4.5 MoE and DeepSeek-V3, as the built-in Llama."""

from __future__ import annotations

import abc
import dataclasses
import math
import re
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import AliasChoices, Field

from paddle_pp_passes.models import rotary
from paddle_pp_passes.models.llama_config import LlamaConfig
from paddle_pp_passes.models.pretrained import llama
from paddle_pp_passes.models.pretrained.family import Dimension, Positive, StoredAs, stock_code

_Index = Annotated[int, Field(ge=0, strict=True)]
_Coefficient = Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)]
_Few = Annotated[Dimension, Field(le=10_000)]  # Far beyond any real model.
_BIAS = "e_score_correction_bias"
_PREDICTING = AliasChoices("num_nextn_predict_layers", "num_mtp_layers")


def _experts(default: int, *aliases: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*aliases))


class _Sparse(llama.LlamaLike):
    block: ClassVar[str] = "mlp"
    matrices: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    num_hidden_layers: _Few = 32
    num_experts: _Few
    num_experts_per_tok: Dimension

    @abc.abstractmethod
    def has_experts(self, layer: int) -> bool: ...

    def settings(self) -> dict[str, Any]:
        dense = tuple(n for n in range(self.num_hidden_layers) if not self.has_experts(n))
        own = self.model_dump(include={"num_experts", "num_experts_per_tok"})
        return super().settings() | own | {"dense_layers": dense}

    def stored_as(self, key: str) -> StoredAs:
        layer, _, rest = key.partition(".mlp.")
        block, (gate, up, down) = f"{self.prefix}{layer}.{self.block}", self.matrices
        if rest == "gate.weight":
            return StoredAs(f"{block}.{rest}", transposed=True)
        if matrices := {"experts.gate_up_proj": (gate, up), "experts.down_proj": (down,)}.get(rest):
            return StoredAs(f"{block}.experts", matrices=matrices)
        return super().stored_as(key)


class Mixtral(_Sparse):
    title: ClassVar[str] = "Mixtral"
    block: ClassVar[str] = "block_sparse_moe"
    matrices: ClassVar[tuple[str, str, str]] = ("w1", "w3", "w2")

    intermediate_size: Dimension = 14336
    num_key_value_heads: Dimension | None = 8
    max_position_embeddings: Dimension = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Dimension | None = None
    num_experts: _Few = _experts(8, "num_local_experts", "num_experts")
    num_experts_per_tok: Dimension = 2
    router_aux_loss_coef: _Coefficient = 0.001

    router_jitter_noise: Literal[0] = 0
    layer_types: None = None

    def has_experts(self, layer: int) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        own = self.model_dump(include={"sliding_window", "router_aux_loss_coef"})
        return super().settings() | own


class Qwen3MoE(llama.Qwen3, _Sparse):
    title: ClassVar[str] = "Qwen 3 MoE"

    hidden_size: Dimension = 2048
    intermediate_size: Dimension = 6144
    num_hidden_layers: _Few = 24
    num_key_value_heads: Dimension | None = 4
    head_dim: Dimension | None = None
    num_experts: _Few = _experts(128, "num_experts", "num_local_experts")
    num_experts_per_tok: Dimension = 8
    moe_intermediate_size: Dimension = 768
    decoder_sparse_step: Dimension = 1
    mlp_only_layers: list[pydantic.StrictInt] | None = None
    norm_topk_prob: bool = False
    router_aux_loss_coef: _Coefficient = 0.001

    def has_experts(self, layer: int) -> bool:
        is_due = (layer + 1) % self.decoder_sparse_step == 0
        return is_due and layer not in (self.mlp_only_layers or ())

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "expert_hidden_size": self.moe_intermediate_size,
            "router_normalize": self.norm_topk_prob,
            "router_aux_loss_coef": self.router_aux_loss_coef,
        }


class ErnieMoE(llama.Ernie, _Sparse):
    title: ClassVar[str] = "ERNIE 4.5 MoE"

    hidden_size: Dimension = 2560
    intermediate_size: Dimension = 12288
    num_hidden_layers: _Few = 28
    num_attention_heads: Dimension = 20
    num_key_value_heads: Dimension | None = 4
    head_dim: Dimension | None = None
    num_experts: _Few = _experts(64, "moe_num_experts", "num_experts")
    num_experts_per_tok: Dimension = _experts(6, "moe_k", "num_experts_per_tok")
    moe_intermediate_size: Dimension = 1536
    moe_num_shared_experts: _Index = 2
    moe_layer_start_index: _Index = 1
    moe_layer_end_index: Annotated[int, Field(ge=-1, strict=True)] = -1
    moe_layer_interval: Dimension = 1
    moe_norm_min: Positive = 1e-12
    router_aux_loss_coef: _Coefficient = 0.001
    predicting_layers: _Index | None = Field(None, validation_alias=_PREDICTING)

    use_bias: Literal[False, None] = False
    moe_gate_act: Literal["softmax"] = "softmax"
    moe_use_aux_free: Literal[True] = True
    moe_group_experts: Literal[False] = False

    def has_experts(self, layer: int) -> bool:
        last = self.moe_layer_end_index
        is_within = self.moe_layer_start_index <= layer and (last == -1 or layer <= last)
        return is_within and (layer + 1) % self.moe_layer_interval == 0

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "expert_hidden_size": self.moe_intermediate_size,
            "num_shared_experts": self.moe_num_shared_experts,
            "router_least_sum": self.moe_norm_min,
            "router_bias": True,
            "router_aux_loss_coef": self.router_aux_loss_coef,
        }

    def stored_as(self, key: str) -> StoredAs:
        if key.endswith(_BIAS):
            return StoredAs(self.prefix + key.replace(".gate.", ".moe_statics."), is_row=True)
        return super().stored_as(key)

    def predicts_further(self, name: str) -> bool:
        return name.startswith("mtp_")

    def notes(self) -> list[str]:
        return [self.without_prediction] if self.predicting_layers else []


class _DeepSeekRope(llama.Rope):
    mscale: _Coefficient | None = None  # type: ignore[assignment]
    mscale_all_dim: _Coefficient | None = None  # type: ignore[assignment]

    def sharpening(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor or 1.0, 1.0))

    def scaling(self, original_positions: int) -> rotary.RotaryScaling | None:
        found = super().scaling(original_positions)
        is_open = isinstance(found, rotary.YarnScaling) and self.attention_factor is None
        if not (found and is_open and self.mscale and self.mscale_all_dim):
            return found
        amplitude = self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return dataclasses.replace(found, attention_factor=amplitude)  # type: ignore[call-arg]


class DeepSeekV3(_Sparse):
    title: ClassVar[str] = "DeepSeek-V3"

    vocab_size: Dimension = 129280
    hidden_size: Dimension = 7168
    intermediate_size: Dimension = 18432
    num_hidden_layers: _Few = 61
    num_attention_heads: Dimension = 128
    num_key_value_heads: Dimension | None = 128
    max_position_embeddings: Dimension = 4096
    rope_scaling: _DeepSeekRope | None = None
    rope_parameters: _DeepSeekRope | None = None
    rope_interleave: bool | None = True
    attention_bias: bool = False
    kv_lora_rank: Dimension = 512
    q_lora_rank: Dimension | None = 1536
    qk_rope_head_dim: Dimension = 64
    qk_nope_head_dim: Dimension = 128
    v_head_dim: Dimension = 128
    num_experts: _Few = _experts(256, "n_routed_experts", "num_local_experts")
    num_experts_per_tok: Dimension = 8
    moe_intermediate_size: Dimension = 2048
    n_shared_experts: Dimension = 1
    first_k_dense_replace: _Index = 3
    n_group: Dimension = 8
    topk_group: Dimension = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    predicting_layers: _Index | None = Field(1, validation_alias=_PREDICTING)
    aux_loss_alpha: _Coefficient | None = None

    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    auto_map: Annotated[None, stock_code("DeepseekV3")] = None

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def settings(self) -> dict[str, Any]:
        rope = self.rope_scaling or self.rope_parameters or _DeepSeekRope()
        strength = 0.0 if rope.rope_type == "default" else rope.mscale_all_dim or 0.0
        latent = {"kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"}
        return super().settings() | {
            **self.model_dump(include=latent),
            **dict.fromkeys(("qkv_bias", "output_bias"), self.attention_bias),
            "head_dim": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "rope_interleaved": bool(self.rope_interleave),
            "attention_sharpening": rope.sharpening(strength) ** 2,
            "expert_hidden_size": self.moe_intermediate_size,
            "num_shared_experts": self.n_shared_experts,
            "router_scoring": "sigmoid",
            "router_normalize": bool(self.norm_topk_prob),
            "router_scale": self.routed_scaling_factor,
            "router_groups": self.n_group,
            "router_top_groups": self.topk_group,
            "router_bias": True,
            "router_aux_loss_coef": 0.0,
        }

    def predicts_further(self, name: str) -> bool:
        layer = re.match(r"layers\.(\d{1,9})\.", name)
        further = int(layer[1]) - self.num_hidden_layers if layer else -1
        return 0 <= further < (self.predicting_layers or 0)

    def notes(self) -> list[str]:
        is_declared = self.predicting_layers and "predicting_layers" in self.model_fields_set
        unused = (
            "its aux_loss_alpha adds no loss, as in transformers; the routers' bias balances the "
            "experts, and Model.router_aux_loss_coef adds a loss"
        )
        return [self.without_prediction] * bool(is_declared) + [unused] * bool(self.aux_loss_alpha)


def describe(config: LlamaConfig) -> dict[str, Any]:
    """The config.json that comes nearest to a built-in Llama, which a job's keys describe."""
    sparse, plain = config.sparse_layers, llama.describe(config)
    if not (sparse or config.kv_lora_rank):
        return plain
    loss = {"router_aux_loss_coef": config.router_aux_loss_coef}
    size = {"moe_intermediate_size": config.expert_size}
    top_k = {"num_experts_per_tok": config.num_experts_per_tok}
    own: dict[str, Any]
    if config.kv_lora_rank:
        del plain["head_dim"]
        own = llama.named("deepseek_v3", "DeepseekV3") | size | top_k
        own |= {
            **{"kv_lora_rank": config.kv_lora_rank, "q_lora_rank": config.q_lora_rank},
            **{"qk_rope_head_dim": config.rotary_size, "v_head_dim": config.value_size},
            "qk_nope_head_dim": config.head_size - config.rotary_size,
            "rope_interleave": config.rope_interleaved,
            "n_routed_experts": config.num_experts or 2,
            "n_shared_experts": config.num_shared_experts or 1,
            "first_k_dense_replace": min(sparse, default=config.num_layers),
            **{"n_group": config.router_groups, "topk_group": config.router_top_groups},
            "norm_topk_prob": config.router_normalize,
            "routed_scaling_factor": config.router_scale,
            "num_nextn_predict_layers": 0,
        }
    elif config.router_bias:
        own = llama.named("ernie4_5_moe", "Ernie4_5_Moe") | size | loss
        own |= {
            **{"moe_num_experts": config.num_experts, "moe_k": config.num_experts_per_tok},
            **{"moe_layer_start_index": sparse[0], "moe_layer_end_index": sparse[-1]},
            "moe_num_shared_experts": config.num_shared_experts,
            **{"moe_norm_min": config.router_least_sum, "pad_token_id": None},
        }
    elif config.qk_norm:
        own = llama.named("qwen3_moe", "Qwen3Moe") | size | loss | top_k
        own |= {"num_experts": config.num_experts, "norm_topk_prob": config.router_normalize}
        own["mlp_only_layers"] = list(config.dense_layers)
    else:
        own = llama.named("mixtral", "Mixtral") | loss | top_k
        own |= {"num_local_experts": config.num_experts, "intermediate_size": config.expert_size}
    return plain | own
