"""Tracing a `PyLayer`, and a gradient hook on an activation, with the backward that they define."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.autograd import PyLayerContext

from paddle_pp_passes.frontend.tracer import calls, journal
from paddle_pp_passes.frontend.tracer.callers import current_line
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.numbers import shape_of
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.values import Operation, Value, is_float, users
from paddle_pp_passes.paddle_internals.private import _convert_into_value


class _Context(PyLayerContext):
    container = not_inplace_tensors = non_differentiable = ()
    materialize_grads = True


def apply(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """`layer.apply`, for a subclass of `PyLayer`."""
    log, context = journal.current(), _Context()
    args = tuple(map(calls.traced, args))
    kwargs = {key: calls.traced(value) for key, value in kwargs.items()}
    # The backward returns an item for each tensor and each list of tensors.
    groups = [item for item in (*args, *kwargs.values()) if _tensors(item)]
    inputs = [[handle._clone() for handle in _tensors(item)] for item in groups]
    with paddle.no_grad():
        output = layer.forward(context, *args, **kwargs)
    items = list(output) if isinstance(output, (list, tuple)) else [output]
    is_needed = log.training and paddle.is_grad_enabled()
    if is_needed and not all(value.stop_gradient for group in inputs for value in group):
        given = [handle for item in groups for handle in _tensors(item)]
        items = _with_backward(layer, context, items, inputs, given)
    return items[0] if len(items) == 1 else tuple(items)


def _with_backward(
    layer: Any, context: _Context, items: list[Any], inputs: list[list[Value]], given: list[Value]
) -> list[Any]:
    outputs = list({id(each): each for item in items for each in _tensors(item)}.values())
    if any(_holds(context.not_inplace_tensors, each) and _holds(given, each) for each in outputs):
        raise NotImplementedError(
            f"{layer.__name__} returns an input that it marks as not in place, which in dynamic "
            "mode gets no gradient; return a clone() of it"
        )

    def backward(gradients: list[Value]) -> list[tuple[Value, Value]]:
        by_output = dict(zip(map(id, outputs), gradients, strict=True))
        arguments = [_replaced(item, by_output) for item in items if _tensors(item)]
        with backward_region():
            returned = layer.backward(context, *arguments)
            return list(_paired(layer, inputs, returned))

    results = own_gradient.insert([each._clone() for each in outputs], backward)
    if not context.materialize_grads and len(outputs) > 1:
        journal.current().at_end.append(_needing_all(layer, results, current_line()))
    replacements = {}
    for output, result in zip(outputs, results, strict=True):
        if _holds(context.non_differentiable, output):
            result.stop_gradient = True
        if _holds(given, output) and journal.current().state_of(output) is None:
            result = journal.current().rebind(output, result, keeps_layout=True)
        replacements[id(output)] = result
    return [_replaced(item, replacements) for item in items]


def _paired(layer: Any, inputs: list[list[Value]], returned: Any) -> Iterator[tuple[Value, Value]]:
    is_one_list = len(inputs) == 1 and len(inputs[0]) > 1 and len(_tensors(returned)) > 1
    items = returned if isinstance(returned, (list, tuple)) and not is_one_list else [returned]
    if len(items) != len(inputs):
        raise ValueError(
            f"{layer.__name__}.backward returns {len(items)} gradients for {len(inputs)} inputs"
        )
    for group, item in zip(inputs, items, strict=True):
        gradients = item if isinstance(item, (list, tuple)) else [item] * len(group)
        for value, gradient in zip(group, gradients, strict=True):
            if gradient is not None and is_float(value) and not value.stop_gradient:
                yield value, fitted(gradient, value)


def _needing_all(layer: Any, results: Sequence[Value], line: str) -> Callable[[], None]:
    results = [each._clone() for each in results]

    def check() -> None:
        if any(each.stop_gradient or each.use_empty() for each in results):
            raise Refusal(
                line,
                f"{layer.__name__} asks for None as the gradient of an unused output; "
                "leave out set_materialize_grads(False)",
            )

    return check


class Hook:
    """What `register_hook` returns. Like dynamic mode, it calls the hook after the forward."""

    def __init__(self, handle: Value, hook: Callable[[Value], Value | None]) -> None:
        log = journal.current()
        self._value, self._hook, self._line = handle._clone(), hook, current_line()
        self._is_removed = False
        if not log.training:
            return
        if handle.stop_gradient:
            raise RuntimeError("cannot register a hook on a tensor that has no gradient")
        if log.state_of(handle) is not None:
            raise NotImplementedError(
                "each call would add one more hook to the parameter; register it in __init__"
            )
        if (producer := handle.get_defining_op()) is not None and own_gradient.is_rule(producer):
            raise NotImplementedError(
                "dynamic mode never runs a hook on a PyLayer's own output; put it on a clone()"
            )
        if log.is_outer(handle):
            raise NotImplementedError(
                "under `if` or in `while`, a hook must be on a tensor that is made there"
            )
        log.at_end.append(self._insert)

    def remove(self) -> bool:
        self._is_removed = True
        return True

    def _insert(self) -> None:
        """Before the first use, since the hook sees the gradient from all of them."""
        value, readers = self._value, users(self._value)
        if self._is_removed or not readers:
            return
        later = _ops_from_first(readers)
        with builder.inserting(Label(), before=later[0]):
            (hooked,) = own_gradient.insert(
                [value],
                lambda gradients: [(value, call_hook(self._hook, gradients[0], self._line))],
            )
        too_late = {op.id() for op in later}
        for captured in ops.inputs(hooked.get_defining_op()):
            producer = captured.get_defining_op()
            if producer is not None and producer.id() in too_late and not ops.is_source(producer):
                raise Refusal(
                    self._line, "the hook reads a tensor that is made after its own is first used"
                )
        for reader in readers:
            ops.replace_input(reader, value, hooked)


def _ops_from_first(readers: Sequence[Operation]) -> list[Operation]:
    ids, block_ops = {op.id() for op in readers}, list(readers[0].get_parent_block().ops)
    return block_ops[next(n for n, op in enumerate(block_ops) if op.id() in ids) :]


def call_hook(hook: Callable[[Value], Value | None], gradient: Value, line: str) -> Value:
    like = gradient._clone()
    with backward_region():
        returned = hook(gradient)
        if returned is None and gradient.is_same(like):
            warnings.warn(
                f"a gradient hook that returns nothing is called once, while tracing:\n{line}",
                stacklevel=2,
            )
        return fitted(gradient if returned is None else returned, like)


@contextmanager
def backward_region() -> Iterator[None]:
    log = journal.current()
    with log.region() as changes, paddle.no_grad():
        yield
    for change in changes.values():
        if log.state_of(change.handle) is not None:
            raise Refusal(change.line, "a backward may not change a parameter or a buffer")


def fitted(gradient: Any, value: Value) -> Value:
    """With the type of `value`, which the ops that take it up expect."""
    gradient = _convert_into_value(gradient)
    if not isinstance(gradient, paddle.pir.Value):
        raise TypeError(f"a gradient must be a tensor or None, not {type(gradient).__name__}")
    sizes = zip(gradient.shape, value.shape, strict=False)
    if gradient.ndim != value.ndim or any(a != b and min(a, b) >= 0 for a, b in sizes):
        gradient = gradient.reshape(shape_of(value))
    return gradient.astype(value.dtype)._clone()


def _tensors(item: Any) -> list[Value]:
    items = item if isinstance(item, (list, tuple)) else [item]
    return [each for each in items if isinstance(each, paddle.pir.Value)]


def _holds(handles: Sequence[Value], handle: Value) -> bool:
    return any(each is handle for each in handles)


def _replaced(item: Any, by_handle: dict[int, Value]) -> Any:
    if isinstance(item, (list, tuple)):
        return type(item)(by_handle.get(id(each), each) for each in item)
    return by_handle.get(id(item), item)
