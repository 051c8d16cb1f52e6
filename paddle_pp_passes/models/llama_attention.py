"""The built-in Llama's attention, with grouped or latent keys, and its rotary embedding."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from paddle_pp_passes.models import rotary
from paddle_pp_passes.models.llama_config import LlamaConfig
from paddle_pp_passes.models.llama_layers import RMSNorm, linear

_LATENT_EPSILON = 1e-6  # `transformers` does not take it from the config.


class RotaryEmbedding(nn.Layer):
    """Gives the cosine and the sine of each position's angles, both [..., 1, head size]."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        scaling = config.rope_scaling
        pairs = rotary.frequencies(config.rotary_size, config.rope_theta, scaling).tolist()
        self.amplitude = scaling.amplitude if scaling else 1.0
        # Feature i turns with feature i + head_size / 2.
        self.register_buffer("frequencies", paddle.to_tensor(pairs + pairs), persistable=False)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        new_axes = [positions.ndim, positions.ndim + 1]
        angles = positions.astype(self.frequencies.dtype).unsqueeze(new_axes) * self.frequencies
        if self.amplitude == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    if interleaved:  # Queries and keys get the same new order, so their products stay.
        x = x.reshape([0, 0, 0, x.shape[-1] // 2, 2]).transpose([0, 1, 2, 4, 3]).flatten(3)
    first, second = x.chunk(2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: nn.Layer) -> Tensor:
    """From [batch, heads, sequence, size] to [batch, sequence, heads, size]."""
    weights = F.softmax(paddle.matmul(query, key, transpose_y=True) + mask)
    return paddle.matmul(dropout(weights), value).transpose([0, 2, 1, 3])


class Attention(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_size
        self.heads, self.key_value_heads = config.num_attention_heads, config.key_value_heads
        queries, keys = self.heads * self.head_size, self.key_value_heads * self.head_size
        self.q_proj = linear(config, width, queries, bias=config.qkv_bias)
        self.k_proj = linear(config, width, keys, bias=config.qkv_bias)
        self.v_proj = linear(config, width, keys, bias=config.qkv_bias)
        self.o_proj = linear(config, queries, width, bias=config.output_bias)
        self.qk_norm, self.interleaved = config.qk_norm, config.rope_interleaved
        if config.qk_norm:
            self.q_norm = RMSNorm(self.head_size, config.rms_norm_eps)
            self.k_norm = RMSNorm(self.head_size, config.rms_norm_eps)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def _per_query_head(self, x: Tensor) -> Tensor:
        """From [batch, sequence, key heads, size] to [batch, query heads, sequence, size]."""
        x, group = x.transpose([0, 2, 1, 3]), self.heads // self.key_value_heads
        return x if group == 1 else x.unsqueeze(2).expand([-1, -1, group, -1, -1]).flatten(1, 2)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        query = self.q_proj(x).reshape([0, 0, self.heads, self.head_size])
        key = self.k_proj(x).reshape([0, 0, self.key_value_heads, self.head_size])
        value = self.v_proj(x).reshape([0, 0, self.key_value_heads, self.head_size])
        if self.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query = _rotate(query, cos, sin, interleaved=self.interleaved) * self.head_size**-0.5
        query = query.transpose([0, 2, 1, 3])
        key = self._per_query_head(_rotate(key, cos, sin, interleaved=self.interleaved))
        context = _attend(query, key, self._per_query_head(value), mask, self.dropout)
        return self.o_proj(context.reshape([0, 0, self.heads * self.head_size]))


class LatentAttention(nn.Layer):
    """DeepSeek-V2's: keys and values come from few features, and all heads share a rotated key."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        assert config.kv_lora_rank is not None
        width, bias, self.rank = config.hidden_size, config.qkv_bias, config.kv_lora_rank
        self.heads, self.interleaved = config.num_attention_heads, config.rope_interleaved
        self.plain, self.rotated = config.head_size - config.rotary_size, config.rotary_size
        self.value_size = config.value_size
        self.scale = config.head_size**-0.5 * config.attention_sharpening
        queries, self.has_latent_query = self.heads * config.head_size, bool(config.q_lora_rank)
        if config.q_lora_rank:
            self.q_a_proj = linear(config, width, config.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_EPSILON)
            self.q_b_proj = linear(config, config.q_lora_rank, queries, bias=False)
        else:
            self.q_proj = linear(config, width, queries, bias=False)
        self.kv_a_proj_with_mqa = linear(config, width, self.rank + self.rotated, bias=bias)
        self.kv_a_layernorm = RMSNorm(self.rank, _LATENT_EPSILON)
        both = self.heads * (self.plain + self.value_size)
        self.kv_b_proj = linear(config, self.rank, both, bias=False)
        self.o_proj = linear(config, self.heads * self.value_size, width, bias=config.output_bias)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        if self.has_latent_query:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            query = self.q_proj(x)
        query, turning = self._by_head(query, self.plain, self.rotated)
        turning = _rotate(turning, cos, sin, interleaved=self.interleaved)
        query = paddle.concat([query, turning], -1) * self.scale

        latent, shared = self.kv_a_proj_with_mqa(x).split([self.rank, self.rotated], -1)
        both = self.kv_b_proj(self.kv_a_layernorm(latent))
        key, value = self._by_head(both, self.plain, self.value_size)
        shared = _rotate(shared.unsqueeze(2), cos, sin, interleaved=self.interleaved)
        key = paddle.concat([key, shared.expand([-1, -1, self.heads, -1])], -1)
        # Flash attention takes one head size.
        if (missing := self.plain + self.rotated - self.value_size) > 0:
            value = F.pad(value, [0] * 7 + [missing])

        query, key, value = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
        context = _attend(query, key, value, mask, self.dropout)[..., : self.value_size]
        return self.o_proj(context.reshape([0, 0, self.heads * self.value_size]))

    def _by_head(self, x: Tensor, *sizes: int) -> list[Tensor]:
        return x.reshape([0, 0, self.heads, sum(sizes)]).split(list(sizes), -1)
