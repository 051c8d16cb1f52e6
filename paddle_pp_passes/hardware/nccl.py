"""How long NCCL's collectives take, and how many of a GPU's multiprocessors they hold.

NCCL runs the algorithm and the protocol that its own model finds fastest. The figures here are that
model's (src/graph/tuning.cc in NVIDIA/nccl).
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence

from paddle_pp_passes.hardware.description import Hardware

_START_SECONDS = 6.6e-6
# A hop's latency and the rate, as shares of the plain protocol's: that, LL128, and LL.
_PROTOCOLS = ((1.0, 1.0), (0.55, 0.92), (0.2, 0.38))
_TREE_RATE = 0.92
# What NCCL logs over NVSwitch. Between nodes it makes up to 4 for each adapter (graph/connect.cc).
_CHANNELS_IN_NODE, _CHANNELS_PER_ADAPTER, _MOST_CHANNELS_BETWEEN_NODES = 24, 4, 16


def ring_channels(members: int, in_node: int) -> int:
    """Each holds a multiprocessor while a collective runs."""
    if members == in_node:
        return _CHANNELS_IN_NODE
    return min(_CHANNELS_PER_ADAPTER * in_node, _MOST_CHANNELS_BETWEEN_NODES)


def members_in_node(hardware: Hardware, group: Sequence[int]) -> int:
    """Of these rising ranks, those that share the first one's node."""
    node = hardware.devices_per_node
    if node is None or hardware.network is None:
        return len(group)
    return sum(rank // node == group[0] // node for rank in group[:node])


def fewest_in_node(hardware: Hardware, group: Sequence[int], ranks: int) -> int:
    """The same for the slowest of all such groups in a job of `ranks`, which the others await.

    Neighbouring groups fill blocks of ranks. Where those do not line up with the nodes, some
    group has only a few members in one of its nodes.
    """
    node, inner = hardware.devices_per_node, 1
    if not (node and hardware.network) or max(ranks, group[-1] + 1) <= node:
        return len(group)
    while 2 * inner <= len(group):  # For each of the mesh's axes that it spans, the fastest first.
        stride, count = _even_steps(group, inner)
        if node % (stride * count):
            return inner * max(1, math.gcd(stride * count, node) // stride)
        inner *= count
    return members_in_node(hardware, group)


def _even_steps(group: Sequence[int], every: int) -> tuple[int, int]:
    """The distance between the first two of every so many members, and how many keep to it."""
    stride, steps = group[every] - group[0], range(len(group) // every)
    return stride, bisect_left(steps, True, key=lambda n: group[n * every] - group[0] != n * stride)


def pairwise_seconds(hardware: Hardware, nbytes: float, members: int, in_node: int) -> float:
    """Each member sends an equal part of `nbytes` to each, on both links at once."""
    peers = (hardware.link, in_node - 1), (hardware.network or hardware.link, members - in_node)
    return max(
        link.seconds(nbytes * count / members) / link.collective_efficiency
        for link, count in peers
        if count
    )


def ring_seconds(
    hardware: Hardware, rounds: float, nbytes: float, members: int, in_node: int
) -> float:
    """`rounds` is 1 for an all-gather or a reduce-scatter of `nbytes` in all, 2 for an all-reduce.

    Between nodes, one ring leaves through each member's adapter, and most hops stay in a node.
    """
    near, far = hardware.link, hardware.network or hardware.link
    nodes = math.ceil(members / in_node)
    rate = min(
        near.bytes_per_second * near.collective_efficiency if in_node > 1 else math.inf,
        far.bytes_per_second * far.collective_efficiency * in_node if nodes > 1 else math.inf,
    )
    hops = (members - nodes) * near.latency + (nodes - 1) * far.latency
    ways = [(rounds * hops, rounds * nbytes * (members - 1) / members / rate)]
    if rounds == 2 and nodes > 1:  # Up and down a tree of the nodes.
        hops = (in_node - 1) * near.latency + math.log2(nodes) * far.latency
        ways.append((2 * hops, 2 * nbytes / rate / _TREE_RATE))
    protocols = _PROTOCOLS if nodes == 1 else _PROTOCOLS[:2]
    times = [wait * share + moving / speed for wait, moving in ways for share, speed in protocols]
    if rounds == 2 and nodes == 1 and near.switch_efficiency:
        # Each member sends all that it has to the switch, which sums it, and then its part again.
        rate = near.bytes_per_second * near.switch_efficiency
        times.append((members - 1) * near.latency + nbytes * (1 + 1 / members) / rate)
    return _START_SECONDS + min(times)
