"""Leaving each rank the weights of its own experts."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.passes.experts.regions import communicates
from paddle_pp_passes.passes.tensor_parallel.graph import Graph, Node, Port
from paddle_pp_passes.passes.tensor_parallel.op_splits import Obstacle, OpSplit, follow
from paddle_pp_passes.passes.tensor_parallel.ranks import Ranks
from paddle_pp_passes.passes.tensor_parallel.rewrite import Rewriter
from paddle_pp_passes.passes.tensor_parallel.split_model import placed_weights, split_weights

_BY_EXPERT = Split(0)


@dataclass(frozen=True)
class ExpertRanks(Ranks):
    """Replicas sum a whole weight's gradient anyway, so only tensor-parallel ranks share it."""

    tensor: Ranks

    def share(self, whole: Value) -> Value:
        return self.tensor.share(whole) if self.tensor.degree > 1 else whole


def place_stacks(unit: Unit, graph: Graph, stacks: Sequence[Port], ranks: ExpertRanks) -> set[str]:
    """Give each of these operands this rank's experts. Returns the weights that stay whole.

    A split goes back from a stack to its weights, through ops such as a transpose. Where it cannot,
    each rank makes the whole value and takes its part.
    """
    mesh, axis = unit.mesh, unit.mesh.experts
    splits = None if unit.training else placed_weights(unit, axis)
    ways = _agreed_ways(unit, graph, stacks, splits)
    if splits is None:
        found = {node.key: way.results[0] for node, way in ways.items() if node.key}
        splits = unit.repeats.spread_keys({key: split for key, split in found.items() if split})
    # Evaluation may read in some other way what training has split, and then gathers it.
    ways |= {node: OpSplit((), (splits[node.key],)) for node in graph.nodes if node.key in splits}
    whole = {key for port in stacks for key in graph.weights_in(port.value)} - splits.keys()
    split_weights(unit, axis, splits)
    for key in splits:
        unit.states[key] = replace(unit.states[key], partial_gradient=(mesh.expert_replicas,))
    parts = {port.node: (port.slot, _BY_EXPERT) for port in stacks}
    rewriter = Rewriter(graph, ranks, ways, {}, unit.model.block_names(), parts)
    rewriter.run()
    for key in unit.repeats.spread_names(rewriter.partial_gradients):
        partial = tuple(each for each in mesh.axes if each != mesh.pipeline)
        unit.states[key] = replace(unit.states[key], partial_gradient=partial)
    return whole


def _agreed_ways(
    unit: Unit, graph: Graph, stacks: Sequence[Port], earlier: dict[str, Split] | None
) -> dict[Node, OpSplit]:
    """Only what no other op reads is split, so that nothing has to be gathered."""
    left_whole = {
        node
        for node in graph.nodes
        if communicates(node)
        or (node.key and earlier is None and unit.states[node.key].placement.splits)
    }

    def trace(value: Value, split: Split) -> None:
        port = graph.producer(value)
        if port.node in ways or port.node in left_whole:
            return
        if port.node.key and earlier is not None and earlier.get(port.node.key) != split:
            return
        with suppress(Obstacle):
            way = ways[port.node] = follow(graph, port, split)
            for operand, own in zip(port.node.operands, way.operands, strict=True):
                if own and graph.depends_on_parameters(operand):
                    trace(operand, own)

    def wanted(port: Port) -> Split | None:
        if port in readers:
            return _BY_EXPERT
        return ways[port.node].at(port) if port.node in ways else None

    readers = set(stacks)
    while True:
        ways: dict[Node, OpSplit] = {}
        for port in stacks:
            trace(port.value, _BY_EXPERT)
        disputed = {
            node
            for node, way in ways.items()
            for value, split in zip(node.results, way.results, strict=True)
            if value.initialized() and any(wanted(port) != split for port in graph.readers(value))
        }
        if not disputed:
            return ways
        left_whole |= disputed
