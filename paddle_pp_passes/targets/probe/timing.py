"""Timing calls as a step meets them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median


def seconds_in_turn(
    calls: Mapping[str, Callable[[], object]],
    clock: Callable[[], float] = time.thread_time,
    rounds: int = 9,
) -> dict[str, float]:
    """Each call's median time. CPU time, the default, leaves out what other processes take.

    The best of several runs in a row would find everything in the cache, and the processor at its
    fastest. A step takes up to twice as long as that suggests.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            started = clock()
            call()
            times[name].append(clock() - started)
    return {name: max(1e-7, median(each[1:])) for name, each in times.items()}


def rounded(figure: float) -> float:
    return float(f"{figure:.2g}")
