"""Running the plans that were compiled for one engine."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.analysis.verify.rendezvous import check_rendezvous
from paddle_pp_passes.errors import DataError, RunError
from paddle_pp_passes.frontend import imported
from paddle_pp_passes.garbage import without_collection
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.labels import Role
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import StateKind
from paddle_pp_passes.ir.values import FREE, Operation, TensorType, type_of
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.paddle_internals.private import dygraph
from paddle_pp_passes.passes.imported.check_gradients import SQUARES
from paddle_pp_passes.passes.plan.verify import trace_of
from paddle_pp_passes.runtime.device import Connection, device_for
from paddle_pp_passes.runtime.executor import Executor, in_program_order
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.runtime.step_inputs import Feeds
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.strategy.compilation import Compiled
from paddle_pp_passes.strategy.optimizer import EngineUpdate
from paddle_pp_passes.strategy.tracing import Forward

TIMEOUT = PipelineOptions().timeout
_RESCALE = "pd_op.update_loss_scaling_"


class Session:
    """One mode of one engine. The weights are Paddle's, in its global scope."""

    def __init__(
        self, compiled: Compiled, update: EngineUpdate | None, forward: Forward, peers: Peers
    ) -> None:
        self.compiled = compiled
        self._update, self._forward, self._peers = update, forward, peers
        all_ops = ops.ops_of(compiled.unit.program)
        feeds = ((ops.feed_name(op), op.result(0)) for op in all_ops if ops.is_source(op))
        self._feed_types = {name: type_of(v) for name, v in feeds if name and not v.use_empty()}
        self._connections: dict[int, Connection] = {}
        self._executor: Executor | None = None
        self._store: StateStore | None = None
        self._has_failed = False
        self._buffers = imported.overwritten_states(_of_role(all_ops, Role.FORWARD))
        updates = _of_role(all_ops, Role.OPTIMIZE)
        self._updated = imported.overwritten_states(op for op in updates if op.name() != _RESCALE)
        self.steps_done = 0

    def connect(self) -> None:
        """Verify the ranks' plans together, and connect them. All ranks must call this."""
        unit, peers = self.compiled.unit, self._peers
        options = self.compiled.passes.model_dump(exclude={"fetch_list", "schedule_mode"})
        options["schedule"] = hashlib.sha256(repr(unit.schedule.rows).encode()).hexdigest()[:12]
        peers.check_agreement(options | {"mode": "train" if unit.training else "eval or predict"})
        calls = [call for rank in unit.plans for call in trace_of(unit, rank)]
        check_rendezvous(dict(enumerate(peers.gather(calls))))
        device_for(unit.device).check_environment(unit)
        self._connections = device_for(unit.device).connect(
            unit, peers, dict.fromkeys(unit.plans, peers.transport)
        )

    def is_current(self) -> bool:
        """Whether the plan still does what the model and the optimizer would."""
        return self._forward.watch.is_current() and (not self._update or self._update.is_current())

    def cut(self, feeds: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
        """The micro-batches of a step that may begin."""
        if self._has_failed:
            raise RunError("an earlier step failed halfway; start the job again from a checkpoint")
        count, numbers = (
            self.compiled.unit.schedule.num_microbatches,
            self._forward.watch.guards.feeds(),
        )
        parts = {
            name: _cut_feed(name, feeds.get(name), expected, count)
            for name, expected in self._feed_types.items()
            if name not in numbers and name not in self._forward.shares.counters
        }
        return [{name: parts[name][index] for name in parts} | numbers for index in range(count)]

    def run(
        self, microbatches: list[dict[str, Any]], feeds: Mapping[str, Any], place: Any
    ) -> list[Any]:
        """One step. Each of the mode's results, or None for one that another rank computes."""
        compiled, step = self.compiled, _Step()
        results: list[Any] = [None] * compiled.num_results
        fetched: dict[str, list[np.ndarray]] = {}
        self._forward.shares.add_to(microbatches, feeds, self._peers)
        if compiled.unit.plans:
            self._has_failed = True
            fetched = self._execute(microbatches, place, step)
            self._has_failed = False
        if self._update and step.is_finite is None:  # This rank has no plan.
            self._may_update(step)
        if step.is_finite is False:
            self._undo(step, place)
        self.steps_done += 1
        for column, index in enumerate(compiled.results):
            first, *others = parts = fetched[state.result_name(column)]
            results[index] = np.concatenate(list(map(np.atleast_1d, parts))) if others else first
        return results

    def close(self) -> None:
        if self._executor and self._store:
            self._executor.close()
            self._store.release()

    def _execute(self, feeds: Feeds, place: Any, step: _Step) -> dict[str, list[np.ndarray]]:
        if self._update:
            self._update.before_step(place)
            if not self._update.scales_loss:  # As in dynamic mode, an overflow keeps the buffers.
                step.keep(self._buffers)
        # `DistModel` calls in static mode, in which a Python op crashes when it makes a tensor.
        with dygraph.guard(place), in_program_order():
            executor = self._executor = self._executor or self._load(place)
            where = f"on rank {paddle.distributed.get_rank()} at step {self.steps_done + 1}"
            with executor.explaining(self.compiled.unit, where):
                fetched = executor.run_to_totals(feeds)
                if not self._update or self._may_update(step):
                    executor.update()
            executor.end_step()
        return fetched

    def _may_update(self, step: _Step) -> bool:
        assert self._update is not None
        squares = 0.0
        if self._store and SQUARES.name in self._store.states:
            squares = float(self._store.read(SQUARES.name))
        step.is_finite = not self._peers.on_any_rank(not math.isfinite(squares))
        if not step.is_finite and self._update.scales_loss:
            # Paddle's update lowers the scale. It also lets momentum and decay move the weights.
            step.keep(self._updated)
            return True
        return step.is_finite

    def _undo(self, step: _Step, place: Any) -> None:
        assert self._update is not None
        step.restore(place)
        if self._update.scales_loss:
            return
        for name, held in self._store.states.items() if self._store else ():
            if self._store and held.kind is StateKind.GRADIENT:
                self._store.fill(name, 0)
        raise RunError(
            f"the gradients are not finite at step {self.steps_done + 1}; the weights and the "
            "optimizer's state are as before that step. Lower the learning rate, or check the data"
        )

    @without_collection()
    def _load(self, place: Any) -> Executor:
        unit = self.compiled.unit
        ((rank, connection),) = self._connections.items()
        self._store = StateStore(place)
        self._store.scope = paddle.static.global_scope().new_scope()
        self._store.allocate(imported.added_states(unit.states_of(rank)))
        return Executor(connection, self._store.scope, device_for(unit.device))


class _Step:
    def __init__(self) -> None:
        self.is_finite: bool | None = None
        """Once the ranks have agreed on it."""
        self._kept: list[tuple[Any, np.ndarray]] = []

    def keep(self, names: Iterable[str]) -> None:
        tensors = (paddle.static.global_scope().var(name).get_tensor() for name in names)
        self._kept += [(each, np.array(each)) for each in tensors if each._is_initialized()]

    def restore(self, place: Any) -> None:
        for tensor, array in self._kept:
            tensor.set(array, paddle.CPUPlace() if tensor._place().is_cpu_place() else place)


def _of_role(all_ops: Iterable[Operation], role: Role) -> list[Operation]:
    return [op for op in all_ops if labels.role(op) is role]


def _cut_feed(name: str, feed: Any, expected: TensorType, count: int) -> list[np.ndarray]:
    if feed is None:
        raise DataError(f"this rank reads {name}, and the batch has it on another rank's mesh")
    array = np.array(feed)
    parts = np.array_split(array, count) if array.ndim else [array] * count
    sizes = zip(parts[0].shape, expected.shape, strict=False)
    fits = array.ndim == len(expected.shape) and all(want in (has, FREE) for has, want in sizes)
    if not fits or parts[0].shape != parts[-1].shape or array.dtype != expected.numpy_dtype:
        raise DataError(
            f"{name} is {array.dtype}{list(array.shape)} on this rank, and the model was compiled "
            f"for {count} micro-batch(es) of {expected}; drop a short last batch, and let an "
            "input_spec describe one micro-batch"
        )
    return parts
