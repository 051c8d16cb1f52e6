"""The `Transport` between processes.

Every call into gloo blocks, sends too, and cannot be interrupted. So each ring has a thread of its
own, and a rank only ever waits on a future, with a time-out.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.ir.distributed.collectives import Reduce
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.transport.base import Wait, to_tensor
from paddle_pp_passes.runtime.transport.gloo_groups import join_patient_group
from paddle_pp_passes.runtime.transport.messages import Messages, as_bytes
from paddle_pp_passes.runtime.transport.roll_call import Waiting, roll_call
from paddle_pp_passes.runtime.transport.star import connect_star
from paddle_pp_passes.runtime.worker import Worker

_REDUCE_OPS = {
    Reduce.SUM: core.ReduceOp.SUM,
    Reduce.AVG: core.ReduceOp.SUM,
    Reduce.MAX: core.ReduceOp.MAX,
    Reduce.MIN: core.ReduceOp.MIN,
    Reduce.PROD: core.ReduceOp.PRODUCT,
}
# Paddle's own groups count up from 0.
_FIRST_GROUP_ID = 1 << 20


class _Channel:
    """A gloo group, and the thread that makes all calls to it."""

    def __init__(self, members: Sequence[int], rank: int, group_id: int, timeout: float) -> None:
        self._worker = Worker(f"gloo{group_id}")
        join = functools.partial(
            join_patient_group, members.index(rank), len(members), group_id, timeout
        )
        self.joined: Future[Any] = self._worker.submit(join)
        self._messages = self.submit(Messages)

    def send(self, message: np.ndarray) -> Future[None]:
        return self._worker.submit(lambda: self._messages.result().send(message))

    def receive(self) -> Future[np.ndarray]:
        return self._worker.submit(lambda: self._messages.result().receive())

    def submit(self, task: Callable[[Any], Any]) -> Future[Any]:
        return self._worker.submit(lambda: task(self.joined.result()))


# Paddle cannot destroy a group, so later pipelines use them again. Every rank records every ring,
# its own or not, which makes the ids agree.
_channels: dict[tuple[str, tuple[int, ...]], _Channel | None] = {}


class GlooTransport:
    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self._timeout = timeout
        self._arriving: dict[int, deque[Future[np.ndarray]]] = defaultdict(deque)

    def connect(self, rings: Sequence[Ring]) -> None:
        """All ranks must call this with the same rings."""
        for ring in rings:
            for members in ring.groups:
                if (ring.name, members) not in _channels:
                    _channels[ring.name, members] = None
                    if self.rank in members:
                        group_id = _FIRST_GROUP_ID + len(_channels)
                        channel = _Channel(members, self.rank, group_id, self._timeout)
                        _channels[ring.name, members] = channel
                        # One at a time: the store has one connection, and no lock.
                        self._result(ring, channel.joined)

    def star(self, ring: Ring) -> dict[int, Connection]:
        """New connections between the ring's first member and each other one."""
        links: dict[int, Connection] = self._result(ring, self._channel(ring).submit(connect_star))
        return links

    def expect(self, ring: Ring, count: int) -> None:
        self._arriving[ring.id].extend(self._channel(ring).receive() for _ in range(count))

    def send(self, ring: Ring, message: np.ndarray) -> Wait:
        return functools.partial(self._result, ring, self._channel(ring).send(message))

    def receive(self, ring: Ring) -> np.ndarray:
        if not self._arriving[ring.id]:
            self.expect(ring, 1)
        message: np.ndarray = self._result(ring, self._arriving[ring.id].popleft())
        return message

    def all_reduce(self, ring: Ring, array: np.ndarray, reduce: Reduce) -> Wait:
        def task(group: Any) -> None:
            if array.size:
                group.all_reduce(
                    to_tensor(array.reshape(-1), share=True), _REDUCE_OPS[reduce], True
                )
            if reduce is Reduce.AVG:
                np.divide(array, group.size(), out=array)

        return self._start(ring, task)

    def all_gather(self, ring: Ring, part: np.ndarray, whole: np.ndarray) -> Wait:
        def task(group: Any) -> None:
            if part.size:
                group.all_gather_into_tensor(as_bytes(whole), as_bytes(part), True)

        return self._start(ring, task)

    def all_to_all(self, ring: Ring, parts: np.ndarray, result: np.ndarray) -> Wait:
        def task(group: Any) -> None:
            # Paddle's gloo has no all-to-all.
            for source, part in enumerate(np.split(result, group.size()) if parts.size else ()):
                group.scatter_tensor(as_bytes(part), as_bytes(parts), source, True)

        return self._start(ring, task)

    def broadcast(self, ring: Ring, array: np.ndarray, source: int) -> Wait:
        index = ring.members(self.rank).index(source)
        return self._start(
            ring, lambda group: array.size and group.broadcast(as_bytes(array), index, True)
        )

    def _channel(self, ring: Ring) -> _Channel:
        channel = _channels.get((ring.name, ring.members(self.rank)))
        if channel is None:
            raise RunError(f"rank {self.rank} is not connected to ring {ring.name}")
        return channel

    def _start(self, ring: Ring, task: Callable[[Any], Any]) -> Wait:
        return functools.partial(self._result, ring, self._channel(ring).submit(task))

    def _result(self, ring: Ring, future: Future[Any]) -> Any:
        def waiting() -> Waiting:
            place = f"in job {roll_call.job}" if roll_call.job else "outside a job"
            return Waiting.on([ring], self.rank, place)

        roll_call.wait(future, self._timeout, waiting)
        if error := future.exception():
            raise roll_call.error("lost its connection while it waited", waiting(), f" ({error})")
        return future.result()
