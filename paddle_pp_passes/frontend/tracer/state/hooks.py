"""The hooks through which a `Watch` learns of reads and writes."""

from __future__ import annotations

import builtins
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import (
    CodeType,
    MemberDescriptorType,
)
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer.callers import is_standard, is_users, user_frame
from paddle_pp_passes.frontend.tracer.state import heap
from paddle_pp_passes.frontend.tracer.state.heap import Place, has_type
from paddle_pp_passes.paddle_internals.patching import Around, Patch
from paddle_pp_passes.paddle_internals.private import HookRemoveHelper, _convert_into_value

_LAYER = paddle.nn.Layer
_RAW = object.__getattribute__
TABLES_OF_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
_IS_HEAP_TYPE, _IS_IMMUTABLE = 1 << 9, 1 << 8
# The attributes that every layer has, but for those that steer a forward or that models reuse.
_PADDLES_OWN = frozenset(
    {*dir(_LAYER), *_LAYER.__init__.__code__.co_names}
    - {"training", "forward", "type", "full", "half", "double"}
)
_UNWATCHED = _PADDLES_OWN - {*TABLES_OF_HOOKS, "__dict__"}
# A script may have put a dict in place of `os.environ`.
_ENVIRONMENT: Any = type(os.environb)
_WRITERS = ("__setattr__", "__delattr__")
_NO_ATTRIBUTES: dict[str, Any] = {}
CURRENT: ContextVar[Any] = ContextVar("watch", default=None)
"""The `Watch` of this thread, if there is one."""


def on_class(kind: type) -> list[Patch]:
    getter = _layer_attribute if kind is _LAYER else _attribute
    writers = [(kind, name, _noting(getattr(kind, name))) for name in _WRITERS]
    return [(kind, "__getattribute__", getter), *writers]


def _layer_attribute(layer: Any, name: str) -> Any:
    if name in _UNWATCHED or (watch := CURRENT.get()) is None:
        return _RAW(layer, name)
    own = _RAW(layer, "__dict__")
    if name in _PADDLES_OWN:
        if name in TABLES_OF_HOOKS and own.get(name):
            watch.see([hook for key, hook in own[name].items() if key < watch.first_new_hook])
        elif name == "__dict__" and _may_read_all(sys._getframe(1).f_code):
            watch.see([own])
        return _RAW(layer, name)
    if name not in own:
        for table in ("_parameters", "_sub_layers", "_buffers"):
            if table in own and (member := own[table].get(name)) is not None:
                watch.read_members.add((id(layer), name))
                kind = type(layer)
                if hasattr(kind, name) or kind.__getattr__ is not _LAYER.__getattr__:
                    return _RAW(layer, name)
                # What `__getattr__` would give, without its many reads.
                return member if table == "_sub_layers" else _convert_into_value(member)
        if "_buffers" in own:  # Where a tensor goes that the script assigns.
            watch.note_access(Place(own["_buffers"], name), None, True)
    return watch.read_attribute(layer, name, sys._getframe(1).f_code)


def _attribute(owner: Any, name: str) -> Any:
    watch = CURRENT.get()
    if watch is None or id(owner) not in watch.known:
        return _RAW(owner, name)
    if name == "__dict__":
        watch.see([_RAW(owner, name)])
    if name.startswith("__"):
        return _RAW(owner, name)
    return watch.read_attribute(owner, name, sys._getframe(1).f_code)


def others() -> Iterator[Patch]:
    """For the environment, for modules that a function imports, and for a layer's tables."""
    get_variable, import_module = _ENVIRONMENT.__getitem__, builtins.__import__

    def variable(environment: Any, name: str) -> Any:
        if (watch := CURRENT.get()) and user_frame():
            watch.note_access(Place(environment._data, environment.encodekey(name)), None, True)
        return get_variable(environment, name)

    def imported(*args: Any, **kwargs: Any) -> Any:
        module = import_module(*args, **kwargs)
        if (watch := CURRENT.get()) and is_users(sys._getframe(1).f_code.co_filename):
            watch.see([module])
        return module

    yield _ENVIRONMENT, "__getitem__", variable
    yield builtins, "__import__", imported
    yield _LAYER, "add_sublayer", _changing(lambda layer: layer._sub_layers)
    yield _LAYER, "register_forward_pre_hook", _changing(lambda layer: layer._forward_pre_hooks)
    yield _LAYER, "register_forward_post_hook", _changing(lambda layer: layer._forward_post_hooks)
    yield (
        HookRemoveHelper,
        "remove",
        _changing(lambda handle: weakref.ref.__call__(handle._hooks_ref)),
    )


def _changing(table_of: Callable[[Any], Any]) -> Around:
    def noted(method: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if watch := CURRENT.get():
            watch.note_table(table_of(owner))
        return method(owner, *args, **kwargs)

    return Around(noted)


def _noting(write: Callable[..., None]) -> Callable[..., None]:
    def noted(owner: Any, name: str, *item: Any) -> None:
        watch = CURRENT.get()
        if watch and has_type(owner, _LAYER):
            watch.note_layer_write(owner, name, item[0] if item else None)
        if watch and (
            name not in _PADDLES_OWN if has_type(owner, _LAYER) else id(owner) in watch.known
        ):
            place = place_of(owner, name)
            # Paddle's batch norms give it another name for the same.
            if name == "_data_format" and not is_users(sys._getframe(1).f_code.co_filename):
                watch.before.places[place] = item[0]
            else:
                watch.note_write(place)
        write(owner, name, *item)

    return noted


def place_of(owner: Any, name: str) -> Place:
    if has_type(getattr(type(owner), name, None), MemberDescriptorType):
        return Place(owner, name)
    return Place(_RAW(owner, "__dict__") if type(owner).__dictoffset__ else _NO_ATTRIBUTES, name)


def _may_read_all(code: CodeType) -> bool:
    return is_users(code.co_filename) or is_standard(code.co_filename)


def can_hook(kind: type) -> bool:
    is_mutable = kind.__flags__ & _IS_HEAP_TYPE and not kind.__flags__ & _IS_IMMUTABLE
    is_plain = kind.__getattribute__ in (_RAW, _attribute) and not issubclass(kind, tuple)
    return bool(is_mutable and is_plain and not issubclass(kind, heap.CONTAINERS))
