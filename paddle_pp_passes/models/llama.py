"""Llama's architecture: grouped-query attention, rotary embedding, RMS norm and SwiGLU.

A few settings make it Mistral, Qwen 2 or Qwen 3. The sublayers have Hugging Face's names.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.models import rotary
from paddle_pp_passes.models.documents import kept_apart, positions_of
from paddle_pp_passes.models.loss import at_labels, mean_cross_entropy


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
        if self.head_size % 2:
            raise ConfigError(
                f"rotary embedding turns pairs of features, but a head has {self.head_size}; "
                "make hidden_size / num_attention_heads even"
            )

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


def _normal(config: LlamaConfig) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=config.initializer_range))


def _linear(config: LlamaConfig, inputs: int, outputs: int, *, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, _normal(config), bias_attr=None if bias else False)


class RMSNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


class RotaryEmbedding(nn.Layer):
    """Gives the cosine and the sine of each position's angles, both [..., 1, head size]."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        scaling = config.rope_scaling
        pairs = rotary.frequencies(config.head_size, config.rope_theta, scaling).tolist()
        self.amplitude = scaling.amplitude if scaling else 1.0
        # Feature i turns with feature i + head_size / 2.
        self.register_buffer("frequencies", paddle.to_tensor(pairs + pairs), persistable=False)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        new_axes = [positions.ndim, positions.ndim + 1]
        angles = positions.astype(self.frequencies.dtype).unsqueeze(new_axes) * self.frequencies
        if self.amplitude == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin


class Attention(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_size
        self.heads, self.key_value_heads = config.num_attention_heads, config.key_value_heads
        queries, keys = self.heads * self.head_size, self.key_value_heads * self.head_size
        self.q_proj = _linear(config, width, queries, bias=config.qkv_bias)
        self.k_proj = _linear(config, width, keys, bias=config.qkv_bias)
        self.v_proj = _linear(config, width, keys, bias=config.qkv_bias)
        self.o_proj = _linear(config, queries, width, bias=config.output_bias)
        self.qk_norm = config.qk_norm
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
        query = (_rotate(query, cos, sin) * self.head_size**-0.5).transpose([0, 2, 1, 3])
        key, value = self._per_query_head(_rotate(key, cos, sin)), self._per_query_head(value)
        weights = F.softmax(paddle.matmul(query, key, transpose_y=True) + mask)
        context = paddle.matmul(self.dropout(weights), value).transpose([0, 2, 1, 3])
        return self.o_proj(context.reshape([0, 0, self.heads * self.head_size]))


class MLP(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.mlp_size
        self.gate_proj = _linear(config, width, inner, bias=config.mlp_bias)
        self.up_proj = _linear(config, width, inner, bias=config.mlp_bias)
        self.down_proj = _linear(config, inner, width, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, mask))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Llama(nn.Layer):
    """Maps `tokens` and `labels`, both int64 [batch, sequence], to the mean cross-entropy."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width, weight_attr=_normal(config))
        self.rotary_emb = RotaryEmbedding(config)
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_layers)])
        self.norm = RMSNorm(width, config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = _linear(config, width, config.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        labelled: Tensor | None = None,
    ) -> Tensor:
        positions = positions_of(tokens, position_ids)
        cos, sin = self.rotary_emb(positions)
        mask = kept_apart(self._mask(tokens.shape[1]), positions, -math.inf)
        x = self._embed(tokens)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        x, labels = at_labels(self.norm(x), labels, labelled)
        if self.config.tie_word_embeddings:
            logits = paddle.matmul(x, self.embed_tokens.weight, transpose_y=True)
        else:
            logits = self.lm_head(x)
        return logits if labels is None else mean_cross_entropy(logits, labels)

    def _embed(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        if self.config.pad_token_id is None:
            return x
        # Paddle's padding_idx would also put zeros in place of the row.
        return paddle.where((tokens == self.config.pad_token_id).unsqueeze(-1), x.detach(), x)

    def _mask(self, length: int) -> Tensor:
        hidden = paddle.full([length, length], -math.inf, self.embed_tokens.weight.dtype)
        window = self.config.sliding_window
        if window is None:
            return paddle.triu(hidden, 1)
        return paddle.triu(hidden, 1) + paddle.tril(hidden, -window)
