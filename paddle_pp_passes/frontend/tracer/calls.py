"""Python's trace hook while a model runs: which code runs, and which errors it catches."""

from __future__ import annotations

import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from os import sep
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NoReturn

import paddle

from paddle_pp_passes.frontend.tracer.callers import (
    asking_frame,
    current_line,
    is_paddles_maths,
    is_standard,
    is_users,
    user_frame,
    user_lines,
)
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.flow.conversion import Conversions, StartAgain, has_source
from paddle_pp_passes.frontend.tracer.state import bytecode, draws, watch
from paddle_pp_passes.ir import ops
from paddle_pp_passes.paddle_internals.private import _convert_into_value, dygraph

_Handler = Callable[[FrameType], Any]
_HERE = Path(__file__).parent
# These must get dynamic mode's tensors as they are.
_KEEP_TENSORS = (
    *(str(_HERE / name) for name in ("flow", "state", "identity.py")),
    f"{Path(paddle.__file__).parent / 'base' / 'dygraph'}{sep}",
)
_ENTROPY = (random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__)
_SEEDED = re.compile(r"RandomState\(\s*(?!\)|None)")  # It draws a seed that it does not use.
# What Paddle raises for a call that only dynamic mode can make.
_ONLY_WHEN_TRACED = (TypeError, AssertionError, NotImplementedError)
_TO_FIX = "give it a Python number, or fix the size in `input_spec`"
_OPERATIONS = frozenset({*paddle.__all__, *paddle.nn.functional.__all__}) - {
    "broadcast_shape",
    "broadcast_shapes",
    "is_tensor",
}
_CURRENT: ContextVar[Calls | None] = ContextVar("calls", default=None)


class Calls:
    def __init__(self, conversions: Conversions, on_line: _Handler | None = None) -> None:
        """`on_line` gets the user's frames before each line, and at their end."""
        self._conversions, self._on_line = conversions, on_line
        self._handlers: dict[int, _Handler | None] = {}
        self._codes: list[CodeType] = []
        self._has_run: list[CodeType] = []
        self._importing = ExitStack()
        self._import: FrameType | None = None
        self.fatal: BaseException | None = None
        """The first error that ends the trace, even if the model catches it."""
        self.if_caught: BaseException | None = None
        """What ends the trace if the model catches an error that is otherwise its own to catch."""
        self.unknown: dict[tuple[str, str], str] = {}
        """By file and name, why a variable has no value after a tensor's test."""
        self.on_operation: _Handler | None = None
        """Gets the frame of each of Paddle's public functions of tensors, as it starts."""

    @contextmanager
    def following(self) -> Iterator[None]:
        token, earlier = _CURRENT.set(self), sys.gettrace()
        sys.settrace(hook := self._on_call)
        try:
            yield
            if sys.gettrace() is not hook:
                raise RuntimeError(
                    "Python's trace hook was taken, as by a debugger, so what the model read is "
                    "not known; debug the model in dynamic mode"
                )
        finally:
            sys.settrace(earlier)
            self._importing.close()
            _CURRENT.reset(token)

    def fail(self, error: BaseException, *, weak: bool = False) -> None:
        if weak:
            self.if_caught = self.if_caught or error
        elif self.fatal is None or isinstance(error, StartAgain):
            self.fatal = error

    def convert(self, code: CodeType) -> None:
        """Returns only if that would not help."""
        if self._conversions.add(code, self._has_run):
            self.fail(error := StartAgain())
            raise error

    def is_converted(self, code: CodeType) -> bool:
        return code in self._conversions

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._import:
            return None
        try:
            handler = self._handlers[id(frame.f_code)]
        except KeyError:
            self._codes.append(frame.f_code)  # So that no other code gets its id.
            handler = self._handlers[id(frame.f_code)] = self._meet(frame)
        return handler and handler(frame)

    def _meet(self, frame: FrameType) -> _Handler | None:
        code = frame.f_code
        if is_users(code.co_filename):
            self._has_run.append(code)
            if bytecode.tests_a_type(code):  # `type(x)` cannot be told to pretend.
                self.convert(code)
            watch.current().note_code(code, frame.f_globals)
            return self._enter_users
        if code.co_name == "_find_and_load" and "importlib" in code.co_filename:
            return self._enter_import
        if code in _ENTROPY or code is random.Random.seed.__code__:
            return self._enter_seeding
        is_library = code.co_filename.startswith(ops.LIBRARY_FOLDERS)
        is_hook = code.co_name in ("__getattr__", "__setattr__")
        keeps = is_hook or code.co_filename.startswith(_KEEP_TENSORS)
        if code.co_name in _OPERATIONS and is_paddles_maths(code.co_filename):
            return self._enter_operation
        return _trace_arguments if is_library and not keeps else None

    def _enter_operation(self, frame: FrameType) -> None:
        if self.on_operation:
            self.on_operation(frame)
        _trace_arguments(frame)

    def _enter_users(self, frame: FrameType) -> Any:
        frame.f_trace_lines = self._on_line is not None
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._note_error(frame, argument[1], argument[2])
        elif self._on_line:
            self._on_line(frame)
        return self._on_event

    def _note_error(self, frame: FrameType, error: BaseException, trace: Any) -> None:
        if isinstance(error, NameError):
            name = str(error).partition("'")[2].partition("'")[0]
            if cause := self.unknown.get((frame.f_code.co_filename, name)):
                line = next(user_lines([(frame, frame.f_lineno)]))
                self.fail(Refusal(line, f"`{name}` cannot be read here: {cause}"))
        elif isinstance(error, (Refusal, *_ONLY_WHEN_TRACED)) and trace:
            *_, (origin, _) = traceback.walk_tb(trace)
            if origin.f_code.co_filename.startswith(ops.LIBRARY_FOLDERS):
                self.fail(error)

    def _enter_import(self, frame: FrameType) -> Any:
        """What a module does while it is imported is not the forward's doing."""
        self._import, frame.f_trace_lines = frame, False
        self._importing.enter_context(watch.paused())
        self._importing.enter_context(dygraph.guard())

        def on_event(frame: FrameType, event: str, _: Any) -> Any:
            if event == "return":
                self._import = None
                self._importing.close()
            return on_event

        return on_event

    def _enter_seeding(self, frame: FrameType) -> None:
        is_seeded = frame.f_code not in _ENTROPY and frame.f_locals["a"] is not None
        while frame.f_back and frame.f_globals is vars(random):
            frame = frame.f_back
        # Such as `tempfile`, whose names do not reach the model's result.
        is_for_library = (
            is_standard(frame.f_code.co_filename) and frame.f_globals["__name__"] != "secrets"
        )
        if not is_seeded and not is_for_library and not _SEEDED.search(line := current_line()):
            self.fail(Refusal(line, draws.ADVICE))


