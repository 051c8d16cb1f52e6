"""Saving and restoring a running pipeline. Either succeeds on all ranks, or fails on all."""

from __future__ import annotations

import functools
import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.frontend.model import Weight
from paddle_pp_passes.ir.step import reached, state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime.checkpoint import format as files
from paddle_pp_passes.runtime.checkpoint import frozen
from paddle_pp_passes.runtime.checkpoint.format import Checkpoint, Manifest, StoredWeight
from paddle_pp_passes.runtime.checkpoint.parts import Part
from paddle_pp_passes.runtime.checkpoint.tensor_files import LazyArray
from paddle_pp_passes.runtime.states import Held, StateStore, held_in
from paddle_pp_passes.runtime.training_state import TrainingState


def save(training: TrainingState, folder: Path, extra: Mapping[str, Any]) -> None:
    peers = training.peers
    found = _held(training, with_optimizer=True, with_parked=True)
    held = {part: (store, each) for store, each, part in found}
    writers: dict[str, int] = {}
    for rank, offered in enumerate(peers.gather(list(map(repr, held)))):
        writers = dict.fromkeys(offered, rank) | writers
    stored = _stored_weights(training)
    save_id = peers.gather(uuid.uuid4().hex[:12])[0]

    try:
        with peers.failing_together(CheckpointError):
            own = (part for part in held if writers[repr(part)] == peers.rank)
            arrays = {held[p][1].name: (p, _lazy(*held[p])) for p in own}
            written = files.write_parts(folder, save_id, peers.rank, arrays)
        gathered = peers.gather([each.model_dump() for each in written])
        with peers.failing_together(CheckpointError):
            if peers.rank == 0:
                parts = [part for theirs in gathered for part in theirs]
                files.publish(folder, _manifest(training, stored, parts, extra))
    finally:
        if peers.rank == 0:
            files.remove_unused_parts(folder)


def load(training: TrainingState, folder: Path, *, weights_only: bool) -> dict[str, Any]:
    """Everything is checked before anything changes, and then read again, tensor by tensor."""
    rank, held = training.unit.process, _held(training, with_optimizer=not weights_only)
    offered = training.peers.gather([part[:2] for *_, part in held])
    wanted = {(key, slot) for pairs in offered for key, slot in pairs}
    ours = _stored_weights(training)

    with training.peers.failing_together(CheckpointError):
        checkpoint = Checkpoint(folder)
        _check_model(checkpoint, ours)
        if not weights_only:
            _check_optimizer(checkpoint, training.unit.optimizer.name, wanted)
        states = [] if weights_only else [each for _, each, _ in held]
        to_park = frozen.unwanted_slots(checkpoint, wanted, states)
        parked = (Part.of(each, rank) for each in to_park)
        for part in (*(part for *_, part in held), *parked):
            if part[:2] in checkpoint.tensors:
                checkpoint.check_part(part)

    with training.peers.failing_together(CheckpointError):
        updated = _updated_weights(checkpoint)
        for store, each, part in held:
            if part[:2] in checkpoint.tensors:
                store.write(each.name, checkpoint.read_part(part))
            elif part.slot == reached.SLOT:  # Its writer updated it in every step, or in none.
                store.fill(each.name, float(part.key in updated))
            else:  # Its weight had not been trained yet.
                store.fill(each.name, each.fill)
        if not weights_only:
            training.parked = frozen.parked_store(checkpoint, to_park, rank)

    manifest = checkpoint.manifest
    training.refresh_working_copies()
    training.has_new_slots = True
    if not weights_only:
        training.seed, training.steps_done = manifest.seed, manifest.steps_done
        if manifest.lr_scheduler and training.unit.optimizer.scheduler:
            training.unit.optimizer.scheduler.set_state_dict(manifest.lr_scheduler)
        for store in training.stores().values():
            for name in manifest.scalars.keys() & store.states.keys():
                store.fill(name, manifest.scalars[name])
    return manifest.extra


def _updated_weights(checkpoint: Checkpoint) -> set[str]:
    """Those that have an optimizer's slots; or all, if the optimizer has none."""
    with_slots = {key for key, slot in checkpoint.tensors if slot not in (None, reached.SLOT)}
    manifest = checkpoint.manifest
    return (with_slots or set(manifest.weights)) if manifest.steps_done else set()


