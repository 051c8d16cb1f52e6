"""Python's own functions, which lowered code may call on traced values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer import identity, numbers
from paddle_pp_passes.frontend.tracer.flow import expressions, sequences
from paddle_pp_passes.frontend.tracer.flow.sequences import TracedSequence, sequence_of
from paddle_pp_passes.frontend.tracer.state.heap import CACHED, has_type
from paddle_pp_passes.paddle_internals.private import _convert_into_value

Function = Callable[..., Any]


def callee(function: Any) -> Any:
    """Lowered code passes all that it calls through this."""
    if has_type(function, CACHED):
        return _if_traced(function, function.__wrapped__)
    return _STAND_INS.get(id(function), function)


def _if_traced(original: Function, traced: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(numbers.is_traced(a) or has_type(a, TracedSequence) for a in args):
            return traced(*args, **kwargs)
        deferred = next((each for each in args if has_type(each, numbers.Deferred)), None)
        if deferred is not None and not kwargs:
            return deferred.apply(original, *args)
        return original(*args, **kwargs)

    return call


def _over_sequences(original: Function, traced: Function) -> Function:
    def call(items: Any, *args: Any, **kwargs: Any) -> Any:
        found = sequence_of(items)
        return original(items, *args, **kwargs) if found is None else traced(found, *args, **kwargs)

    return call


def _zip(*parts: Any, **options: Any) -> Any:
    found = [each for each in map(sequence_of, parts) if each is not None]
    return sequences.zipped(found) if found and len(found) == len(parts) else zip(*parts, **options)  # noqa: B905


def _extreme(original: Function, beats: Function) -> Function:
    def better(best: Any, item: Any) -> Any:
        """Of equal items Python returns the first, and the gradient goes to that one."""
        test = beats(item, best)
        if not any(map(numbers.is_tensor, (best, item))):
            return numbers.select(test, item, best)
        like = next(_convert_into_value(x) for x in (best, item) if numbers.is_tensor(x))
        pair = [x if numbers.is_tensor(x) else paddle.zeros_like(like) + x for x in (item, best)]
        dtype = next((x.dtype for x in pair if numbers.kind_of(x) is float), like.dtype)
        return paddle.where(test, *(x.astype(dtype) for x in pair))

    def call(*args: Any, **options: Any) -> Any:
        items = list(args[0] if len(args) == 1 else args)
        if "key" in options or not any(map(numbers.is_traced, items)):
            return original(items, **options)
        return functools.reduce(better, items)

    return call


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and has_type(args[0], (paddle.pir.Value, numbers.Deferred)):
        is_traced = numbers.is_traced(args[0])
        return identity.dynamic_type(args[0]) if is_traced else args[0].__class__
    return type(*args, **kwargs)


def _log(number: Any, base: Any = None) -> Any:
    found = numbers.elementary("log", _float(number))
    return found if base is None else found / callee(math.log)(base)


def _float(item: Any) -> Any:
    return numbers.as_kind(item, float) if numbers.is_traced(item) else item


def _elementary(name: str, item: Any) -> Any:
    return numbers.elementary(name, _float(item))


def _product(items: Any, *args: Any, **kwargs: Any) -> Any:
    is_traced = has_type(items, (list, tuple)) and any(map(numbers.is_traced, items))
    return math.prod(items) if is_traced else np.prod(items, *args, **kwargs)


_ON_TRACED: dict[Any, Function] = {
    **{kind: functools.partial(numbers.as_kind, kind=kind) for kind in (bool, int, float)},
    **{getattr(math, name): functools.partial(_elementary, name) for name in numbers.ELEMENTARY},
    **{each: lambda x, each=each: each(_float(x)) for each in (math.floor, math.ceil, math.trunc)},
    math.log: _log,
    math.pow: lambda base, power: (_float(base) * 1.0) ** _float(power),
    math.fabs: lambda item: abs(_float(item)),
    len: sequences.length_of,
    range: sequences.traced_range,
}
_STAND_INS: dict[int, Function] = {
    **{id(original): _if_traced(original, traced) for original, traced in _ON_TRACED.items()},
    id(enumerate): _over_sequences(enumerate, sequences.enumerated),
    id(reversed): _over_sequences(reversed, sequences.backwards),
    id(zip): _zip,
    id(min): _extreme(min, operator.lt),
    id(max): _extreme(max, operator.gt),
    id(any): expressions.any_of,
    id(all): lambda tests: expressions.negated(expressions.any_of(map(expressions.negated, tests))),
    id(type): _type,
    id(np.prod): _product,
}
