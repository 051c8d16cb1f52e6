"""Putting back the layers that a folded program left out, as copies of their compiled template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar

from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcomes
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.repeats import Rename, Repeat, Repeats
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Program, Value, value_id
from paddle_pp_passes.paddle_internals.private import pir
from paddle_pp_passes.passes.base import Pass
from paddle_pp_passes.passes.folding.fold import UnequalLayersError
from paddle_pp_passes.passes.folding.twins import Layer, chain_between, is_seed_index, layers_of

_OPTIONS = pir.CloneOptions(False, True, False)


class UnfoldLayers(Pass):
    """Gives the program that the same passes would have made of the whole model.

    The template and the layer before it must still be twins. That shows that the passes have
    treated each layer by itself, and how the compiled layers are chained in both directions.
    """

    name: ClassVar[str] = "pp_unfold_layers"
    conflicts = (Fact.STAGES,)

    def run(self, unit: Unit) -> None:
        repeats = unit.repeats
        for repeat in repeats.runs:
            _Unfolding(unit.program, repeat).run()
        # Capture has declared every layer's weights, and passes only what they add to those.
        weights = {
            name: each for name, each in unit.states.items() if each.kind is StateKind.WEIGHT
        }
        added = (each for each in unit.states.values() if each.name not in weights)
        states = repeats.spread(added, lambda each: each.name, _state_of_copy)
        unit.states = weights | {each.name: each for each in states}
        for name, result in unit.results.items():
            if isinstance(result, FusionOutcomes):
                unit.results[name] = result.spread(repeats)
        unit.repeats = Repeats()


def _state_of_copy(state: State, rename: Rename) -> State:
    return replace(state, name=rename(state.name), key=state.key and rename(state.key))


class _Unfolding:
    def __init__(self, program: Program, repeat: Repeat) -> None:
        names = repeat.before, repeat.template, repeat.after
        self._before, self._template, self._after = layers_of(program, names).values()
        self._program, self._copies = program, repeat.copies
        self._error = UnequalLayersError(f"{names[0]} and {names[1]} were compiled differently")
        before, template = self._before, self._template
        chain = chain_between(before, template)
        if chain is None or not template.is_read_only_by(before, template, self._after):
            raise self._error
        self._chain = chain
        self._stretches = self._find_stretches()
        self._origin_step = self._find_origin_step()
        self._mappings = [pir.IrMapping() for _ in self._copies]
        for mapping in self._mappings:
            for value in chain.shared.values():
                mapping.add(value, value)

    def _find_stretches(self) -> list[list[int]]:
        """The template's ops, by index, in groups that each stand right beside their twins."""
        own, twins = self._template.positions, self._before.positions
        groups = groupby(range(len(own)), lambda index: (own[index] - index, twins[index] - index))
        stretches = [list(group) for _, group in groups]
        if any(abs(own[each[0]] - twins[each[0]]) != len(each) for each in stretches):
            raise self._error
        return stretches

    def _find_origin_step(self) -> int:
        pairs = zip(self._before.ops, self._template.ops, strict=True)
        steps = {
            (labels.origin(op) or 0) - (labels.origin(twin) or 0)
            for twin, op in pairs
            if not ops.is_source(op)
        }
        if len(steps) != 1:
            raise self._error
        return steps.pop()

    def run(self) -> None:
        template, mappings = self._template, self._mappings
        self._make_room_in_origins()
        for stretch in self._stretches:
            self._copy(stretch)
        for operand in (each for op in self._after.ops for each in op.operands()):
            if value_id(value := operand.source()) in template.places and value.initialized():
                operand.set_source(mappings[-1].look_up(value))
        for operand in (each for op in template.ops for each in op.operands()):
            if place := self._chain.from_next.get(value_id(operand.source())):
                operand.set_source(mappings[0].look_up(template.value_at(place)))

    def _make_room_in_origins(self) -> None:
        work = (op for op in self._template.ops if not ops.is_source(op))
        last = max(labels.origin(op) or 0 for op in work)
        own = {op.id() for op in self._template.ops}
        for op in ops.ops_of(self._program) if self._origin_step else ():
            if (origin := labels.origin(op) or 0) > last and op.id() not in own:
                Label(origin=origin + self._origin_step * len(self._copies)).apply(op)

    def _copy(self, stretch: Sequence[int]) -> None:
        """The copies go on the side away from the twins: after a forward, before a backward."""
        template, first = self._template, stretch[0]
        originals = [_Original(template, self._before, index) for index in stretch]
        inputs = {value_id(value): value for each in originals for value in ops.inputs(each.op)}
        numbers = range(len(self._copies))
        if template.positions[first] > self._before.positions[first]:
            place = builder.placed(after=originals[-1].op)
        else:
            place, numbers = builder.placed(before=originals[0].op), numbers[::-1]
        with place:
            for number in numbers:
                mapping = self._mappings[number]
                for key in inputs.keys() & {*self._chain.from_previous, *self._chain.from_next}:
                    mapping.add(inputs[key], self._from_neighbour(inputs[key], number))
                for original in originals:
                    original.copy(mapping, self._copies[number], number + 1, self._origin_step)

    def _from_neighbour(self, value: Value, number: int) -> Value:
        """What a copy reads where the template reads `value`."""
        if place := self._chain.from_previous.get(value_id(value)):
            own = self._template.value_at(place)
            return self._mappings[number - 1].look_up(own) if number else own
        if number + 1 == len(self._copies):
            return value
        own = self._template.value_at(self._chain.from_next[value_id(value)])
        return self._mappings[number + 1].look_up(own)


class _Original:
    """An op of the template, with what differs between its copies."""

    def __init__(self, template: Layer, before: Layer, index: int) -> None:
        self.op: Operation = template.ops[index]
        self._names = list(template.own_names(self.op).items())
        self._origin = labels.origin(self.op) if labels.layer(self.op) else None
        self._seed_index: tuple[int, int] | None = None
        if is_seed_index(self.op):
            (own,), (earlier,) = (each.attrs()["value"] for each in (self.op, before.ops[index]))
            self._seed_index = own, own - earlier

    def copy(self, mapping: pir.IrMapping, layer: str, distance: int, origin_step: int) -> None:
        copy = self.op.clone(mapping, _OPTIONS)
        if self._seed_index:
            own, step = self._seed_index
            # Python's setter would store another kind of attribute, which prints the same.
            donor = builder.integers([own + step * distance]).get_defining_op()
            copy.copy_attrs_from(donor)
            donor.erase()
        for key, rest in self._names:
            copy.set_str_attr(key, layer + rest)
        if self._origin is not None:
            copy.set_int_attr("pp_origin", self._origin + origin_step * distance)
