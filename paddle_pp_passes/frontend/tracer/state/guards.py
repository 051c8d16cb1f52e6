"""Telling, before a step, whether the Python that a trace has read is still as it was."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import numpy as np

from paddle_pp_passes.frontend.tracer.state import heap
from paddle_pp_passes.frontend.tracer.state.heap import MISSING, Items, Place


@dataclass(eq=False)
class NumberSource:
    """A number that the script changes, and the program is fed."""

    value: Any


@dataclass(eq=False)
class _Entry:
    holder: Any
    keys: list[Any] | None
    """None if all of it was read."""
    sources: dict[Any, NumberSource] = field(default_factory=dict)
    items: Items = field(default_factory=dict)

    def now(self) -> Items:
        if self.keys is None:
            return heap.items_of(self.holder)
        return {key: heap.get(self.holder, key) for key in self.keys}


class Guards:
    """Those of one compile, which may take several traces."""

    def __init__(self, changing: set[Place]) -> None:
        self._changing = changing
        """Where a number has changed. It outlasts the compile."""
        self._entries: dict[int, _Entry] = {}
        self._references: Counter[int] = Counter()
        self._outcomes: list[tuple[Callable[[], Any], Any]] = []
        self._feeds: dict[str, tuple[Callable[[], Any], str]] = {}
        self._is_stale = False

    def add(self, places: Iterable[Place], holders: Iterable[Any] = ()) -> None:
        for place in places:
            entry = self._entries.setdefault(id(place.holder), _Entry(place.holder, []))
            if entry.keys is not None:
                entry.keys.append(place.key)
        for holder in holders:
            self._entries.setdefault(id(holder), _Entry(holder, None)).keys = None

    def remove(self, places: Iterable[Place]) -> None:
        for place in places:
            if (entry := self._entries.get(id(place.holder))) and entry.keys:
                entry.keys = [key for key in entry.keys if key != place.key]

    def add_numbers(
        self,
        sources: dict[Place, NumberSource],
        outcomes: list[tuple[Callable[[], Any], Any]],
        feeds: dict[str, tuple[Callable[[], Any], str]],
    ) -> None:
        """Functions of the sources: each with the result that it must keep, or its feed's dtype."""
        self.add(sources)
        for place, source in sources.items():
            self._entries[id(place.holder)].sources[place.key] = source
        self._outcomes += outcomes
        self._feeds |= feeds

    def arm(self) -> None:
        """From now on, a change counts."""
        entries = self._entries.values()
        for entry in entries:
            entry.items = entry.now()
        held = (item for entry in entries for item in entry.items.values())
        self._references = Counter(id(each) for item in held for each in _holders_within(item))
        self._prepare_glance()

    def hold(self) -> bool:
        """Whether the compiled program still does what the model's Python would."""
        if not self._is_stale and not self._look_unchanged():
            self._is_stale = not all(list(map(self._holds, list(self._entries.values()))))
            self._is_stale = self._is_stale or not self._have_same_outcomes()
            self._prepare_glance()
        return not self._is_stale

    def feeds(self) -> dict[str, np.ndarray]:
        """As of the last `hold`."""
        return {name: np.array(number(), dtype) for name, (number, dtype) in self._feeds.items()}

    def _prepare_glance(self) -> None:
        """Most entries are a few attributes, which can be compared with no Python call each."""
        entries = self._entries.values()
        plain = [e for e in entries if e.keys is not None and heap.has_type(e.holder, dict)]
        self._others = [e for e in entries if e.keys is None or not heap.has_type(e.holder, dict)]
        self._dicts = list(chain.from_iterable(repeat(e.holder, len(e.items)) for e in plain))
        self._keys = list(chain.from_iterable(entry.items for entry in plain))
        self._items = list(chain.from_iterable(entry.items.values() for entry in plain))

    def _look_unchanged(self) -> bool:
        found = map(dict.get, self._dicts, self._keys, repeat(MISSING))
        return all(map(operator.is_, found, self._items)) and all(map(_is_untouched, self._others))

    def _holds(self, entry: _Entry) -> bool:
        before, entry.items = entry.items, entry.now()
        if list(before) != list(entry.items):
            return False
        keys = heap.differing(before, entry.items)
        return all([self._follow(entry, key, before[key], entry.items[key]) for key in keys])  # noqa: C419

    def _follow(self, entry: _Entry, key: Any, old: Any, new: Any) -> bool:
        if not (is_number(old) and is_number(new) and heap.has_places(entry.holder)):
            return self._move(old, new)
        self._changing.add(Place(entry.holder, key))
        if key in entry.sources:
            entry.sources[key].value = new
        return key in entry.sources and type(old) is type(new)

    def _move(self, old: Any, new: Any) -> bool:
        """An object was replaced. One that is the same wherever the first was read will do."""
        if type(old) is not type(new):
            return False
        parts = list(zip(heap.holders_of(old), heap.holders_of(new), strict=False))
        if heap.has_type(old, tuple):
            pairs = zip(old, new, strict=False)
            is_same = all(heap.is_same(a, b) or self._move(a, b) for a, b in pairs)
            return len(old) == len(new) and is_same
        for before, after in parts:
            if (entry := self._entries.get(id(before))) is None:
                continue
            if self._references[id(before)] != 1 or id(after) in self._entries:
                return False
            self._entries[id(after)], entry.holder = self._entries.pop(id(before)), after
            self._references[id(after)] = self._references.pop(id(before))
            self._changing.difference_update(Place(before, key) for key in entry.sources)
            self._changing.update(Place(after, key) for key in entry.sources)
            if not self._holds(entry):
                return False
        return bool(parts)

    def _have_same_outcomes(self) -> bool:
        try:
            self.feeds()
            return all(heap.is_same(compute(), outcome) for compute, outcome in self._outcomes)
        except (ArithmeticError, ValueError):  # The next trace meets it, and names its line.
            return False


def is_number(item: object) -> bool:
    return heap.has_type(item, (float, np.floating, np.integer)) or type(item) is int


def _is_untouched(entry: _Entry) -> bool:
    now = entry.now()
    return list(now) == list(entry.items) and all(
        map(operator.is_, now.values(), entry.items.values())
    )


def _holders_within(item: Any) -> list[Any]:
    if heap.has_type(item, heap.ATOMS):
        return []
    if heap.has_type(item, tuple):
        return [each for part in item for each in _holders_within(part)]
    return heap.holders_of(item)
