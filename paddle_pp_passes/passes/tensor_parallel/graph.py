"""A forward program as the search for a split sees it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed.topology import MeshAxis
from paddle_pp_passes.ir.sizes import SHAPE_OPS, Sizes
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.traits import Family, axes, traits_of
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Value, ValueId, is_tensor, value_id

_NOMINAL_LENGTH = 512


class Node:
    """An op, with its vectors unpacked. Nodes compare by identity."""

    def __init__(self, op: Operation, position: int) -> None:
        self.op, self.position = op, position
        self.traits = traits_of(op)
        self.operands: list[Value] = (
            tensor_inputs(op) if op.num_regions() else axes.operand_slots(op)
        )
        self.results: list[Value] = axes.result_slots(op)
        self.key: str | None = None
        """The parameter that it refers to, if that may be split."""
        self.factor: int | None = None
        """For a projection, the slot of its weight. A projection multiplies an activation by a
        weight, or looks it up in one."""

    @property
    def stem(self) -> str:
        return self.traits.stem

    def __repr__(self) -> str:
        return ops.describe(self.op)


class Port(NamedTuple):
    """An operand or a result of a node."""

    node: Node
    is_result: bool
    slot: int

    @property
    def value(self) -> Value:
        return (self.node.results if self.is_result else self.node.operands)[self.slot]


class Graph:
    def __init__(self, unit: Unit, axis: MeshAxis) -> None:
        all_ops = ops.ops_of(unit.program)
        self.mesh_axis, self.degree = axis, axis.size
        self.sizes = Sizes(all_ops, trusting=True)
        self.nominal_shape = self.sizes.given({}, _NOMINAL_LENGTH)
        """Good enough to compare costs."""
        self.nodes: list[Node] = []
        self.feeds = {name: op.result(0) for op in all_ops if (name := ops.feed_name(op))}
        self._producers: dict[ValueId, Port] = {}
        self._readers: dict[ValueId, list[Port]] = defaultdict(list)
        self._from_batch: set[ValueId] = set()
        self._from_parameters: set[ValueId] = set()
        self._keys: dict[ValueId, frozenset[str]] = {}
        parameters = {
            key for key, w in unit.model.weights.items() if hasattr(w.tensor, "trainable")
        }
        for op in all_ops:
            is_unpacked = op.name() in ops.UNPACKING and value_id(op.result(0)) in self._producers
            if op.name() != ops.COMBINE and not is_unpacked:
                self._add(Node(op, len(self.nodes)), parameters)
        for node in self.nodes:
            for value in ops.mutated(node.op):
                self.producer(value).node.key = None

    def _add(self, node: Node, parameters: set[str]) -> None:
        self.nodes.append(node)
        read = [value_id(value) for value in node.operands if value.initialized()]
        for slot, value in enumerate(node.operands):
            if value.initialized():
                self._readers[value_id(value)].append(Port(node, False, slot))
        if node.stem in SHAPE_OPS:
            read = []
        keys = frozenset().union(*(self._keys.get(each, ()) for each in read))
        if (name := ops.state_name(node.op)) in parameters:
            node.key, keys = name, frozenset([name])
        from_batch = ops.feed_name(node.op) or not self._from_batch.isdisjoint(read)
        # An array is filled in place, so its own operands say nothing about its contents.
        is_opaque = not all(is_tensor(v) for v in node.operands if v.initialized())
        from_parameters = keys or is_opaque or not self._from_parameters.isdisjoint(read)
        for slot, value in enumerate(node.results):
            if value.initialized():
                self._producers[key := value_id(value)] = Port(node, True, slot)
                self._from_parameters.update([key] if from_parameters else [])
                if from_batch:
                    self._from_batch.add(key)
                else:
                    self._keys[key] = keys
        if node.traits.family is Family.MATMUL or node.stem in ("einsum", "embedding"):
            matrices = (slot for slot, v in enumerate(node.operands) if self._is_matrix_weight(v))
            node.factor = next(matrices, None) if from_batch else None

    def _is_matrix_weight(self, value: Value) -> bool:
        return is_tensor(value) and len(value.shape) > 1 and bool(self.weights_in(value))

    def producer(self, value: Value) -> Port:
        return self._producers[value_id(value)]

    def readers(self, value: Value) -> list[Port]:
        """The operands that need `value`'s contents."""
        ports = self._readers.get(value_id(value), [])
        return [port for port in ports if port.node.stem not in SHAPE_OPS]

    def depends_on_parameters(self, value: Value) -> bool:
        return value_id(value) in self._from_parameters

    def depends_on_batch(self, value: Value) -> bool:
        return value_id(value) in self._from_batch

    def weights_in(self, value: Value) -> frozenset[str]:
        """For a value that does not depend on the batch, the parameters that it is made from."""
        return self._keys.get(value_id(value), frozenset())

    def weights_of(self, projection: Node) -> frozenset[str]:
        assert projection.factor is not None
        return self.weights_in(projection.operands[projection.factor])

    def projections(self) -> list[Node]:
        return [node for node in self.nodes if node.factor is not None]
