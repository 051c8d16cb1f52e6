"""The `out=` argument of Paddle's functions, which its tracer drops with one line in a log."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F

from paddle_pp_passes.frontend.tracer import journal
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import Value, is_float
from paddle_pp_passes.paddle_internals.patching import Around, Patch
from paddle_pp_passes.paddle_internals.private import _convert_into_value


@functools.cache
def patches() -> list[Patch]:
    found: list[Patch] = []
    for owner in (paddle, paddle.linalg, F, paddle.pir.Value):
        for name, function in vars(owner).items():
            if name[0] != "_" and name[-1] != "_" and _takes_out(function):
                found.append((owner, name, Around(_writing)))
    return found


def _takes_out(function: object) -> bool:
    if inspect.isbuiltin(function):  # One that C++ parses has no signature to look at.
        return True
    return inspect.isfunction(function) and "out" in inspect.signature(function).parameters


def _writing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if paddle.in_dynamic_mode() or kwargs.get("out") is None:
        return function(*args, **kwargs)
    out = kwargs.pop("out")
    result = function(*args, **kwargs)
    if isinstance(result, paddle.pir.Value):
        return _write(out, result)
    for target, part in zip(out, result, strict=True):
        _write(target, part)
    return result


def _write(out: Any, result: Value) -> Value:
    target, log = _convert_into_value(out), journal.current()
    if paddle.is_grad_enabled() and is_float(result) and not result.stop_gradient:
        # Dynamic mode passes one only if something else has touched that tensor before.
        raise NotImplementedError("out= may or may not pass a gradient; use the returned tensor")
    if (target.shape, target.dtype) != (result.shape, result.dtype):
        return log.rebind(target, builder.copy(result), keeps_layout=False)
    return log.write(target, builder.copy(result), data_only=True)
