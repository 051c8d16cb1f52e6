"""The schedule language: actions in PyTorch's notation, and a row of them per rank."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, cast

from paddle_pp_passes.errors import ScheduleError


class Kind(Enum):
    """What an action or a job does. I is the backward for inputs, W for weights, and B is both."""

    F = "F"
    I = "I"
    W = "W"
    B = "B"
    SEND_F = "SEND_F"
    RECV_F = "RECV_F"
    SEND_B = "SEND_B"
    RECV_B = "RECV_B"
    UNSHARD = "UNSHARD"
    RESHARD = "RESHARD"
    REDUCE_GRAD = "REDUCE_GRAD"
    # The compiler ends every rank's step with these jobs, so no schedule lists them.
    TOTALS = "TOTALS"  # What all ranks must agree on, such as the loss and the gradient norm.
    OPTIMIZE = "OPTIMIZE"

    # Enum hashes by name, in Python; that would dominate every loop over a large schedule.
    __hash__ = object.__hash__

    @property
    def is_compute(self) -> bool:
        return self in COMPUTE


F, I, W, B = Kind.F, Kind.I, Kind.W, Kind.B
COMPUTE = frozenset({F, I, W, B})
SENDS = frozenset({Kind.SEND_F, Kind.SEND_B})
RECEIVES = frozenset({Kind.RECV_F, Kind.RECV_B})
TRANSFERS = SENDS | RECEIVES
SHARDING = frozenset({Kind.UNSHARD, Kind.RESHARD})
PER_STAGE = SHARDING | {Kind.REDUCE_GRAD}
END_OF_STEP = frozenset({Kind.TOTALS, Kind.OPTIMIZE})
_SCHEDULED = [kind.value for kind in Kind if kind not in END_OF_STEP]


class Action(NamedTuple):
    """One unit of a rank's work. `microbatch` is None for the kinds that act on a whole stage."""

    stage: int
    kind: Kind
    microbatch: int | None = None

    def __str__(self) -> str:
        return f"{self.stage}{self.kind.value}{'' if self.microbatch is None else self.microbatch}"


class Overlap(NamedTuple):
    """A pair: a forward and a backward that take turns, if they have all-to-alls to hide."""

    first: Action
    second: Action

    def __str__(self) -> str:
        return f"({self.first};{self.second})OVERLAP_F_B"


Cell = Action | Overlap
Row = tuple[Cell, ...]


@dataclass(frozen=True)
class Schedule:
    """What each rank does in one step, in order. `training` is False if it has no backward."""

    name: str
    rows: tuple[Row, ...] = field(repr=False)
    training: bool = True

    def actions(self, rank: int) -> tuple[Action, ...]:
        """The rank's row, with each overlapped pair as two actions."""
        return self._flat_rows[rank]

    def with_rows(self, rows: Iterable[Iterable[Cell]]) -> Schedule:
        return replace(self, rows=tuple(map(tuple, rows)))

    def with_pairs(self, pairs: Iterable[Overlap]) -> Schedule:
        """The same order, with just those pairs of these whose two actions are neighbours."""
        wanted = set(pairs)
        if not wanted:
            return self.with_rows(self._flat_rows)
        rows: list[list[Cell]] = [[] for _ in self.rows]
        for row, actions in zip(rows, self._flat_rows, strict=True):
            for action in actions:
                if row and isinstance(row[-1], Action) and Overlap(row[-1], action) in wanted:
                    row[-1] = Overlap(row[-1], action)
                else:
                    row.append(action)
        return self.with_rows(rows)

    @cached_property
    def pairs(self) -> tuple[Overlap, ...]:
        return tuple(cell for row in self.rows for cell in row if isinstance(cell, Overlap))

    @property
    def num_ranks(self) -> int:
        return len(self.rows)

    @property
    def num_stages(self) -> int:
        return len(self.placement)

    @cached_property
    def num_microbatches(self) -> int:
        return 1 + max(action.microbatch or 0 for row in self._flat_rows for action in row)

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage."""
        stages = (set(map(attrgetter("stage"), row)) for row in self._flat_rows)
        rank_of = {stage: rank for rank, own in enumerate(stages) for stage in own}
        return tuple(rank_of[stage] for stage in sorted(rank_of))

    @cached_property
    def _flat_rows(self) -> tuple[tuple[Action, ...], ...]:
        return tuple(_flatten(row) for row in self.rows)


def _flatten(row: Row) -> tuple[Action, ...]:
    if Overlap not in map(type, row):
        return cast(tuple[Action, ...], tuple(row))
    return tuple(action for cell in row for action in parts(cell))


def parts(cell: Cell) -> tuple[Action, ...]:
    """The one or two actions of a cell."""
    return cell if isinstance(cell, Overlap) else (cell,)


_ACTION = re.compile(r"([0-9]{1,9})([A-Z_]+)([0-9]{0,9})")
_OVERLAP = re.compile(r"\(([^;]*);([^;]*)\)\s*OVERLAP_F_B")


def parse_cell(text: str) -> Cell:
    """Read `2F0`, `1REDUCE_GRAD` or `(0F3;7B1)OVERLAP_F_B`, in any letter case."""
    if overlap := _OVERLAP.fullmatch(text.strip().upper()):
        pair = Overlap(_parse_action(overlap[1]), _parse_action(overlap[2]))
        if {action.kind for action in pair} not in ({F, B}, {F, I}):
            raise ScheduleError(f"{text!r} must pair one F with one B or I")
        return pair
    return _parse_action(text)


def _parse_action(text: str) -> Action:
    match = _ACTION.fullmatch(text.strip().upper())
    if not match or match[2] not in _SCHEDULED:
        shown = text if len(text) <= 40 else text[:40] + "..."
        raise ScheduleError(
            f"{shown!r} is not an action; write stage, kind and micro-batch, as in 2F0 "
            f"(the kinds are {', '.join(_SCHEDULED)})"
        )
    kind = Kind(match[2])
    if (kind in PER_STAGE) == bool(match[3]):
        need = "takes no" if match[3] else "needs a"
        raise ScheduleError(f"{text!r}: {kind.value} {need} micro-batch number")
    return Action(int(match[1]), kind, int(match[3]) if match[3] else None)
