"""Which activations can wait in host memory at no cost in time, and when their copies run.

Each direction of the link is one queue. An offload starts after the forward's last use of its
value, and must end within that job. A reload starts as late as it can, in the job that needs it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.memory.kernels import unknown_scratch
from paddle_pp_passes.ir import ops, views
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.sizes import formulas
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.traits.call import SizedOp, operand
from paddle_pp_passes.ir.traits.work import size_in_bytes
from paddle_pp_passes.ir.values import Operation, Value, ValueId, is_tensor, value_id
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.schedule.auto.workload import JobCost

# Copies are planned at this share of the link's rate, so that a slow one holds up no kernel.
_MARGIN = 0.9
# A value below this share of a typical one is not worth the ops that it would take.
_LEAST_SHARE = 1 / 16
# What a forward makes last has no time left to leave. Only for forecasts.
MOST_SHARE = 0.75


def hidden_bytes(model: CostModel, forward_seconds: float, kept_bytes: float) -> float:
    """About how much leaves the device, of what one forward keeps for its backward."""
    return min(MOST_SHARE * kept_bytes, _MARGIN * model.host_rate * forward_seconds)


class Trip(NamedTuple):
    """One activation's way to the host and back. A position is that of the op which follows."""

    values: Mapping[Kind, Value]
    """What stands for it in each job."""
    nbytes: int
    most: int
    """Its bytes in the largest micro-batch."""
    seconds: float
    leaves: int
    needed: Mapping[Kind, int]
    """For each job that reloads it, its first reader there."""


def relieved(job: JobCost, kind: Kind, trips: Sequence[Trip]) -> JobCost:
    """A job's memory once these trips are made. About two of them are under way at a time."""
    sizes = sorted(trip.most for trip in trips if kind is Kind.F or kind in trip.needed)
    moved, under_way = sum(sizes), sum(sizes[-2:])
    if kind is Kind.F:
        return JobCost(job.seconds, job.peak_bytes - moved, job.left_bytes - moved)
    return JobCost(
        job.seconds, max(job.peak_bytes + under_way, job.left_bytes + moved), job.left_bytes + moved
    )


class _Timeline:
    def __init__(self, all_ops: Iterable[Operation], model: CostModel) -> None:
        self.ops = [op for op in all_ops if is_work(op)]
        # Communication may itself be hidden, and so gives a copy no time.
        seconds = (
            op.name() not in collectives.COMMUNICATION and model.seconds(op) for op in self.ops
        )
        self.times = np.cumsum([0.0, *seconds])
        self.reads: dict[ValueId, list[int]] = {}
        self.made: dict[ValueId, int] = {}
        self.fragile: set[ValueId] = set()
        """Once reloaded, an op could overwrite them while it reads them as another operand."""
        for position, op in enumerate(self.ops):
            if rule := traits_of(op).in_place:
                key = value_id(operand(op, rule.operand))
                self.fragile.update([key] * (list(map(value_id, ops.inputs(op))).count(key) - 1))
            self.made |= dict.fromkeys(map(value_id, op.results()), position)
            for value in tensor_inputs(op):
                if ops.needs_buffer(op, value):
                    self.reads.setdefault(value_id(value), []).append(position)


def is_work(op: Operation) -> bool:
    return not (is_copied_to_users(op) or op.name() in (ops.OUTPUT, views.SAME_VARIABLE))


