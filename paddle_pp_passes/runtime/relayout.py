"""Moving the weights and the optimizer's state from one compile of a model to another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from paddle.base import core

from paddle_pp_passes.ir.step import reached, state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime import weights
from paddle_pp_passes.runtime.checkpoint.parts import Part
from paddle_pp_passes.runtime.states import StateStore
from paddle_pp_passes.runtime.transport.peers import Peers

_TENSORS = (StateKind.WEIGHT, StateKind.OPTIMIZER)
_SCALARS = (state.LOSS_SCALE, state.GOOD_STEPS)


def host_copy(stores: Iterable[StateStore]) -> StateStore:
    """All that training goes on from, in host memory."""
    saved = StateStore(core.CPUPlace())
    for store in stores:
        for name, each in store.states.items():
            if (each.kind in _TENSORS or name in _SCALARS) and name not in saved.states:
                saved.states[name] = replace(
                    each, type=each.host_type, view=None, rounded_from=None
                )
                saved.write(name, store.read(name))
    return saved


def restore(saved: StateStore, unit: Unit, stores: dict[int, StateStore], peers: Peers) -> None:
    """Fill the allocated `stores` from all processes' `saved`. Every process must call it.

    Afterwards `saved` has only the optimizer's state for weights that `unit` does not train.
    """
    own = {Part.of(each, unit.process): each.name for each in _tensors(saved)}
    wanted = [
        (store, each.name, Part.of(each, unit.process))
        for store in stores.values()
        for each in _tensors(store)
    ]
    lacking = {(part.key, part.slot) for *_, part in wanted if part not in own}
    travelling = {tuple(pair) for pairs in peers.gather(list(lacking)) for pair in pairs}
    receivers: dict[tuple[str, str | None], list[tuple[StateStore, str, Part]]] = {}
    for store, name, part in wanted:
        if part in own:
            store.write(name, saved.read(own[part]))
        else:
            receivers.setdefault((part.key, part.slot), []).append((store, name, part))

    offered = saved.only({s.name for s in _tensors(saved) if (s.key, s.slot) in travelling})
    for kind in _TENSORS:
        for key, slot, whole in weights.collect(unit, {0: offered}, peers, kind):
            for store, name, part in receivers.get((key, slot), ()):
                store.write(name, part.cut(whole))
    for store in stores.values():
        for name in saved.states.keys() & store.states.keys() & set(_SCALARS):
            store.write(name, saved.read(name))

    for name, each in list(saved.states.items()):
        if each.kind is not StateKind.OPTIMIZER or is_trained(unit, str(each.key)):
            saved.scope.erase([name])
            del saved.states[name]


def keep_updating(earlier: Unit, stores: Iterable[StateStore]) -> None:
    """A weight that every step of `earlier` reached has had a gradient."""
    for store in stores:
        for each in (each for each in store.states.values() if each.slot == reached.SLOT):
            if is_trained(earlier, str(each.key)) and each.key not in earlier.get(reached.FLAGS):
                store.fill(each.name, 1)


def _tensors(store: StateStore) -> list[State]:
    return [each for each in store.states.values() if each.kind in _TENSORS]


def is_trained(unit: Unit, key: str) -> bool:
    """Whether any rank updates that weight."""
    return state.slot_name(key, state.GRADIENT_SLOT) in unit.states
