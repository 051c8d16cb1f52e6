"""Reading and writing this process's parts of the trained weights, without gathering them."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.values import TensorType, dtype_name
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.checkpoint.parts import Part
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.runtime.training_state import TrainingState


class LocalWeights:
    def __init__(self, training: TrainingState) -> None:
        self._training, unit = training, training.unit
        self._holders: dict[str, list[tuple[StateStore, State]]] = defaultdict(list)
        for store in training.stores(complete=False).values():
            for each in store.states.values():
                if each.kind is StateKind.WEIGHT and unit.optimizer.trains(key := str(each.key)):
                    # Equal names mean equal elements, on any rank and in any compile.
                    part = zlib.crc32(repr(Part.of(each, unit.process)).encode())
                    is_whole = each.type == unit.model.own_weights[key].full_type
                    self._holders[key if is_whole else f"{key}@{part:08x}"].append((store, each))

    def copies(self) -> Iterator[tuple[str, paddle.Tensor]]:
        """One at a time, so that they need not all exist at once."""
        for name, ((store, state), *_) in self._holders.items():
            dense = store.tensor(state.name)
            yield name, core.eager.Tensor(value=dense, place=dense._place()).clone()

    def write(self, values: Mapping[str, paddle.Tensor]) -> None:
        """All ranks must call it. If it raises, it does so on all, and has changed nothing."""
        peers = self._training.peers
        for rank, problem in enumerate(peers.gather(self._problem(values))):
            if problem:
                raise ConfigError(f"set_local_weights on rank {rank}: {problem}")
        own = {name: zlib.crc32(value.numpy().tobytes()) for name, value in values.items()}
        first: dict[str, tuple[int, int]] = {}
        for rank, digests in enumerate(peers.gather(own)):
            for name, digest in digests.items():
                holder, expected = first.setdefault(name, (rank, digest))
                if digest != expected:
                    raise ConfigError(
                        f"ranks {holder} and {rank} both hold {name}, but were given different "
                        "values for it; compute them alike on every rank"
                    )
        for name, holders in self._holders.items():
            for store, state in holders:
                store.write(state.name, values[name].numpy())
        self._training.refresh_working_copies()

    def _problem(self, values: Mapping[str, paddle.Tensor]) -> str | None:
        if not isinstance(values, Mapping):
            return "it takes a dict, such as dict(pipe.local_weights())"
        if name := min(map(str, values.keys() ^ self._holders.keys()), default=None):
            return (
                f"{name} is {'missing' if name in self._holders else 'not a part of this rank'}; "
                "give what local_weights() lists now, since freezing a layer may move the weights"
            )
        for name, ((_, state), *_) in self._holders.items():
            value = values[name]
            is_tensor = isinstance(value, paddle.Tensor) and value._is_initialized()
            kind = is_tensor and TensorType(tuple(value.shape), dtype_name(value.dtype))
            if kind != state.type:
                return f"{name} must be a tensor of {state.type}, as in local_weights()"
        return None
