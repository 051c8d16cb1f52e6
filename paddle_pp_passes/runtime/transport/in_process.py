"""Running every pipeline rank in one process.

Each rank runs the very plan that it would run as a process, in a thread of its own. The threads
take turns, changing only where one has to wait, so a run is deterministic and a deadlock shows.
"""

from __future__ import annotations

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait

import numpy as np

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir.distributed.collectives import Reduce
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.runtime.transport.base import Wait
from paddle_pp_passes.runtime.worker import Worker

_REDUCERS = {Reduce.SUM: np.add, Reduce.MAX: np.maximum, Reduce.MIN: np.minimum}


class _Abandoned(Exception):
    """Another rank has failed."""


class LocalRanks:
    def __init__(self, count: int) -> None:
        self._threads = [Worker(f"rank{rank}") for rank in range(count if count > 1 else 0)]
        self._changed = threading.Condition()
        self._turn = 0
        self._error: BaseException | None = None
        # For each rank that has not finished: when it can go on, and what it waits for.
        self._waiting: dict[int, tuple[Callable[[], object], str]] = {}
        self.messages: dict[int, deque[np.ndarray]] = defaultdict(deque)
        self.arrivals: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Run one task per rank, and raise the first error."""
        if len(tasks) == 1:
            return tasks[0]()
        self._turn, self._error = 0, None
        self._waiting = dict.fromkeys(range(len(tasks)), (lambda: True, ""))
        self.messages.clear()
        self.arrivals.clear()
        futures = [
            thread.submit(functools.partial(self._run_rank, rank, task))
            for rank, (thread, task) in enumerate(zip(self._threads, tasks, strict=True))
        ]
        try:
            wait(futures)
        except BaseException as interrupt:
            self._fail(interrupt)
            wait(futures)
        if self._error is not None:
            raise self._error
        return None

    def close(self) -> None:
        for thread in self._threads:
            thread.close()

    def block(self, rank: int, is_ready: Callable[[], object], awaited: str) -> None:
        """Let the other ranks run until `is_ready()`."""
        if not is_ready():
            self._waiting[rank] = is_ready, awaited
            self._pass_turn()
            self._await_turn(rank)

    def _run_rank(self, rank: int, task: Callable[[], None]) -> None:
        try:
            self._await_turn(rank)
            task()
            del self._waiting[rank]
            self._pass_turn()
        except BaseException as error:
            self._fail(error)

    def _pass_turn(self) -> None:
        ready = [rank for rank, (is_ready, _) in self._waiting.items() if is_ready()]
        if self._waiting and not ready:
            waits = (f"rank {rank} waits for {what}" for rank, (_, what) in self._waiting.items())
            raise RunError(f"deadlock: {'; '.join(waits)}")
        with self._changed:
            self._turn = max(ready, default=0)
            self._changed.notify_all()

    def _await_turn(self, rank: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == rank or self._error is not None)
            if self._error is not None:
                raise _Abandoned

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()


class LocalTransport:
    """One rank's `Transport` among `LocalRanks`."""

    def __init__(self, ranks: LocalRanks, rank: int) -> None:
        self._ranks = ranks
        self.rank = rank

    def expect(self, ring: Ring, count: int) -> None:
        """A message is there as soon as it is sent."""

    def send(self, ring: Ring, message: np.ndarray) -> Wait:
        self._ranks.messages[ring.id].append(message)
        return lambda: None

    def receive(self, ring: Ring) -> np.ndarray:
        queue = self._ranks.messages[ring.id]
        self._ranks.block(self.rank, lambda: queue, f"a message on ring {ring.name}")
        return queue.popleft()

    def all_reduce(self, ring: Ring, array: np.ndarray, reduce: Reduce) -> Wait:
        return self._meet(
            ring, array.copy(), array, functools.partial(functools.reduce, _REDUCERS[reduce])
        )

    def all_gather(self, ring: Ring, part: np.ndarray, whole: np.ndarray) -> Wait:
        return self._meet(ring, part, whole, lambda parts: np.reshape(parts, whole.shape))

    def all_to_all(self, ring: Ring, parts: np.ndarray, result: np.ndarray) -> Wait:
        members = ring.members(self.rank)

        def own_shares(given: list[np.ndarray]) -> np.ndarray:
            index = members.index(self.rank)
            return np.concatenate([np.split(each, len(members))[index] for each in given])

        return self._meet(ring, parts, result, own_shares)

    def _meet(
        self,
        ring: Ring,
        own: np.ndarray,
        result: np.ndarray,
        combine: Callable[[list[np.ndarray]], np.ndarray],
    ) -> Wait:
        arrivals = [self._ranks.arrivals[ring.id, member] for member in ring.members(self.rank)]
        index = len(self._ranks.arrivals[ring.id, self.rank])
        self._ranks.arrivals[ring.id, self.rank].append(own)

        def finish() -> None:
            awaited = f"a collective on ring {ring.name}"
            self._ranks.block(self.rank, lambda: min(map(len, arrivals)) > index, awaited)
            np.copyto(result, combine([parts[index] for parts in arrivals]))

        return finish