def current() -> Calls:
    calls = _CURRENT.get()
    assert calls is not None
    return calls


def is_tracing() -> bool:
    """In this thread, and not in a part that the model runs in dynamic mode."""
    return _CURRENT.get() is not None and not paddle.in_dynamic_mode()


def convert_caller(depth: int = 1) -> FrameType | None:
    """Start again with the user's function converted, which called the one that asks.

    Returns its frame if that is of no use, or None if the caller is not the user's.
    """
    frame = user_frame(depth + 1)
    if frame and is_tracing():
        current().convert(frame.f_code)
    return frame


def need_contents(what: str, advice: str, *, is_number: bool = False) -> NoReturn:
    """For a method by which Python asks a traced value for what only a run can tell."""
    frame = convert_caller(depth=2)
    if frame and not has_source(frame.f_code):
        advice = "the function's source cannot be found, so put it into a file"
    if is_number and is_tracing() and is_paddles_maths((code := asking_frame().f_code).co_filename):
        current().convert(code)
        what, advice = f"a number that Paddle's `{code.co_name}` needs", _TO_FIX
    raise TypeError(f"{what} is not known until the step runs; {advice}")


def _trace_arguments(frame: FrameType) -> None:
    """Paddle's functions tell a tensor from a number by its type, and expect a traced one."""
    if frame.f_back is None or not is_users(frame.f_back.f_code.co_filename):
        return
    arguments = frame.f_locals
    for name, item in list(arguments.items()):
        if name not in frame.f_code.co_freevars and (new := traced(item)) is not item:
            arguments[name] = new


def traced(item: Any) -> Any:
    """With a traced value for each of dynamic mode's tensors."""
    kind = type(item)
    if kind in (list, tuple, dict):
        parts = list(item.values() if kind is dict else item)
        new = list(map(traced, parts))
        if any(a is not b for a, b in zip(parts, new, strict=True)):
            return dict(zip(item, new, strict=True)) if kind is dict else kind(new)
    return _convert_into_value(item) if issubclass(kind, paddle.Tensor) else item
