"""Propagating a split from one op, forwards and backwards, for as long as ops can follow it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.ir.values import Value, ValueId, is_float, value_id
from paddle_pp_passes.options import TensorStyle
from paddle_pp_passes.passes.tensor_parallel.bypasses import is_linear
from paddle_pp_passes.passes.tensor_parallel.graph import Graph, Node, Port
from paddle_pp_passes.passes.tensor_parallel.op_splits import TAKE_PIECES, Obstacle, OpSplit, follow

Veto = Callable[[Node, OpSplit], str | None]
"""Why an op may not run in some way."""


def style_of(projection: Node, way: OpSplit | None) -> TensorStyle:
    if way is None or projection.factor is None or not way.operands[projection.factor]:
        return "whole"
    return "row" if way.is_partial else "column"


def weight_splits(ways: Mapping[Node, OpSplit]) -> dict[str, Split]:
    return {node.key: split for node, way in ways.items() if node.key and (split := way.results[0])}


class Group:
    """Ops that hand split values to each other: typically columns, a row, and all between them.

    A split ends where a product sums over it. Where it meets an op that cannot follow, the value
    is gathered before that op, or sliced after it.
    """

    def __init__(self, graph: Graph, seed: Port, split: Split, veto: Veto) -> None:
        self.graph, self.seed = graph, seed.node
        self.ways: dict[Node, OpSplit] = {}
        self.obstacles: list[Obstacle] = []
        self._veto = veto
        self._wanted: dict[ValueId, Split] = {}
        self._ready: deque[tuple[Port, Split]] = deque([(seed, split)])
        self._packed: list[tuple[Port, Split]] = []
        while self._ready or self._packed:
            self._visit(*(self._ready.popleft() if self._ready else self._next_packed()))

    def _next_packed(self) -> tuple[Port, Split]:
        """A packed value waits until the splits of its pieces are known, inner pieces first."""
        producer = self.graph.producer
        self._packed.sort(key=lambda item: producer(item[0].node.operands[0]).node.position)
        return self._packed.pop()

    def _visit(self, port: Port, split: Split) -> None:
        node, graph = port.node, self.graph
        if node in self.ways:
            return
        try:
            way = follow(graph, port, split, lambda value: self._wanted.get(value_id(value)))
            if reason := self._veto(node, way):
                raise Obstacle(node, reason)
        except Obstacle as obstacle:
            self.obstacles.append(obstacle.with_traceback(None))
            return
        self.ways[node] = way
        for value, own in zip(node.operands, way.operands, strict=True):
            # What comes from the batch alone, such as a mask, is cheap to slice.
            if own and graph.depends_on_parameters(value):
                producer = graph.producer(value)
                self._wanted.setdefault(value_id(value), own)
                is_piece = producer.node.stem in TAKE_PIECES
                (self._packed if is_piece else self._ready).append((producer, own))
        for value, own in zip(node.results, way.results, strict=True):
            # A weight's other users choose for themselves, unless the split began at the weight.
            if own and (graph.depends_on_batch(value) or self.seed.key):
                self._wanted[value_id(value)] = own
                self._ready += ((reader, own) for reader in graph.readers(value))

    def projections(self, style: TensorStyle) -> list[Node]:
        return [
            node
            for node, way in self.ways.items()
            if node.factor is not None and style_of(node, way) == style
        ]

    def is_pair(self) -> bool:
        """Whether a row follows a column, so that the split costs no more than a sum."""
        columns = [node.position for node in self.projections("column") if node.stem != "embedding"]
        rows = [node.position for node in self.projections("row")]
        return bool(columns and rows and min(columns) < max(rows) and weight_splits(self.ways))

    def is_low_rank(self) -> bool:
        """Whether a pair is only two factors of one matrix, each smaller than that."""
        graph, columns, rows = self.graph, self.projections("column"), self.projections("row")
        between = (n for n in self.ways if n.factor is None and n.operands)
        inputs = (Port(n, False, 0) for n in between if graph.depends_on_batch(n.results[0]))
        if not all(is_linear(graph, port) for port in inputs):
            return False
        inner = max(self._elements(node.results[0]) for node in columns)
        outer = [*(node.operands[0] for node in columns), *(node.results[0] for node in rows)]
        return all(self._elements(value) > inner for value in outer)

    def agrees_with(self, ways: Mapping[Node, OpSplit]) -> bool:
        return all(ways.get(node, own) == own for node, own in self.ways.items())

    def worth(self) -> float:
        """The elements of weights that it splits, for each element that ranks must exchange."""
        weights = sum(self._elements(node.results[0]) for node in self.ways if node.key)
        exchanged = {value_id(value): self._elements(value) for value in self._exchanged()}
        return weights / max(1, sum(exchanged.values()))

    def _elements(self, value: Value) -> int:
        return math.prod(self.graph.nominal_shape(value))

    def _exchanged(self) -> Iterator[Value]:
        graph = self.graph
        for node, way in self.ways.items():
            if way.is_partial:
                yield node.results[0]
            for value, own in zip(node.operands, way.operands, strict=True):
                is_activation = is_float(value) and graph.depends_on_batch(value)
                if is_activation and (own is None or self._split_at(graph.producer(value)) != own):
                    yield value
            for value, own in zip(node.results, way.results, strict=True):
                readers = graph.readers(value) if own and graph.depends_on_batch(value) else []
                if any(self._split_at(reader) != own for reader in readers):
                    yield value

    def _split_at(self, port: Port) -> Split | None:
        return self.ways[port.node].at(port) if port.node in self.ways else None