class HostQueues:
    """The copies of one stage. `jobs` has the ops of its F, and of its B, or I and W, or all."""

    def __init__(self, model: CostModel, jobs: Mapping[Kind, Sequence[Operation]]) -> None:
        self._model = model
        self._lines = {kind: _Timeline(own, model) for kind, own in jobs.items()}

    def ops_of(self, kind: Kind) -> list[Operation]:
        """Those that positions count."""
        return self._lines[kind].ops

    def readers(self, trip: Trip, kind: Kind) -> list[Operation]:
        line = self._lines[kind]
        return [line.ops[at] for at in dict.fromkeys(line.reads[value_id(trip.values[kind])])]

    def possible(self, kept: Iterable[Mapping[Kind, Value]]) -> list[Trip]:
        """Were the link free. The largest first, and of equals those that would wait longest."""
        trips = [trip for values in kept if (trip := self._trip(values))]
        trips.sort(key=lambda trip: (-trip.nbytes, trip.leaves))
        totals = np.cumsum([trip.nbytes for trip in trips])
        typical = trips[int(np.searchsorted(totals, totals[-1] / 2))].nbytes if trips else 0
        return [trip for trip in trips if trip.nbytes >= _LEAST_SHARE * typical]

    def choose(self, possible: Iterable[Trip]) -> list[Trip]:
        """In their order, those that the link still has time for."""
        # The link's idle time after each position of the forward, and before each of the others.
        idle = {kind: line.times.copy() for kind, line in self._lines.items()}
        idle[Kind.F] = idle[Kind.F][-1] - idle[Kind.F]
        chosen = []
        for trip in possible:
            spans = [idle[kind][position:] for kind, position in trip.needed.items()]
            spans.append(idle[Kind.F][: trip.leaves + 1])
            if all(span.min() >= trip.seconds for span in spans):
                chosen.append(trip)
                for span in spans:
                    span -= trip.seconds
        return sorted(chosen, key=lambda trip: trip.leaves)

    def waits(self, trips: Sequence[Trip], *, in_parts: bool = False) -> list[tuple[Trip, int]]:
        """For what `choose` gave: the first position at which each offload has ended.

        A part of a job can only await all the copies that earlier parts have started. So
        `in_parts`, a wait also comes after the end of those that would be under way.
        """
        times, end, positions = self._lines[Kind.F].times, 0.0, []
        for trip in trips:
            end = max(end, times[trip.leaves]) + trip.seconds
            positions.append(min(int(np.searchsorted(times, end)), len(times) - 1))
        if in_parts:
            starts = [trip.leaves for trip in trips]
            lasts = (max(n, bisect_left(starts, at) - 1) for n, at in enumerate(positions))
            positions = [positions[last] for last in lasts]
        return list(zip(trips, positions, strict=True))

    def reloads(self, trips: Sequence[Trip], kind: Kind) -> list[tuple[Trip, int]]:
        """In their order, each with the last position from which it is in time."""
        times, start, found = self._lines[kind].times, np.inf, []
        own = (trip for trip in trips if kind in trip.needed)
        for trip in sorted(own, key=lambda trip: -trip.needed[kind]):
            start = min(start, times[trip.needed[kind]]) - trip.seconds
            found.append((trip, max(0, int(np.searchsorted(times, start, "right")) - 1)))
        return found[::-1]

    def _trip(self, values: Mapping[Kind, Value]) -> Trip | None:
        value, model, forward = values[Kind.F], self._model, self._lines[Kind.F]
        if not self._can_move(value) or any(map(ops.is_overwritten, values.values())):
            return None
        needed: dict[Kind, int] = {
            kind: reads[0]
            for kind, line in self._lines.items()
            if kind is not Kind.F and kind in values
            if (reads := line.reads.get(value_id(values[kind])))
        }
        if Kind.I in needed:
            needed.pop(Kind.W, None)
        later = values.keys() - {Kind.F}
        if any(value_id(values[kind]) in self._lines[kind].fragile for kind in later):
            return None
        key, nbytes = value_id(value), size_in_bytes(value, model.shape_of)
        last = max([forward.made.get(key, -1), *forward.reads.get(key, ())])
        seconds = model.host_copy_seconds(nbytes) / _MARGIN
        most = size_in_bytes(value, model.largest_shape_of)
        return Trip(values, nbytes, most, seconds, last + 1, needed) if needed and nbytes else None

    def _can_move(self, value: Value) -> bool:
        """Its host buffer is made before the step, so its size must follow from the feeds'."""
        if not is_tensor(value) or value.persistable or not self._has_own_memory(value):
            return False
        return all(map(formulas.follows_from_feeds, self._model.sizes(value)))

    def _has_own_memory(self, value: Value) -> bool:
        """Of the size that it declares. What a kernel saves for its grad op often has not."""
        if (op := value.get_defining_op()) is None:
            return True
        if op.name() in ops.UNPACKING:
            maker = op.operand_source(0).get_defining_op()
            return maker is not None and maker.num_results() == 1 and maker.name() != ops.COMBINE
        if op.name() == views.BIND or is_copied_to_users(op) or op.num_regions():
            return False
        if (rule := traits_of(op).allocated) and rule(SizedOp(op, self._model.shape_of), value):
            return False
        return value.is_same(op.result(0)) or not unknown_scratch([op], self._model.hardware.target)
