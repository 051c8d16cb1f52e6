"""Llama's architecture: grouped-query attention, rotary embedding, RMS norm and SwiGLU.

Settings make it Mistral, Qwen or ERNIE, and give it experts and latent attention. The sublayers
have Hugging Face's names.
"""

from __future__ import annotations

import math

import paddle
from paddle import Tensor, nn

from paddle_pp_passes.models import experts
from paddle_pp_passes.models.documents import is_no_padding, kept_apart, positions_of
from paddle_pp_passes.models.llama_attention import Attention, LatentAttention, RotaryEmbedding
from paddle_pp_passes.models.llama_config import LlamaConfig
from paddle_pp_passes.models.llama_layers import MLP, RMSNorm, linear, normal
from paddle_pp_passes.models.loss import at_labels, mean_cross_entropy, summed_cross_entropy

__all__ = ["Llama", "LlamaConfig"]

_Carried = tuple[Tensor, Tensor | None]
"""The activations, and the routers' tally. Blocks hand on both, so that they can be folded."""


class Block(nn.Layer):
    def __init__(self, config: LlamaConfig, has_experts: bool = False) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LatentAttention(config) if config.kv_lora_rank else Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.has_experts = has_experts
        self.mlp = experts.SparseMLP(config) if has_experts else MLP(config, config.mlp_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(
        self, carried: _Carried, cos: Tensor, sin: Tensor, mask: Tensor, counted: Tensor | None
    ) -> _Carried:
        x, tally = carried
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, mask))
        y = self.post_attention_layernorm(x)
        y, tally = self.mlp(y, tally, counted) if self.has_experts else (self.mlp(y), tally)
        return x + self.dropout(y), tally


class Llama(nn.Layer):
    """Maps `tokens` and `labels`, both int64 [batch, sequence], to the mean cross-entropy.

    With experts the result is a mapping, as `experts.objective` describes.
    """

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width, weight_attr=normal(config))
        self.rotary_emb = RotaryEmbedding(config)
        sparse = set(config.sparse_layers)
        self.layers = nn.LayerList([Block(config, n in sparse) for n in range(config.num_layers)])
        self.norm = RMSNorm(width, config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = linear(config, width, config.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        labelled: Tensor | None = None,
    ) -> Tensor | dict[str, Tensor]:
        positions = positions_of(tokens, position_ids)
        cos, sin = self.rotary_emb(positions)
        mask = kept_apart(self._mask(tokens.shape[1]), positions, -math.inf)
        x, tally, counted = self._embed(tokens), None, None
        if self.config.sparse_layers:
            tally = experts.empty_tally(self.config, x.dtype)
            if labels is not None:
                counted = is_no_padding(labels, positions).astype(x.dtype).reshape([-1, 1])
        for layer in self.layers:
            x, tally = layer((x, tally), cos, sin, mask, counted)
        x, labels = at_labels(self.norm(x), labels, labelled)
        if self.config.tie_word_embeddings:
            logits = paddle.matmul(x, self.embed_tokens.weight, transpose_y=True)
        else:
            logits = self.lm_head(x)
        if labels is None:
            return logits
        if tally is None:
            return mean_cross_entropy(logits, labels)
        total, count = summed_cross_entropy(logits, labels)
        return experts.objective(self.config, total, count, tally, training=self.training)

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
