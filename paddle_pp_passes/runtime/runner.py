"""The pipeline ranks of this process: their states, their executors and their connections."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from paddle.base import core

from paddle_pp_passes.errors import RunError, SetupError
from paddle_pp_passes.frontend.tracing import GUARDS
from paddle_pp_passes.garbage import without_collection
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.distributed.sharding import state_values
from paddle_pp_passes.ir.step import reached, state, totals
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.traits.work import is_product
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import dtype_name, is_tensor, value_id
from paddle_pp_passes.runtime import randomness, relayout, weights
from paddle_pp_passes.runtime.changes import WeightWatch
from paddle_pp_passes.runtime.checkpoint.parts import Part
from paddle_pp_passes.runtime.counting import StepCounter
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.runtime.executor import Executor, in_program_order
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.runtime.transport.base import Transport
from paddle_pp_passes.runtime.transport.in_process import LocalRanks, LocalTransport
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.schedule import Kind


@dataclass
class _Loaded:
    """A unit that is ready to run."""

    unit: Unit
    executors: dict[int, Executor]
    num_seeds: int
    draws_from_generator: bool
    buffers: set[str]
    """The model's tensors that a forward changes."""
    counter: StepCounter


@dataclass
class Outcome:
    """What one run of a unit gave."""

    totals: dict[str, float] = field(default_factory=dict)
    """The loss, the gradient norm and the metrics."""
    results: dict[str, list[np.ndarray]] = field(default_factory=dict)
    """What this process's ranks fetched, by micro-batch."""
    count: float = 0.0
    """What the sum of the micro-batches' losses was divided by."""
    is_finite: bool = True
    is_approved: bool = True


