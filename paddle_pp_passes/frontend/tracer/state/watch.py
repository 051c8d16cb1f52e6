"""Following one call of a model through Python's heap.

The watch starts from the layers, and from the globals and closures of the code that runs. It sees
each read and write of their attributes, and of the objects that those lead to. Of a list or a dict
it sees only that the code had it, and whether it changed.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer.callers import is_users, is_users_own
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.state import caches, heap, hooks
from paddle_pp_passes.frontend.tracer.state.bytecode import names_in
from paddle_pp_passes.frontend.tracer.state.heap import MISSING, Place, Snapshot, has_type
from paddle_pp_passes.paddle_internals.patching import applied, bound
from paddle_pp_passes.paddle_internals.private import HookRemoveHelper, _convert_into_value

_LAYER = paddle.nn.Layer
_RAW = object.__getattribute__


class Undecided:
    """What an attribute holds after the arms of a tensor's test gave it values of two kinds."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


class Watch:
    def __init__(self, substitute: Callable[[Place, Any], Any]) -> None:
        """The model's code gets `substitute(place, item)` for each item that it reads."""
        self.before = Snapshot()
        self.read_places: dict[Place, None] = {}
        """Those that were read with what they held before the call."""
        self.read_holders: dict[int, Any] = {}
        self.accumulated: set[Place] = set()
        self.lost: dict[int, tuple[Any, str]] = {}
        self._substitute = substitute
        self._substituted: dict[Place, tuple[Any, Any]] = {}
        self._overwritten: set[Place] = set()
        self.known: dict[int, Any] = {}
        self._hooked: set[type] = set()
        self._functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._codes: set[CodeType] = set()
        self._read_names: set[str] = set()
        self._written_names: set[str] = set()
        self._namespaces: list[Any] = []
        self._class_places: dict[tuple[type, str], Place | None] = {}
        self._unhooked = Snapshot()
        """What code can change with no hook seeing it: globals, closures and classes."""
        self._regions: list[Snapshot] = []
        self._caches: list[Any] = []
        self.read_members: set[tuple[int, str]] = set()
        self._new_tables: dict[int, Any] = {}
        self.first_new_hook = HookRemoveHelper.next_hook_id
        """Those from here on are the call's own, and so is what they hold."""
        self._undo = ExitStack()

    @contextmanager
    def watching(self, roots: Iterable[object]) -> Iterator[None]:
        token = hooks.CURRENT.set(self)
        try:
            with self._undo:
                self._hook(_LAYER)
                self._undo.enter_context(applied(hooks.others()))
                self.see(roots)
                yield
            for cache in self._caches:
                caches.check(cache)
        finally:
            hooks.CURRENT.reset(token)
            self._take_back_substitutes()
            for cache in self._caches:
                caches.clear_if_traced(cache)

    @contextmanager
    def region(self, roots: Iterable[object]) -> Iterator[Snapshot]:
        """All that the code under a tensor's test may change, if it starts from `roots`."""
        snapshot = Snapshot()
        self._add_reachable(snapshot, roots)
        for place in self._unhooked.places:
            snapshot.add_place(place)
        for holder, _ in self._unhooked.holders.values():
            snapshot.add_holder(holder)
        self._regions.append(snapshot)
        try:
            yield snapshot
        finally:
            self._regions.remove(snapshot)

    def note_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """The user's `code` begins to run for the first time, with these globals."""
        self._codes.add(code)
        names = names_in(code)
        read, written = names.read - self._read_names, names.written - self._written_names
        self._read_names |= read
        self._written_names |= written
        self._scan(namespace, names.read, names.written)
        for function in self._functions.pop(code, ()):
            self._see_closure(function)
        for each in list(self._namespaces):
            self._scan(each, read, written)

    def note_write(self, place: Place) -> None:
        """Before it happens."""
        for snapshot in (self.before, *self._regions):
            snapshot.add_place(place)
        if place not in self.accumulated and not self._regions:
            self._overwritten.add(place)

    def lose(self, holder: Any, cause: str) -> bool:
        """Give up the contents of a container that is only filled, such as a log, if it is one."""
        if id(holder) not in self.before.holders or id(holder) in self.read_holders:
            return False
        self.lost[id(holder)] = holder, cause
        return True

    def is_attribute(self, place: Place) -> bool:
        """Whether each later read of it will be seen."""
        return place in self.before.places and place not in self._unhooked.places

    def read_attribute(self, owner: Any, name: str, reader: CodeType) -> Any:
        place = hooks.place_of(owner, name)
        is_users_read = is_users(reader.co_filename)
        is_read = not is_users_read or name not in names_in(reader).written
        is_read = is_read or name in names_in(reader).read
        item = place.get()
        if place not in self._overwritten:
            self.note_access(place, item, is_read)
        if item is MISSING:
            inherited = self._class_place(type(owner), name)
            if inherited is None or not is_read:
                return _RAW(owner, name)
            place, item = inherited, inherited.get()
            self.note_access(place, item, is_read)
            if hasattr(type(item), "__get__"):
                return _RAW(owner, name)
        if has_type(item, Undecided) and is_read:
            raise Refusal.here(f"{name} cannot be read here: {item.cause}")
        for snapshot in self._regions:
            if place not in snapshot.places or snapshot.places[place] is item:
                self._add_reachable(snapshot, [item])
        if has_type(item, paddle.Tensor):
            return _convert_into_value(item)
        is_fresh = place in self._overwritten or item is not self.before.places[place]
        return self._substitute(place, item) if is_read and not is_fresh else item

    def note_access(self, place: Place, item: Any, is_read: bool) -> None:
        self.before.add_place(place)
        if is_read:
            if place not in self.read_places:
                self.read_places[place] = None
                self.see([self.before.places[place]])
        else:
            self.accumulated.add(place)
            if has_type(item, heap.CONTAINERS):
                self.before.add_holder(item)

    def note_table(self, table: Any) -> None:
        """A layer's hooks or sublayers are about to change. Any call of it reads them."""
        if table is not None and id(table) not in self._new_tables:
            for snapshot in (self.before, *self._regions):
                snapshot.add_holder(table)
            self.read_holders[id(table)] = table

    def note_layer_write(self, layer: Any, name: str, item: Any) -> None:
        if name in (*hooks.TABLES_OF_HOOKS, "_sub_layers"):  # The call makes this layer.
            self._new_tables[id(item)] = item
        elif has_type(item, _LAYER) or name in _RAW(layer, "__dict__").get("_sub_layers", ()):
            self.note_table(_RAW(layer, "__dict__").get("_sub_layers"))
        if (id(layer), name) in self.read_members:  # The attribute will hide what was read.
            self.note_access(hooks.place_of(layer, name), None, True)

    def _class_place(self, kind: type, name: str) -> Place | None:
        """Where a class of the user's has the attribute, or would have it."""
        if (kind, name) not in self._class_places:
            self.see([kind])
            home = next((each for each in kind.__mro__ if name in vars(each)), kind)
            is_own = is_users_own(home)
            self._class_places[kind, name] = Place(home, name) if is_own else None
        place = self._class_places[kind, name]
        return place if place is None or place.get() is not MISSING else None

    def _scan(self, namespace: Any, read: Iterable[str], written: Iterable[str]) -> None:
        names = vars(namespace) if has_type(namespace, type) else namespace
        for name in written:
            self._note_unhooked(Place(namespace, name), is_read=False)
        for name in read:
            if name in names and not name.startswith("__"):
                self._note_unhooked(Place(namespace, name), is_read=True)

    def _note_unhooked(self, place: Place, *, is_read: bool) -> None:
        item = place.get()
        if is_read:
            self._swap(place, item)
        self.note_access(place, item, is_read)
        holders = [] if has_type(item, heap.ATOMS) else self._holders_from([item])
        for snapshot in (self._unhooked, *self._regions):
            snapshot.add_place(place)
            for holder in holders:
                snapshot.add_holder(holder)

    def _see_closure(self, function: FunctionType) -> None:
        code, names = function.__code__, names_in(function.__code__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # One that it only hands to an inner function has neither kind of use.
            is_read = name in names.read or name not in names.written
            self._note_unhooked(Place(cell, "cell_contents"), is_read=is_read)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._note_unhooked(Place(function, name), is_read=True)

    def see(self, items: Iterable[Any]) -> None:
        """The code has got hold of these, which were there before the call."""
        for item in items:
            if has_type(item, heap.ATOMS) or id(item) in self.known:
                continue
            self.known[id(item)] = item
            if has_type(item, FunctionType):
                self._see_function(item)
            elif has_type(item, type):
                self._see_class(item)
            elif has_type(item, ModuleType):
                self._add_namespace(vars(item), is_users_own(item))
            elif parts := _wrapped_by(item):
                self._caches += [item] if has_type(item, heap.CACHED) else []
                self.see(parts)
            else:
                self._see_object(item)

    def _see_function(self, function: FunctionType) -> None:
        if not is_users(function.__code__.co_filename):
            self.see([function.__wrapped__] if hasattr(function, "__wrapped__") else [])
        elif function.__code__ in self._codes:
            self._see_closure(function)
        else:
            self._functions[function.__code__].append(function)
        self._add_namespace(vars(function), bool(vars(function).keys() - {"__wrapped__"}))

    def _see_class(self, kind: type) -> None:
        self.see(kind.__bases__)
        if is_users_own(kind):
            special = (item for name, item in vars(kind).items() if name.startswith("__"))
            self.see([item for item in special if has_type(item, FunctionType)])
            self._add_namespace(kind, True)

    def _add_namespace(self, namespace: Any, is_wanted: bool) -> None:
        """No hook sees these reads, so they are taken from the names in the code that runs."""
        if is_wanted:
            self._namespaces.append(namespace)
            self._scan(namespace, list(self._read_names), list(self._written_names))

    def _see_object(self, item: Any) -> None:
        self.see([type(item)])
        if heap.is_record(item) and hooks.can_hook(type(item)):
            self._hook(type(item))
            return
        self.see(item if has_type(item, tuple) else ())
        for holder in heap.holders_of(item):
            if id(holder) in self.lost:
                raise Refusal.here(f"this cannot be read here: {self.lost[id(holder)][1]}")
            items = heap.items_of(holder)
            for key, part in items.items() if heap.has_places(holder) else ():
                self._swap(Place(holder, key), part)
            self.before.add_holder(holder)
            self.read_holders[id(holder)] = holder
            self.see(items.values())

    def _swap(self, place: Place, item: Any) -> None:
        if place not in self._substituted and (new := self._substitute(place, item)) is not item:
            self._substituted[place] = item, new
            place.put(new)
            if place in self.before.places:
                self.before.places[place] = new
            if id(place.holder) in self.before.holders:
                self.before.holders[id(place.holder)][1][place.key] = new

    def _take_back_substitutes(self) -> None:
        for place, (item, new) in self._substituted.items():
            if place.get() is new:
                place.put(item)
            if self.before.places.get(place) is new:
                self.before.places[place] = item
            if id(place.holder) in self.before.holders:
                self.before.holders[id(place.holder)][1][place.key] = item

    def _holders_from(self, roots: Iterable[Any]) -> list[Any]:
        def is_hooked(item: Any) -> bool:
            return type(item) in self._hooked and id(item) in self.known

        return [h for item in heap.reachable(roots, is_hooked) for h in heap.holders_of(item)]

    def _add_reachable(self, snapshot: Snapshot, roots: Iterable[Any]) -> None:
        for holder in self._holders_from(roots):
            snapshot.add_holder(holder)

    def _hook(self, kind: type) -> None:
        if kind not in self._hooked:
            self._hooked.add(kind)
            self._undo.enter_context(applied(hooks.on_class(kind)))


def current() -> Watch:
    watch: Watch | None = hooks.CURRENT.get()
    assert watch is not None
    return watch


def paused() -> AbstractContextManager[None]:
    return bound(hooks.CURRENT, None)


def _wrapped_by(item: Any) -> list[Any]:
    if has_type(item, MethodType):
        return [item.__self__, item.__func__]
    if has_type(item, (staticmethod, classmethod)):
        return [item.__func__]
    if has_type(item, property):
        return [item.fget, item.fset]
    if has_type(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if has_type(item, heap.CACHED):
        return [item.__wrapped__]
    is_builtin_method = has_type(item, BuiltinMethodType) and not has_type(
        item.__self__, (ModuleType, type)
    )
    return [item.__self__] if is_builtin_method else []
