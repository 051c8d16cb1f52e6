"""Making sure, at every call of a pipeline, that all ranks make the same one.

Each rank tells the others a few numbers. A step like the last one does not wait for the answer,
and only its update depends on it. Any other call waits first, since it might not meet its peers.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from paddle_pp_passes import errors
from paddle_pp_passes.errors import ConfigError, DataError, Error
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime.runner import Runner
from paddle_pp_passes.runtime.step_inputs import Feeds
from paddle_pp_passes.schedule import Kind

_CALLS = (
    *("step", "evaluate", "predict", "check", "state_dict", "save", "load", "timeline"),
    *("local_weights", "set_local_weights"),
)
# The columns of what a rank tells. Two digests of each input follow them.
_RUNS_AHEAD, _REFUSES, _CALL, _STEPS, _RATE, _CHANGES, _INPUTS = range(7)
_NO_OPINION = -1
# Of a larger array, only about this many elements are compared.
_SAMPLED_ELEMENTS = 4096


class Lockstep:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._peers = runner, runner.peers
        self._width = _INPUTS + 2 * len(runner.unit.model.input_types)
        self._last_step: Feeds = []
        self._pending: Callable[[], np.ndarray] | None = None
        self._names: Sequence[str] = ()

    @contextmanager
    def preparing(self, call: str) -> Iterator[None]:
        """Before `begin`. If this rank refuses the call, so do the others, in their `begin`."""
        try:
            yield
        except Error as error:
            self.begin(call, self._runner.unit, [], (), error)
            raise

    def begin(
        self,
        call: str,
        unit: Unit,
        feeds: Feeds,
        changes: Sequence[object],
        refusal: Error | None = None,
    ) -> None:
        """Raises on all ranks if their calls differ. Only a routine step leaves that to `end`.

        `changes` is what the script has changed, as far as all ranks must know of it.
        """
        if self._peers.size == 1:
            return
        is_routine = bool(feeds) and not changes and shapes(feeds) == shapes(self._last_step)
        told = np.full(self._width, _NO_OPINION, np.float64)
        told[:_INPUTS] = (
            call == "step" and is_routine,
            refusal is not None,
            _CALLS.index(call),
            self._runner.state.steps_done,
            unit.optimizer.learning_rate() if call == "step" else 0,
            zlib.crc32(repr(changes).encode()),
        )
        digests = self._digests(unit, feeds)
        told[_INPUTS : _INPUTS + len(digests)] = digests
        self._names = unit.model.signature.input_names
        self._pending = functools.cache(self._peers.start_all_gather(told))
        if not told[_RUNS_AHEAD]:
            table = self._pending()
            if table[:, _RUNS_AHEAD].any() and not self.agrees():
                self._keep_company()
            self.end(refusal)
        if call == "step":
            self._last_step = feeds

    def agrees(self) -> bool:
        """Waits for the others' word on the call that has begun."""
        if self._pending is None:
            return True
        table = self._pending()
        return not table[:, _REFUSES].any() and self._difference(table) is None

    def end(self, refusal: Error | None = None) -> None:
        """Raise if the ranks did not agree."""
        if self._pending is None:
            return
        table, self._pending = self._pending(), None
        if table[:, _REFUSES].any():
            reasons = self._peers.gather(refusal and (type(refusal).__name__, str(refusal)))
            rank, (kind, text) = next(item for item in enumerate(reasons) if item[1])
            raise refusal or getattr(errors, kind, Error)(f"rank {rank}: {text}")
        if difference := self._difference(table):
            raise difference

    def _keep_company(self) -> None:
        """Some ranks are already in a step, and wait for this one's messages."""
        idle = {state.SAMPLE_WEIGHT: np.zeros((), np.float64)}
        runner = self._runner
        runner.run(runner.unit, [arrays | idle for arrays in self._last_step], update=False)
        runner.state.drop_gradients()

    def _digests(self, unit: Unit, feeds: Feeds) -> list[int]:
        """Of each input's shapes and contents. Zeros may stand for what this rank does not read."""
        programs = unit.plans[unit.mesh.pipeline.index(self._peers.rank)].programs.values()
        digests = []
        for name in map(state.input_name, range(len(unit.model.input_types) if feeds else 0)):
            is_read = any(name in each.inputs for each in programs)
            is_measured = is_read or any(name in each.shape_inputs for each in programs)
            parts = [_sample(arrays[name]) for arrays in feeds]
            samples, is_real = b"".join(p.tobytes() for p in parts), any(p.any() for p in parts)
            sizes = repr([arrays[name].shape for arrays in feeds]).encode()
            digests.append(zlib.crc32(sizes) if is_real or is_measured else _NO_OPINION)
            digests.append(zlib.crc32(samples) if is_real or is_read else _NO_OPINION)
        return digests

    def _difference(self, table: np.ndarray) -> Error | None:
        if (table[:, _CALL:] == table[0, _CALL:]).all():
            return None
        for column in (_CALL, _STEPS, _CHANGES, _RATE):
            if others := np.flatnonzero(table[:, column] != table[0, column]).tolist():
                problem = _explain(column, table[0, column], table[others[0], column])
                return ConfigError(f"ranks 0 and {others[0]} {problem}")
        mesh = self._runner.unit.mesh
        ranks = np.array(list(map(mesh.replica, range(mesh.dp_degree))))
        replicas = table[ranks, _INPUTS:]
        differs = (replicas != replicas.max(1, keepdims=True)) & (replicas != _NO_OPINION)
        for replica, member, column in np.argwhere(differs)[:1]:
            pair = member, replicas[replica, :, column].argmax()
            first, second = sorted(ranks[replica, each] for each in pair)
            return DataError(
                f"ranks {first} and {second} belong to one replica, but got different batches: "
                f"{self._names[column // 2]} differs. Seed and divide the data by pipe.dp_rank, "
                "not by the rank"
            )
        return None


