"""What a rank takes of its device beyond its tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from paddle_pp_passes.analysis.memory.pools import pool_bytes
from paddle_pp_passes.analysis.memory.program import ProgramRun
from paddle_pp_passes.analysis.memory.report import RankMemory
from paddle_pp_passes.hardware import Hardware
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.targets.base import Communicator

POOLS = "streams' pools"


def added_bytes(
    unit: Unit, hardware: Hardware, memory: RankMemory, runs: Sequence[ProgramRun]
) -> dict[str, int]:
    """By what takes them. `runs` are those that gave `memory`."""
    beside_jobs, made = [], 0
    for job, run in zip(memory.jobs, runs, strict=True):
        beside_jobs.append(job.entry_bytes - made)
        made += run.left_bytes
    jobs = unit.plans[memory.pipeline_rank].jobs
    pools = pool_bytes(jobs, runs, beside_jobs, unit.target.launch_queue)
    rank = unit.mesh.pipeline.moved(0, memory.pipeline_rank)
    idle = sum(pools.values()) - memory.peak_bytes
    calls = (call for run in set(runs) for call in run.calls)
    paired = {ring for name, ring, _ in calls if collectives.collective(name).connects_pairs}
    return {POOLS: idle, **library_bytes(hardware, unit.rings.all(), rank, paired)}


def library_bytes(
    hardware: Hardware, rings: Iterable[Ring], rank: int, paired: Collection[int] = ()
) -> dict[str, int]:
    """What the device's driver and libraries take for a rank that is in some of these rings.

    In the `paired` rings, as in a link, it has a connection to each other member.
    """
    node, communicators = hardware.devices_per_node, []
    for ring in rings:
        if members := ring.members(rank):
            in_node = sum(node is None or other // node == rank // node for other in members)
            sends = ring.name.startswith("link") or ring.id in paired
            communicators.append(Communicator(len(members), in_node, sends, ring.id in paired))
    return hardware.target.library_bytes(communicators, hardware.compute_capability)
