"""A scheduling problem as a JSON file: the sizes of a schedule, and its costs."""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_pp_passes.errors import ScheduleError
from paddle_pp_passes.schedule.costs import Costs
from paddle_pp_passes.schedule.files import PathLike, read_text
from paddle_pp_passes.schedule.stages import check_count

_SIZES = ("ranks", "microbatches", "stages_per_rank")
_PER_STAGE = ("f", "i", "w", "b", "act", "w_keep")
_COSTS = (*_PER_STAGE, "c", "memory_limit")
_REQUIRED = ("f", "i", "w")
# What a benchmark's entry says about itself.
_NOTES = frozenset(
    {"name", "family", "source", "memory_factor", "lower_bound", "peers"}
    | {"best_peer", "best_makespan"}
)


@dataclass(frozen=True)
class CostsFile:
    """What a file gives. A size that it leaves out is None."""

    path: PathLike
    values: dict[str, Any]
    ranks: int | None = None
    microbatches: int | None = None
    stages_per_rank: int | None = None

    @property
    def num_stages(self) -> int | None:
        """The length of the per-stage lists; None if one number stands for every stage."""
        lists = (self.values.get(key) for key in _PER_STAGE)
        return next((len(value) for value in lists if isinstance(value, list)), None)

    def costs(self, ranks: int, stages: int) -> Costs:
        forward = self.values["f"]
        if not isinstance(forward, list):
            forward = [forward] * (self.num_stages or stages)
        try:
            costs = Costs(**{**self.values, "f": forward})
            costs.check_sizes(ranks, stages)
        except ScheduleError as error:
            raise ScheduleError(f"{self.path}: {error}") from None
        return costs


def read_costs(path: PathLike, warn: Callable[[str], None] = lambda message: None) -> CostsFile:
    """Read the file. A misspelt key is an error, and `warn` hears of any other unknown one."""
    try:
        content = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except ScheduleError as error:
        raise ScheduleError(f"costs file: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ScheduleError(f"{path} must hold one JSON object, with the keys f, i and w")
    for key in content:
        if key not in (*_SIZES, *_COSTS, *_NOTES):
            if close := difflib.get_close_matches(key.lower(), _SIZES + _COSTS, 1, cutoff=0.75):
                raise ScheduleError(f"{path}: unknown key {key!r}; did you mean {close[0]!r}?")
            warn(f"{path}: the key {key!r} is not used")
    given = {key: value for key, value in content.items() if value is not None}
    if missing := [key for key in _REQUIRED if key not in given]:
        raise ScheduleError(f"{path} lacks {', '.join(missing)}; f, i and w are the jobs' times")
    sizes = {key: _whole(given[key]) for key in _SIZES if key in given}
    for key, size in sizes.items():
        check_count(f"{path}: {key}", size)
    return CostsFile(path, {key: given[key] for key in _COSTS if key in given}, **sizes)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ScheduleError(f"the key {key!r} is given twice")
        content[key] = value
    return content


def _whole(value: Any) -> Any:
    """Some JSON writers give every number a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
