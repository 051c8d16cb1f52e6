"""Which uses of a bucket share one gather."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)


def choose_loads(
    steps: Sequence[Mapping[_Key, int]], budget: int
) -> tuple[list[_Key], list[dict[_Key, int]]]:
    """`steps` has the buckets that each op reads, with their sizes.

    Returns the bucket of each gather, and for each op the gathers that serve it. A bucket is held
    from one use to the next unless the budget is short; then the one that is needed last goes, and
    is gathered again. So the ops fit in their given order if each one fits alone.
    """
    uses: dict[_Key, deque[int]] = defaultdict(deque)
    sizes: dict[_Key, int] = {}
    for index, step in enumerate(steps):
        sizes.update(step)
        for key in step:
            uses[key].append(index)
    loads: list[_Key] = []
    served = []
    held: dict[_Key, int] = {}
    held_bytes = 0
    for step in steps:
        for key in step:
            if key not in held:
                held[key] = len(loads)
                held_bytes += sizes[key]
                loads.append(key)
        while held_bytes > budget and len(held) > len(step):
            farthest = max(held, key=lambda key: uses[key][0])
            held_bytes -= sizes[farthest]
            del held[farthest]
        served.append({key: held[key] for key in step})
        for key in step:
            uses[key].popleft()
            if not uses[key]:
                held_bytes -= sizes[key]
                del held[key]
    return loads, served
