"""Noticing what a script does to its model and its optimizer between steps."""

from __future__ import annotations

import functools
import operator
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend import parameter_hooks
from paddle_pp_passes.frontend.signature import layers_of
from paddle_pp_passes.frontend.tracing import GUARDS
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.paddle_internals.patching import Patch, around

# By a tensor's id: the watch of the pipeline that it last went into.
_watches: weakref.WeakValueDictionary[int, WeightWatch] = weakref.WeakValueDictionary()


class SettingsWatch:
    """What a compiled step has built in: modes, frozen parameters, hooks and Python's values."""

    def __init__(self, unit: Unit) -> None:
        model = unit.model
        self._tensors = [weight.tensor for weight in model.own_weights.values()]
        self._layers = layers_of(model.layer, model.signature.loss)
        self._attributes = list(map(vars, self._layers))
        self._classes = list(map(type, self._layers))
        self._members = self._find_members()
        self._buffers = [(each, dict(each._buffers)) for each in self._layers if each._buffers]
        self._compiled = self._read()
        self._guards, self._optimizer = unit.get(GUARDS), unit.optimizer

    def changed(self) -> list[int]:
        """All settings if any is not as it was, and else none."""
        if self._find_members() != self._members:
            raise ConfigError(
                "a sublayer or a parameter of the model was added, removed or replaced after its "
                "Pipeline was made; make a new optimizer and a new Pipeline"
            )
        self.take_assigned_buffers()
        holds = [self._guards.hold(), self._optimizer.is_current()]
        return [] if (now := self._read()) == self._compiled and all(holds) else [*now, *holds]

    def forward_key(self) -> tuple[int, ...]:
        """What evaluation has built in too. It is the same on ranks that run the same script."""
        tables = filter(None, self._tables("_forward_pre_hooks", "_forward_post_hooks"))
        hooks = chain.from_iterable(tables)
        forms = (
            zlib.crc32(repr((name, _form(layer._buffers.get(name)))).encode())
            for layer, compiled in self._buffers
            for name, old in compiled.items()
            if layer._buffers.get(name) is not old
        )
        classes = list(map(type, self._layers))
        others = [] if classes == self._classes else [zlib.crc32(repr(classes).encode())]
        return *hooks, *forms, *others

    def take_assigned_buffers(self) -> None:
        """Turn `layer.buffer = x` into a write to the tensor that was compiled in, if it fits."""
        for layer, compiled in self._buffers:
            for name, old in compiled.items():
                if (new := layer._buffers.get(name)) is old:
                    continue
                if _form(new) == _form(old) and old.stop_gradient:
                    old.set_value(new)
                    layer._buffers[name] = old
                elif name not in layer._non_persistable_buffer_names_set:
                    raise ConfigError(
                        f"the buffer {name} of {type(layer).__name__} got another shape or dtype "
                        "after its Pipeline was made; make a new Pipeline"
                    )

    def _read(self) -> list[int]:
        modes = map(operator.attrgetter("training"), self._layers)
        return [*modes, *parameter_hooks.versions(self._tensors), *self.forward_key()]

    def _find_members(self) -> list[int]:
        tables = filter(None, self._tables("_sub_layers", "_parameters"))
        return list(map(id, chain.from_iterable(map(operator.methodcaller("values"), tables))))

    def _tables(self, *names: str) -> Iterator[dict[Any, Any]]:
        """Of every layer, with no step of Python's for each, since each training step asks."""
        return chain.from_iterable(map(operator.itemgetter(*names), self._attributes))


def _form(tensor: paddle.Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)


class WeightWatch:
    """The model's tensors, of which a pipeline may keep copies and parts that a write misses."""

    def __init__(self, tensors: Mapping[str, paddle.Tensor]) -> None:
        """Its owner holds `noting_writes`."""
        self._tensors = tensors
        self._marks = list(map(_mark, self._tensors.values()))
        _watches.update(dict.fromkeys(map(id, self._tensors.values()), self))

    def written(self) -> list[str]:
        """The keys of those that were written since the watch began."""
        marks = list(map(_mark, self._tensors.values()))
        if marks == self._marks:
            return []
        return [
            key
            for (key, tensor), now, before in zip(
                self._tensors.items(), marks, self._marks, strict=True
            )
            if now not in (before, None) and _watches.get(id(tensor)) is self
        ]

    def note_write(self, written: paddle.Tensor) -> None:
        """`written` may be a weight, its `data` or a view of it."""
        for tensor in filter(paddle.Tensor._is_initialized, self._tensors.values()):
            # Paddle crashes if asked what a distributed tensor shares its memory with.
            own = tensor._local_value() if tensor.is_dist() else tensor
            if own._is_shared_buffer_with(written):
                tensor._bump_inplace_version()


def shared_writes(unit: Unit, written: Sequence[str]) -> list[tuple[str, int]]:
    """Each of these weights that several processes hold, with a digest of what was written."""
    placement, has_copies = unit.schedule.placement, unit.mesh.size > unit.mesh.pp_degree
    holder = unit.model.holder
    return [
        (key, zlib.crc32(unit.model.own_weights[key].tensor.numpy().tobytes()))
        for key in written
        if has_copies
        or len({placement[stage] for stage in unit.weight_stages.get(holder(key), ())}) > 1
    ]


def _mark(tensor: paddle.Tensor) -> tuple[int, int] | None:
    return (tensor.inplace_version, tensor.data_ptr()) if tensor._is_initialized() else None


def noting_writes() -> Iterator[Patch]:
    """`set_value`, which `set_state_dict` calls, `copy_` and initializers leave no trace."""
    yield around("paddle:Tensor.set_value", functools.partial(_note, 0))
    yield around("paddle:Tensor.copy_", functools.partial(_note, 0))
    yield around("paddle.nn.initializer:Initializer.__call__", functools.partial(_note, 1))


def _note(target: int, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`target` is the position of the argument that `write` changes."""
    result = write(*args, **kwargs)
    tensor: Any = args[target] if len(args) > target else kwargs.get("param")
    if id(tensor) in _watches:
        tensor._bump_inplace_version()
    elif isinstance(tensor, paddle.Tensor) and _may_be_a_view(tensor):
        for watch in set(_watches.values()):
            watch.note_write(tensor)
    return result


def _may_be_a_view(tensor: paddle.Tensor) -> bool:
    return bool(tensor.is_dense() and tensor._is_initialized() and not hasattr(tensor, "trainable"))
