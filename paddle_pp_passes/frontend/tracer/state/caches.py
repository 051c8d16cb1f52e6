"""Traced values that a forward has left in a cache of `functools`."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer.callers import line_of
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.state import heap
from paddle_pp_passes.frontend.tracer.state.heap import has_type
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.split import producers
from paddle_pp_passes.ir.values import Operation, is_present


def clear_if_traced(cache: Any) -> None:
    if any(has_type(each, paddle.pir.Value) for each in _cached(cache)):
        cache.cache_clear()


def _cached(cache: Any) -> Iterator[Any]:
    return heap.reachable(each for each in gc.get_referents(cache) if not callable(each))


def check(cache: Any) -> None:
    """A compiled step computes its results anew, so they must be the same each time."""
    held = [each for each in _cached(cache) if has_type(each, paddle.pir.Value)]
    made = producers(held, is_present).values()
    if any(map(ops.feed_name, made)):  # Each call has another key.
        return
    trained = (op for op in made if ops.state_name(op))
    if any(map(ops.is_random, made)) or any(map(_is_trained, trained)):
        code = inspect.unwrap(cache).__code__
        raise Refusal(
            line_of(code, code.co_firstlineno),
            "it caches what it makes from a weight or from random numbers, and a compiled step "
            "would make that anew; keep it in a buffer",
        )


def _is_trained(state: Operation) -> bool:
    return not state.result(0).stop_gradient
