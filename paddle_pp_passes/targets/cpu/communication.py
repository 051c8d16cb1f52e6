"""The Python ops through which a CPU plan communicates."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle

from paddle_pp_passes.ir.distributed.collectives import Reduce
from paddle_pp_passes.ir.distributed.topology import Rings
from paddle_pp_passes.ir.host_memory import view_of
from paddle_pp_passes.runtime.transport.base import Transport, Wait, to_tensor


class _Background(NamedTuple):
    wait: Wait
    result: np.ndarray
    owner: paddle.Tensor
    """Keeps the memory of `result` allocated."""


class CommunicationOps:
    """The methods are the kinds of Python op that `pp_lower_to_cpu` inserts."""

    def __init__(self, transport: Transport, rings: Rings) -> None:
        self._transport = transport
        self._rings = rings
        self._rank = transport.rank
        self._running: list[_Background] = []
        self._sends: list[Wait] = []

    def send(self, ring: int, tensor: paddle.Tensor) -> None:
        self._sends.append(self._transport.send(self._rings.by_id(ring), view_of(tensor).copy()))

    def receive(self, ring: int) -> paddle.Tensor:
        return to_tensor(self._transport.receive(self._rings.by_id(ring)))

    def all_reduce(self, ring: int, background: int, reduce: int, tensor: paddle.Tensor) -> None:
        wait = self._transport.all_reduce(self._rings.by_id(ring), view_of(tensor), Reduce(reduce))
        self._finish(wait, tensor, background)

    def all_gather(self, ring_id: int, background: int, tensor: paddle.Tensor) -> paddle.Tensor:
        ring, part = self._rings.by_id(ring_id), view_of(tensor).copy()
        rows, *rest = part.shape or (1,)
        whole = to_tensor(np.empty((rows * len(ring.members(self._rank)), *rest), part.dtype))
        self._finish(self._transport.all_gather(ring, part, view_of(whole)), whole, background)
        return whole

    def reduce_scatter(self, ring_id: int, background: int, tensor: paddle.Tensor) -> paddle.Tensor:
        # Paddle's gloo has no reduce-scatter.
        ring, whole = self._rings.by_id(ring_id), view_of(tensor).copy()
        members = ring.members(self._rank)
        own = np.split(whole, len(members))[members.index(self._rank)]
        part = to_tensor(own)
        reduced = self._transport.all_reduce(ring, whole, Reduce.SUM)

        def wait() -> None:
            reduced()
            np.copyto(view_of(part), own)

        self._finish(wait, part, background)
        return part

    def all_to_all(self, ring: int, background: int, tensor: paddle.Tensor) -> paddle.Tensor:
        parts = view_of(tensor).copy()
        result = to_tensor(parts)
        wait = self._transport.all_to_all(self._rings.by_id(ring), parts, view_of(result))
        self._finish(wait, result, background)
        return result

    def wait(self, tensor: paddle.Tensor | None = None) -> None:
        """Until the collectives that write to `tensor`, or all of them, are done."""
        view = None if tensor is None else view_of(tensor)
        for work in list(self._running):
            if view is None or np.may_share_memory(view, work.result):
                work.wait()
                self._running = [other for other in self._running if other is not work]

    def drain(self) -> None:
        """Until all of the step's messages have left.

        A process may end right after a step. Its peer would lose a message that is still queued,
        and a thread that returns from gloo while Python shuts down aborts the process.
        """
        self.wait()
        while self._sends:
            self._sends.pop(0)()

    def _finish(self, wait: Wait, result: paddle.Tensor, background: int) -> None:
        # Recorded first, so that the memory outlives a time-out: gloo may still write to it.
        self._running.append(_Background(wait, view_of(result), result))
        if not background:
            wait()
            self._running.pop()
