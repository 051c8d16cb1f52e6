"""How many bytes of messages can be under way, however fast or slow each rank is.

All that a rank knows of a peer's progress comes from the peer's messages: to have sent one, the
peer must have taken every message that it receives earlier in its plan.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from paddle_pp_passes.analysis.memory.program import ProgramRun
from paddle_pp_passes.ir.distributed import collectives


@dataclass
class _Ring:
    sender: int | None = None
    receiver: int | None = None
    sent_at: list[int] = field(default_factory=list)
    """For each message, its job's position in the sender's plan."""
    received_at: list[int] = field(default_factory=list)
    nbytes: list[int] = field(default_factory=list)


class MessageMemory:
    def __init__(self, runs: Mapping[int, Sequence[ProgramRun]]) -> None:
        """`runs` has one for each job of each pipeline rank."""
        self._lengths = {rank: len(jobs) for rank, jobs in runs.items()}
        rings: dict[int, _Ring] = defaultdict(_Ring)
        for rank, jobs in runs.items():
            for position, run in enumerate(jobs):
                for name, ring_id, nbytes in run.calls:
                    if name == collectives.SEND:
                        rings[ring_id].sender = rank
                        rings[ring_id].sent_at.append(position)
                        rings[ring_id].nbytes.append(nbytes)
                    elif name == collectives.RECEIVE:
                        rings[ring_id].receiver = rank
                        rings[ring_id].received_at.append(position)
        self._rings = list(rings.values())

    def in_flight(self, rank: int) -> list[int]:
        """At the start of each job, the bytes that `rank` has sent and that may not have left."""
        changes = [0] * (self._lengths[rank] + 1)
        for ring in (ring for ring in self._rings if ring.sender == rank):
            for sent, known, nbytes in zip(ring.sent_at, self._receipts(ring), ring.nbytes):  # noqa: B905
                changes[sent + 1] += nbytes
                changes[max(sent + 1, known)] -= nbytes
        return list(accumulate(changes))

    def most_waiting(self, rank: int) -> int:
        """The most bytes that can have arrived at `rank` without its jobs having taken them."""
        changes = [0] * (self._lengths[rank] + 1)
        for ring in (ring for ring in self._rings if ring.receiver == rank):
            for first, taken, nbytes in zip(self._earliest(ring), ring.received_at, ring.nbytes):  # noqa: B905
                changes[first] += nbytes
                changes[taken + 1] -= nbytes
        return max(accumulate(changes))

    def _reply_ring(self, ring: _Ring) -> _Ring:
        ends = ring.receiver, ring.sender
        return next((r for r in self._rings if (r.sender, r.receiver) == ends), _Ring())

    def _receipts(self, ring: _Ring) -> Iterator[int]:
        """For each message, the first of its sender's jobs before which it has surely arrived."""
        end = self._lengths[int(ring.sender or 0)]
        if ring.receiver is None:  # The peer's plan is unknown: take it to keep up.
            yield from (position + 1 for position in ring.sent_at[1:])
            yield end
            return
        replies = self._reply_ring(ring)
        for taken in ring.received_at:
            reply = bisect_right(replies.sent_at, taken)
            yield replies.received_at[reply] + 1 if reply < len(replies.sent_at) else end

    def _earliest(self, ring: _Ring) -> Iterator[int]:
        """For each message, the first of its receiver's jobs during which it can arrive."""
        requests = self._reply_ring(ring)
        for sent in ring.sent_at:
            needed = bisect_right(requests.received_at, sent)
            yield requests.sent_at[needed - 1] if needed else 0
