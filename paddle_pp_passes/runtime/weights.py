"""Moving the model's weights to the ranks that use them, and collecting them again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import paddle
import pydantic

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.model import Model, Weight
from paddle_pp_passes.ir import members
from paddle_pp_passes.ir.distributed.sharding import FlatBucket
from paddle_pp_passes.ir.step.state import WORKING_SLOT, State, StateKind, slot_name
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime import randomness, state_dicts
from paddle_pp_passes.runtime.checkpoint.parts import Part, assemble
from paddle_pp_passes.runtime.own_experts import read_own_experts
from paddle_pp_passes.runtime.states import Held, StateStore
from paddle_pp_passes.runtime.transport.peers import Peers

_SPREAD = (
    "its Pipeline has spread the weights over the ranks; before that is closed, call "
    "pipe.save(folder) or pipe.state_dict() on every rank"
)

_Holder = tuple[StateStore, State]
_PART = pydantic.TypeAdapter(Part)


def is_lazy(model: Model) -> bool:
    return not all(weight.tensor._is_initialized() for weight in model.own_weights.values())


def distribute(unit: Unit, stores: dict[int, StateStore], peers: Peers, seed: int) -> None:
    """Give each pipeline rank in `stores` its weights, and free those that this process lacks.

    All copies of a weight start from one source. A whole weight shares the model's memory, so
    the model goes on showing the weights of this process's stages.
    """
    needed = _holders(unit, stores)
    weights = unit.model.own_weights
    own = {
        "needs": list(needed),
        "has": [key for key, weight in weights.items() if weight.tensor._is_initialized()],
        "gave": [key for key, weight in weights.items() if state_dicts.was_hollowed(weight.tensor)],
    }
    reports = [{name: set(keys) for name, keys in report.items()} for report in peers.gather(own)]

    for key, weight in weights.items():
        needers, owners, givers = (
            [rank for rank, report in enumerate(reports) if key in report[name]] for name in own
        )
        if owners:
            source = min(owners, key=lambda rank: rank not in needers)
            if needers != [source]:
                _broadcast(weight, peers, source, keep=key in needed)
        elif givers:
            raise ConfigError(
                f"{key} went into an earlier Pipeline, which split it over ranks; build the model "
                "again, and give it that pipeline's state_dict()"
            )
        elif key in needed:
            if read_own_experts(unit, weight, needed[key]):
                free_in_model(weight)
                continue
            with randomness.seeded(randomness.derive(seed, "weight", key)):
                weight.tensor.initialize()
        _hand_over(unit, weight, needed.get(key, []))


def take_from_model(unit: Unit, stores: dict[int, StateStore], keys: Sequence[str]) -> None:
    """Give this process's ranks these weights again. The model must have them whole."""
    needed = _holders(unit, stores)
    for key in keys:
        _hand_over(unit, unit.model.own_weights[key], needed.get(key, []))


def show_in_model(unit: Unit, stores: dict[int, StateStore]) -> None:
    """Let the model's tensors share the memory of the weights that this process has whole."""
    for key, holders in _holders(unit, stores).items():
        _show(unit.model.own_weights[key], holders)


def _show(weight: Weight, holders: Sequence[_Holder]) -> None:
    store, state = next((each for each in holders if _is_whole(each[1], weight)), (None, None))
    if store is None or state is None or weight.tensor._is_initialized():
        return
    dense = weight.tensor.get_tensor()
    if not state.rounded_from:
        dense._share_data_with(store.tensor(state.name))
    elif weight.was_lazy and state.name not in store.exact:
        return  # Showing it would take the memory that rounding has saved.
    else:
        exact = store.exact.setdefault(state.name, store.read(state.name))
        dense.set(exact, paddle.CPUPlace(), zero_copy=True)
    vars(weight.tensor).pop("set_value", None)


def free_in_model(weight: Weight) -> None:
    # A tensor that is not the model's to save may be in use elsewhere in the caller's program.
    if weight.saved_keys:
        if weight.tensor._is_initialized():
            weight.tensor.get_tensor()._clear()  # Keeps its shape, which a later capture may read.
        state_dicts.note_hollow(weight.tensor, _SPREAD)
        state_dicts.let_refill(weight.tensor)


