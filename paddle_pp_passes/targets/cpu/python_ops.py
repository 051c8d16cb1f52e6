"""Ops that call back into Python, through which a CPU plan communicates.

Paddle's CPU kernels cannot: `send_v2` and `recv_v2` throw, and every collective silently uses the
first ring that the executor saw.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import Value, dtype_name
from paddle_pp_passes.runtime.transport.base import to_tensor

_thread = threading.local()
# Paddle keeps bare pointers to these, and binds an op's name to the first function that it sees.
_callbacks: dict[str, Callable[..., Any]] = {}


@contextmanager
def handled_by(handler: object) -> Iterator[None]:
    """Send this thread's Python ops to `handler`, and raise its error in place of Paddle's."""
    _thread.handler, _thread.error = handler, None
    try:
        yield
    except Exception:
        if _thread.error is not None:
            raise _thread.error from _thread.error.__cause__
        raise
    finally:
        _thread.handler = None


def call(
    kind: str, constants: tuple[int, ...], *operands: Value, like: Value | None = None
) -> Value:
    """Insert an op that calls the handler's method `kind`, with `constants` and `operands`.

    It may write to its operands. Its result has the type of `like`; with none it is empty.
    """
    constants = tuple(map(int, constants))
    name = "_".join(("pp", kind, *map(str, constants)))
    if name not in _callbacks:
        _callbacks[name] = lambda *tensors: _dispatch(kind, constants, tensors)
    result = builder.python_op(name, _callbacks[name], operands)
    if like is not None:
        builder.retype(result, dtype_name(like.dtype))
        builder.reshape_type(result, tuple(like.shape))
    return result


_NOTHING = np.empty(0, np.float32)


def _dispatch(kind: str, constants: tuple[int, ...], tensors: tuple[paddle.Tensor, ...]) -> object:
    try:
        result = getattr(_thread.handler, kind)(*constants, *tensors)
    except BaseException as error:
        # Raising would print a traceback; an invalid result stops the executor just as well.
        _thread.error = error
        return None
    return to_tensor(_NOTHING) if result is None else result
