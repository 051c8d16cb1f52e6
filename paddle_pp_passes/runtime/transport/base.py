"""How a rank reaches its peers through host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np
import paddle

from paddle_pp_passes.ir.distributed.collectives import Reduce
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.paddle_internals.private import core

Wait = Callable[[], object]
"""Blocks until the work that returned it is done."""


class Transport(Protocol):
    """One rank's end of every ring. As under NCCL, a ring is untagged and keeps its order."""

    rank: int

    def expect(self, ring: Ring, count: int) -> None:
        """Announce this step's messages, so that they can arrive before they are needed."""

    def send(self, ring: Ring, message: np.ndarray) -> Wait:
        """Start to send `message`, which is taken over."""

    def receive(self, ring: Ring) -> np.ndarray: ...

    def all_reduce(self, ring: Ring, array: np.ndarray, reduce: Reduce) -> Wait:
        """Start to reduce `array` in place."""

    def all_gather(self, ring: Ring, part: np.ndarray, whole: np.ndarray) -> Wait:
        """Start to fill `whole` with every member's `part`."""

    def all_to_all(self, ring: Ring, parts: np.ndarray, result: np.ndarray) -> Wait:
        """Start to fill `result` with this member's share of every member's `parts`."""


def to_tensor(array: np.ndarray, *, share: bool = False) -> paddle.Tensor:
    """A CPU tensor with a copy of `array`, or over its memory. Works in any thread and mode."""
    return core.eager.Tensor(value=array, place=core.CPUPlace(), zero_copy=share)
