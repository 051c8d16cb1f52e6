"""Turning the whole program into that of one rank's positions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

import paddle

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.autodiff.own_rules import is_linear
from paddle_pp_passes.ir import builder, labels, ops, own_gradient
from paddle_pp_passes.ir.distributed.placement import Split
from paddle_pp_passes.ir.labels import Label, Mark
from paddle_pp_passes.ir.sizes import Size
from paddle_pp_passes.ir.traits import Family
from paddle_pp_passes.ir.traits.axes import axes_of, named_axes
from paddle_pp_passes.ir.values import Operation, Value, dtype_name, is_float, is_tensor, value_id
from paddle_pp_passes.passes.context_parallel.positions import (
    Number,
    Positions,
    SequenceRanks,
    follows_from_feeds,
    number_of,
)
from paddle_pp_passes.passes.context_parallel.propagation import Propagation
from paddle_pp_passes.passes.experts.regions import is_grouped
from paddle_pp_passes.passes.graph.flash_calls import for_own_queries
from paddle_pp_passes.passes.tensor_parallel.graph import Graph, Node, Port
from paddle_pp_passes.passes.tensor_parallel.op_splits import OpSplit
from paddle_pp_passes.passes.tensor_parallel.rewrite import Rewriter, integers

_TO_THE_END = 2**31 - 1
_FILLS = ("pd_op.full", "pd_op.full_with_tensor")


class SequenceRewriter(Rewriter):
    """Like a replica, each rank gets a term of the gradient of a weight, or of any whole value.

    Only in the *tail*, the ops after the last sums, does each have the whole gradient.
    """

    _ranks: SequenceRanks

    def __init__(
        self,
        graph: Graph,
        ranks: SequenceRanks,
        found: Propagation,
        blocks: Sequence[str],
        start: Operation,
        exchanged: dict[Port, Collection[Mark]],
    ) -> None:
        """The model's ops begin at `start`. `exchanged` has marks for attention's exchanges."""
        super().__init__(graph, ranks, found.ways, {}, blocks)
        self.gathered: dict[Node, Value] = {}
        """The ops that get a whole operand, and the first such."""
        self._found, self._start, self._constants = found, start, Constants()
        self._marks = {(port.node, value_id(port.value)): own for port, own in exchanged.items()}
        self._tail = self._find_tail()

    def _find_tail(self) -> set[Node]:
        graph, tail = self._graph, set[Node]()
        for node in reversed(graph.nodes):
            operands = [value for value in node.operands if value.initialized()]
            is_plain = all(is_tensor(v) and not graph.weights_in(v) for v in operands)
            writes = any(map(self._has_gradient, ops.mutated(node.op)))
            later = (p.node for v in node.results if v.initialized() for p in graph.readers(v))
            is_last = all(each in tail for each in later) and not node.key
            if ops.output_name(node.op) or (
                is_plain and is_last and not writes and node not in self._ways
            ):
                tail.add(node)
        return tail

    def _has_gradient(self, value: Value) -> bool:
        is_active = not value.stop_gradient or ops.is_overwritten(value)
        return is_float(value) and is_active and self._graph.depends_on_parameters(value)

    def _keep_whole(self, node: Node) -> None:
        operands = {value_id(v): v for v in node.operands if v.initialized()}
        wholes = {key: self._read(node, v, None, by_part=False) for key, v in operands.items()}
        rules = filter(own_gradient.is_rule, ops.nested_ops(node.op))
        if node not in self._tail and not all(is_linear(own_gradient.rule_of(r)) for r in rules):
            # A backward of the model's own, such as one that clips, must see the whole gradient.
            with builder.inserting(Label.of(node.op), before=node.op):
                for key in (k for k, value in operands.items() if self._has_gradient(value)):
                    wholes[key] = self._counted_once(wholes[key])
            with builder.inserting(Label.of(node.op), after=node.op):
                for value in filter(self._has_gradient, node.results):
                    self._stand_in(value, self._ranks.share(value), None)
        if changed := {key: v for key, v in wholes.items() if not v.is_same(operands[key])}:
            builder.redirect(node.op, changed)

    def _counted_once(self, value: Value) -> Value:
        """From a gradient that all ranks have to terms of it."""
        is_first = paddle.full_like(value, self._ranks.rank == 0, "bool")
        return paddle.where(is_first, value, value.detach())

    def _split(self, node: Node, way: OpSplit) -> None:
        super()._split(node, way)
        op, split = node.op, way.results[0]
        if way.is_partial and (padded := self._padded(way)):
            self._leave_out_padding(node, *padded)
        with builder.inserting(Label.of(op), before=op):
            for slot, old in enumerate(node.operands):
                if counted := self._found.routing.lengths.get(Port(node, False, slot)):
                    length = _as_value(self._ranks.own_length(*counted))
                    op.operand(slot).set_source(length.astype(old.dtype))
            if node.stem == "expand_as":  # It has the whole shape as an attribute.
                self._stand_in(node.results[0], paddle.expand_as(*op.operands_source()), split)
            elif node.traits.family is Family.ATTENTION and isinstance(split, Positions):
                own = self._ranks.indices[split.length].own
                self._stand_in(node.results[0], for_own_queries(op, own), split)
            elif isinstance(split, Positions) and _drops_floats(node, way):
                op.operand(0).set_source(self._ranks.without_end(op.operand_source(0), split))

    def _padded(self, way: OpSplit) -> tuple[int, Positions] | None:
        """The slot and the split of an operand whose padding would go into a sum."""
        splits = ((at, each) for at, each in enumerate(way.operands) if isinstance(each, Positions))
        return next((each for each in splits if self._found.lengths.is_padded(each[1])), None)

    def _leave_out_padding(self, node: Node, slot: int, split: Positions) -> None:
        part = self._read(node, node.operands[slot], split, by_part=True)
        with builder.inserting(Label.of(node.op), before=node.op):
            dtype = dtype_name(part.dtype).replace("bool", "int64")
            real = self._ranks.real_entries(split, dtype)
            later = list(range(1, part.ndim - split.axis))
            masked = part.astype(dtype) * (real.unsqueeze(later) if later else real)
        builder.reshape_type(masked, tuple(part.shape))
        builder.redirect(node.op, {value_id(part): masked})

    def _sum(self, node: Node, term: Value) -> None:
        way, labelled = self._ways[node], axes_of(node.op)
        if labelled and labelled.averages and (padded := self._padded(way)):
            term = term * self._ranks.indices[padded[1].length].stretch.astype(term.dtype)
        super()._sum(node, term)

    def _local_sizes(self, node: Node, way: OpSplit) -> dict[int, Value]:
        given, split = way.operands[0], way.results[0]
        if not isinstance(split, Positions):
            return super()._local_sizes(node, way)
        if given and node.stem in ("reshape", "expand"):
            return {1: self._own_target(node, given, split)}
        if _cuts_the_end(node, way):
            return {2: integers([_TO_THE_END])}  # What the model cuts off stays, as padding.
        return {}

    def _own_target(self, node: Node, given: Split, split: Positions) -> Value:
        """A free size that the operand has too is copied from it."""
        sizes, is_reshape = self._graph.sizes, node.stem == "reshape"
        before, after = list(sizes(node.operands[0])), sizes(node.results[0])
        before[given.axis], new = 0, [0] * (len(after) - len(before))
        before = [*before, *new] if is_reshape else [*new, *before]
        target: list[Number] = []
        for axis, local in enumerate(split.local_shape(sizes.declared(node.results[0]), 1)):
            if local > 0 or axis == split.axis:
                target.append(local)
            elif before[axis] == after[axis]:
                target.append(0 if is_reshape else -1)
            else:
                target.append(number_of(sizes, after[axis]))
        return integers(target)

    def _length(self, own_shape: Value, axis: int, size: Size, *, is_split: bool) -> Value:
        if is_split:
            return _as_value(number_of(self._graph.sizes, size))
        return super()._length(own_shape, axis, size, is_split=False)

    def _read(self, node: Node, original: Value, wanted: Split | None, *, by_part: bool) -> Value:
        value, split = self._own.get(value_id(original), (original, None))
        maker, is_in_tail = self._graph.producer(original).node, node in self._tail
        if split and split == wanted:
            return value
        if value_id(original) in self._found.routing.counts and not is_grouped(node):
            value = self._once(node, (value_id(original),), lambda: self._total_counts(maker))
        if split is None and self._has_gradient(original):
            is_sum = maker in self._ways and self._ways[maker].is_partial
            if is_in_tail != (is_sum or maker in self._tail):
                convert = self._counted_once if is_in_tail else self._ranks.share
                given = value
                value = self._once(node, (value_id(given), is_in_tail), lambda: convert(given))
        if split:
            return self._moved(node, original, value, split, wanted)
        return self._part(node, original, value, wanted) if wanted else value

    def _once(self, node: Node, key: tuple[object, ...], insert: Callable[[], Value]) -> Value:
        """The readers within one block share what it inserts."""
        key = *key, self._block_of(node)
        if key not in self._converted or self._is_overwritten(node):
            with builder.inserting(Label.of(node.op), before=node.op):
                self._converted[key] = insert()
        return self._converted[key]

    @staticmethod
    def _is_overwritten(node: Node) -> bool:
        return any(v.initialized() and ops.is_overwritten(v) for v in node.operands)

    def _part(self, node: Node, original: Value, whole: Value, split: Split) -> Value:
        graph, ranks, maker = self._graph, self._ranks, whole.get_defining_op()
        key = value_id(whole), split
        builder.reshape_type(whole, graph.sizes.declared(original))
        number = self._constants.number(whole) if maker.name() in _FILLS else None
        number = 0 if 0 in whole.shape else number  # Paddle's `gather` gives those another shape.
        if isinstance(split, Positions) and number is not None:
            return self._once(node, key, lambda: self._filled(original, split, number))
        is_feed = ops.feed_name(maker) is not None
        is_fixed = not graph.depends_on_parameters(original) and not ops.is_overwritten(whole)
        if not is_fixed or (ops.is_source(maker) and not is_feed):
            return self._once(node, key, lambda: ranks.part(whole, split))
        if key not in self._converted:  # All layers share a rotary table's part, as they did it.
            place = {"before": self._start} if is_feed else {"after": maker}
            label = Label(labels.role(node.op)) if is_feed else Label.of(maker)
            with builder.inserting(label, **place):
                self._converted[key] = ranks.part(whole, split)
        return self._converted[key]

    def _filled(self, original: Value, split: Positions, number: float) -> Value:
        sizes = self._graph.sizes
        shape = [
            number_of(sizes, size) if follows_from_feeds(size) else paddle.shape(original)[axis]
            for axis, size in enumerate(sizes(original))
        ]
        shape[split.axis] = self._ranks.own_length(split, split.outer, split.inner)
        return paddle.full(shape, number, original.dtype)

    def _moved(
        self, node: Node, original: Value, part: Value, split: Split, wanted: Split | None
    ) -> Value:
        ranks, shape = self._ranks, self._graph.sizes.declared(original)
        marks = self._marks.get((node, value_id(original)))
        if wanted and _can_exchange(split, wanted):
            insert = partial(ranks.exchange, part, split, wanted)
            shape = wanted.local_shape(shape, ranks.degree)
        elif wanted:
            whole = self._moved(node, original, part, split, None)
            return self._part(node, original, whole, wanted)
        else:
            insert = partial(ranks.gather, part, split, shape, shared=node not in self._tail)
            if marks is None:
                self.gathered.setdefault(node, original)
        key = value_id(original), wanted, node in self._tail, self._block_of(node)
        if key not in self._converted:
            with builder.inserting(Label.of(node.op), before=node.op) as added:
                self._converted[key] = insert()
            builder.reshape_type(self._converted[key], shape)
            work = [op for op in added if not ops.is_source(op) and is_float(op.result(0))]
            for mark in marks or ():
                for op in work[:1] if mark is Mark.FEEDS_PRODUCTS else work:
                    labels.mark(op, mark)
        return self._converted[key]

    def _total_counts(self, counting: Node) -> Value:
        """Each expert's rows on all ranks, without those of padding."""
        sorting = self._found.routing.counts[value_id(counting.results[0])]
        zeros, experts, addend = counting.op.operands_source()
        real = self._ranks.real_entries(sorting.rows, dtype_name(addend.dtype))
        addend = addend * paddle.gather(real, sorting.node.results[1])
        return self._ranks.sum(paddle.index_add(zeros, experts, 0, addend))


def _cuts_the_end(node: Node, way: OpSplit) -> bool:
    given = way.operands[0]
    if node.stem != "slice" or not isinstance(given, Positions) or given.spare:
        return False
    return named_axes(node.op, "axes", node.operands[0].ndim) == [given.axis]


def _drops_floats(node: Node, way: OpSplit) -> bool:
    return (
        _cuts_the_end(node, way)
        and way.operands[0] != way.results[0]
        and is_float(node.operands[0])
    )


def _can_exchange(split: Split, wanted: Split) -> bool:
    """Whether one is by heads and the other by positions."""
    sequences = [each for each in (split, wanted) if isinstance(each, Positions)]
    return wanted.axis != split.axis and [each.is_plain for each in sequences] == [True]


def _as_value(number: Number) -> Value:
    return paddle.full([], number, "int64") if isinstance(number, int) else number