def _holders(unit: Unit, stores: dict[int, StateStore]) -> dict[str, list[_Holder]]:
    needed: dict[str, list[_Holder]] = defaultdict(list)
    for rank, store in stores.items():
        for state in unit.states_of(rank):
            if state.kind is StateKind.WEIGHT:
                is_stack = members.is_stacked(unit, state)
                for each in members.member_views(unit, state) if is_stack else [state]:
                    needed[str(each.key)].append((store, each))
    return needed


def _is_whole(state: State, weight: Weight) -> bool:
    return state.name == weight.key and state.host_type == weight.full_type


def _broadcast(weight: Weight, peers: Peers, source: int, *, keep: bool) -> None:
    kind = weight.full_type
    array = (
        weight.tensor.numpy() if peers.rank == source else np.empty(kind.shape, kind.numpy_dtype)
    )
    peers.broadcast(array, source)
    if keep and peers.rank != source:
        weight.tensor.get_tensor().set(array, paddle.framework._current_expected_place())


def _hand_over(unit: Unit, weight: Weight, holders: Sequence[_Holder]) -> None:
    tensor, is_shared = weight.tensor, False
    for store, state in holders:
        shares = _is_whole(state, weight) and not is_shared and _can_share(tensor, store, state)
        if shares and state.view is None:
            store.adopt(state, tensor.get_tensor())
        else:
            store.allocate([*unit.buckets_around(state), state])
            part = Part.of(state, unit.process)
            store.write(state.name, part.cut(tensor.numpy()))
            if shares:
                tensor.get_tensor()._share_data_with(store.tensor(state.name))
        is_shared |= shares
    if not is_shared:
        free_in_model(weight)
        _show(weight, holders)  # It was on another device, not contiguous, or is rounded.


def _can_share(tensor: paddle.Tensor, store: StateStore, state: State) -> bool:
    is_there = tensor.is_contiguous() and tensor.place._equals(store.place)
    return bool(is_there and not state.rounded_from and not state.pinned)


def refresh_working_copies(unit: Unit, stores: dict[int, StateStore], peers: Peers) -> None:
    """After weights were written from outside a step. Every process must call it."""
    if unit.sharding.buckets:
        peers.transport.connect(unit.sharding.gather_rings(unit.rings))
    for rank, store in stores.items():
        for copy in unit.states_of(rank):
            if copy.kind is StateKind.WORKING_COPY:
                store.allocate([*unit.buckets_around(copy), copy])
                if (master := copy.name.removesuffix(slot_name("", WORKING_SLOT))) in store.states:
                    store.write_converted(copy.name, store.read(master))
        for bucket in unit.sharding.buckets:
            if not unit.sharding.is_whole(bucket.master):
                for flat in (each for each in bucket.read if each.name in store.states):
                    _gather_working_copies(unit, flat, store, peers)


def _gather_working_copies(unit: Unit, flat: FlatBucket, store: StateStore, peers: Peers) -> None:
    """Fill whole working copies, of whose masters this rank has only a shard."""
    masters, ring = flat.bucket.master.shard_name, unit.rings.gather(flat.bucket.group)
    store.allocate([unit.states[masters], unit.states[flat.shard_name]])
    store.write_converted(flat.shard_name, store.read(masters))
    whole = np.empty(flat.type.shape, flat.type.numpy_dtype)
    peers.transport.all_gather(ring, store.read(flat.shard_name), whole)()
    store.write(flat.name, whole)


def collect(
    model: Model, held: Sequence[Held], peers: Peers
) -> Iterator[tuple[str, str | None, np.ndarray]]:
    """On every process, each whole tensor of which any holds a part, after its key and slot."""
    offers = [
        (_PART.dump_python(part), state.type.shape, state.host_type.numpy_dtype.name)
        for _, state, part in held
    ]
    sources: dict[tuple[str, str | None], dict[Part, tuple[int, int]]] = defaultdict(dict)
    for rank, offered in enumerate(everyones := peers.gather(offers)):
        for number, (fields, *_) in enumerate(offered):
            part = _PART.validate_python(fields)
            sources[part[:2]].setdefault(part, (rank, number))

    def fetch(rank: int, number: int) -> np.ndarray:
        if rank == peers.rank:
            array = held[number].store.read(held[number].state.name)
        else:
            array = np.empty(*everyones[rank][number][1:])
        peers.broadcast(array, rank)
        return array

    for (key, slot), pieces in sources.items():
        arrays = [(part, fetch(*source)) for part, source in pieces.items()]
        yield key, slot, assemble(arrays, model.own_weights[key].full_type.shape)
