"""Counting a step's samples or tokens before it runs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import paddle

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.step import step_count
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.runtime.transport.peers import Peers

_Arrays = dict[str, np.ndarray]


class StepCounter:
    def __init__(self, unit: Unit, peers: Peers, stores: Mapping[int, StateStore]) -> None:
        """`stores` are those of this process's pipeline ranks."""
        self._unit, self._peers, self._stores = unit, peers, stores
        self._counters = dict(unit.get(step_count.TERM_COUNTERS))
        if unit.training and (counter := unit.get(step_count.COUNTER)):
            self._counters[step_count.FEED] = counter
        self._is_prediction = unit.model.signature.is_for_prediction
        self._executor = paddle.static.Executor(paddle.CPUPlace())

    def add_counts(self, feeds: list[_Arrays]) -> None:
        """Give each micro-batch the counts of all of them, on all replicas. All ranks must call."""
        if not self._counters:
            return
        own = [self._count(counter, feeds) for counter in self._counters.values()]
        found = self._peers.gather(own)
        if self._is_prediction:  # Each replica has its own.
            mesh = self._unit.mesh
            found = [f for r, f in enumerate(found) if mesh.data.index(r) == self._unit.dp_rank]
        for name, *parts in zip(self._counters, *found, strict=True):
            for arrays in feeds:
                arrays[name] = np.array(sum(parts) or 1.0, np.float64)

    def _count(self, counter: step_count.Counter, feeds: list[_Arrays]) -> float:
        # Only a rank that computes the count is sure to have been given the real labels.
        unit, (program, count, buffers) = self._unit, counter
        homes = [set(unit.weight_stages[key]) for key in buffers]
        stage = max(set(range(len(unit.schedule.placement))).intersection(*homes))
        store = self._stores.get(unit.schedule.placement[stage])
        if store is None or unit.index(unit.mesh.without(unit.mesh.data, unit.mesh.pipeline)):
            return 0.0
        held = {key: store.read(key) for key in buffers}
        names = {ops.feed_name(op) for op in ops.ops_of(program)}
        given = ({n: a for n, a in (arrays | held).items() if n in names} for arrays in feeds)
        with builder.editing(program):
            return sum(float(self._executor.run(program, each, [count])[0]) for each in given)
