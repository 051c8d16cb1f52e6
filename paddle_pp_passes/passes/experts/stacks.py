"""Making one state of the experts' separate weights, as if the model had stacked them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend.model import Weight
from paddle_pp_passes.frontend.parameter_hooks import HOOKS
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.repeats import Rename
from paddle_pp_passes.ir.traits.axes import operand_slots
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Value

Members = tuple[str, ...]


def members_of(op: Operation) -> Members:
    """The states that `op` stacks along a new first axis, if it does."""
    if op.name() != "pd_op.stack" or op.attrs()["axis"] != 0:
        return ()
    made = (each.get_defining_op() for each in operand_slots(op))
    names = [None if each is None else ops.state_name(each) for each in made]
    return tuple(map(str, names)) if len(names) > 1 and all(names) else ()


class Stacker:
    """Training chooses the stacks. Evaluation runs on its states, so its unit has them already."""

    def __init__(self, unit: Unit, written: Collection[str]) -> None:
        """The forward changes the states in `written`."""
        self._unit, self._written = unit, written
        hooks = unit.get(HOOKS)
        self._hooked = {*hooks, *(key for each in hooks.values() for key in each.keys.values())}

    def obstacle(self, members: Members) -> str | None:
        """Why these cannot be one state."""
        weights, trains = self._unit.model.own_weights, self._unit.optimizer.trains
        for own, _ in self._in_each_copy(members, None):
            if len(set(own)) < len(own):
                return "some experts share a weight"
            if len(set(map(trains, own))) > 1:
                return f"the optimizer trains only some of {own[0]} to {own[-1]}"
            for key in own:
                is_parameter = weights[key].saved_keys and hasattr(weights[key].tensor, "trainable")
                if not is_parameter or key in self._written or not weights[key].full_type.numel:
                    return f"{key} is a buffer, or changes in the forward"
                if key in self._hooked:
                    return f"a gradient hook uses {key}"
        return None

    def run(self, counts: Collection[int], visits: Mapping[Members, str]) -> None:
        """`counts` are the recognised layers' numbers of experts. `visits` names their flags."""
        unit, all_ops = self._unit, ops.ops_of(self._unit.program)
        found = [(op, members) for op in all_ops if (members := members_of(op))]
        if unit.training:
            wanted = (members for _, members in found if len(members) in counts)
            self._choose([*visits, *wanted], visits)
        stacks = {each.members: each for each in unit.model.weights.values() if each.members}
        if not stacks:
            return
        references = {name: op for op in all_ops if (name := ops.state_name(op))}
        values = {
            members: self._refer(stack, read)
            for members, stack in stacks.items()
            if (read := [references[key] for key in members if key in references])
        }
        for op, members in (pair for pair in found if pair[1] in values):
            packed = op.operand_source(0).get_defining_op()
            op.result(0).replace_all_uses_with(values[members])
            op.erase()
            if packed.result(0).use_empty():
                packed.erase()
        self._slice_for_other_readers(values, references)
        kept = unit.model.weights
        unit.states = {name: s for name, s in unit.states.items() if not s.key or s.key in kept}

    def _choose(self, wanted: Sequence[Members], visits: Mapping[Members, str]) -> None:
        unit, stacks, taken = self._unit, list[Weight](), set[str]()
        for members in wanted:
            if taken.isdisjoint(members) and not self.obstacle(members):
                for own, flags in self._in_each_copy(members, visits.get(members)):
                    stacks.append(unit.model.stack_of(own, flags))
                    taken.update(own)
        unit.keep_stacked(stacks)

    def _in_each_copy(
        self, members: Members, flags: str | None
    ) -> list[tuple[Members, str | None]]:
        """With their like in the layers that were not traced."""

        def copied(_: object, rename: Rename) -> tuple[Members, str | None]:
            return tuple(map(rename, members)), flags and rename(flags)

        return list(self._unit.repeats.spread([(members, flags)], lambda _: members[0], copied))

    def _refer(self, stack: Weight, references: Sequence[Operation]) -> Value:
        with builder.inserting(Label.of(references[0]), before=references[0]):
            value = self._unit.refer(stack.key)
        value.stop_gradient = all(op.result(0).stop_gradient for op in references)
        return value

    def _slice_for_other_readers(
        self, stacks: Mapping[Members, Value], references: Mapping[str, Operation]
    ) -> None:
        position: dict[int, int] = {}
        for members, stack in stacks.items():
            for number, key in (pair for pair in enumerate(members) if pair[1] in references):
                old = references[key].result(0)
                if key in self._written:
                    raise CompileError(
                        f"only evaluation changes the experts' weight {key}; do that between steps"
                    )
                if not old.use_empty():
                    every = () if position else ops.ops_of(self._unit.program)
                    position |= {op.id(): at for at, op in enumerate(every)}
                    readers = map(outermost, old.all_used_ops())
                    first = min(readers, key=lambda op: position[op.id()])
                    with builder.inserting(
                        Label(labels.role(first), layer=labels.layer(first)), before=first
                    ):
                        part = stack[number]
                    part.stop_gradient = old.stop_gradient
                    old.replace_all_uses_with(part)
                references[key].erase()


def outermost(op: Operation) -> Operation:
    while (outer := op.get_parent_block().parent_op).name() != "builtin.module":
        op = outer
    return op
