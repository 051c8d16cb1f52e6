"""What the code under a tensor's test did to Python's state, and how that is taken back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer import calls, journal, numbers
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.flow.merging import ANY
from paddle_pp_passes.frontend.tracer.state import heap, watch
from paddle_pp_passes.frontend.tracer.state.heap import Items, Place, Snapshot


def place_of(cell: CellType) -> Place:
    return Place(cell, "cell_contents")


@dataclass
class Scope:
    """The variables of the function that a test is in."""

    path: str
    names: dict[Place, str]
    own: list[CellType] = field(default_factory=list)
    """The tracer's own variables, such as the flag of a `break`."""
    dead: frozenset[str] = frozenset()
    """Those that are not read after the statement."""
    is_unread: Callable[[Place, Any], bool] = lambda *_: False
    """Whether the path that was just traced never reads that place, which has that item."""

    @classmethod
    def of(cls, *functions: Any) -> Scope:
        """With the free variables of these."""
        names = {
            place_of(cell): name
            for each in functions
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
        }
        return cls(functions[0].__code__.co_filename, names)

    @contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        with watch.current().region([*(p.holder for p in self.names), *self.own]) as snapshot:
            yield snapshot

    def is_dead(self, place: Place) -> bool:
        return self.names.get(place) in self.dead

    def forget(self, place: Place, line: str, values: str) -> None:
        """It has no one value. That is a fault only if it is read."""
        cause = f"it is {values}, depending on a tensor's test at\n{line}"
        if place in self.names:
            place.put(heap.MISSING)
            calls.current().unknown[self.path, self.names[place]] = cause
        elif watch.current().is_attribute(place):
            place.put(watch.Undecided(cause))
        else:
            is_own = any(place.holder is cell for cell in self.own)
            what = "the result" if is_own else f"{place.key!r} of a {type(place.holder).__name__}"
            raise Refusal(
                line,
                f"{what} is {values}, depending on this tensor's test; make them tensors of one "
                "dtype and number of axes, or numbers",
            )


@dataclass
class Effects:
    """Of one arm, or of one turn."""

    places: dict[Place, Any] = field(default_factory=dict)
    """Each with its item at the end."""
    appended: dict[int, tuple[list[Any], list[Any]]] = field(default_factory=dict)
    """By id, each list that got more tensors, with those."""
    changes: dict[int, journal.Change] = field(default_factory=dict)
    unread: set[Place] = field(default_factory=set)

    def item(self, place: Place) -> Any:
        """Once they have been taken back."""
        return ANY if place in self.unread else self.places.get(place, place.get())

    def at_end(self, item: Any) -> Any:
        """A tensor from outside is back at its earlier value."""
        return self.changes[id(item)].after if id(item) in self.changes else item


@contextmanager
def recording(block: Any, scope: Scope, snapshot: Snapshot, line: str) -> Iterator[Effects]:
    """Trace into `block`, and then put Python's state back as `snapshot` has it."""
    effects, has_gradients = Effects(), paddle.is_grad_enabled()
    with block, journal.current().region() as effects.changes:
        try:
            yield effects
        except BaseException:
            cause = "an exception under this tensor's test may or may not be raised in a step"
            calls.current().fail(Refusal(line, f"{cause}; test for its cause instead"), weak=True)
            raise
    if paddle.is_grad_enabled() != has_gradients:
        raise Refusal(line, "gradients are switched under this tensor's test; use `with` for that")
    effects.places = snapshot.changed_places()
    for holder, before, after in snapshot.changed_holders():
        _note(effects, holder, before, after, line)
    everything = (*scope.names, *map(place_of, scope.own))
    effects.unread = {place for place in everything if scope.is_unread(place, place.get())}
    snapshot.restore()


def _note(effects: Effects, holder: Any, before: Items, after: Items, line: str) -> None:
    keys = heap.differing(before, after)
    is_resized = heap.has_type(holder, (list, deque)) and len(before) != len(after)
    if heap.has_places(holder) and not is_resized:
        effects.places |= {Place(holder, key): after.get(key, heap.MISSING) for key in keys}
    elif watch.current().lose(holder, f"its items depend on a tensor's test at\n{line}"):
        return
    elif type(holder) is list and min(keys) >= len(before) and _are_tensors(after):
        effects.appended[id(holder)] = holder, [after[key] for key in keys]
    else:
        raise Refusal(
            line,
            f"a Python {type(holder).__name__} is changed under this tensor's test; "
            "change it outside, or keep its contents in a tensor",
        )


def _are_tensors(items: Items) -> bool:
    return all(map(numbers.is_tensor, items.values()))


def as_array(items: list[Any], dtype: Any, scope: Scope, line: str) -> Any:
    """Let the variables that hold the list hold Paddle's array, which can grow in a step."""
    holders = [place for place in scope.names if place.get() is items]
    if not holders:
        raise Refusal(line, "a list grows under this tensor's test; write to one tensor instead")
    array = paddle.tensor.create_array(dtype, initialized_list=calls.traced(items))
    for place in holders:
        place.put(array)
    # Whoever else has the list must not take it for the whole.
    items[:] = [watch.Undecided(f"its length depends on a tensor's test at\n{line}")]
    return array


def keep_unchanged(copied: list[tuple[Any, Any, Any]], earlier: Snapshot) -> list[Snapshot]:
    """A copy can stand for an object that was there before only while neither is changed."""
    found = []
    for objects in copied:
        holders = [holder for each in objects for holder in heap.holders_of(each)]
        if any(id(holder) in earlier.holders for holder in holders):
            found.append(snapshot := Snapshot())
            for holder in holders:
                snapshot.add_holder(holder)
    return found


def refuse_changes(snapshots: list[Snapshot], line: str) -> None:
    for holder, _, _ in (change for each in snapshots for change in each.changed_holders()):
        raise Refusal(
            line,
            f"this tensor's test decides which {type(holder).__name__} a name has, and one of "
            "them is changed later; make a new one instead",
        )
