"""The Python stack that Paddle records for each op, cut down to the model's own lines."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.paddle_internals.patching import Patch

_EXTRACT_STACK = traceback.extract_stack


class _Summary(traceback.FrameSummary):
    line = ""  # In place of a property, which Paddle would call for each op.


def _summary(path: str, number: int, name: str) -> _Summary:
    summary = _Summary(path, number, name, lookup_line=False)
    summary.line = traceback.FrameSummary(path, number, name).line or ""
    return summary


def patch() -> Patch:
    """Paddle's own way takes the whole stack, and looks on disk for each frame's file."""
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    summaries: dict[tuple[int, int], tuple[_Summary, CodeType]] = {}

    def extract(f: FrameType | None = None, limit: int | None = None) -> traceback.StackSummary:
        innermost = f or sys._getframe(1)
        if vars(sys).get("tracebacklimit") == 0:
            return traceback.StackSummary()
        if limit is not None:
            return _EXTRACT_STACK(innermost, limit)
        found, frame = traceback.StackSummary(), innermost
        # One loop, since each call of a function costs a call of the trace hook too.
        while frame and frame not in callers:
            code = frame.f_code
            if frame is innermost or not code.co_filename.startswith(ops.LIBRARY_FOLDERS):
                if (key := (id(code), frame.f_lasti)) not in summaries:
                    summaries[key] = _summary(code.co_filename, frame.f_lineno, code.co_name), code
                found.append(summaries[key][0])
            frame = frame.f_back  # type: ignore[assignment]
        found.reverse()
        return found

    return traceback, "extract_stack", extract


@contextmanager
def unrecorded() -> Iterator[None]:
    """For Paddle's own work, in which none of the model's code runs."""
    hook = sys.gettrace()
    sys.settrace(None)
    try:
        with builder.without_call_stacks():
            yield
    finally:
        sys.settrace(hook)
