"""A job's ops as plain data, and the time and memory that an order of them takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from paddle_pp_passes.errors import ScheduleError


class NodeKind(IntEnum):
    INPUT = 0  # A tensor that exists before the job.
    COMPUTE = 1
    GATHER = 2  # Depends on nothing, and runs in the background.
    REDUCE = 3  # Runs in the background too, on another link.
    OUTPUT = 4  # What it reads outlives the job.


class OpNode(NamedTuple):
    """One op. Its result is allocated when it starts, and freed after its last reader."""

    kind: NodeKind
    seconds: float = 0.0
    nbytes: int = 0
    reads: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    """The nodes that it must follow although it does not keep their results alive."""


class SimulatedRun(NamedTuple):
    """A simulated run."""

    seconds: float
    gather_seconds: float
    exposed_seconds: float
    """How long compute waited for gathers."""
    peak_bytes: int
    gathered_bytes: int
    """The most that gathers held at once."""


class OpGraph:
    """A dependency graph. Nodes are known by their positions, and follow those that they need."""

    def __init__(self, nodes: Iterable[OpNode]) -> None:
        self.nodes = [node._replace(reads=tuple(dict.fromkeys(node.reads))) for node in nodes]
        self.needs = [tuple(dict.fromkeys(node.reads + node.after)) for node in self.nodes]
        self.users: list[list[int]] = [[] for _ in self.nodes]
        self.readers: list[list[int]] = [[] for _ in self.nodes]
        for index, (node, needs) in enumerate(zip(self.nodes, self.needs, strict=True)):
            if needs and node.kind in (NodeKind.INPUT, NodeKind.GATHER):
                raise ScheduleError(f"node {index} is an input or a gather, so can need nothing")
            for needed in needs:
                if not 0 <= needed < index:
                    raise ScheduleError(f"node {index} needs node {needed}, which is not before it")
                self.users[needed].append(index)
            for read in node.reads:
                self.readers[read].append(index)
        self.is_gather = [node.kind is NodeKind.GATHER for node in self.nodes]
        self.kept = {read for n in self.nodes if n.kind is NodeKind.OUTPUT for read in n.reads}
        self.work = self.of_kind(NodeKind.COMPUTE, NodeKind.REDUCE, NodeKind.OUTPUT)

    def of_kind(self, *kinds: NodeKind) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.kind in kinds]

    def frees(self, order: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
        """Each node of `order`, with the results that are freed after it."""
        unread = list(map(len, self.readers))
        for index in order:
            reads = self.nodes[index].reads
            for read in reads:
                unread[read] -= 1
            yield index, [n for n in (*reads, index) if not unread[n] and n not in self.kept]

    def peaks(self, order: Iterable[int]) -> tuple[int, int]:
        """The most bytes that are live at once: of all results, and of the gathers' alone."""
        live = gathered = peak = gathered_peak = 0
        for index, freed in self.frees(order):
            live += self.nodes[index].nbytes
            gathered += self.nodes[index].nbytes * self.is_gather[index]
            peak, gathered_peak = max(peak, live), max(gathered_peak, gathered)
            for dead in freed:
                live -= self.nodes[dead].nbytes
                gathered -= self.nodes[dead].nbytes * self.is_gather[dead]
        return peak, gathered_peak

    def simulate(self, order: Sequence[int]) -> SimulatedRun:
        """Time an order. Compute, gathers and reductions each have a stream."""
        ends = [0.0] * len(self.nodes)
        link_ends = {NodeKind.GATHER: 0.0, NodeKind.REDUCE: 0.0}
        now = exposed = 0.0
        for index in order:
            node, needs = self.nodes[index], self.needs[index]
            if node.kind in link_ends:
                start = max(now, link_ends[node.kind], *(ends[n] for n in needs))
                ends[index] = link_ends[node.kind] = start + node.seconds
                continue
            otherwise = max([now, *(ends[n] for n in needs if not self.is_gather[n])])
            start = max([otherwise, *(ends[n] for n in needs)])
            exposed += start - otherwise
            ends[index] = now = start + node.seconds
        gathering = sum(node.seconds for node in self.nodes if node.kind is NodeKind.GATHER)
        return SimulatedRun(max(ends, default=0.0), gathering, exposed, *self.peaks(order))
