"""Facts about a unit, which passes require and provide, and the typed results that they unlock."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Fact(str, Enum):
    """What a pass may need, provide or conflict with. A user's pass may add any other string."""

    MODEL = "a captured model"
    ROLES = "op roles"
    FUSED_FORWARD = "fused forward ops"
    GRADIENTS = "backward ops"
    STAGES = "stages"
    ACCUMULATORS = "accumulators"
    SPLIT_BACKWARD = "a split backward"
    SCHEDULE = "a schedule"
    TRANSFERS = "sends and receives"
    SHARDS = "shards"
    SCATTERS = "reduce-scatters"
    KEPT_WEIGHTS = "UNSHARD and RESHARD jobs"
    GATHERS = "all-gathers in its jobs"
    REDUCTIONS = "gradient reductions"
    UPDATES = "the end of the step"
    JOBS = "jobs"
    STREAMS = "streams"
    SKIP_GC = "skip-GC sets"
    CPU_PLANS = "CPU plans"

    def __str__(self) -> str:
        return self.value


class Result(str, Generic[T]):
    """A fact that comes with a value of type `T`, for `unit.put` and `unit.get`.

    Its text completes the message "pp_some_pass needs ...".
    """

    __slots__ = ()


class Contract(NamedTuple):
    """The facts that the running pass has declared, and so may read."""

    pass_name: str
    facts: frozenset[str]


class ResultField(Generic[T]):
    """A field of `Unit` that holds the result of `fact`. Each access checks the pass's contract."""

    def __init__(self, fact: Fact, default: Callable[[], T]) -> None:
        self._fact, self._default = fact, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, unit: Any, owner: Any = None) -> T:
        if unit is None:  # `dataclass` asks the class for the default, and passes it to `__set__`.
            return self  # type: ignore[return-value]
        unit.check_declared(self._fact, f"unit.{self._name}")
        value: T = vars(unit)[self._name]
        return value

    def __set__(self, unit: Any, value: T) -> None:
        unit.check_declared(self._fact, f"unit.{self._name}")
        vars(unit)[self._name] = self._default() if isinstance(value, ResultField) else value
