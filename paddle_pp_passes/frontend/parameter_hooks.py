"""Gradient hooks on parameters: finding them, and tracing each parameter's as one program.

Paddle keeps hooks in C++ and cannot list them. So a made-up gradient is sent through a parameter
that has any, and the calls are watched.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend.model import Model, Weight
from paddle_pp_passes.frontend.replicas import refusals
from paddle_pp_passes.frontend.tracer.function import Tracer
from paddle_pp_passes.frontend.tracer.own_backward import call_hook
from paddle_pp_passes.frontend.tracer.state import heap
from paddle_pp_passes.frontend.tracer.state.guards import Guards
from paddle_pp_passes.frontend.tracer.state.heap import MISSING
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.values import Program, Value, ValueId, value_id
from paddle_pp_passes.paddle_internals.patching import Patch, around
from paddle_pp_passes.paddle_internals.private import core

GRADIENT_FEED = "gradient"


@dataclass(frozen=True)
class TracedHooks:
    """From the feed `GRADIENT_FEED` to `result`."""

    program: Program
    result: Value
    keys: dict[ValueId, str]
    """Of the model's tensors that it reads."""
    line: str


HOOKS = Result[dict[str, TracedHooks]]("the parameters' hooks")
"""By key. Capture provides it."""


@dataclass(frozen=True)
class _Hook:
    call: Callable[[Any], Any]
    line: str


@dataclass
class _Record:
    own_ids: int = 0
    """How many of the tensor's hook ids this module has used up."""
    removals: int = 0
    found_at: int = 0
    hooks: list[_Hook] = field(default_factory=list)


_records: dict[int, _Record] = {}  # By the tensor's id.


def version(tensor: paddle.Tensor) -> int:
    """How often a hook of `tensor` was added or removed."""
    return max(versions([tensor])[0], 0)


def versions(tensors: Sequence[paddle.Tensor]) -> list[int]:
    """The `version` of each, or -1 for one that is frozen. Every step asks."""
    found = []
    for tensor in tensors:
        if tensor.stop_gradient:
            found.append(-1)
            continue
        record = _records.get(id(tensor)) or _record(tensor)
        hook_id = tensor._register_grad_hook(id)  # Ids count from 0, for each tensor.
        tensor._remove_grad_hook(hook_id)
        record.own_ids += 1
        found.append(hook_id + 1 - record.own_ids + record.removals)
    return found


def _record(tensor: paddle.Tensor) -> _Record:
    if id(tensor) not in _records:
        _records[id(tensor)] = _Record()
        weakref.finalize(tensor, _records.pop, id(tensor))
    return _records[id(tensor)]


def trace_hooks(model: Model, weight: Weight, guards: Guards) -> TracedHooks | None:
    if not (now := version(weight.tensor)):
        return None
    record = _record(weight.tensor)
    if record.found_at != now:
        record.hooks, record.found_at = _find(weight), now
    if not record.hooks:
        return None

    def call(inputs: list[Value]) -> Value:
        return functools.reduce(
            lambda g, hook: call_hook(hook.call, g, hook.line), record.hooks, *inputs
        )

    kind, line = weight.full_type, record.hooks[0].line
    spec = paddle.static.InputSpec(kind.shape, kind.dtype, GRADIENT_FEED, stop_gradient=True)
    failure = f"the gradient hook of {weight.key} cannot be captured"
    tracer = Tracer(model.history, guards, refusals(), feeds_numbers=False)
    traced = tracer.trace(call, [spec], failure, [hook.call for hook in record.hooks])
    if any(ops.is_random(op) or ops.mutated(op) for op in ops.ops_of(traced.program)):
        raise CompileError(
            f"the gradient hook of {weight.key} draws random numbers or changes a tensor:\n{line}"
        )
    keys = {value_id(value): model.adopt(tensor).key for tensor, value in traced.tensors}
    return TracedHooks(traced.program, traced.output, keys, line)


