"""Letting a path beside a split product, such as a low-rank adapter, use that product's collective.

So do the ops that pick experts' rows and add them up. All these stay whole, so the gradients of
their weights are terms, which are summed once a step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits.axes import axes_of
from paddle_pp_passes.ir.values import Value, is_float, is_tensor, value_id
from paddle_pp_passes.passes.experts.regions import is_grouped
from paddle_pp_passes.passes.tensor_parallel.graph import Graph, Node, Port
from paddle_pp_passes.passes.tensor_parallel.op_splits import LOOKUP, OpSplit

_PRODUCTS = frozenset({"matmul", "linear_v2"})
_LOOKUPS = ("index_select", "gather_nd")
_ON_ROWS = frozenset({"add", "multiply", "reshape"})


def with_bypasses(graph: Graph, ways: Mapping[Node, OpSplit]) -> dict[Node, OpSplit]:
    found = {**ways, **_beside_columns(graph, ways)}
    found |= _beside_rows(graph, found)
    for node in reversed(graph.nodes):  # What prepares a weight for them, such as a transpose.
        readers = _readers(graph, node)
        is_theirs = readers and all(p.node in found and p.node not in ways for p in readers)
        prepares = any(map(graph.weights_in, node.results)) and not node.key
        if is_theirs and prepares and node not in found and _is_plain(node):
            found[node] = _whole(node)
    return found | _around_experts(graph, found)


def is_linear(graph: Graph, port: Port) -> bool:
    """Whether the op only scales, casts or offsets this operand, or multiplies it by a weight."""
    node = port.node
    others = (v for slot, v in enumerate(node.operands) if slot != port.slot and v.initialized())
    if not _is_plain(node) or any(map(graph.depends_on_batch, others)):
        return False
    if node.stem == "scale":
        return port.slot == 0 and node.op.attrs()["bias"] == 0
    if node.stem == "cast":
        return is_float(node.results[0])
    return node.stem in ("add", "multiply") or (node.stem in _PRODUCTS and port.slot == 0)


def _beside_columns(graph: Graph, ways: Mapping[Node, OpSplit]) -> dict[Node, OpSplit]:
    """The ops from one column's input to another's, whose gradient needs no sum of its own."""

    def is_columns_input(port: Port) -> bool:
        way, factor = ways.get(port.node), port.node.factor
        is_column = way and factor is not None and way.operands[factor]
        return bool(way and is_column and not way.is_partial and not way.at(port))

    between: dict[Node, None] = {}

    def is_shared(value: Value) -> bool:
        is_inner = graph.producer(value).node in between
        return is_inner or any(map(is_columns_input, graph.readers(value)))

    def follows_columns_input(node: Node) -> bool:
        inputs = [v for v in node.operands if v.initialized() and graph.depends_on_batch(v)]
        return bool(inputs) and all(map(is_shared, inputs))

    for node in graph.nodes:
        if node not in ways and _is_plain(node) and follows_columns_input(node):
            between[node] = None
    for node in reversed(list(between)):
        readers = _readers(graph, node)
        if not (readers and all(p.node in between or is_columns_input(p) for p in readers)):
            del between[node]
    return {node: _whole(node) for node in between}


def _beside_rows(graph: Graph, ways: Mapping[Node, OpSplit]) -> dict[Node, OpSplit]:
    """Where the sums of two rows are added, each rank adds its terms, and those are summed once."""
    # By a value that could stay a term: the ops that make it, from the last row or addition on.
    paths: dict[object, list[Node]] = {}
    found: dict[Node, OpSplit] = {}
    for node in graph.nodes:
        ports = [Port(node, False, slot) for slot in range(len(node.operands))]
        terms = [p for p in ports if p.value.initialized() and value_id(p.value) in paths]
        path = [node]
        if node in ways:
            labelled = axes_of(node.op)
            is_row = ways[node].is_partial and node.factor is not None and node.stem != LOOKUP
            if not is_row or labelled is None or labelled.averages:
                continue
        elif node.stem == "add" and len(terms) == 2 and _is_plain(node):
            for each in (each for port in terms for each in paths[value_id(port.value)]):
                way = ways.get(each) or _whole(each)
                found[each] = replace(way, is_partial=True, defers_sum=True)
            found[node] = replace(_whole(node), is_partial=True)
        elif len(terms) == 1 and is_linear(graph, terms[0]):
            path = [*paths[value_id(terms[0].value)], node]
        else:
            continue
        if len(graph.readers(node.results[0])) == 1:
            paths[value_id(node.results[0])] = path
    return found


def _around_experts(graph: Graph, ways: Mapping[Node, OpSplit]) -> dict[Node, OpSplit]:
    """Experts have several rows for each token, so their collectives are better on the tokens."""
    products = [node for node in ways if is_grouped(node)]
    found: dict[Node, OpSplit] = {}
    for row in (node for node in products if ways[node].is_partial and not ways[node].defers_sum):
        path = [row]
        while len(readers := _readers(graph, path[-1])) == 1 and readers[0].node not in ways:
            node, _, slot = readers[0]
            if node.stem == "index_add" and slot == 2 and _is_plain(node) and node not in found:
                for each in path:
                    way = ways.get(each) or _whole(each)
                    found[each] = replace(way, is_partial=True, defers_sum=True)
                found[node] = replace(_whole(node), is_partial=True)
            is_linear_in_rows = node.stem in _ON_ROWS and (slot == 0 or node.stem != "reshape")
            if node in found or not (is_linear_in_rows and _is_plain(node)):
                break
            path.append(node)

    def takes_whole(port: Port) -> bool:
        return port.node in found if port.node not in products else not ways[port.node].at(port)

    for node in reversed(graph.nodes) if products else ():  # The lookups of their rows.
        moves_rows = node.stem in (*_LOOKUPS, "reshape") and is_float(node.results[0])
        is_free = node not in ways and node not in found
        readers = _readers(graph, node) if moves_rows and is_free else []
        if readers and all(takes_whole(p) and p.node.stem not in _LOOKUPS for p in readers):
            found[node] = _whole(node)
    return found


def _readers(graph: Graph, node: Node) -> list[Port]:
    return [port for value in node.results if value.initialized() for port in graph.readers(value)]


def _is_plain(node: Node) -> bool:
    values = (value for value in (*node.operands, *node.results) if value.initialized())
    return not (node.op.num_regions() or ops.mutated(node.op)) and all(map(is_tensor, values))


def _whole(node: Node) -> OpSplit:
    return OpSplit((None,) * len(node.operands), (None,) * len(node.results))
