"""Weighting the micro-batches so that a mean over the labels that count is the whole batch's.

With `ignore_index` or class weights, each micro-batch's loss is divided by a count of its own. The
host computes those counts before the step, and feeds each one's ratio to their mean.
"""

from __future__ import annotations

import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.frontend.terms import Dependence, Over, Terms
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.step import state, step_count
from paddle_pp_passes.ir.values import Operation, Program, Value, dtype_name, users, value_id
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.strategy.gathering import dist_attr_of, gather

_MOVES = ("dist_op.reshard", "dist_op.shard_tensor")
_Arrays = dict[str, np.ndarray]


class Shares:
    """Those of one mode's loss."""

    def __init__(self, specs: Sequence[Any] = ()) -> None:
        self.counters: dict[str, step_count.Counter] = {}
        """By the name of the feed that gets each one's share."""
        self._specs = {spec.name: spec for spec in specs}
        self._executor = paddle.static.Executor(paddle.CPUPlace())
        self._scope = paddle.static.Scope()  # A feed would replace the buffer of its name.

    def weighted(self, program: Program, loss: Value, buffers: Collection[str]) -> Value:
        """Within `editing(program)`. `buffers` are the states that no rank has only a part of."""
        buffers = step_count.constant_buffers(program, buffers)
        terms = _Terms(program, "", buffers, None)
        for value, over, count in {value_id(t.value): t for t in terms.of(loss)}.values():
            if over is not Over.COUNT or count is None or Dependence.MODEL in terms.source(count):
                continue
            name, readers = f"{step_count.FEED}_{len(self.counters)}", users(value)
            self.counters[name] = _on_one_device(step_count.counter(count, buffers))
            with builder.placed(after=value.get_defining_op()):
                shared = value * builder.feed(name, state.SCALAR).astype(value.dtype)
            for reader in readers:
                ops.replace_input(reader, value, shared)
            loss = shared if value.is_same(loss) else loss
        return loss

    def add_to(self, microbatches: list[_Arrays], feeds: Mapping[str, Any], peers: Peers) -> None:
        """All ranks must call this, each with its own part of the batch."""
        for name, (program, count, buffers) in self.counters.items():
            read = [each for op in ops.ops_of(program) if (each := ops.feed_name(op))]
            batch = {
                key: self._whole(key, feeds.get(key), len(microbatches), peers)
                for key in read
                if key in self._specs
            }
            held = {key: gather(peers, _in_scope(key), None) for key in buffers}
            counts = []
            for index, own in enumerate(microbatches):
                given = own | held | {key: parts[index] for key, parts in batch.items()}
                with builder.editing(program), paddle.static.scope_guard(self._scope):
                    found = self._executor.run(program, {key: given[key] for key in read}, [count])
                counts.append(found[0].item())
            for own, each in zip(microbatches, counts, strict=True):
                own[name] = np.array(each / (np.mean(counts) or 1), np.float64)

    def _whole(self, name: str, feed: Any, count: int, peers: Peers) -> np.ndarray:
        """By micro-batch, each with the rows of all replicas."""
        spec, own = self._specs[name], None
        if feed is not None:
            array = np.array(feed)
            own = np.stack(np.split(array, count) if array.ndim else [array] * count)
        dist_attr = (
            dist_attr_of(spec.mesh, [-1, *spec.dims_mapping]) if hasattr(spec, "mesh") else None
        )
        if (whole := gather(peers, own, dist_attr)) is None:
            raise DataError(f"the loss counts the labels in {name}, and a rank lacks its part")
        return whole


class _Terms(Terms):
    def _source_of(self, op: Operation, labels: str, buffers: Collection[str]) -> Dependence:
        """A number that the script changes is fed too, but is the same in all micro-batches."""
        feed = ops.feed_name(op) or ""
        is_number = feed.rstrip(string.digits) == state.number_name(0).removesuffix("0")
        return Dependence.NOTHING if is_number else super()._source_of(op, labels, buffers)


def _on_one_device(counter: step_count.Counter) -> step_count.Counter:
    """With the types of whole tensors."""
    for op in ops.ops_of(counter.program):
        if op.name() in _MOVES:
            op.result(0).replace_all_uses_with(op.operand_source(0))
            op.erase()
            continue
        for value in op.results():
            if op.name() == ops.COMBINE:
                builder.retype_vector(value, op.operands_source())
            elif value.initialized() and value.is_dist():
                builder.retype(value, dtype_name(value.dtype))
    return counter


def _in_scope(name: str) -> np.ndarray | None:
    variable = paddle.static.global_scope().find_var(name)
    is_here = variable is not None and variable.get_tensor()._is_initialized()
    return np.array(variable.get_tensor()) if is_here else None
