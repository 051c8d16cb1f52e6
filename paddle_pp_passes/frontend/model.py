"""A `paddle.nn.Layer` as the compiler sees it: named tensors, named layers and typed inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.signature import Signature
from paddle_pp_passes.frontend.tracer.state.history import History
from paddle_pp_passes.ir.values import TensorType, dtype_name


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or a buffer."""

    key: str
    tensor: paddle.Tensor
    full_type: TensorType
    saved_keys: tuple[str, ...] = ()
    """Its keys in the model's `state_dict`: several if it is tied, none if it is not saved."""
    was_lazy: bool = False

    @property
    def digest(self) -> Callable[[], str] | None:
        """For a weight that stays as its source has it: what a checkpoint holds in its place."""
        return getattr(self.tensor, "source_digest", None)


@dataclass
class Model:
    layer: paddle.nn.Layer
    signature: Signature
    weights: dict[str, Weight] = field(default_factory=dict)
    history: History = field(default_factory=History)
    _keys: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, layer: object, input_spec: object) -> Model:
        if not isinstance(layer, paddle.nn.Layer):
            raise ConfigError(f"the model must be a paddle.nn.Layer, not {type(layer).__name__}")
        model = cls(layer, Signature.of(layer, input_spec))
        saved: dict[int, list[str]] = {}
        for key, tensor in layer.state_dict().items():
            saved.setdefault(id(tensor), []).append(key)
        for key, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            if id(tensor) not in model._keys:
                model._add(key, tensor, tuple(saved.get(id(tensor), ())))
        return model

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        return self.signature.input_types

    def weight_of(self, tensor: paddle.Tensor) -> Weight | None:
        return self.weights[self._keys[id(tensor)]] if id(tensor) in self._keys else None

    def tensors(self) -> dict[str, paddle.Tensor]:
        return {key: weight.tensor for key, weight in self.weights.items()}

    def adopt(self, tensor: paddle.Tensor) -> Weight:
        """The weight that `tensor` is; one that the layers do not own gets a key of its own."""
        return self.weight_of(tensor) or self._add(f"@tensor{len(self.weights)}", tensor)

    def _add(self, key: str, tensor: paddle.Tensor, saved: tuple[str, ...] = ()) -> Weight:
        self._keys[id(tensor)] = key
        if not tensor._is_initialized() and not hasattr(tensor, "initialize") and not saved:
            # A slot that a kernel fills, such as an RNN's dropout state.
            tensor = paddle.zeros([1], tensor.dtype)
        full_type = TensorType(tuple(tensor.shape), dtype_name(tensor.dtype))
        self.weights[key] = Weight(key, tensor, full_type, saved, not tensor._is_initialized())
        return self.weights[key]

    def buffer_keys(self) -> list[str]:
        """Those of all tensors but the parameters."""
        return [key for key, each in self.weights.items() if not hasattr(each.tensor, "trainable")]

    def layer_names(self) -> list[str]:
        return [name for name, _ in self.layer.named_sublayers()]

    def block_names(self) -> list[str]:
        """The model's "layers" as people count them: the items of its outermost containers."""
        children = [name for name, _ in self.layer.named_children()]
        return _container_items(self.layer, "") or children or [""]


def _container_items(layer: paddle.nn.Layer, prefix: str) -> list[str]:
    if isinstance(layer, (paddle.nn.LayerList, paddle.nn.Sequential, paddle.nn.LayerDict)):
        return [prefix + name for name, _ in layer.named_children()]
    children = layer.named_children()
    return [item for name, sub in children for item in _container_items(sub, f"{prefix}{name}.")]
