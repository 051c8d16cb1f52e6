"""What a rank's weights cost it beside their products: memory, reductions, gathers and updates."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.cost.weight_costs import WeightBytes
from paddle_pp_passes.ir.distributed.topology import Mesh, MeshAxis
from paddle_pp_passes.planner.layout import Layout
from paddle_pp_passes.planner.outline import Outline
from paddle_pp_passes.planner.profile import Figures, Weights
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.schedule.timing import RankTimes

# The first stage's reductions and gathers run in about so many parts, of which one is not hidden.
_PARTS = 16
# From ZeRO level 2 on, a gradient is written, packed and added for each micro-batch.
_GRADIENT_PASSES = 2
# At level 3: a weight that is in use, and two that are on their way.
_GATHERED_AT_ONCE = 3


class _Kind(NamedTuple):
    """Weights that have the same replicas."""

    nbytes: WeightBytes
    shards: int
    gather: float
    scatter: float
    reduce: float
    """The seconds of each, for all of them."""


class Members(Sequence[int]):
    """Of the first group along an axis. The cost model looks at only a few of many thousands."""

    def __init__(self, axis: MeshAxis) -> None:
        self._indices = range(axis.size)
        self._rank = functools.cache(functools.partial(axis.moved, 0))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, at: Any) -> Any:
        found = self._indices[at]
        return list(map(self._rank, found)) if isinstance(at, slice) else self._rank(found)


@functools.lru_cache(maxsize=1024)
def _rings_of(axis: MeshAxis, shards: int) -> tuple[Members, Members]:
    """Across the groups that share out a weight, and along one."""
    across, along = axis.cut(shards)
    return Members(across), Members(along)


@functools.lru_cache(maxsize=256)
def _held_share(model: CostModel, mesh: Mesh) -> float:
    return model.share_held_by_ring(Members(mesh.sharers))


@functools.lru_cache(maxsize=256)
def _collective_seconds(
    model: CostModel, axis: MeshAxis, shards: int, nbytes: WeightBytes, buckets: float
) -> list[float]:
    across, along = _rings_of(axis, shards)
    calls = (
        ("all_gather", nbytes.read, along),
        ("reduce_scatter", nbytes.gradients, along),
        ("all_reduce", nbytes.gradients / shards, across),
    )
    return [buckets * model.collective_seconds(name, n / buckets, ring) for name, n, ring in calls]


def _overhangs(times: Sequence[RankTimes], gather: float, reduce: float) -> tuple[float, float]:
    """By how much the stages' gathers delay a schedule, and their sums outlast it.

    Ws that fill the last bubble leave all of a rank's gradients unfinished until the end.
    """
    before = after = 0.0
    makespan = max((rank.ends[-1] for rank in times), default=0.0)
    for jobs, starts, ends in times:
        lasts = {job.stage: at for at, job in enumerate(jobs)}
        firsts = {job.stage: at for at, job in reversed(list(enumerate(jobs)))}
        # The step's first job, and some last ones, run in parts beside their own collectives.
        for count, at in enumerate(sorted(firsts.values()), 1):
            before = max(before, count * gather - (starts if jobs[at].stage else ends)[at])
        for count, at in enumerate(sorted(lasts.values(), reverse=True), 1):
            is_cut = count == 1 and (jobs[at].kind is Kind.W or not jobs[at].stage)
            after = max(after, (starts if is_cut else ends)[at] + count * reduce - makespan)
    return before, after


class ReplicaCosts:
    def __init__(self, outline: Outline, layout: Layout, weights: Weights) -> None:
        self._outline, self._layout, self._level = outline, layout, layout.sharding_stage
        self._model, mesh = outline.models(layout.mesh), layout.mesh
        axes = mesh.sharers, mesh.expert_replicas if layout.ep_degree > 1 else mesh.sharers
        self._held = _held_share(self._model, mesh)
        all_gradients = max(1.0, sum(each.gradients for each in outline.weights))
        own_gradients = sum(each.gradients for each in weights)
        self._largest_share = min(1.0, outline.largest_weight.gradients / max(1.0, own_gradients))
        self._bucket_bytes = all_gradients / max(1, outline.buckets)
        self._kinds = [
            self._kind(*pair) for pair in zip(weights, axes, strict=True) if any(pair[0])
        ]
        updated = sum(kind.nbytes.updated / kind.shards for kind in self._kinds)
        self.host_bytes = updated * ("optimizer" in layout.offload)
        resident = sum(kind.nbytes.resident(self._level, kind.shards) for kind in self._kinds)
        self.device_bytes = resident - self.host_bytes + self.gather_budget

    def _kind(self, nbytes: WeightBytes, axis: MeshAxis) -> _Kind:
        shards = math.gcd(axis.size, self._layout.sharding_degree)
        # Each bucket pays the ring's latency, which outweighs its bytes on a long ring.
        buckets = max(1.0, nbytes.gradients / self._bucket_bytes)
        times = _collective_seconds(self._model, axis, shards, nbytes, buckets)
        return _Kind(nbytes, shards, *times)

    @property
    def gather_budget(self) -> int:
        return int(_GATHERED_AT_ONCE * self._outline.largest_weight.read) * (self._level == 3)

    def per_microbatch(self, jobs: Figures, chunks: int) -> tuple[float, float]:
        """What is added to the rank's forward and to its backward."""
        # In a pipeline, level 2 scatters in the Ws alone.
        is_split = self._level == 2 and self._layout.pp_degree > 1
        forward, backward = jobs.f, jobs.w if is_split else jobs.b
        if self._level < 2:
            return 0.0, 0.0
        gather = sum(kind.gather for kind in self._kinds) * (self._level == 3)
        scatter = sum(kind.scatter for kind in self._kinds)
        gradients = sum(kind.nbytes.gradients for kind in self._kinds)
        passes = _GRADIENT_PASSES * gradients / self._model.bytes_per_second
        # Each job waits for its first gather.
        alone = min(1.0, self._largest_share + chunks * self._bucket_bytes / max(1.0, gradients))
        # The gathers take their turns on the same links.
        scatters = self._outline.scatters[Kind.W if is_split else Kind.B]
        waits = scatters.waits(gather + scatter, backward)
        return (
            self._exposed(gather, forward, alone * gather),
            self._exposed(gather + scatter, backward, waits + alone * gather) + passes,
        )

    def per_step(
        self,
        forward: float,
        backward: float,
        microbatches: int,
        chunks: int,
        times: Sequence[RankTimes] = (),
    ) -> float:
        """`times` are the ranks', once there is a schedule."""
        layout, level = self._layout, self._level
        gather = sum(kind.gather for kind in self._kinds) * (level < 3)
        reduce = sum(kind.reduce + kind.scatter * (level < 2) for kind in self._kinds)
        # A rank's later chunks begin later, and end sooner, by about a round of micro-batches each.
        jobs = (1 + min(microbatches, layout.pp_degree) * (chunks - 1)) / chunks
        alone = max(1 / _PARTS / chunks, self._largest_share)
        own = sum(kind.nbytes.gradients / kind.shards for kind in self._kinds)
        copies = self.host_bytes / self._model.hardware.host_rate(layout.mesh.size, both_ways=True)
        before, after = _overhangs(times, gather / chunks, reduce / chunks)
        after += self._largest_share * sum(kind.scatter for kind in self._kinds) * (level > 1)
        return (
            self._exposed(gather, jobs * forward, max(before, alone * gather))
            + self._exposed(reduce, jobs * backward, max(after, alone * reduce))
            + max(own * self._outline.update_seconds_per_byte, copies)
        )

    def _exposed(self, seconds: float, beside: float, least: float) -> float:
        """A CPU's cores also do its communication."""
        if not self._model.hardware.target.has_streams:
            return seconds
        return max(least, seconds - beside) + self._held * min(seconds, beside)
