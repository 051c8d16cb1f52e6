"""The list scheduler and its three policies, which are those of DeepSpeed's DeepCompile."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Literal

from paddle_pp_passes.errors import ScheduleMemoryError
from paddle_pp_passes.schedule.ops.blockers import Blockers
from paddle_pp_passes.schedule.ops.graph import NodeKind, OpGraph

Policy = Literal["prefetch", "fast_free", "least_memory"]


def order_ops(graph: OpGraph, policy: Policy = "prefetch", budget: float = math.inf) -> list[int]:
    """An order of all nodes in which gathers never hold more than `budget` bytes.

    Where the policy's order does not fit, fast free's is tried, and then the graph's own.
    """
    given = _gather_on_demand(graph, graph.work)
    given_peak, given_gathered = graph.peaks(given)
    # A policy may spend what the budget has to spare, but no more, on other tensors: running
    # ahead would otherwise undo recomputation.
    ceiling = given_peak + budget - given_gathered if given_gathered <= budget else math.inf
    least = given_gathered
    for choose in dict.fromkeys((_POLICIES[policy], _fast_free)):
        order = _gather_on_demand(graph, choose(graph))
        peak, gathered = graph.peaks(order)
        if gathered <= budget and peak <= ceiling:
            break
        least = min(least, gathered)
    else:
        if given_gathered > budget:
            message = f"the gathers need {least} bytes at once, and the budget is {budget}"
            raise ScheduleMemoryError(message, [least])
        order = given
    return _gather_early(graph, order, budget) if policy == "prefetch" else order


def _gather_on_demand(graph: OpGraph, work: Iterable[int]) -> list[int]:
    """Complete an order of `graph.work`, with each gather just before its first user."""
    order = dict.fromkeys(graph.of_kind(NodeKind.INPUT))
    for index in work:
        order.update(dict.fromkeys((*graph.needs[index], index)))
    return list(order | dict.fromkeys(graph.of_kind(NodeKind.GATHER)))


def _gather_early(graph: OpGraph, order: Sequence[int], budget: float) -> list[int]:
    """Start each gather once there is room. None overtakes another, so each fits when it is due."""
    waiting = deque(index for index in order if graph.is_gather[index])
    early: list[int] = []
    held = 0
    for index, freed in graph.frees(each for each in order if not graph.is_gather[each]):
        is_work = graph.nodes[index].kind is not NodeKind.INPUT
        while is_work and waiting and held + graph.nodes[waiting[0]].nbytes <= budget:
            early.append(waiting.popleft())
            held += graph.nodes[early[-1]].nbytes * bool(graph.readers[early[-1]])
        early.append(index)
        held -= sum(graph.nodes[dead].nbytes for dead in freed if graph.is_gather[dead])
    return early + list(waiting)


def _most_compute(graph: OpGraph) -> Iterator[int]:
    """Take first the gather that unblocks the most compute."""
    urgent = set(graph.of_kind(NodeKind.REDUCE, NodeKind.OUTPUT))
    return _gather_by_gather(graph, lambda blockers, n: -blockers.unblocked_seconds[n], urgent)


def _fast_free(graph: OpGraph) -> Iterator[int]:
    """Take first the gather that is released soonest, and never leave a result waiting."""
    urgent = {*graph.of_kind(NodeKind.REDUCE), *(n for n in graph.work if not graph.readers[n])}
    return _gather_by_gather(graph, lambda _, n: max(graph.readers[n], default=0), urgent)


_Rank = Callable[[Blockers, int], float]


def _gather_by_gather(graph: OpGraph, rank: _Rank, urgent: set[int]) -> Iterator[int]:
    """After each gather, run what can run, in the given order, as far as its last reader.

    An `urgent` op runs as soon as it is ready.
    """
    blockers, unmet = Blockers(graph), _unmet_needs(graph)
    clear = [index for index in graph.work if blockers.is_clear(index)]
    done = set()

    def run_until(last: int) -> Iterator[int]:
        while clear and clear[0] <= last:
            due = [heappop(clear)]
            for index in (each for each in due if each not in done):
                done.add(index)
                yield index
                for user in graph.users[index]:
                    unmet[user] -= 1
                    if not unmet[user] and user in urgent and blockers.is_clear(user):
                        due.append(user)

    for cleared in _take_gathers(graph, blockers, rank):
        for index in cleared:
            heappush(clear, index)
        readers = (n for n in cleared if any(graph.is_gather[need] for need in graph.needs[n]))
        yield from run_until(max(readers, default=-1))
    yield from run_until(len(graph.nodes))


def _take_gathers(graph: OpGraph, blockers: Blockers, rank: _Rank) -> Iterator[list[int]]:
    """The ops that each gather clears. One that would wait for another keeps its turn."""
    gathers = graph.of_kind(NodeKind.GATHER)
    in_turn = deque(sorted(gathers, key=lambda gather: graph.users[gather][:1]))
    best = [(rank(blockers, n), n) for n in gathers if blockers.is_self_sufficient(n)]
    heapify(best)
    while in_turn:
        gather = heappop(best)[1] if best else in_turn.popleft()
        if not blockers.is_clear(gather):
            cleared, improved = blockers.take(gather)
            for other in filter(blockers.is_self_sufficient, improved):
                heappush(best, (rank(blockers, other), other))
            yield cleared


def _least_memory(graph: OpGraph) -> Iterator[int]:
    """Take the ready op that adds the fewest bytes: its result and gathers, less what it frees."""
    unmet, unread = _unmet_needs(graph), list(map(len, graph.readers))
    added = [node.nbytes for node in graph.nodes]
    ungathered, done = set(graph.of_kind(NodeKind.GATHER)), set()
    ready: list[tuple[int, int]] = []

    def adjust(indices: Iterable[int], change: int) -> None:
        for index in indices:
            added[index] += change
            if not unmet[index] and index not in done:
                heappush(ready, (added[index], index))

    def credit_last_reader(read: int) -> None:
        if unread[read] == 1 and read not in graph.kept:
            adjust(graph.readers[read], -graph.nodes[read].nbytes)

    for index, node in enumerate(graph.nodes):
        adjust(graph.users[index] if index in ungathered else (), node.nbytes)
        credit_last_reader(index)
    ready[:] = sorted((added[index], index) for index in graph.work if not unmet[index])
    while ready:
        if (index := heappop(ready)[1]) in done:  # Costs only fall, so this entry is an old one.
            continue
        done.add(index)
        yield index
        for gather in ungathered.intersection(graph.needs[index]):
            ungathered.remove(gather)
            adjust(graph.users[gather], -graph.nodes[gather].nbytes)
        for read in graph.nodes[index].reads:
            unread[read] -= 1
            credit_last_reader(read)
        for user in graph.users[index]:
            unmet[user] -= 1
        adjust(graph.users[index], 0)


def _unmet_needs(graph: OpGraph) -> list[int]:
    """For each node, how many of `graph.work` it needs."""
    work = set(graph.work)
    return [len(work.intersection(needs)) for needs in graph.needs]


_POLICIES = {"prefetch": _most_compute, "fast_free": _fast_free, "least_memory": _least_memory}