class Runner:
    """With peers, a process runs one rank. Alone, it runs them all."""

    def __init__(self, unit: Unit, peers: Peers, seed: int, *, timed: bool = False) -> None:
        self.unit = unit
        self.peers = peers
        self.seed = seed
        self.steps_done = 0
        own = [unit.mesh.pipeline.index(peers.rank)] if peers.size > 1 else list(unit.plans)
        self.device = device_for(unit.device)
        self.device.check_environment(unit)
        self.place = self.device.place()
        self._stores = {rank: StateStore(self.place) for rank in own}
        self._local = LocalRanks(len(own))
        self._timed = timed
        self._loaded: dict[int, _Loaded] = {}  # By the unit's id.
        self.parked = StateStore(core.CPUPlace())
        """The optimizer's state for weights that were trained once, and are frozen now."""
        self._watch: WeightWatch | None = None  # Once the stores have the weights.
        self._unusable: str | None = None

    @property
    def is_usable(self) -> bool:
        return self._unusable is None

    def stores(self, *, complete: bool = True) -> dict[int, StateStore]:
        """Each own rank's states, made at the first call: all of them, or at least the weights."""
        if self._unusable:
            raise RunError(f"the pipeline {self._unusable}")
        if self._watch is None:
            weights.distribute(self.unit, self._stores, self.peers, self.seed)
            self._watch = WeightWatch(self.unit.model.tensors())
            self.refresh_working_copies()
        if complete:
            for rank, store in self._stores.items():
                self._allocate_training_state(rank, store)
        return self._stores

    def refresh_working_copies(self) -> None:
        """After weights were written from outside a step."""
        weights.refresh_working_copies(self.unit, self._stores, self.peers)

    def loss_scale(self) -> float | None:
        """That of the next step, if the loss is scaled."""
        if state.LOSS_SCALE not in self.unit.states:
            return None
        return float(next(iter(self.stores().values())).read(state.LOSS_SCALE))

    def written_weights(self) -> list[str]:
        """The keys of the model's tensors that the script has written since they were taken."""
        return self._watch.written() if self._watch else []

    def take_weights(self, keys: Sequence[str]) -> None:
        """Bring every copy and part of these up to date with the model's tensors."""
        weights.take_from_model(self.unit, self.stores(complete=False), keys)
        self._watch = WeightWatch(self.unit.model.tensors())
        self.refresh_working_copies()

    def take_optimizer_state(self) -> None:
        """Go on from the state that the optimizer object has."""
        for store in (*self._stores.values(), self.parked):
            self._take_slots(store, list(store.states.values()))

    def host_copy(self) -> StateStore:
        """This process's weights and optimizer state, for `switch`."""
        return relayout.host_copy([*self.stores().values(), self.parked])

    def switch(self, unit: Unit, saved: StateStore | None = None) -> None:
        """Train on with another compile of the model, from `saved` or else from the present state.

        Its stages and shards may be any. Every process must call it.
        """
        self.device.check_environment(unit)
        if self._watch is None:
            self.unit = unit
            return
        saved = saved or self.host_copy()
        self._unload()
        for store in self._stores.values():
            store.release()
        for weight in unit.model.weights.values():
            weights.free_in_model(weight)
        earlier, self.unit = self.unit, unit
        kept = [key for key, each in unit.model.weights.items() if each.tensor._is_initialized()]
        weights.take_from_model(unit, self._stores, kept)
        relayout.restore(saved, unit, self.stores(), self.peers)
        if self.steps_done:
            relayout.keep_updating(earlier, self._stores.values())
        self.parked = saved
        weights.show_in_model(unit, self._stores)
        self._watch = WeightWatch(unit.model.tensors())
        self.refresh_working_copies()

    def _allocate_training_state(self, rank: int, store: StateStore) -> None:
        new = [each for each in self.unit.states_of(rank) if each.name not in store.states]
        store.allocate(new)
        self._take_slots(store, new)

    def _take_slots(self, store: StateStore, states: Sequence[State]) -> None:
        model = self.unit.model
        for slot in (each for each in states if each.kind is StateKind.OPTIMIZER):
            weight = model.weights[str(slot.key)]
            earlier = self.unit.recipe.existing_slot(weight, str(slot.slot))
            if earlier is not None:
                part = Part.of(slot, self.unit.process)
                store.write(slot.name, part.cut(np.asarray(earlier)))
            elif slot.slot == reached.SLOT and self.unit.recipe.has_had_gradient(weight):
                store.fill(slot.name, 1)

    def run(
        self,
        unit: Unit,
        feeds: list[dict[str, np.ndarray]],
        may_update: Callable[[], bool] = lambda: True,
    ) -> Outcome:
        """Run the training unit, or a forward-only one on its states.

        A step updates nothing if its gradients are not finite, or if `may_update` says no. Its
        gradients then stay, until `drop_gradients`, and the model's buffers are put back.
        """
        loaded = self._loaded.get(id(unit)) or self._load(unit)
        step = (self.seed, unit.training, self.steps_done)
        for number, arrays in enumerate(
            feeds if loaded.num_seeds else (), unit.dp_rank * len(feeds)
        ):
            seed = randomness.derive(*step, number)
            arrays[state.DROPOUT_SEEDS] = randomness.dropout_seeds(seed, loaded.num_seeds)
        numbers = unit.get(GUARDS).feeds()
        for arrays in feeds:
            arrays.update(numbers)
        loaded.counter.add_counts(feeds)
        controls = _controls(unit)
        for store in self._stores.values():
            for name in controls.keys() & store.states.keys():
                store.fill(name, controls[name])

        # Tensor-parallel ranks must draw the same numbers, and no other two ranks should.
        seed = randomness.derive(*step, unit.dp_rank, *self._stores)
        seeding = (
            randomness.seeded(seed) if loaded.draws_from_generator else contextlib.nullcontext()
        )
        outcome = Outcome()
        run_rank = functools.partial(self._run_rank, loaded, feeds, may_update, outcome)
        tasks = [functools.partial(run_rank, rank) for rank in self._stores]
        held = [(store, name) for store in self._stores.values() for name in loaded.buffers]
        # What `read` gives is in the memory of Paddle's allocator, and would add to the peak.
        earlier = [
            (store, name, store.read(name).copy()) for store, name in held if name in store.states
        ]
        is_kept = False
        try:
            with in_program_order(), seeding:
                self._local.run(tasks)
            # As in plain Paddle, a step that only overflowed its loss scale keeps its buffers.
            is_kept = outcome.is_approved and (outcome.is_finite or state.LOSS_SCALE in unit.states)
        except BaseException:
            self._abandon_step()
            raise
        finally:
            for store, name, array in earlier if self.is_usable and not is_kept else ():
                store.write(name, array)
        return outcome

    @without_collection()
    def _load(self, unit: Unit) -> _Loaded:
        _check_dtypes(unit)
        stores = self.stores(complete=unit.training)
        connections = self.device.connect(unit, self.peers, self._transports())
        for rank, store in stores.items():
            self._add_evaluation_state(unit, rank, store)
        with in_program_order():
            executors = {
                rank: Executor(connections[rank], store.scope, self.device, timed=self._timed)
                for rank, store in stores.items()
            }
        all_ops = ops.ops_of(unit.program)
        seeds = [
            op.result(0).shape[0] for op in all_ops if ops.feed_name(op) == state.DROPOUT_SEEDS
        ]
        is_random = any(map(ops.is_random, all_ops))
        buffers, counter = _changed_buffers(unit), StepCounter(unit, self.peers, stores)
        loaded = _Loaded(unit, executors, max(seeds, default=0), is_random, buffers, counter)
        return self._loaded.setdefault(id(unit), loaded)

    def _transports(self) -> dict[int, Transport]:
        if self.peers.size > 1:
            return dict.fromkeys(self._stores, self.peers.transport)
        return {rank: LocalTransport(self._local, rank) for rank in self._stores}

    def _add_evaluation_state(self, unit: Unit, rank: int, store: StateStore) -> None:
        """What only evaluation reads, or what it reads before any step has made it."""
        for each in unit.states_of(rank):
            if each.name not in store.states and each.name in unit.plans[rank].states:
                store.allocate([*unit.buckets_around(each), each])
                if each.kind is StateKind.WEIGHT:
                    store.write(each.name, unit.model.weights[each.name].tensor.numpy())
                elif each.kind is StateKind.WORKING_COPY:
                    store.write_converted(each.name, store.read(str(each.key)))

    def _run_rank(
        self,
        loaded: _Loaded,
        feeds: list[dict[str, np.ndarray]],
        may_update: Callable[[], bool],
        outcome: Outcome,
        pipeline_rank: int,
    ) -> None:
        unit, executor = loaded.unit, loaded.executors[pipeline_rank]

        def read_totals() -> bool:
            numbers = self._stores[pipeline_rank].read(totals.final(unit.metrics).name).tolist()
            outcome.totals, outcome.count = totals.read(unit.metrics, numbers)
            outcome.is_finite = math.isfinite(outcome.totals[state.GRAD_NORM])
            outcome.is_approved = may_update()
            return outcome.is_approved and outcome.is_finite

        done = self.steps_done
        when = f"at step {done + 1}" if unit.training else f"in eval mode after step {done}"
        with executor.explaining(unit, f"on rank {unit.rank(pipeline_rank)} {when}"):
            outcome.results.update(executor.run_to_totals(feeds))
            if any(job.kind is Kind.TOTALS for job in executor.plan.jobs) and read_totals():
                executor.update()
        executor.end_step()

    def _abandon_step(self) -> None:
        """A process that is alone forgets the step. With peers, messages may be half delivered."""
        if self.peers.size > 1:
            self._unusable = "failed in an earlier step; start the job again from a checkpoint"
            self._loaded = {}
            return
        self._unload()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        """Forget what a step has added up."""
        for store in self._stores.values():
            for name, held in store.states.items():
                if held.kind is StateKind.GRADIENT or name.startswith(state.RUNNING_LOSS):
                    store.fill(name, 0)

    def executors(self) -> dict[int, Executor]:
        """Those of the training unit, by pipeline rank, once it has run."""
        loaded = self._loaded.get(id(self.unit))
        return loaded.executors if loaded else {}

    def unload(self, unit: Unit) -> None:
        """Free the executors of a unit that will not run again."""
        if loaded := self._loaded.pop(id(unit), None):
            for executor in loaded.executors.values():
                executor.close()

    def _unload(self) -> None:
        for loaded in list(self._loaded.values()):
            self.unload(loaded.unit)

    def close(self) -> None:
        if self._unusable is None:
            self._unusable = "is closed"
            self._unload()
            self._local.close()
            for store in (*self._stores.values(), self.parked):
                store.release()


def _controls(unit: Unit) -> dict[str, float]:
    """The numbers that the updates take from the optimizer in each step."""
    found = {state.LEARNING_RATE: unit.recipe.learning_rate()}
    for key, numbers in unit.recipe.multipliers().items():
        names = (state.slot_name(key, slot) for slot in state.MULTIPLIER_SLOTS)
        found.update(zip(names, numbers, strict=True))
    return found


def _changed_buffers(unit: Unit) -> set[str]:
    forward = (op for op in ops.ops_of(unit.program) if labels.role(op) is labels.Role.FORWARD)
    state_of = state_values(unit.program, unit.states)
    changed = (state_of.get(value_id(value)) for op in forward for value in ops.mutated(op))
    return {each.name for each in changed if each and each.kind is StateKind.WEIGHT}


def _check_dtypes(unit: Unit) -> None:
    for op in filter(is_product, ops.ops_of(unit.program)):
        for dtype in (dtype_name(value.dtype) for value in filter(is_tensor, ops.inputs(op))):
            if "float" in dtype and dtype not in unit.target.float_dtypes:
                raise SetupError(
                    f"Paddle has no {dtype} kernels on the {unit.device.upper()}; this job can be "
                    "compiled and estimated here, and trained on a GPU"
                )
