"""Numbers that the script changes between steps, such as an annealed temperature.

The forward gets a `FedNumber` in place of one. Arithmetic on it is recorded, and Python does it
again before each step. A result that meets a tensor is fed to the program. One that Python needs,
such as that of a comparison, is guarded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_pp_passes.frontend.tracer import calls, numbers
from paddle_pp_passes.frontend.tracer.state.guards import Guards, NumberSource, is_number
from paddle_pp_passes.frontend.tracer.state.heap import Place, has_type
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import TensorType
from paddle_pp_passes.paddle_internals.patching import Around, Patch

# These take a tensor where they take a number.
_TAKE_TENSORS = ("clip", "full", "full_like", "lerp", "masked_fill", "pow", "to_tensor", "where")


class FedNumbers:
    """Those of one trace."""

    def __init__(self, changing: set[Place], shares_feeds: bool) -> None:
        self._changing, self.shares_feeds = changing, shares_feeds
        self._by_place: dict[Place, FedNumber] = {}
        self._sources: dict[Place, NumberSource] = {}
        self.outcomes: list[tuple[Callable[[], Any], Any]] = []
        self.feeds: dict[str, tuple[Callable[[], Any], str]] = {}
        self.last_used: frozenset[Place] = frozenset()

    def at(self, place: Place, item: Any) -> Any:
        if not self._changing or not is_number(item) or place not in self._changing:
            return item
        if place not in self._by_place:
            source = self._sources[place] = NumberSource(item)
            self._by_place[place] = FedNumber(self, lambda: source.value, frozenset([place]))
        self.last_used = frozenset([place])
        return self._by_place[place]

    def add_to(self, guards: Guards) -> None:
        guards.add_numbers(self._sources, self.outcomes, self.feeds)

    def patches(self) -> Iterator[Patch]:
        if self._changing:
            for name in _TAKE_TENSORS:
                for owner in (each for each in (paddle, paddle.pir.Value) if name in vars(each)):
                    yield owner, name, Around(_feeding)
            for owner in (paddle, paddle.pir.Value):
                yield owner, "scale", Around(partial(_with_formula, _scale))
            yield F, "gumbel_softmax", Around(partial(_with_formula, _gumbel_softmax))


class FedNumber(numbers.Deferred):
    __array_priority__ = 1000

    def __init__(self, owner: FedNumbers, compute: Callable[[], Any], places: frozenset[Place]):
        self._owner, self._compute, self._places = owner, compute, places
        self.value = compute()
        self._fed: numbers.Number | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._owner.last_used = self._places
        return type(self.value)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, of which some are variables and the rest plain numbers."""
        known = [each for each in args if has_type(each, FedNumber)]

        def compute() -> Any:
            return function(*(a._compute() if has_type(a, FedNumber) else a for a in args))

        result = FedNumber(self._owner, compute, frozenset().union(*(a._places for a in known)))
        if not is_number(result.value):
            return result.pinned()
        self._owner.outcomes.append((lambda: type(compute()), type(result.value)))
        return result

    def pinned(self) -> Any:
        """Its value now. Another one compiles again."""
        self._owner.outcomes.append((self._compute, self.value))
        return self.value

    def traced(self) -> numbers.Number:
        if self._fed is None or not self._owner.shares_feeds:
            name = state.number_name(len(self._owner.feeds))
            dtype = "int64" if has_type(self.value, (int, np.integer)) else "float64"
            self._owner.feeds[name] = self._compute, dtype
            self._fed = numbers.Number(builder.outermost_feed(name, TensorType((), dtype)))
        return self._fed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_host_number, args)):
            return self.apply(function, *args)
        return getattr(function, method)(*map(_pinned, args), **options)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.array(self.pinned(), *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.apply(bool, self))

    def __float__(self) -> float:
        calls.convert_caller()
        return float(self.pinned())

    def __int__(self) -> int:
        calls.convert_caller()
        return int(self.pinned())

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __reduce_ex__(self, _: Any) -> Any:
        return type(self.value), (self.pinned(),)

    def __round__(self, digits: int | None = None) -> Any:
        return self.apply(round, self, digits)


def _is_host_number(item: object) -> bool:
    return has_type(item, (FedNumber, bool)) or is_number(item)


def _pinned(item: Any) -> Any:
    return item.pinned() if has_type(item, FedNumber) else item


def _binary(function: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[..., Any]:
    def operate(own: FedNumber, other: Any) -> Any:
        if _is_host_number(other):
            return own.apply(function, *((other, own) if reflected else (own, other)))
        if other is None:
            return NotImplemented
        number = own.traced() if numbers.is_traced(other) else own.pinned()
        return function(other, number) if reflected else function(number, other)

    return operate


def _unary(function: Callable[[Any], Any]) -> Callable[[FedNumber], Any]:
    return lambda own: own.apply(function, own)


for _name in (*numbers.ARITHMETIC, *numbers.COMPARISONS):
    setattr(FedNumber, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))
for _name in numbers.ARITHMETIC:
    setattr(FedNumber, f"__r{_name}__", _binary(getattr(operator, _name), reflected=True))
for _name in ("neg", "pos", "abs", "floor", "ceil", "trunc"):
    setattr(FedNumber, f"__{_name}__", _unary(operator.methodcaller(f"__{_name}__")))


def _feeding(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values())
    like = next((a for a in given if numbers.is_tensor(a) and a.dtype != paddle.bool), None)

    def fed(item: Any) -> Any:
        if not has_type(item, FedNumber):
            return item
        return item.traced() if like is None else numbers.beside(like, item.traced())[1]

    return function(*map(fed, args), **{name: fed(item) for name, item in kwargs.items()})


def _with_formula(
    formula: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    varies = any(has_type(each, FedNumber) for each in (*args, *kwargs.values()))
    return (formula if varies else function)(*args, **kwargs)


def _scale(x: Any, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True) -> Any:
    return (x * scale + bias if bias_after_scale else (x + bias) * scale).astype(x.dtype)


def _gumbel_softmax(x: Any, temperature: Any = 1.0, hard: bool = False, axis: int = -1) -> Any:
    uniform = paddle.uniform(numbers.shape_of(x), x.dtype, 1e-5, 1.0)  # As Paddle's kernel draws.
    soft = F.softmax((x - (-uniform.log()).log()) / temperature, axis)
    if not hard:
        return soft
    return (soft == soft.max(axis, keepdim=True)).astype(x.dtype) + (soft - soft.detach())
