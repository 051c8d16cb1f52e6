"""Paddle's `cond` and `while_loop`, where a model calls them itself, and the loop of `nn.RNN`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle.utils import flatten, map_structure

from paddle_pp_passes.frontend.tracer import numbers
from paddle_pp_passes.frontend.tracer.flow.expressions import choose
from paddle_pp_passes.frontend.tracer.flow.statements import Frame
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import rnn


def patches() -> Iterator[Patch]:
    for owner in (paddle.static.nn, paddle.static.nn.control_flow):
        yield owner, "cond", _cond
        yield owner, "while_loop", _while_loop
    yield rnn, "_rnn_static_graph", _rnn


def _cond(
    pred: Any,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    name: str | None = None,
    return_names: Sequence[str] | None = None,
) -> Any:
    return choose(pred, lambda: true_fn and true_fn(), lambda: false_fn and false_fn())


def _while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> list[Any]:
    carried = tuple(loop_vars)
    frame = Frame(lambda: (carried, cond, body), frozenset())
    for question in frame.while_(frozenset()):
        if question:
            question.give(cond(*carried))
        else:
            output = body(*carried)
            carried = tuple(output) if isinstance(output, (list, tuple)) else (output,)
    return list(carried)


def _rnn(
    cell: Callable[..., Any],
    inputs: Any,
    states: Any,
    lengths: Any,
    time_major: bool,
    is_reverse: bool,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Paddle's traced form keeps its outputs in a list, through which no gradient goes."""
    axis = 0 if time_major else 1
    count = numbers.shape_of(flatten(inputs)[0])[axis]
    if not numbers.is_traced(count):
        return rnn._rnn_dynamic_graph(
            cell, inputs, states, lengths, time_major, is_reverse, **kwargs
        )
    if states is None:
        states = cell.get_initial_states(inputs, batch_dim_idx=1 - axis)  # type: ignore[attr-defined]
    is_within = None if lengths is None else paddle.arange(count)[:, None] < lengths.astype("int64")

    def turn(n: Any, states: Any, outputs: Any) -> list[Any]:
        time = numbers.tensor(count - 1 - n if is_reverse else n, int).reshape([1])
        given = map_structure(lambda x: paddle.gather(x, time, axis).squeeze(axis), inputs)
        found, new = cell(given, states, **kwargs)
        if lengths is not None:
            mask = paddle.gather(is_within, time).squeeze(0).astype(flatten(new)[0].dtype)
            new = map_structure(lambda *pair: rnn._maybe_copy(*pair, mask), states, new)
        if outputs is None:
            outputs = map_structure(
                lambda x: paddle.zeros([count, *numbers.shape_of(x)], x.dtype), found
            )
        return [n + 1, new, map_structure(lambda a, x: a.scatter(time, x[None]), outputs, found)]

    _, states, outputs = _while_loop(lambda n, *_: n < count, turn, turn(0, states, None))
    return outputs if time_major else map_structure(rnn._transpose_batch_time, outputs), states
