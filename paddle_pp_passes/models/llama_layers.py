"""The layers that the built-in Llama's attention, experts and blocks are made of."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from paddle_pp_passes.models.llama_config import LlamaConfig


def normal(config: LlamaConfig) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=config.initializer_range))


def linear(config: LlamaConfig, inputs: int, outputs: int, *, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, normal(config), bias_attr=None if bias else False)


class RMSNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


class MLP(nn.Layer):
    def __init__(self, config: LlamaConfig, inner: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.gate_proj = linear(config, width, inner, bias=config.mlp_bias)
        self.up_proj = linear(config, width, inner, bias=config.mlp_bias)
        self.down_proj = linear(config, inner, width, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
