"""From the outputs of micro-batches on one rank to those of the whole batch on every rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.frontend.prediction import OUTPUTS
from paddle_pp_passes.ir.distributed.topology import Rings
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import FREE, TensorType
from paddle_pp_passes.runtime.transport.peers import Peers

Results = Mapping[str, Sequence[np.ndarray]]
"""By name, then by micro-batch."""


def whole_output(unit: Unit, peers: Peers, results: Results, samples: Sequence[int]) -> Any:
    """The model's output for this replica's batch."""
    outputs = unit.get(OUTPUTS)
    results = _shared_in_replica(unit, peers, results)
    real = [number for number, count in enumerate(samples) if count]
    batch_is_free = any(kind.shape[:1] == (FREE,) for kind in unit.model.input_types)
    tensors = []
    for column, kind in enumerate(outputs.types):
        every = results[state.result_name(column)]
        parts = [every[number] for number in real or [0]]
        axis = _batch_axis(kind, parts, [samples[number] for number in real], batch_is_free)
        if axis is not None:
            whole = np.concatenate(parts, axis)
            tensors.append(_on_host(whole if real else whole.take([], axis)))
        else:
            weights: Sequence[float] = samples
            if column in outputs.counts:
                weights = list(map(float, results[state.result_name(outputs.counts[column])]))
            shares = None if outputs.are_sums else [weights[number] for number in real]
            tensors.append(_combined(parts if real else [np.zeros_like(parts[0])], shares))
    return outputs.rebuild(tensors)


def _batch_axis(
    kind: TensorType, parts: Sequence[np.ndarray], samples: Sequence[int], batch_is_free: bool
) -> int | None:
    """None for an output that sums up its micro-batch, such as a loss."""
    free = [axis for axis, size in enumerate(kind.shape) if size == FREE]
    if batch_is_free:
        axes = free
    else:
        is_scalar = kind.shape == (1,) and max(samples, default=1) > 1
        axes = [] if is_scalar else list(range(len(kind.shape)))
    fitting = [a for a in axes if [part.shape[a] for part in parts] == list(samples)]
    return next(iter(fitting + axes), None)


def _combined(parts: Sequence[np.ndarray], shares: Sequence[float] | None) -> paddle.Tensor:
    """Their sum, or their mean by `shares`. One that does not count may be NaN."""
    tensors = [_on_host(part) for part in parts]
    if shares is not None and any(shares) and all(np.array_equal(part, parts[0]) for part in parts):
        return tensors[0]
    factors = [1.0] * len(parts) if shares is None else [n / (sum(shares) or 1) for n in shares]
    terms = [
        t.astype("float64") * factor for t, factor in zip(tensors, factors, strict=True) if factor
    ]
    total = sum(terms, _on_host(np.zeros(parts[0].shape)))
    return (
        total.astype(tensors[0].dtype)
        if shares is None or tensors[0].is_floating_point()
        else total
    )


def _on_host(array: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(array, place=paddle.CPUPlace())


def _shared_in_replica(unit: Unit, peers: Peers, results: Results) -> Results:
    ring = Rings(unit.mesh).over(unit.mesh.without(unit.mesh.data), "replica")
    if peers.size == 1 or len(members := ring.members(peers.rank)) == 1:
        return results
    offers = peers.gather(
        {name: [(a.shape, a.dtype.name) for a in arrays] for name, arrays in results.items()}
    )
    peers.transport.connect([ring])
    source = next(rank for rank in members if offers[rank])
    if source != peers.rank:
        results = {
            name: [np.empty(*kind) for kind in kinds] for name, kinds in offers[source].items()
        }
    for arrays in results.values():
        for array in arrays:
            peers.transport.broadcast(ring, array, source)()
    return results
