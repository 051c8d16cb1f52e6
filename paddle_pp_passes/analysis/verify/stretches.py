"""A rank's programs as stretches of ops on one stream, and which of those share a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, permutations, product
from typing import NamedTuple

from paddle_pp_passes.analysis.verify.accesses import Buffer, Mode, Persistence, TrackedOp
from paddle_pp_passes.errors import VerificationError
from paddle_pp_passes.ir.distributed import streams

COMPUTE = 0


class Rendezvous(NamedTuple):
    """What a communication op must agree on with its peers; the fixed part of a `Call`."""

    ring: str
    members: Sequence[int]
    op: str
    payload: str


@dataclass(eq=False)
class Stretch:
    """Neighbouring ops of one stream, with no event between them."""

    number: int
    """Its place in its program, from 1."""
    stream: int
    first: TrackedOp
    waits: tuple[str, ...]
    record: str | None
    rendezvous: Rendezvous | None
    syncs: bool
    drains: bool
    downloads: bool
    """The host waits for it, and launches nothing meanwhile."""
    accesses: dict[Buffer, tuple[Mode, TrackedOp]] = field(default_factory=dict)
    conflicts: dict[tuple[Stretch, Persistence], Buffer] = field(default_factory=dict)
    """Other streams' stretches that must not run beside it, by the lifetime of what they share."""

    @property
    def program(self) -> str:
        return self.first.program

    @property
    def blocks(self) -> bool:
        return bool(self.rendezvous or self.syncs or self.drains or self.downloads)

    def precedes(self, other: Stretch) -> bool:
        """Within one run of a program."""
        return self.program == other.program and self.number < other.number


class Stretches:
    def __init__(
        self,
        rank: int,
        tracked_ops: Mapping[str, Sequence[TrackedOp]],
        rendezvous_of: Callable[[TrackedOp], Rendezvous | None],
    ) -> None:
        self._rank, self._rendezvous_of = rank, rendezvous_of
        self._events: set[tuple[str, str]] = set()
        self.streams: dict[str | None, int] = {None: COMPUTE}
        self.by_program = {name: self._joined(own) for name, own in tracked_ops.items()}
        _find_conflicts(chain(*self.by_program.values()))

    def _joined(self, tracked_ops: Sequence[TrackedOp]) -> list[Stretch]:
        stretches: list[Stretch] = []
        is_open = False
        for tracked in tracked_ops:
            if not (is_open and tracked.only_computes and stretches[-1].stream == COMPUTE):
                new = self._stretch_from(tracked, len(stretches) + 1)
                if is_open and new.stream == stretches[-1].stream and not (new.waits or new.blocks):
                    stretches[-1].record = new.record
                else:
                    stretches.append(new)
            stretch = stretches[-1]
            for buffer, mode in tracked.accesses.items():
                if buffer not in stretch.accesses or mode > stretch.accesses[buffer][0]:
                    stretch.accesses[buffer] = mode, tracked
            is_open = not (stretch.blocks or stretch.record)
        return stretches

    def _stretch_from(self, tracked: TrackedOp, number: int) -> Stretch:
        op, event = tracked.op, streams.recorded_event(tracked.op)
        if event:
            if (tracked.program, event) in self._events:
                raise VerificationError(f"on rank {self._rank}, two ops record the event {event}")
            self._events.add((tracked.program, event))
        return Stretch(
            number=number,
            stream=self.streams.setdefault(tracked.stream, len(self.streams)),
            first=tracked,
            waits=streams.awaited_events(op),
            record=event,
            rendezvous=self._rendezvous_of(tracked),
            syncs=op.name() in streams.SYNCS,
            drains=tracked.drains,
            downloads=op.name() == streams.DOWNLOAD,
        )


def _find_conflicts(stretches: Iterable[Stretch]) -> None:
    users: dict[Buffer, dict[int, list[Stretch]]] = defaultdict(lambda: defaultdict(list))
    for stretch in stretches:
        for buffer in stretch.accesses:
            users[buffer][stretch.stream].append(stretch)
    for buffer, by_stream in users.items():
        for own, others in permutations(by_stream.values(), 2):
            for stretch, conflict in product(own, others):
                # Each run of a program has its own temporaries.
                may_precede = buffer.lifetime is not Persistence.JOB or conflict.precedes(stretch)
                mode, other_mode = stretch.accesses[buffer][0], conflict.accesses[buffer][0]
                if may_precede and mode.conflicts_with(other_mode):
                    stretch.conflicts[conflict, buffer.lifetime] = buffer
