"""Facts about a unit, which passes require and provide, and the typed results that they unlock."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar, cast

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
    """The key to a value of type `T`, for `unit.put` and `unit.get`. It belongs to `fact`.

    By default it is a fact of its own, whose text completes the message "pp_some_pass needs ...".
    As an attribute of `Unit`, it is short for those two calls.
    """

    fact: str
    default: Callable[[], T] | None

    def __new__(
        cls, text: str, fact: str | None = None, default: Callable[[], T] | None = None
    ) -> Result[T]:
        key = super().__new__(cls, text)
        key.fact, key.default = fact or text, default
        return key

    def __get__(self, unit: Any, owner: object = None) -> T:
        return cast(T, self if unit is None else unit.get(self))

    def __set__(self, unit: Any, value: T) -> None:
        unit.put(self, value)


class Contract(NamedTuple):
    """The facts that the running pass has declared, and so may read."""

    pass_name: str
    facts: frozenset[str]
