"""Writing to a tensor while a model is traced.

A Python handle stands for a tensor of dynamic mode. A write makes a new value and points the handle
at it, so that every name for that tensor sees the change, and the program has no in-place op.
The journal keeps what `views` needs to bring the other tensors in that memory up to date.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import paddle

from paddle_pp_passes.frontend.tracer.callers import current_line
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.values import Operation, Value, is_float, value_id
from paddle_pp_passes.paddle_internals.patching import bound
from paddle_pp_passes.paddle_internals.private import _C_ops, pir

_ASSIGN_OUT = _C_ops.assign_out_


@dataclass(frozen=True, eq=False)
class Write:
    old: Value
    new: Value
    line: str
    leaves_region: bool = False
    """Whether the region that it is in hands the new value out."""
    keeps_layout: bool = True
    """Whether each element stayed in its place."""
    is_state: bool = False
    """Whether its tensor is a parameter or a buffer itself, and not a view of one."""


@dataclass(eq=False)
class Change:
    """What a region did to a tensor from outside it."""

    handle: Value
    before: Value
    after: Value
    line: str
    keeps_layout: bool = True


@dataclass(eq=False)
class Journal:
    training: bool
    writes: list[Write] = field(default_factory=list)
    at_end: list[Callable[[], None]] = field(default_factory=list)
    """What to trace once the forward is complete."""
    discarded: list[Operation] = field(default_factory=list)
    """Loops that were traced again, and tests that decide nothing."""
    handles: dict[int, Value] = field(default_factory=dict)
    """Of the dynamic-mode tensors that have been read, by the tensor's id."""
    _tensors: dict[int, tuple[paddle.Tensor, Value]] = field(default_factory=dict)
    """Each with its state, by the state's id."""
    _frozen: dict[int, Value] = field(default_factory=dict)
    """By handle, the value of each parameter that the forward has frozen for now."""
    _regions: list[tuple[object, dict[int, Change]]] = field(default_factory=list)
    _states: dict[int, tuple[Value, Value]] = field(default_factory=dict)

    @property
    def in_region(self) -> bool:
        return bool(self._regions)

    def write(self, handle: Value, new: Value, *, data_only: bool = False) -> Value:
        """Put `new`, which an op has just made, in the tensor's memory."""
        old = handle._clone()
        if data_only or not paddle.is_grad_enabled():
            new = self.with_history_of(old, new)
        self.record(handle, new, current_line())
        return handle

    def record(self, handle: Value, new: Value, line: str, keeps_layout: bool = True) -> None:
        if new.is_same(handle):
            return
        old, state, current = handle._clone(), self.state_of(handle), new
        if state is not None and not self.in_region:
            _ASSIGN_OUT(new, state._clone())
            if new.stop_gradient and state.stop_gradient:
                current = state  # Kernels such as batch norm's go on to change the state itself.
        change = self._point(handle, current, line, keeps_layout)
        leaves, is_own = change is not None, state is not None
        self.writes.append(Write(old, new._clone(), line, leaves, keeps_layout, is_own))

    def rebind(self, handle: Value, view: Value, *, keeps_layout: bool) -> Value:
        """Make the tensor another view of its memory, or give it other memory."""
        if self.state_of(handle) is not None:
            raise NotImplementedError("it changes the shape, dtype or history of a model's tensor")
        self._point(handle, view, current_line(), keeps_layout)
        return handle

    def with_history_of(self, old: Value, data: Value) -> Value:
        """`data`, with a gradient that goes to `old`: Paddle's autograd does not see the change."""
        if not self.training or old.stop_gradient or not is_float(old):
            if not data.stop_gradient:
                data = builder.copy(data)
                data.stop_gradient = True
            return data
        return own_gradient.insert([data], lambda gradients: [(old, gradients[0])])[0]

    def state_of(self, handle: Value) -> Value | None:
        """The parameter or buffer that `handle` is, whatever was written to it."""
        if id(handle) not in self._states and ops.state_of(handle):
            self._states[id(handle)] = handle, handle._clone()
        return self._states[id(handle)][1] if id(handle) in self._states else None

    def add_state(self, tensor: paddle.Tensor, handle: Value) -> None:
        self.handles[id(tensor)], state = handle, handle._clone()
        self._states[id(handle)], self._tensors[value_id(state)] = (handle, state), (tensor, state)

    def states(self) -> list[tuple[paddle.Tensor, Value]]:
        return list(self._tensors.values())

    def tensor_of(self, handle: Value) -> paddle.Tensor | None:
        """The dynamic-mode tensor that `handle` stands for."""
        known = self._states.get(id(handle))
        return known and self._tensors[value_id(known[1])][0]

    def was_read(self, tensor: paddle.Tensor) -> bool:
        return id(tensor) in self.handles

    def reset_states(self) -> None:
        """For another call in the same program."""
        for handle, state in self._states.values():
            handle.value_assign(state)

    def switch_state(self, handle: Value, stops: bool) -> None:
        """A forward sets `stop_gradient` of a parameter or a buffer."""
        if stops == handle.stop_gradient:
            return
        if self.in_region:
            raise NotImplementedError("a parameter is frozen or thawed under a tensor's test")
        if id(handle) in self._frozen:
            handle.value_assign(self._frozen.pop(id(handle)))
            return
        self._frozen[id(handle)], line = handle._clone(), current_line()
        switched = handle.detach()
        switched.stop_gradient = stops
        handle.value_assign(switched)
        self.at_end.append(lambda: self._keep_switched(handle, line))

    def _keep_switched(self, handle: Value, line: str) -> None:
        """An optimizer passes over a parameter that is left frozen, whatever its gradient."""
        if id(handle) not in self._frozen:
            return
        if not handle.stop_gradient:
            raise Refusal(line, "the forward leaves a parameter thawed; thaw it between steps")
        self._frozen[id(handle)].stop_gradient = True

    def hand_over(self, tensor: paddle.Tensor) -> Value:
        """Return a new handle for the tensor's state, and leave the old one with a copy."""
        handle = self.handles[id(tensor)]
        _, state = self._states.pop(id(handle))
        successor = self.handles[id(tensor)] = state._clone()
        self._states[id(successor)] = successor, state
        handle.value_assign(builder.copy(handle))
        return successor

    def is_outer(self, handle: Value) -> bool:
        """Whether the tensor was there before the innermost region began."""
        if not self._regions:
            return False
        block, changes = self._regions[-1]
        return id(handle) in changes or handle.block is not block

    def _point(self, handle: Value, new: Value, line: str, keeps_layout: bool) -> Change | None:
        change = None
        if self.is_outer(handle):
            first = Change(handle, handle._clone(), new, line)
            change = self._regions[-1][1].setdefault(id(handle), first)
            change.after = new._clone()
            change.keeps_layout &= keeps_layout
        handle.value_assign(new)
        return change

    @contextmanager
    def region(self) -> Iterator[dict[int, Change]]:
        """For the block that is being built. Yields its changes, by handle; undoes them after."""
        changes: dict[int, Change] = {}
        self._regions.append((pir.get_current_insertion_point().block(), changes))
        try:
            yield changes
        finally:
            self._regions.pop()
            for change in changes.values():
                change.handle.value_assign(change.before)


_CURRENT: ContextVar[Journal] = ContextVar("journal")


def current() -> Journal:
    return _CURRENT.get()


def keeping(*, training: bool) -> AbstractContextManager[None]:
    return bound(_CURRENT, Journal(training))