def counting_removals() -> Iterator[Patch]:
    """Hold these from before the hooks are traced, for as long as `versions` is compared."""
    for record in _records.values():  # Some may have been removed while nobody counted.
        record.removals += bool(record.hooks)
    yield around("paddle.base.dygraph.tensor_patch_methods:TensorHookRemoveHelper.remove", _remove)


def _remove(original: Callable[[Any], bool], handle: Any) -> bool:
    if id(handle._tensor) in _records:
        _records[id(handle._tensor)].removals += 1
    return original(handle)


def _find(weight: Weight) -> list[_Hook]:
    tensor, kind = weight.tensor, weight.full_type
    noise = np.random.default_rng(0).standard_normal(kind.shape, np.float32)
    probe = paddle.to_tensor(noise, place=tensor.place if tensor._is_initialized() else None)
    probe = probe.astype(kind.dtype)
    watcher = _Watcher(probe, sys._getframe())
    had_gradient, profiler = tensor.grad is not None, sys.getprofile()
    hook_id = tensor._register_grad_hook(_discard)
    _record(tensor).own_ids += 1
    sys.setprofile(watcher.see)
    try:
        core.eager.run_backward([tensor], [probe], False, None)
    except Exception as error:  # The user's code may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise CompileError(f"a gradient hook of {weight.key} failed: {cause}") from None
    finally:
        sys.setprofile(profiler)
        tensor._remove_grad_hook(hook_id)
        if not had_gradient:
            tensor.clear_gradient(False)
    if not watcher.saw_all:
        raise CompileError(
            f"a gradient hook of {weight.key} is no Python function; wrap it in a lambda"
        )
    return watcher.hooks[:-1]


def _discard(gradient: paddle.Tensor) -> paddle.Tensor:
    return paddle.zeros_like(gradient)


class _Watcher:
    """A profiler that notes the calls that Paddle's C++ makes from `caller`."""

    def __init__(self, probe: paddle.Tensor, caller: FrameType) -> None:
        self._expected, self._caller = probe, caller
        self.hooks: list[_Hook] = []
        self.saw_all = True
        """Whether each call was given what the one before had returned."""

    def see(self, frame: FrameType, event: str, returned: Any) -> None:
        if frame.f_back is not self._caller:
            return
        if event == "return" and isinstance(returned, paddle.Tensor):
            self._expected = returned
        elif event == "call":
            names, extra, keywords, values = inspect.getargvalues(frame)
            count = frame.f_code.co_argcount
            args = [*(values[name] for name in names[:count]), *values.get(extra or "", ())]
            kwargs = {name: values[name] for name in names[count:]} | values.get(keywords or "", {})
            place = next((n for n, each in enumerate(args) if self._is_expected(each)), None)
            if place is not None:
                self.hooks.append(_hook(frame, args, kwargs, place))
            elif any(isinstance(each, paddle.Tensor) for each in args):
                self.saw_all = False

    def _is_expected(self, item: object) -> bool:
        if not isinstance(item, paddle.Tensor) or not item._is_initialized():
            return False
        return item.numpy().tobytes() == self._expected.numpy().tobytes()


def _hook(frame: FrameType, args: list[Any], kwargs: dict[str, Any], place: int) -> _Hook:
    """The call that `frame` has begun, for another gradient."""
    code = frame.f_code
    function = next(each for each in gc.get_referrers(code) if _runs_in(each, frame))
    before, after = args[:place], args[place + 1 :]
    return _Hook(
        functools.partial(_call, function, before, after, kwargs),
        f'  File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}',
    )


def _runs_in(function: object, frame: FrameType) -> bool:
    """A frame does not tell its function, whose closure a script may change later."""
    if not isinstance(function, FunctionType):
        return False
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    own = frame.f_locals
    return all(heap.get(cell, "cell_contents") is own.get(name, MISSING) for name, cell in cells)


def _call(function: FunctionType, before: list, after: list, kwargs: dict, gradient: Value) -> Any:
    return function(*before, gradient, *after, **kwargs)
