"""A sub-program as the plain graph that the list scheduler orders."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.split import SubProgram, is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.traits.work import size_in_bytes
from paddle_pp_passes.ir.values import Operation, Value, is_tensor, value_id
from paddle_pp_passes.schedule.ops import NodeKind, OpNode


class GraphBuilder:
    """Builds a job's dependency graph. Any topological order of its nodes computes the same."""

    def __init__(self, subprogram: SubProgram, buffer_of: Callable[[str], str]) -> None:
        self.nodes: list[OpNode] = []
        self._roots = ops.alias_roots(ops.ops_of(subprogram.program))
        named = subprogram.named_values()
        self._states = {value_id(named[name]): buffer_of(name) for name in subprogram.states}
        self._makers: dict[Hashable, int] = {}
        self._writers: dict[Hashable, int] = {}
        self._readers: dict[Hashable, list[int]] = defaultdict(list)  # Since the last writer.
        self._last_effect: list[int] = []
        for name in sorted(subprogram.inputs):
            made = self.add(OpNode(NodeKind.INPUT, nbytes=size_in_bytes(named[name])))
            self._makers[value_id(named[name])] = made

    def add(self, node: OpNode) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def add_op(self, op: Operation, seconds: float, gathers: Sequence[int]) -> int:
        index, reads, after = len(self.nodes), list(gathers), []
        for value in tensor_inputs(op):
            buffer = self._buffer(value)
            after += [each[buffer] for each in (self._makers, self._writers) if buffer in each]
            if buffer in self._makers and (ops.output_name(op) or ops.needs_buffer(op, value)):
                reads.append(self._makers[buffer])
            self._readers[buffer].append(index)
        for buffer in map(self._buffer, ops.mutated(op)):
            after += self._readers.pop(buffer, [])
            self._writers[buffer] = index
        if _keeps_its_turn(op):
            after += self._last_effect
            self._last_effect = [index]
        made = [value for value in ops.outputs(op) if value_id(value) not in self._roots]
        self._makers |= {value_id(value): index for value in made}
        earlier = tuple(other for other in after if other != index)
        return self.add(
            OpNode(_kind(op), seconds, sum(map(size_in_bytes, made)), (*reads,), earlier)
        )

    def _buffer(self, value: Value) -> Hashable:
        root = value_id(self._roots.get(value_id(value), value))
        return self._states.get(root, root)


def work_ops(subprogram: SubProgram) -> list[Operation]:
    """The ops to schedule: all but those that are copied to each user."""
    return [op for op in ops.ops_of(subprogram.program) if not is_copied_to_users(op)]


def _kind(op: Operation) -> NodeKind:
    if ops.output_name(op):
        return NodeKind.OUTPUT
    return NodeKind.REDUCE if op.name() == "pd_op.reduce_scatter" else NodeKind.COMPUTE


def _keeps_its_turn(op: Operation) -> bool:
    """True if `op` has an effect beyond its tensors, and so keeps its order among such ops."""
    if ops.output_name(op) or op.name() in ops.UNPACKING:
        return False
    if op.num_regions() or ops.is_random(op) or op.name() in collectives.COMMUNICATION:
        return True
    has_side_effect = not op.num_results() or traits_of(op).has_side_effect
    return has_side_effect or not all(map(is_tensor, tensor_inputs(op)))
