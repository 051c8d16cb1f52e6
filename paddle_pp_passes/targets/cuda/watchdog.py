"""Bounding a wait inside NCCL, which has no time-out and cannot be interrupted."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable

from paddle_pp_passes.runtime.launch.rank_process import leave
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.runtime.transport.roll_call import Waiting, roll_call
from paddle_pp_passes.runtime.worker import Worker
from paddle_pp_passes.targets.cuda.deadline import Deadline

# Longer than a roll call takes.
_MARGIN_SECONDS = 10.0


def run_watched(
    task: Callable[[], None], peers: Peers, waiting: Callable[[], Waiting], at_first: Waiting
) -> None:
    """Run `task` in the device's thread, where it should not block while it holds the GIL.

    Raises a `PeerError` once `waiting()` has stayed the same for the time-out.
    """
    seconds = peers.timeout + _MARGIN_SECONDS
    stuck = f"rank {peers.rank} has been stuck in a call to CUDA for {seconds:g} s"

    def noted(now: Waiting) -> Waiting:
        _deadline().set(seconds, f"{stuck}; it last waited {now.where.place} for {now.target}")
        return now

    noted(at_first)
    future = _device_thread().submit(task)
    try:
        roll_call.wait(future, peers.timeout, lambda: noted(waiting()))
        future.result()
    except BaseException:
        if peers.size > 1 or not future.done():  # A stream may stay blocked for good.
            atexit.register(leave, 1)  # Paddle's own clean-up would wait for it.
        raise
    finally:
        _deadline().cancel()


_deadline = functools.cache(Deadline)


@functools.cache
def _device_thread() -> Worker:
    return Worker("device")
