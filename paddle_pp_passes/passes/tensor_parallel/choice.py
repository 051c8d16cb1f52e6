"""Choosing which weights to split: the vocabulary first, then the best column and row pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir import labels
from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.ir.sizes import fixed
from paddle_pp_passes.ir.traits.axes import axes_of
from paddle_pp_passes.options import TensorStyle
from paddle_pp_passes.passes.tensor_parallel.graph import Graph, Node, Port
from paddle_pp_passes.passes.tensor_parallel.groups import Group, Veto, style_of, weight_splits
from paddle_pp_passes.passes.tensor_parallel.op_splits import (
    LOOKUP,
    LOSS,
    Obstacle,
    OpSplit,
    indivisible,
)

# A table with far fewer rows than the largest holds positions or token types.
_SMALL_TABLE = 1 / 8
_NORMS = frozenset({"layer_norm", "rms_norm", "fused_rms_norm_ext"})
_STYLES: tuple[TensorStyle, ...] = ("row", "column")


class Choice:
    """The way in which each op runs split."""

    def __init__(
        self,
        graph: Graph,
        styles: Mapping[str, TensorStyle],
        earlier: Mapping[str, Split] | None,
        spread: Collection[Node] = (),
    ) -> None:
        """`styles` has the user's wishes, by weight. `earlier` has the splits that an earlier
        program of this model gave the weights, and that therefore hold here too. `spread` has
        the ops whose weights are left to expert parallelism.
        """
        self.ways: dict[Node, OpSplit] = {}
        self.obstacles: dict[str, list[Obstacle]] = defaultdict(list)
        """By weight: where the splits that began at it stopped."""
        self._graph, self._styles, self._earlier = graph, styles, earlier
        self.spread = spread
        projections = graph.projections()
        products = [node for node in projections if node.stem != LOOKUP]
        tables = self._vocabulary_tables([node for node in projections if node.stem == LOOKUP])
        vocabularies = {graph.sizes(node.operands[1])[0] for node in tables}
        heads = self._heads(products)
        words = [node for node in heads if graph.sizes(node.results[0])[-1] in vocabularies]

        self._accept(self._grow(node, "column", may_pad=True) for node in words)
        self._accept(self._grow(node, "row", may_pad=True) for node in tables)
        pairs = self._pairs(products)
        # An adapter follows the split of the layer beside it, and is too thin for one of its own.
        pairs = [group for group in pairs if not group.is_low_rank()] or pairs
        self._accept(sorted(pairs, key=lambda group: -group.worth()))
        self._obey_styles(projections)
        if weight_splits(self.ways):  # A classifier's head alone is not worth the ranks.
            others = (self._grow(node, "column", may_pad=True) for node in heads)
            self._accept(g for g in others if g and any(n.stem == LOSS for n in g.ways))
        self._follow_earlier()

    def obstacle(self, key: str) -> Obstacle | None:
        """The likeliest reason that a weight is whole: a size, or else an op in its own block."""
        block = key.rsplit(".", 2)[0] if key.count(".") > 1 else ""
        inside = [
            each
            for each in self.obstacles[key]
            if each.is_size or labels.is_within(labels.layer(each.node.op), block)
        ]
        return min(
            inside, key=lambda each: (not each.is_size, each.node.stem in _NORMS), default=None
        )

    def _vocabulary_tables(self, lookups: list[Node]) -> list[Node]:
        rows = [self._graph.nominal_shape(node.operands[1])[0] for node in lookups]
        return [node for node, n in zip(lookups, rows, strict=True) if n > _SMALL_TABLE * max(rows)]

    def _heads(self, products: list[Node]) -> list[Node]:
        """The products whose results reach no other."""
        graph, feeding = self._graph, set[Node]()
        for node in reversed(graph.nodes):
            results = (value for value in node.results if value.initialized())
            readers = (port.node for value in results for port in graph.readers(value))
            if any(each.factor is not None or each in feeding for each in readers):
                feeding.add(node)
        return [node for node in products if node not in feeding and node.results[0].shape]

    def _pairs(self, products: list[Node]) -> list[Group]:
        """A packed column is found from its row, and a row after a `concat` from a column."""
        pairs, seen, in_vain = [], set(), set()
        for style in _STYLES:
            for node in products:
                # As a column, each row would follow the whole residual stream again.
                is_settled = (node, style) in in_vain and (node, "row") in seen
                group = None if (node, style) in seen or is_settled else self._grow(node, style)
                if group and group.is_pair():
                    pairs.append(group)
                    seen |= {(each, own) for own in _STYLES for each in group.projections(own)}
                elif group:
                    in_vain |= {(each, style) for each in group.projections(style)}
        return sorted(pairs, key=lambda group: min(n.position for n in group.projections("row")))

    def _grow(
        self, node: Node, style: TensorStyle, *, may_pad: bool = False, veto: Veto | None = None
    ) -> Group | None:
        """The group in which a projection has this style."""
        graph, slot, labelled = self._graph, node.factor or 0, axes_of(node.op)
        if node in self.spread and self._wish(node) is None:
            return None
        if labelled is None:
            self._note(node, [Obstacle(node, "has no rule for being split")])
            return None
        own, result = labelled.operands[slot], labelled.results[0]
        factors = [n for at, n in enumerate(labelled.operands) if at not in (slot, labelled.addend)]
        others = {label for each in factors for label in each}
        fitting = [
            axis
            for axis, label in enumerate(own)
            if (label not in result if style == "row" else label in result and label not in others)
        ]
        if not fitting:
            return None
        # Of a column's axes, the last in the result is the width; a row's first sums whole heads.
        axis = fitting[0] if style == "row" else max(fitting, key=lambda at: result.index(own[at]))
        size = fixed(graph.sizes(node.operands[slot])[axis])
        if size is None or size < graph.degree or (size % graph.degree and not may_pad):
            self._note(node, [indivisible(graph, node, size)])
            return None
        group = Group(graph, Port(node, False, slot), Split(axis), veto or self._against_styles)
        self._note(node, group.obstacles)
        return group if group.ways else None

    def _note(self, projection: Node, obstacles: list[Obstacle]) -> None:
        for key in self._graph.weights_of(projection):
            self.obstacles[key] += obstacles

    def _wish(self, node: Node) -> TensorStyle | None:
        keys = sorted(self._graph.weights_of(node)) if node.factor is not None else ()
        return next((self._styles[key] for key in keys if key in self._styles), None)

    def _against_styles(self, node: Node, way: OpSplit) -> str | None:
        wish = self._wish(node)
        if node in self.spread:
            return "reads experts, which ep_degree spreads"
        if wish not in (None, style_of(node, way)) or self._styles.get(node.key or "") == "whole":
            return f"is set to {wish or 'whole'!r} by tensor_parallel"
        return None

    def _against_all(self, node: Node, way: OpSplit) -> str | None:
        """For a group that must be taken, and so has to stop where it would disagree."""
        if self.ways.get(node, way) != way or not self._keeps_earlier(node, way):
            return "is already laid out another way"
        return self._against_styles(node, way)

    def _keeps_earlier(self, node: Node, way: OpSplit) -> bool:
        if self._earlier is None or not node.key:
            return True
        return self._earlier.get(node.key) == way.results[0]

    def _accept(self, groups: Iterable[Group | None]) -> None:
        for group in filter(None, groups):
            keeps_earlier = all(self._keeps_earlier(*item) for item in group.ways.items())
            if weight_splits(group.ways) and keeps_earlier and group.agrees_with(self.ways):
                self.ways |= group.ways

    def _obey_styles(self, projections: list[Node]) -> None:
        for node in projections:
            wish = self._wish(node)
            if wish is None or wish == style_of(node, self.ways.get(node)):
                continue
            keys = self._graph.weights_of(node)
            for key in keys:
                self.obstacles.pop(key, None)
            may_pad = node.stem == LOOKUP and wish == "row"
            group = self._grow(node, wish, may_pad=may_pad, veto=self._against_all)
            obstacles = [each for key in sorted(keys) for each in self.obstacles[key]]
            wrong_sizes = [each for each in obstacles if each.is_size]
            if group and keys & weight_splits(group.ways).keys() and not wrong_sizes:
                self.ways |= group.ways
            elif self._earlier is None:
                reason = next(iter(wrong_sizes + obstacles), f"{node} has no such axis")
                raise ConfigError(f"tensor_parallel: {min(keys)} cannot be a {wish}: {reason}")

    def _follow_earlier(self) -> None:
        for node in self._graph.nodes:
            split = (self._earlier or {}).get(node.key or "")
            if split and node not in self.ways:
                group = Group(self._graph, Port(node, True, 0), split, self._against_all)
                self.ways |= {node: OpSplit((), (split,))} | group.ways