def fingerprint(unit: Unit) -> dict[str, object]:
    """What all ranks must have compiled alike, or they would hang or drift apart."""

    def digest(items: object) -> int:
        return zlib.crc32(repr(items).encode())

    model = unit.model
    forward = (
        plan.programs[name]
        for plan in unit.plans.values()
        for name in dict.fromkeys(job.program for job in plan.jobs if job.kind is Kind.F)
    )
    return {
        "input_spec": model.signature.describe(),
        "ignore_index": model.signature.ignore_index,
        "the digest of the weights' shapes": digest(
            [(key, w.full_type, unit.optimizer.trains(key)) for key, w in model.weights.items()]
        ),
        "the digest of the schedule": digest(unit.schedule.rows),
        "the digest of the forward ops": digest(
            [[op.name() for op in ops.ops_of(subprogram.program)] for subprogram in forward]
        ),
        "the digest of the collectives' order": digest(
            [list(_calls(plan)) for plan in unit.plans.values()]
        ),
        "the learning rate": unit.optimizer.learning_rate(),
        **unit.optimizer.describe(model),
    }


def _calls(plan: RankPlan) -> Iterator[tuple[object, ...]]:
    """A ring has no tags, so turns or cuts that differ would mix up two collectives of one size."""

    @functools.cache
    def of(name: str) -> int:
        all_ops = ops.ops_of(plan.programs[name].program)
        calls = (op for op in all_ops if op.name() in collectives.COLLECTIVES)
        return zlib.crc32(" ".join(op.name() for op in calls).encode())

    for job in plan.jobs:
        # What follows the gradients depends on the pieces of weights that a replica owns.
        if job.kind not in (Kind.TOTALS, Kind.OPTIMIZE) and of(job.program):
            yield job.stage, job.kind.value, job.microbatch, of(job.program)


def shapes(feeds: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, tuple[int, ...]]]:
    return [{name: array.shape for name, array in arrays.items()} for arrays in feeds]


def _sample(array: np.ndarray) -> np.ndarray:
    # An odd stride does not keep to one column.
    return array.reshape(-1)[:: array.size // _SAMPLED_ELEMENTS | 1]


def _explain(column: int, first: float, other: float) -> str:
    if column == _CALL:
        calls = f"{_CALLS[int(first)]} and {_CALLS[int(other)]}"
        return f"called {calls}; every rank must make the same calls, in the same order"
    if column == _STEPS:
        return f"have done {first:.0f} and {other:.0f} steps; load one checkpoint on every rank"
    if column == _RATE:
        return f"have the learning rates {first} and {other}; step the scheduler on every rank"
    return (
        "have changed the model or the optimizer differently; freeze layers, switch modes and "
        "set states alike on every rank"
    )
