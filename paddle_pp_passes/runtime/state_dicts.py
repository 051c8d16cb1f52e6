"""What the script's own model and optimizer answer to `state_dict()`: the truth, or an error."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.paddle_internals import patching

_NOTE = "_pp_state_note"
_IsTrue = Callable[[paddle.Tensor], bool]
# By id, the model tensors that may not show their weight, each with its refusal and its test.
_hollow: dict[int, tuple[str, _IsTrue]] = {}
_is_listing: ContextVar[bool] = ContextVar("is_listing", default=False)


class Note(NamedTuple):
    """Who has trained with an optimizer last."""

    trainer: object
    given_state: object
    """`set_state_dict` replaces this object, and the optimizer then has its state again."""
    refusal: str | None
    """None if the optimizer object shares the state's memory."""


def note_trainer(optimizer: Any, trainer: object, refusal: str | None) -> None:
    if refusal:
        patching.hold(optimizer, _guarding_optimizers)
    vars(optimizer)[_NOTE] = Note(trainer, optimizer._accumulators_holder, refusal)


def note_of(optimizer: Any) -> Note | None:
    note: Note | None = vars(optimizer).get(_NOTE)
    return note if note and note.given_state is optimizer._accumulators_holder else None


def note_hollow(
    tensor: paddle.Tensor, refusal: str, is_true: _IsTrue = paddle.Tensor._is_initialized
) -> None:
    """A `state_dict()` that has `tensor` raises, unless it shows its weight by then."""
    patching.hold(tensor, _guarding_layers)
    if id(tensor) not in _hollow:
        weakref.finalize(tensor, _hollow.pop, id(tensor), None).atexit = False
    _hollow[id(tensor)] = refusal, is_true


def was_hollowed(tensor: paddle.Tensor) -> bool:
    return id(tensor) in _hollow


def listing_only() -> AbstractContextManager[None]:
    """For our own calls of a model's `state_dict()`, which read no contents."""
    return patching.bound(_is_listing, True)


def _guarding_optimizers() -> list[patching.Patch]:
    return [patching.around("paddle.optimizer:Optimizer.state_dict", _optimizers_state)]


def _optimizers_state(original: Callable[[Any], Any], optimizer: Any) -> Any:
    if (note := note_of(optimizer)) and note.refusal:
        raise ConfigError(note.refusal)
    return original(optimizer)


def _guarding_layers() -> list[patching.Patch]:
    """A hook would do, but it would make the layers of ranks differ."""
    return [patching.around("paddle.nn:Layer.state_dict", _layers_state)]


def _layers_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found = original(*args, **kwargs)
    for key, tensor in () if _is_listing.get() else found.items():
        refusal, is_true = _hollow.get(id(tensor), ("", None))
        if is_true and not is_true(tensor):
            raise ConfigError(f"the model object does not have {key}: {refusal}")
    return found


def let_refill(tensor: paddle.Tensor) -> None:
    """Paddle copies a tensor only into one that has memory, and an array into any."""
    freed: Any = weakref.ref(tensor)

    def set_value(value: Any) -> None:
        needs_array = isinstance(value, paddle.Tensor) and not freed()._is_initialized()
        paddle.Tensor.set_value(freed(), value.numpy() if needs_array else value)
        vars(freed()).pop("set_value", None)

    vars(tensor)["set_value"] = set_value
