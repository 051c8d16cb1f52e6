"""GPT-2's architecture."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.models.documents import kept_apart, positions_of
from paddle_pp_passes.models.loss import at_labels, mean_cross_entropy

# Low enough to vanish in a softmax, and still finite in float16.
_MASKED = -1e4


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    ffn_hidden_size: int | None = None
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    initializer_range: float = 0.02
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ConfigError(
                f"num_attention_heads {self.num_attention_heads} does not divide "
                f"hidden_size {self.hidden_size}"
            )

    @property
    def mlp_size(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size


def _normal(std: float) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=std))


class _ResidualProjection(nn.Linear):
    """A linear layer that writes to the residual stream."""

    def __init__(self, in_features: int, config: GPTConfig) -> None:
        # GPT-2 scales these so that the stream's variance does not grow with depth.
        std = config.initializer_range / math.sqrt(2 * config.num_layers)
        super().__init__(in_features, config.hidden_size, _normal(std))


class Attention(nn.Layer):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        width, std = config.hidden_size, config.initializer_range
        self.head_size = width // config.num_attention_heads
        self.query = nn.Linear(width, width, _normal(std))
        self.key = nn.Linear(width, width, _normal(std))
        self.value = nn.Linear(width, width, _normal(std))
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)
        self.output = _ResidualProjection(width, config)

    def _heads(self, x: Tensor) -> Tensor:
        heads = x.shape[-1] // self.head_size
        return x.reshape([0, 0, heads, self.head_size]).transpose([0, 2, 1, 3])

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query = self._heads(self.query(x) * self.head_size**-0.5)
        key, value = self._heads(self.key(x)), self._heads(self.value(x))
        weights = F.softmax(paddle.matmul(query, key, transpose_y=True) + mask)
        context = paddle.matmul(self.dropout(weights), value).transpose([0, 2, 1, 3])
        return self.output(context.reshape([0, 0, context.shape[2] * self.head_size]))


class MLP(nn.Layer):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.hidden_size, config.mlp_size, _normal(config.initializer_range))
        self.down = _ResidualProjection(config.mlp_size, config)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate=True))


class Block(nn.Layer):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.attention = Attention(config)
        self.norm2 = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x), mask))
        return x + self.dropout(self.mlp(self.norm2(x)))


class GPT(nn.Layer):
    """Maps `tokens` and `labels`, both int64 [batch, sequence], to the mean cross-entropy."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        width, std = config.hidden_size, config.initializer_range
        self.word_embeddings = nn.Embedding(config.vocab_size, width, weight_attr=_normal(std))
        self.position_embeddings = nn.Embedding(
            config.max_position_embeddings, width, weight_attr=_normal(std)
        )
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_layers)])
        self.final_norm = nn.LayerNorm(width, config.layer_norm_epsilon)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        labelled: Tensor | None = None,
    ) -> Tensor:
        length, positions = tokens.shape[1], positions_of(tokens, position_ids)
        dtype = self.word_embeddings.weight.dtype
        mask = paddle.triu(paddle.full([length, length], _MASKED, dtype), 1)
        mask = kept_apart(mask, positions, _MASKED)
        x = self.dropout(self.word_embeddings(tokens) + self.position_embeddings(positions))
        for layer in self.layers:
            x = layer(x, mask)
        x, labels = at_labels(self.final_norm(x), labels, labelled)
        logits = paddle.matmul(x, self.word_embeddings.weight, transpose_y=True)
        return logits if labels is None else mean_cross_entropy(logits, labels)
