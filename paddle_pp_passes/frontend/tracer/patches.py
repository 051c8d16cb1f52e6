"""What is changed in Paddle's tracer while a model is traced, and put back afterwards."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import paddle
from paddle.autograd.py_layer import PyLayer, PyLayerMeta
from paddle.jit import dy2static
from paddle.jit.dy2static import convert_call_func, convert_operators, program_translator
from paddle.jit.dy2static.convert_call_func import convert_to_static, is_paddle_func, is_unsupported
from paddle.jit.dy2static.transformers.tensorhook_transformer import RegisterHookTransformer
from paddle.nn.initializer.lazy_init import lazy_init_helper
from paddle.nn.layer import layers
from paddle.pir.core import _convert_into_value

from paddle_pp_passes.frontend.tracer import (
    buffers,
    control_flow,
    in_place,
    journal,
    methods,
    out_argument,
    own_backward,
    paddleformers,
    sizes,
)
from paddle_pp_passes.frontend.tracer.patching import Patch, applied
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.values import Value


@contextlib.contextmanager
def patched_tracer(extra: Iterable[Patch] = (), *, training: bool = True) -> Iterator[None]:
    value_class = paddle.pir.Value
    semantic: list[Patch] = [
        *out_argument.patches(),
        *in_place.patches(),
        *buffers.patches(),
        *methods.patches(),
        *((owner, name, getattr(control_flow, name))
          for owner in (paddle.static.nn, paddle.static.nn.control_flow)
          for name in ("cond", "while_loop")),
        *sizes.patches(),
        *paddleformers.patches(),
        *extra,
    ]  # fmt: skip
    # A module that has imported one of these by name still has the original.
    stand_ins = methods.BUILTINS | {
        id(getattr(owner, name)): replacement
        for owner, name, replacement in semantic
        if inspect.ismodule(owner)
    }
    patches: list[Patch] = [
        *semantic,
        (dy2static, "Ld", functools.partial(_load, stand_ins)),
        (dy2static, "Call", _call),
        (PyLayer, "apply", classmethod(own_backward.apply)),
        (value_class, "register_hook", lambda value, hook: own_backward.Hook(value, hook)),
        # It moves a hook's registration, and refuses writes to views: both are handled here.
        (RegisterHookTransformer, "transform", lambda _: None),
        (program_translator, "check_view_api_used_by_inplace", lambda _: None),
        # Paddle rewrites a method's source once per layer, and searches NumPy for each callee.
        (convert_call_func, "convert_to_static", _once_per_function(convert_to_static)),
        (convert_call_func, "is_unsupported", _once_per_function(_stays_as_it_is)),
        # It lists the whole program for each layer, to set an attribute that we do not use.
        (layers, "name_struct", contextlib.nullcontext),
        (convert_call_func, "convert_zip", _zip),
        # Its own iterator yields the dynamic-graph parameters, on which static ops crash.
        (paddle.nn.ParameterList, "__iter__", lambda items: (items[i] for i in range(len(items)))),
        # Its `while_loop` keeps a handle while it adds arguments.
        (paddle.pir.Block, "args", ops.block_arguments),
        # It records the whole Python stack for each op, and looks on disk for each frame's file.
        (traceback, "extract_stack", _without_callers(traceback.extract_stack)),
        # Within a `LazyGuard` it cannot make the program's parameters.
        (lazy_init_helper(), "_state", False),
        (value_class, "shape", _run_time_shape(value_class.shape)),
    ]  # fmt: skip
    with applied(patches), journal.keeping(training=training):
        yield


def _load(stand_ins: dict[int, object], item: Any) -> Any:
    """Rewritten code passes each name, attribute and item that it reads through this."""
    if inspect.isbuiltin(item) and isinstance(item.__self__, PyLayerMeta):
        return getattr(item.__self__, item.__name__)
    return stand_ins[id(item)] if id(item) in stand_ins else _convert_into_value(item)


def _call(callee: Any) -> Any:
    """Rewritten code passes each callee through this. The replacements need no rewriting."""
    is_ours = inspect.isroutine(callee) and str(getattr(callee, "__module__", "")).startswith(
        __package__
    )
    return callee if is_ours else convert_call_func.convert_call(callee)


def _stays_as_it_is(callee: Any) -> bool:
    if str(getattr(callee, "__module__", "")).startswith("paddle_pp_passes."):
        return False  # Paddle would import and search all of NumPy to tell.
    return bool(is_paddle_func(callee) or is_unsupported(callee))


def _once_per_function(analyse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    cached = functools.cache(analyse)

    def look_up(callee: Any) -> Any:
        method = callee.forward if isinstance(callee, paddle.nn.Layer) else callee
        function = method.__func__ if inspect.ismethod(method) else callee
        is_plain = inspect.isroutine(function) or inspect.isclass(function)
        return cached(function) if is_plain else analyse(callee)

    return look_up


def _without_callers(extract_stack: Callable[..., Any]) -> Callable[..., Any]:
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}

    @functools.cache
    def summary(code: CodeType, line: int) -> traceback.FrameSummary:
        return traceback.FrameSummary(code.co_filename, line, code.co_name)

    def extract(f: FrameType | None = None, limit: int | None = None) -> Any:
        f = f or sys._getframe(1)
        if limit is not None:
            return extract_stack(f, limit)
        own = takewhile(lambda pair: pair[0] not in callers, traceback.walk_stack(f))
        frames = [
            summary(frame.f_code, line)
            for depth, (frame, line) in enumerate(own)
            if not depth or not frame.f_code.co_filename.startswith(ops.LIBRARY_FOLDERS)
        ]
        return traceback.StackSummary(reversed(frames))

    return extract


def _zip(*items: Any, strict: bool = False) -> Iterator[tuple[Any, ...]]:
    """Paddle's stand-in for `zip` does not know the keyword."""
    convert_operators.convert_zip(*items)
    return zip(*items, strict=strict)


def _run_time_shape(static_shape: property) -> property:
    """Paddle does not rewrite a lambda or a closure, which would take a free size for -1."""

    def shape(value: Value) -> Any:
        is_library = sys._getframe(1).f_code.co_filename.startswith(ops.LIBRARY_FOLDERS)
        return static_shape.__get__(value) if is_library else convert_operators.convert_shape(value)

    return property(shape, static_shape.fset)
