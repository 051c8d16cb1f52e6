"""Assigning to a layer's attributes and buffers while the model is traced."""

from __future__ import annotations

import dis
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer import calls, journal, numbers
from paddle_pp_passes.frontend.tracer.callers import current_line, is_users
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import FREE, Value, type_of
from paddle_pp_passes.paddle_internals.patching import Patch, around
from paddle_pp_passes.paddle_internals.private import _convert_into_value

_LAYER = paddle.nn.Layer
_SET_ATTRIBUTE, _REGISTER_BUFFER = _LAYER.__setattr__, _LAYER.register_buffer


def patches() -> Iterator[Patch]:
    yield _LAYER, "__setattr__", _set_attribute
    yield _LAYER, "register_buffer", _register_buffer
    yield around("paddle.nn:Layer.__delattr__", _delete_attribute)


def _delete_attribute(delete: Callable[..., None], layer: paddle.nn.Layer, name: str) -> None:
    """`dist.parallelize` hides a tied weight for each call, and then deletes it by that name."""
    (object.__delattr__ if name in vars(layer) else delete)(layer, name)


def _register_buffer(layer: paddle.nn.Layer, name: str, tensor: Any, *args: Any, **kw: Any) -> None:
    if calls.is_tracing():
        setattr(layer, name, tensor)
    else:
        _REGISTER_BUFFER(layer, name, tensor, *args, **kw)


def _set_attribute(layer: paddle.nn.Layer, name: str, value: Any) -> None:
    """`self.buffer = x` gives the buffer a new tensor. Whoever has the old one keeps its data.

    Anything else becomes a plain attribute, which hides a member of that name until the trace ends.
    """
    own = vars(layer)
    is_new_sublayer = isinstance(value, _LAYER) and name not in own.get("_sub_layers", (name,))
    # A list of layers does not look among its attributes.
    is_member = name.isdigit() or (is_new_sublayer and value.parameters())
    if not calls.is_tracing() or "_buffers" not in own or is_member:
        _SET_ATTRIBUTE(layer, name, value)
        return
    value = _convert_into_value(value)
    buffer = None if name in own else own["_buffers"].get(name)
    if buffer is not None and numbers.is_tensor(value) and _fits(value, buffer):
        _assign(buffer, value)
    else:
        object.__setattr__(layer, name, value)


def _fits(value: Value, buffer: paddle.Tensor) -> bool:
    """One that is only left from a call in dynamic mode may have had that batch's shape."""
    new, old = type_of(value), type_of(buffer)
    if new.dtype != old.dtype or len(new.shape) != len(old.shape):
        return False
    may_vary = journal.current().was_read(buffer)
    return all(
        a == b or (a == FREE and may_vary) for a, b in zip(new.shape, old.shape, strict=True)
    )


def _assign(buffer: paddle.Tensor, value: Value) -> None:
    log, handle = journal.current(), _convert_into_value(buffer)
    if value is handle:
        return
    if log.in_region and (alias := _name_still_to_be_read(handle)):
        raise NotImplementedError(
            f"under `if` or in `while`, this would also change `{alias}`; make that a clone()"
        )
    if not log.in_region:
        handle = log.hand_over(buffer)
    log.record(handle, builder.copy(value), current_line())


def _name_still_to_be_read(handle: Value) -> str | None:
    """A variable of the model's code that holds `handle`, and that a later line reads."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            names = [name for name, item in frame.f_locals.items() if item is handle]
            for each in dis.get_instructions(frame.f_code) if names else ():
                is_read = each.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
                if is_read and each.offset > frame.f_lasti and each.argval in names:
                    return str(each.argval)
    return None
