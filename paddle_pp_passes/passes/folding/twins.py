"""Whether two layers of a program have the same ops, and how one is chained to the other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import Operation, Program, Value, ValueId, value_id

# The attributes that may begin with the name of the op's layer.
_NAMING = ("pp_layer", "name", "output_name", state.GRADIENT_OF)

Position = tuple[int, int]
"""The index of an op within its layer, and that of one of its results."""


@dataclass(eq=False)
class Layer:
    """The ops that a sublayer made, and those that refer to its states."""

    name: str
    ops: list[Operation] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    """Of each op in the program."""

    @cached_property
    def places(self) -> dict[ValueId, Position]:
        return {
            value_id(value): (index, slot)
            for index, op in enumerate(self.ops)
            for slot, value in enumerate(op.results())
        }

    def value_at(self, place: Position) -> Value:
        return self.ops[place[0]].result(place[1])

    def own_names(self, op: Operation) -> dict[str, str]:
        """The attributes of `op` that name a part of this layer, without the layer's name."""
        named = ((key, op.str_attr(key)) for key in _NAMING if op.has_attr(key))
        return {k: text[len(self.name) :] for k, text in named if labels.is_within(text, self.name)}

    def is_read_only_by(self, *readers: Layer) -> bool:
        allowed = {op.id() for layer in readers for op in layer.ops}
        values = (value for op in self.ops for value in ops.outputs(op))
        return all(user.id() in allowed for value in values for user in value.all_used_ops())

    @cached_property
    def description(self) -> list[str] | None:
        """All about each op but its operands. None if that cannot be told."""
        if any(op.num_regions() for op in self.ops):
            return None
        try:
            return list(map(self._describe, self.ops))
        except (NotImplementedError, RuntimeError):  # Python cannot read every kind of attribute.
            return None

    def _describe(self, op: Operation) -> str:
        attributes = ops.attributes(op) | {k: [rest] for k, rest in self.own_names(op).items()}
        attributes.pop("pp_origin", None)
        if is_seed_index(op):
            del attributes["value"]
        types = [str(value.type()) for value in op.results()]
        return repr((op.name(), sorted(attributes.items()), types))


def layers_of(program: Program, names: Iterable[str]) -> dict[str, Layer]:
    layers = {name: Layer(name) for name in names}
    for position, op in enumerate(ops.ops_of(program)):
        name = ops.state_name(op) or labels.layer(op)
        while name and name not in layers:
            name = name.rpartition(".")[0]
        if name:
            layers[name].ops.append(op)
            layers[name].positions.append(position)
    return layers


def is_seed_index(op: Operation) -> bool:
    """Whether `op` says which of the fed seeds a dropout takes. That rises from layer to layer."""
    if op.name() != "pd_op.full_int_array" or not op.result(0).has_one_use():
        return False
    (reader,) = op.result(0).all_used_ops()
    producer = reader.operand_source(0).get_defining_op()
    return ops.feed_name(producer) == state.DROPOUT_SEEDS


@dataclass
class Chain:
    """What the later of two twin layers reads from outside itself, by the ids of those values."""

    shared: dict[ValueId, Value] = field(default_factory=dict)
    """The earlier layer reads the very same."""
    from_previous: dict[ValueId, Position] = field(default_factory=dict)
    """Results of the earlier layer."""
    from_next: dict[ValueId, Position] = field(default_factory=dict)
    """In their stead the earlier layer reads these results of the later one, such as gradients."""


def chain_between(earlier: Layer, later: Layer) -> Chain | None:
    """None unless the layers are twins: the same ops, on operands that correspond."""
    if not later.description or earlier.description != later.description:
        return None
    chain, counterparts = Chain(), dict[ValueId, ValueId]()
    for first, second in zip(earlier.ops, later.ops, strict=True):
        if first.num_operands() != second.num_operands():
            return None
        for old, new in zip(first.operands_source(), second.operands_source(), strict=True):
            if not (old.initialized() or new.initialized()):
                continue
            old_id, new_id = value_id(old), value_id(new)
            if not (old.initialized() and new.initialized()) or old.type() != new.type():
                return None
            if counterparts.setdefault(new_id, old_id) != old_id:
                return None
            homes = [
                next((each for each in (earlier, later) if key in each.places), None)
                for key in (old_id, new_id)
            ]
            if homes == [None, earlier]:
                chain.from_previous[new_id] = earlier.places[new_id]
            elif homes == [later, None]:
                chain.from_next[new_id] = later.places[old_id]
            elif homes == [None, None] and old_id == new_id:
                chain.shared[new_id] = new
            elif homes != [earlier, later] or earlier.places[old_id] != later.places[new_id]:
                return None
    is_one_to_one = len(set(counterparts.values())) == len(counterparts)
    return chain if is_one_to_one else None
