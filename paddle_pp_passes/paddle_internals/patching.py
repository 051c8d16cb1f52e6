"""The one way in which Paddle is patched. A patch lasts for a block, or as long as its users."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

Patch = tuple[object, str, object]
"""An object or its `module:name`; an attribute, which an object may lack; and what to put there."""
Patches = Callable[[], Iterable[Patch]]

_ABSENT = object()
_users: dict[Patches, dict[int, weakref.finalize]] = defaultdict(dict)
_in_force: dict[Patches, ExitStack] = {}


class Around(NamedTuple):
    """A replacement that calls what is there, which may be an earlier patch."""

    wrapper: Callable[..., Any]
    """It gets that as its first argument."""


def around(target: str, wrapper: Callable[..., Any]) -> Patch:
    """Call `wrapper(original, *arguments)` for `module:function` or `module:Class.method`."""
    owner, _, name = target.replace(":", ":.").rpartition(".")
    return owner.replace(":.", ":"), name, Around(wrapper)


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """All or none."""
    with ExitStack() as undo:
        for where, name, replacement in patches:
            owner = pkgutil.resolve_name(where) if type(where) is str else where
            before = vars(owner).get(name, _ABSENT)
            if isinstance(replacement, Around):
                wrapped = getattr(owner, name)
                replacement = Wrapper(wrapped, functools.partial(replacement.wrapper, wrapped))
                undo.callback(_unwrap, owner, name, replacement, before)
            else:
                undo.callback(_put_back, owner, name, before)
            setattr(owner, name, replacement)
        yield


@contextmanager
def entries(mapping: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Likewise for the items of a dict, of the environment or of Paddle's flags."""
    with ExitStack() as undo:
        for name, value in values.items():
            if name in mapping:
                undo.callback(mapping.__setitem__, name, mapping[name])
            else:
                undo.callback(mapping.pop, name, None)
            mapping[name] = value
        yield


@contextmanager
def bound(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _unwrap(owner: object, name: str, wrapper: Wrapper, before: object) -> None:
    """A later patch, ours or another's, stays. If it calls this one, that only passes it on."""
    wrapper._call, wrapper._ended_over = wrapper.__wrapped__, [before]
    if vars(owner).get(name) is wrapper:
        _put_back(owner, name, before)


def _put_back(owner: object, name: str, before: Any) -> None:
    while type(before) is Wrapper and before._ended_over:
        (before,) = before._ended_over
    if before is not _ABSENT:
        setattr(owner, name, before)
    elif name in vars(owner):
        delattr(owner, name)


def hold(user: object, patches: Patches) -> None:
    """Keep `patches()` applied until each of its users is freed or released."""
    if id(user) not in _users[patches]:
        _users[patches][id(user)] = weakref.finalize(user, _let_go, id(user), patches)
        _users[patches][id(user)].atexit = False
    if patches not in _in_force:
        undo = ExitStack()
        undo.enter_context(applied(patches()))
        _in_force[patches] = undo


def release(user: object) -> None:
    for users in list(_users.values()):
        if let_go := users.get(id(user)):
            let_go()


def _let_go(user: int, patches: Patches) -> None:
    del _users[patches][user]
    if not _users[patches] and patches in _in_force:
        _in_force.pop(patches).close()


class Wrapper:
    """Calls `call`, and is otherwise `wrapped`: code that compares functions finds them equal."""

    def __init__(self, wrapped: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = wrapped, call
        self._ended_over: list[object] = []
        """Once its patch has ended, what was there before it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(inspect.unwrap(self), "__get__")
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)
