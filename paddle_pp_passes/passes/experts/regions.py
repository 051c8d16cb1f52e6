"""The ops of a layer's experts, which work on the dispatched rows and so can run on any rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from paddle_pp_passes.ir import grouped, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.sizes import Size
from paddle_pp_passes.ir.traits.axes import axes_of, named_axes
from paddle_pp_passes.ir.values import FREE, Value, ValueId, is_float, is_tensor, value_id
from paddle_pp_passes.passes.tensor_parallel.graph import Graph, Node, Port
from paddle_pp_passes.passes.tensor_parallel.op_splits import RESHAPES

COUNTS_SLOT = 2
Region = dict[Node, list[int]]
"""Ops in program order, each with the slots of its operands that have a row for each of its own."""


class ExpertLayer(NamedTuple):
    """What recognition has made of one layer of experts."""

    experts: Value
    """Each row's."""
    size: int
    stacks: list[Port]
    """The operands that have the experts along their first axis: matrices, and tables of biases."""


def expert_layers(graph: Graph) -> list[ExpertLayer]:
    products: dict[ValueId, list[Node]] = defaultdict(list)
    for node in filter(is_grouped, graph.nodes):
        products[value_id(node.operands[COUNTS_SLOT])].append(node)
    layers = []
    for own in products.values():
        counts = own[0].operands[COUNTS_SLOT]
        experts = graph.producer(counts).node.operands[1]  # `Dispatch.per_expert_sum` made them.
        lookups = (port.node for port in graph.readers(experts) if _is_lookup(port.node))
        tables = [Port(node, False, 0) for node in lookups if graph.weights_in(node.operands[0])]
        stacks = [*(Port(node, False, 1) for node in own), *tables]
        layers.append(ExpertLayer(experts, counts.shape[0], stacks))
    return layers


def is_grouped(node: Node) -> bool:
    return node.op.name() in (grouped.PRODUCT, grouped.TRANSPOSED)


def communicates(node: Node) -> bool:
    return node.op.name() in collectives.COMMUNICATION or node.op.name() == collectives.SHARE


def at_the_experts(graph: Graph, layer: ExpertLayer) -> Region:
    """The ops that read a stack, and those that lie between them or join their results.

    Where an op between them cannot run on another rank's rows, those go back for it.
    """
    rows = graph.sizes(layer.experts)[0]
    region = {port.node: [1 - port.slot] for port in layer.stacks}
    sources = {node: frozenset([node]) for node in region}
    needed = set(region)
    for node in _followers(graph, list(region), sources):
        slots = _row_slots(graph, node, rows)
        if slots is None or any(map(graph.depends_on_batch, _others(node, slots))):
            continue
        made = (sources.get(graph.producer(node.operands[slot]).node) for slot in slots)
        if found := set(filter(None, made)):
            region[node], sources[node] = slots, frozenset[Node]().union(*found)
            needed.update([node] if len(found) > 1 else [])
    for node in sorted(region, key=lambda node: -node.position):
        if node in needed:
            needed.update(graph.producer(node.operands[slot]).node for slot in region[node])
    return _in_order({node: slots for node, slots in region.items() if node in needed})


def around(graph: Graph, layer: ExpertLayer, inner: Region, taken: set[Node]) -> Region:
    """`inner`, and the ops that pick its rows from the tokens or weight its results."""
    rows, region = graph.sizes(layer.experts)[0], dict(inner)
    for node in _followers(graph, list(region), region):
        slots = None if node in taken else _row_slots(graph, node, rows)
        follows = any(graph.producer(node.operands[s]).node in region for s in slots or ())
        if (
            slots
            and follows
            and not any(graph.producer(v).node in region for v in _others(node, slots))
        ):
            region[node] = slots
    waiting = list(region)
    for node in waiting:
        for value in filter(is_float, (node.operands[slot] for slot in region[node])):
            maker = graph.producer(value).node
            is_free = maker not in region and maker not in taken
            readers = (p for v in maker.results if v.initialized() for p in graph.readers(v))
            is_inner = is_free and all(p.slot in region.get(p.node, ()) for p in readers)
            if is_inner and (slots := _row_slots(graph, maker, rows)):
                region[maker] = slots
                waiting.append(maker)
    return _in_order(region)


def _followers(graph: Graph, start: list[Node], reached: Container[Node]) -> Iterator[Node]:
    """In program order, the other ops that read a result of one in `reached`, which may grow."""
    waiting, seen = set(start), set[Node]()
    while waiting:
        seen.add(node := min(waiting, key=lambda each: each.position))
        if node not in reached:
            yield node
        if node in reached:
            results = (value for value in node.results if value.initialized())
            waiting.update(port.node for value in results for port in graph.readers(value))
        waiting -= seen


def _in_order(region: Region) -> Region:
    return dict(sorted(region.items(), key=lambda item: item[0].position))


def _others(node: Node, slots: list[int]) -> list[Value]:
    """A new shape is left out, since it is made anew for the rows that come."""
    operands = node.operands[:1] if node.stem in ("reshape", "expand") else node.operands
    return [v for slot, v in enumerate(operands) if slot not in slots and v.initialized()]


def _is_lookup(node: Node) -> bool:
    if node.stem == "gather_nd":
        return node.operands[1].ndim == 2
    if node.stem != "index_select":
        return False
    return named_axes(node.op, "axis", node.operands[0].ndim) == [0]


def _row_slots(graph: Graph, node: Node, rows: Size) -> list[int] | None:
    """None unless each row of the results follows from that row of these operands alone."""

    def has_rows(value: Value) -> bool:
        return is_tensor(value) and graph.sizes(value)[:1] == (rows,)

    results = [(slot, value) for slot, value in enumerate(node.results) if value.initialized()]
    if communicates(node) or node.op.num_regions() or ops.mutated(node.op):
        return None
    if not all(has_rows(v) and FREE not in graph.sizes.declared(v)[1:] for _, v in results):
        return None
    if _is_lookup(node):
        return [1]
    if node.stem in RESHAPES:
        return [0] if has_rows(node.operands[0]) else None
    if (axes := axes_of(node.op)) is None or (label := axes.results[0][0]) is None:
        return None
    if any(label not in (*axes.results, *[()] * slot)[slot][:1] for slot, _ in results):
        return None
    slots = []
    for slot, (value, own) in enumerate(zip(node.operands, axes.operands, strict=False)):
        if own[:1] == (label,) and has_rows(value):
            slots.append(slot)
        elif label in own and value.shape[own.index(label)] != 1:
            return None
    return slots or None
