"""CPU time of the list scheduler on a backward job's graph, at growing sizes.

python benchmarks/op_order_speed.py
"""

from __future__ import annotations

import random
from functools import partial
from typing import get_args

from schedule_speed import cpu_seconds

from paddle_pp_passes.schedule.ops import NodeKind, OpGraph, OpNode, Policy, order_ops

SIZES = (5_000, 20_000, 80_000)
BUCKET_BYTES = 1000


def backward_job(size: int) -> list[OpNode]:
    """Layers that gather a bucket, compute with side branches and skips, and reduce a gradient."""
    rng, nodes = random.Random(0), [OpNode(NodeKind.INPUT, nbytes=100)]
    results = [0]
    while len(nodes) < size:
        gather = len(nodes)
        nodes.append(OpNode(NodeKind.GATHER, 3.0, rng.randint(BUCKET_BYTES // 2, BUCKET_BYTES)))
        for _ in range(rng.randint(4, 12)):
            reads = (*rng.choices(results[-6:], k=2), *([gather] if rng.random() < 0.4 else []))
            results.append(len(nodes))
            nodes.append(OpNode(NodeKind.COMPUTE, rng.random(), rng.randint(10, 200), reads))
        nodes.append(OpNode(NodeKind.REDUCE, 3.0, 100, (rng.choice(results[-4:]),)))
        nodes.append(OpNode(NodeKind.OUTPUT, reads=(len(nodes) - 1,)))
    return nodes[:size]


def schedule(nodes: list[OpNode], policy: Policy) -> None:
    order_ops(OpGraph(nodes), policy, budget=3 * BUCKET_BYTES)


def main() -> None:
    print(f"{'ops':<14}" + "".join(f"{size:>9,}" for size in SIZES))
    for policy in get_args(Policy):
        times = (cpu_seconds(partial(schedule, backward_job(n), policy), repeats=2) for n in SIZES)
        print(f"{policy:<14}" + "".join(f"{seconds:>8.2f}s" for seconds in times), flush=True)


if __name__ == "__main__":
    main()
