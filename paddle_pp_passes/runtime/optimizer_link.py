"""Keeping the script's optimizer object true to the state that a pipeline trains."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir.step.state import StateKind
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime import state_dicts
from paddle_pp_passes.runtime.training_state import TrainingState

_SPREAD = "this optimizer's state is spread over the ranks of a Pipeline"


class OptimizerLink:
    """If this process has all of the state, the optimizer's accumulators share its memory."""

    def __init__(self, optimizer: Any, training: TrainingState) -> None:
        self._optimizer, self._training = optimizer, training
        self._token = object()  # A note that held the link would keep the pipeline alive.
        self._shown: dict[tuple[str, str], Any] = {}
        """By slot and weight. A dictionary that the script took earlier has the same objects."""
        self._is_spread = self._has_trained = False

    def check_state_is_here(self) -> None:
        """Raise if the pipeline would go on from a state that an earlier one has left behind."""
        if (
            (note := state_dicts.note_of(self._optimizer))
            and note.refusal
            and not self._has_trained
        ):
            raise ConfigError(
                "an earlier model on several ranks has trained with this optimizer, and has its "
                "state; carry that over with pipe.save and pipe.load, or make a new optimizer"
            )

    def take_over(self) -> None:
        """Before the pipeline changes the state."""
        if not self._is_own():
            self.show()

    def take_given_state(self) -> None:
        """After the script's `set_state_dict`."""
        self._training.take_optimizer_state()
        if self._has_trained:
            self.show()

    def show(self) -> None:
        training, optimizer = self._training, self._optimizer
        unit, stores = training.unit, training.stores()
        if any(each.kind is StateKind.OPTIMIZER for each in unit.states.values()):
            # For good, since the state of a weight that is frozen later waits where it was.
            is_split = any(each.placement.splits for each in unit.states.values())
            self._is_spread |= (
                is_split or len(stores) < len(unit.plans) or bool(unit.sharding.buckets)
            )
        for store in () if self._is_spread else (training.parked, *stores.values()):
            for each in store.states.values():
                if each.kind is StateKind.OPTIMIZER:
                    weight = unit.model.own_weights[str(each.key)]
                    dense = self._share(weight.tensor.name, str(each.slot), store.tensor(each.name))
                    if each.span:  # A checkpoint's parts are flat.
                        dense._set_dims(list(weight.full_type.shape))
        refusal = f"{_SPREAD}; save it with pipe.save(folder), which every rank calls"
        state_dicts.note_trainer(optimizer, self._token, refusal if self._is_spread else None)
        self._has_trained = True

    @contextmanager
    def moving(self) -> Iterator[None]:
        """While the state moves to new memory, which must free the old."""
        if not self._is_own():
            yield
            return
        for (slot, weight), tensor in self._shown.items():
            self._optimizer._accumulators[slot].pop(weight, None)
            tensor.get_tensor()._clear()
        try:
            yield
        finally:
            if not self._training.refusal:
                self.show()

    def _is_own(self) -> bool:
        note = state_dicts.note_of(self._optimizer)
        return note is not None and note.trainer is self._token

    def _share(self, weight: str, slot: str, dense: Any) -> Any:
        optimizer = self._optimizer
        slot = f"{optimizer._name}_{slot}" if optimizer._name else slot
        tensor = optimizer._accumulators[slot].get(weight, self._shown.get((slot, weight)))
        if tensor is None:
            tensor = core.eager.Tensor(value=dense, place=dense._place(), name=f"{weight}_{slot}_0")
        else:
            tensor.get_tensor()._share_data_with(dense)
        optimizer._accumulators[slot][weight] = self._shown[slot, weight] = tensor
        optimizer._accumulators_holder.pop(tensor.name, None)  # As a plain step would.
        return tensor.get_tensor()
