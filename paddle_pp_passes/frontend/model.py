"""A `paddle.nn.Layer` as the compiler sees it: named tensors, named layers and typed inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.signature import Signature
from paddle_pp_passes.frontend.tracer.state.history import History
from paddle_pp_passes.ir.values import TensorType, dtype_name


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, a buffer, or a stack: equal parameters of several experts, kept as one."""

    key: str
    tensor: paddle.Tensor
    full_type: TensorType
    saved_keys: tuple[str, ...] = ()
    """Its keys in the model's `state_dict`: several if it is tied, none if it is not saved."""
    was_lazy: bool = False
    members: tuple[str, ...] = ()
    """A stack's, along its first axis. Its `tensor` and `saved_keys` are the first one's."""
    visits: str | None = None
    """If a member gets a gradient only when it has tokens: the output that says which have."""

    @property
    def digest(self) -> Callable[[], str] | None:
        """For a weight that stays as its source has it: what a checkpoint holds in its place."""
        return getattr(self.tensor, "source_digest", None)


@dataclass
class Model:
    layer: paddle.nn.Layer
    signature: Signature
    weights: dict[str, Weight] = field(default_factory=dict)
    """By key, as programs know them: a stack stands in the place of its members."""
    history: History = field(default_factory=History)
    own_weights: dict[str, Weight] = field(default_factory=dict)
    """The tensors that the layers have."""
    stack_keys: dict[str, str] = field(default_factory=dict)
    """By the key of a member."""
    _keys: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, layer: object, input_spec: object) -> Model:
        if not isinstance(layer, paddle.nn.Layer):
            raise ConfigError(f"the model must be a paddle.nn.Layer, not {type(layer).__name__}")
        model = cls(layer, Signature.of(layer, input_spec))
        model.weights = model.own_weights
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
        return self.own_weights[self._keys[id(tensor)]] if id(tensor) in self._keys else None

    def tensors(self) -> dict[str, paddle.Tensor]:
        return {key: weight.tensor for key, weight in self.own_weights.items()}

    def holder(self, key: str) -> str:
        """The key of the stack that this weight is in, or else its own."""
        return self.stack_keys.get(key, key)

    def stack_of(self, members: Sequence[str], visits: str | None) -> Weight:
        """Its key is like `experts.0-7.weight`."""
        first = self.own_weights[members[0]]
        ends = zip_longest(members[0].split("."), members[-1].split("."), fillvalue="")
        key = ".".join(one if one == other else f"{one}-{other}" for one, other in ends)
        whole = replace(first.full_type, shape=(len(members), *first.full_type.shape))
        return replace(first, key=key, full_type=whole, members=tuple(members), visits=visits)

    def with_stacks(self, stacks: Sequence[Weight]) -> Model:
        of_member = {key: stack for stack in stacks for key in stack.members}
        weights = (of_member.get(key, weight) for key, weight in self.own_weights.items())
        keys = {key: stack.key for key, stack in of_member.items()}
        return replace(self, weights={each.key: each for each in weights}, stack_keys=keys)

    def adopt(self, tensor: paddle.Tensor) -> Weight:
        """The weight that `tensor` is; one that the layers do not own gets a key of its own."""
        return self.weight_of(tensor) or self._add(f"@tensor{len(self.own_weights)}", tensor)

    def _add(self, key: str, tensor: paddle.Tensor, saved: tuple[str, ...] = ()) -> Weight:
        self._keys[id(tensor)] = key
        if not tensor._is_initialized() and not hasattr(tensor, "initialize") and not saved:
            # A slot that a kernel fills, such as an RNN's dropout state.
            tensor = paddle.zeros([1], tensor.dtype)
        full_type = TensorType(tuple(tensor.shape), dtype_name(tensor.dtype))
        self.own_weights[key] = Weight(key, tensor, full_type, saved, not tensor._is_initialized())
        return self.own_weights[key]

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
