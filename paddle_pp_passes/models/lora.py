"""Low-rank adapters (Hu et al., 2021) on the linear layers of any model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.options import suggest

_CONTAINERS = (nn.LayerList, nn.Sequential, nn.LayerDict)


def add_adapters(
    model: nn.Layer,
    rank: int,
    scale: float,
    *,
    dropout: float = 0.0,
    lr_ratio: float = 1.0,
    target_modules: Sequence[str] | None = None,
    known_as: Callable[[str], str] = lambda name: name,
) -> None:
    """Freeze `model`, and give each target the lazy parameters `lora_A` and `lora_B`.

    `known_as` gives a layer's name in another library. Layers that are one there share their A.
    """
    linear = {name: each for name, each in model.named_sublayers() if isinstance(each, nn.Linear)}
    if not linear:
        raise ConfigError(f"Model.lora: {type(model).__name__} has no paddle.nn.Linear to adapt")
    names = {name: known_as(name) for name in linear}
    if target_modules is None:
        chosen = linear.keys() & set(_within_blocks(model)) or set(linear)
    else:
        chosen = {name for pattern in target_modules for name in _matches(pattern, names)}
    for parameter in model.parameters():
        parameter.trainable = False

    shared: dict[str, Tensor] = {}
    with paddle.LazyGuard():
        for name, layer in linear.items():
            if name not in chosen:
                continue
            if hasattr(layer, "lora_A"):
                raise ConfigError(f"Model.lora: {name} has an adapter already")
            inputs, outputs = layer.weight.shape
            if names[name] not in shared:
                start = nn.initializer.Uniform(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
                shared[names[name]] = _parameter(layer, [inputs, rank], start, 1.0)
            layer.lora_A = shared[names[name]]
            layer.lora_B = _parameter(layer, [rank, outputs], nn.initializer.Constant(0), lr_ratio)
            layer.lora_dropout, layer.lora_scale = nn.Dropout(dropout), scale
            object.__setattr__(layer, "__class__", _adapted(layer.__class__))


def _parameter(layer: nn.Linear, shape: list[int], start: Any, rate: float) -> Tensor:
    # Half precision would lose most of a small update.
    dtype = "float64" if layer.weight.dtype == paddle.float64 else "float32"
    attribute = paddle.ParamAttr(initializer=start, learning_rate=rate)
    return layer.create_parameter(shape, attribute, dtype)


@functools.cache
def _adapted(base: type[nn.Linear]) -> type[nn.Linear]:
    """A subclass, so that the layer keeps its own forward, and its weights their keys."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = base.forward(self, x, *args, **kwargs)
        low = paddle.matmul(_cast(self.lora_dropout(x), self.lora_A), self.lora_A)
        return y + _cast(paddle.matmul(low * self.lora_scale, self.lora_B), y)

    return type(f"LoRA{base.__name__}", (base,), {"forward": forward, "__module__": __name__})


def _cast(x: Tensor, like: Tensor) -> Tensor:
    return x if x.dtype == like.dtype else x.astype(like.dtype)


def _within_blocks(model: nn.Layer) -> Iterator[str]:
    for name, layer in model.named_sublayers(include_self=True):
        if isinstance(layer, _CONTAINERS):
            yield from (inner for inner, _ in layer.named_sublayers(name))


def _matches(pattern: str, names: dict[str, str]) -> list[str]:
    """As in `peft`, a pattern may leave out the start of a name."""
    found = [
        name
        for name, other in names.items()
        if any(fnmatchcase(f".{n}", p) for n in (name, other) for p in (pattern, f"*.{pattern}"))
    ]
    if not found:
        ends = {other.rpartition(".")[2] for other in names.values()}
        raise ConfigError(
            f"Model.lora.target_modules: {pattern!r} matches no linear layer; "
            + suggest(pattern.strip("*.").rpartition(".")[2], ends)
        )
    return found