def _lazy(store: StateStore, each: State) -> LazyArray:
    read = functools.partial(store.read, each.name)
    return LazyArray(tuple(each.type.shape), each.host_type.numpy_dtype, read)


def _held(
    training: TrainingState, *, with_optimizer: bool, with_parked: bool = False
) -> list[Held]:
    """A tensor that is not in the model's `state_dict` is not in a checkpoint either."""
    unit = training.unit
    kinds = (StateKind.WEIGHT, StateKind.OPTIMIZER) if with_optimizer else (StateKind.WEIGHT,)
    saved = {key for key, weight in _saved(unit).items() if not weight.digest}
    stores = *training.stores(complete=with_optimizer).values(), *[training.parked] * with_parked
    return held_in(stores, unit.process, lambda each: each.kind in kinds and each.key in saved)


def _saved(unit: Unit) -> dict[str, Weight]:
    weights = unit.model.own_weights.items()
    return {key: each for key, each in weights if each.saved_keys or unit.optimizer.trains(key)}


def _stored_weights(training: TrainingState) -> dict[str, StoredWeight]:
    """Every process must call it, since each knows the digests of only what it has read."""
    saved, stores = _saved(training.unit), training.stores(complete=False).values()
    own = {each.key for store in stores for each in store.states.values()}
    found = {key: each.digest() for key, each in saved.items() if key in own and each.digest}
    digests: dict[str, str] = {}
    for theirs in training.peers.gather(found):
        for key, digest in theirs.items():
            if digests.setdefault(key, digest) != digest:
                raise CheckpointError(f"the ranks' pretrained models differ in {key}")
    return {
        key: StoredWeight(
            shape=weight.full_type.shape,
            dtype=weight.full_type.dtype,
            saved_keys=weight.saved_keys,
            digest=digests.get(key),
        )
        for key, weight in saved.items()
    }


def _manifest(
    training: TrainingState,
    weights: dict[str, StoredWeight],
    parts: list[Any],
    extra: Mapping[str, Any],
) -> Manifest:
    scheduler, store = training.unit.optimizer.scheduler, next(iter(training.stores().values()))
    return Manifest(
        steps_done=training.steps_done,
        seed=training.seed,
        optimizer=training.unit.optimizer.name,
        lr_scheduler=scheduler and _as_json(scheduler.state_dict(), "the LR scheduler's state"),
        scalars={
            name: float(store.read(name)) for name in state.LOSS_SCALING if name in store.states
        },
        extra=_as_json(dict(extra), "extra"),
        weights=weights,
        parts=parts,
    )


def _as_json(content: dict[str, Any], what: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(content, default=lambda array: array.tolist())))
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{what} must be JSON data: {error}") from None


def _check_model(checkpoint: Checkpoint, ours: Mapping[str, StoredWeight]) -> None:
    def describe(weight: StoredWeight | None) -> str:
        return "absent" if weight is None else f"{weight.dtype}{list(weight.shape)}"

    theirs = checkpoint.manifest.weights
    for key in (*ours, *theirs):
        if describe(ours.get(key)) != describe(theirs.get(key)):
            raise CheckpointError(
                f"{checkpoint.folder} is another model's: {key} is {describe(theirs.get(key))} "
                f"there, and {describe(ours.get(key))} here"
            )
    for key, weight in ours.items():
        checkpoint.check_base(key, weight.digest)


def _check_optimizer(
    checkpoint: Checkpoint, name: str, wanted: set[tuple[str, str | None]]
) -> None:
    """A weight may have slots on one side only, if it is frozen on the other."""
    sides = [{p for p in side if p[1] != reached.SLOT} for side in (wanted, checkpoint.tensors)]
    trained = set.intersection(*({key for key, slot in side if slot} for side in sides))
    known = set.intersection(*({slot for _, slot in side if slot} for side in sides))
    for key, slot in sorted(sides[0] ^ sides[1], key=str):
        if key not in trained and slot in known:
            continue
        side = "lacks" if (key, slot) in wanted else "has"
        raise CheckpointError(
            f"{checkpoint.folder} is from another optimizer: it {side} the {slot} of {key}; "
            "load its weights alone with weights_only=True"
        )
    if (theirs := checkpoint.manifest.optimizer) not in (None, name):
        raise CheckpointError(
            f"{checkpoint.folder} is from another optimizer: {theirs}, not {name}; "
            "load its weights alone with weights_only=True"
        )
