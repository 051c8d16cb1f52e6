"""Random numbers from `random` and NumPy, which a compiled step would never draw again."""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import paddle

from paddle_pp_passes.frontend.tracer.callers import current_line
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.paddle_internals.patching import Around, Patch

ADVICE = (
    "it draws a random number in Python, which a compiled step would never draw again; "
    "use paddle.rand or paddle.randint, or draw it outside and pass it in with the batch"
)
_UNIFORM = frozenset({"random", "rand", "random_sample", "uniform"})
_HARMLESS = frozenset({"getstate", "get_state"})


class _Uniform:
    """A number from `low` up to `high`. With a rate of 0, a test such as layer drop's is sure."""

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        self._ends, self._line = (low, np.nextafter(high, low)), current_line()

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise Refusal(self._line, ADVICE)

    def compare(self, relation: Callable[[Any, Any], bool], other: object) -> bool:
        if not isinstance(other, (int, float)):
            self.refuse()
        # A draw that is exactly `low` has no weight.
        first, last = np.nextafter(*self._ends), self._ends[1]
        if (outcome := bool(relation(float(first), other))) != relation(float(last), other):
            self.refuse()
        return outcome


for _name in ("lt", "le", "gt", "ge"):
    _compare = functools.partialmethod(_Uniform.compare, getattr(operator, _name))
    setattr(_Uniform, f"__{_name}__", _compare)
for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(_Uniform, f"__{_name}__", _Uniform.refuse)
    setattr(_Uniform, f"__r{_name}__", _Uniform.refuse)
for _name in ("eq", "ne", "bool", "float", "int", "neg", "round", "array"):
    setattr(_Uniform, f"__{_name}__", _Uniform.refuse)


@functools.cache
def patches(is_tracing: Callable[[], bool]) -> list[Patch]:
    """The functions of the two global generators. Other threads go on using them."""
    drawing = [
        (module, name, Around(functools.partial(_refusing, name, is_tracing)))
        for module in (random, np.random)
        for name, function in vars(module).items()
        if isinstance(getattr(function, "__self__", None), (random.Random, np.random.RandomState))
        and name not in _HARMLESS
    ]
    return [(paddle, "seed", Around(functools.partial(_seed, is_tracing))), *drawing]


def _seed(is_tracing: Callable[[], bool], original: Callable[[int], Any], seed: int) -> Any:
    if is_tracing():
        raise Refusal.here(
            "it seeds Paddle's generator, and a compiled step runs no Python; give the Pipeline "
            "seed=, or keep numbers that should be the same in each call in a buffer"
        )
    return original(seed)


def _refusing(
    name: str, is_tracing: Callable[[], bool], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not is_tracing():
        return function(*args, **kwargs)
    if name in _UNIFORM and not kwargs and len(args) in ((0, 2) if name == "uniform" else (0,)):
        return _Uniform(*args)
    raise Refusal.here(ADVICE)
