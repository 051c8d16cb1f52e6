"""What a step reads besides its batch: seeds, Python's numbers, counts and the learning rate."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracing import GUARDS
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.step import state, step_count
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime import randomness
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.runtime.training_state import TrainingState

Feeds = list[dict[str, np.ndarray]]
"""For each micro-batch, its arrays by name."""


class StepInputs:
    def __init__(self, unit: Unit, held: TrainingState, stores: Mapping[int, StateStore]) -> None:
        self._unit, self._held, self._peers, self._stores = unit, held, held.peers, stores
        all_ops = ops.ops_of(unit.program)
        seeds = (op.result(0) for op in all_ops if ops.feed_name(op) == state.DROPOUT_SEEDS)
        self._num_seeds = max((each.shape[0] for each in seeds), default=0)
        self._draws_from_generator = any(map(ops.is_random, all_ops))
        self._counters = dict(unit.get(step_count.TERM_COUNTERS))
        if unit.training and (counter := unit.get(step_count.COUNTER)):
            self._counters[step_count.FEED] = counter
        self._is_prediction = unit.model.signature.is_for_prediction
        self._executor = paddle.static.Executor(paddle.CPUPlace())

    def supply(self, feeds: Feeds) -> None:
        """Add them to `feeds`, or write them to their states. All ranks must call it."""
        unit = self._unit
        numbers, controls = unit.get(GUARDS).feeds(), _controls(unit)
        for number, arrays in enumerate(feeds, unit.dp_rank * len(feeds)):
            arrays.update(numbers)
            if count := self._num_seeds:
                arrays[state.DROPOUT_SEEDS] = randomness.dropout_seeds(self._seed(number), count)
        self._add_counts(feeds)
        for store in self._stores.values():
            for name in controls.keys() & store.states.keys():
                store.fill(name, controls[name])

    def seeded(self) -> AbstractContextManager[None]:
        """Around a step. Tensor-parallel ranks must draw alike, and no other two ranks should."""
        if not self._draws_from_generator:
            return nullcontext()
        return randomness.seeded(self._seed(self._unit.dp_rank, *self._stores))

    def _seed(self, *use: int) -> int:
        return randomness.derive(self._held.seed, self._unit.training, self._held.steps_done, *use)

    def _add_counts(self, feeds: Feeds) -> None:
        """Give each micro-batch the counts of all of them, on all replicas."""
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

    def _count(self, counter: step_count.Counter, feeds: Feeds) -> float:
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


def _controls(unit: Unit) -> dict[str, float]:
    """The numbers that the updates take from the optimizer in each step."""
    found = {state.LEARNING_RATE: unit.optimizer.learning_rate()}
    for key, numbers in unit.optimizer.multipliers().items():
        names = (state.slot_name(key, slot) for slot in state.MULTIPLIER_SLOTS)
        found.update(zip(names, numbers, strict=True))
    return found
