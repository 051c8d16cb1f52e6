"""Waiting for as long as it takes, in a gloo whose own time-out of 30 s cannot be lifted."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.transport.base import to_tensor
from paddle_pp_passes.runtime.transport.star import connect_star


def patient(group: Any, *, times_out: bool) -> Any:
    """`group`, or a stand-in for it if it `times_out` on any member. All members call it."""
    votes = np.array([times_out], np.int32)
    group.all_reduce(to_tensor(votes, share=True), core.ReduceOp.MAX, True)
    return _PatientGroup(group) if votes[0] else group


class _PatientGroup:
    """The members first meet over plain sockets, so that none waits inside gloo."""

    def __init__(self, group: Any) -> None:
        self._group, self._links = group, list(connect_star(group).values())
        self.rank, self.size = group.rank, group.size

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, getattr(self._group, name))

    def _call(self, method: Any, *arguments: Any) -> Any:
        if self.rank() == 0:
            self._listen()
            self._signal()
        else:
            self._signal()
            self._listen()
        return method(*arguments)

    def _signal(self) -> None:
        for link in self._links:
            link.send_bytes(b"")

    def _listen(self) -> None:
        try:
            for link in self._links:
                link.recv_bytes()
        except EOFError:
            raise ConnectionError("the peer has closed it") from None
