"""Moving the weights and the optimizer's state from one compile of a model to another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from paddle_pp_passes.ir.members import may_be_skipped
from paddle_pp_passes.ir.step import reached, state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime import weights
from paddle_pp_passes.runtime.states import Held, StateStore, held_in
from paddle_pp_passes.runtime.transport.peers import Peers


def host_copy(stores: Iterable[StateStore]) -> StateStore:
    """All that training goes on from, in host memory."""
    saved = StateStore(core.CPUPlace())
    for store in stores:
        for name, each in store.states.items():
            if (_is_tensor(each) or name in state.LOSS_SCALING) and name not in saved.states:
                saved.states[name] = replace(
                    each, type=each.host_type, view=None, rounded_from=None
                )
                saved.write(name, store.read(name))
    return saved


def restore(saved: StateStore, unit: Unit, stores: dict[int, StateStore], peers: Peers) -> None:
    """Fill the allocated `stores` from all processes' `saved`. Every process must call it.

    Afterwards `saved` has only the optimizer's state for weights that `unit` does not train.
    """
    own = {each.part: each for each in held_in([saved], unit.process, _is_tensor)}
    lacking: dict[tuple[str, str | None], list[Held]] = defaultdict(list)
    for each in held_in(stores.values(), unit.process, _is_tensor):
        if each.part in own:
            each.store.write(each.state.name, saved.read(own[each.part].state.name))
        else:
            lacking[each.part[:2]].append(each)
    travelling = {tuple(pair) for pairs in peers.gather(list(lacking)) for pair in pairs}
    offered = [each for part, each in own.items() if part[:2] in travelling]
    for key, slot, whole in weights.collect(unit.model, offered, peers):
        for each in lacking[key, slot]:
            each.store.write(each.state.name, each.part.cut(whole))
    for store in stores.values():
        for name in saved.states.keys() & store.states.keys() & set(state.LOSS_SCALING):
            store.write(name, saved.read(name))

    for name, kept in list(saved.states.items()):
        if kept.kind is not StateKind.OPTIMIZER or is_trained(unit, str(kept.key)):
            saved.scope.erase([name])
            del saved.states[name]


def keep_updating(earlier: Unit, stores: Iterable[StateStore]) -> None:
    """A weight that every step of `earlier` reached has had a gradient."""
    for store in stores:
        for each in (each for each in store.states.values() if each.slot == reached.SLOT):
            if is_trained(earlier, str(each.key)) and not may_be_skipped(earlier, str(each.key)):
                store.fill(each.name, 1)


def _is_tensor(each: State) -> bool:
    return each.kind in (StateKind.WEIGHT, StateKind.OPTIMIZER)


def is_trained(unit: Unit, key: str) -> bool:
    """Whether any rank updates that weight."""
    return state.slot_name(unit.model.holder(key), state.GRADIENT_SLOT) in unit.states
