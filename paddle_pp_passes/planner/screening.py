"""A quick, hopeful forecast of a layout from an outline, as if all its stages were equal."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paddle_pp_passes.analysis.cost.offload import hidden_bytes
from paddle_pp_passes.planner.layout import CHUNKS, Layout, divisors, shardings
from paddle_pp_passes.planner.outline import Outline
from paddle_pp_passes.planner.profile import Figures
from paddle_pp_passes.planner.replicas import ReplicaCosts
from paddle_pp_passes.planner.room import Room
from paddle_pp_passes.schedule.stages import MAX_FORWARDS, MAX_STAGES

# Of two layouts that are as fast, the simpler wins: each of its means must gain this share.
_PREMIUM = 0.001
# Forecasts also flatter a long pipeline, which is slow to compile.
_STAGES_PER_MEANS = 3
# With more of both, it can take minutes to choose the recomputation and the schedule together.
_MANY_STAGES, _MANY_MICROBATCHES = 32, 16
# With less than this share of its room to spare, a layout gets the means to need less.
_DOUBT = 0.05
_MOST_SHARDING_DEGREES = 6
_NEXT_TO_NOTHING = 0.01


class Forecast(NamedTuple):
    layout: Layout
    seconds: float
    """Infinite if it does not fit."""
    excess_bytes: float
    """Of the fullest rank over its room, when it keeps the least."""
    limit: float
    """For its tensors."""
    held: float = 1.0
    """The micro-batches that the fullest rank has in flight."""
    microbatches: int = 1

    @property
    def score(self) -> tuple[float, float]:
        layout = self.layout
        means: float = layout.chunks + layout.sharding_stage**2 + 2 * len(layout.offload)
        stages = layout.pp_degree * layout.chunks
        is_slow = layout.recompute and self.microbatches > _MANY_MICROBATCHES
        means += stages / _STAGES_PER_MEANS + max(0, stages - _MANY_STAGES) * 2 * is_slow
        return self.seconds * (1 + _PREMIUM * means), self.excess_bytes


def screened(
    outline: Outline, mesh: Layout, batch: int, room: Room, *, is_rough: bool = False
) -> Iterator[Forecast]:
    """For each number of chunks, the fastest way to keep the weights, or else the leanest.

    `is_rough` tries only a few of each.
    """
    ranks, microbatches = mesh.pp_degree, mesh.microbatches(batch)
    most = min(outline.most_stages, MAX_STAGES, MAX_FORWARDS // microbatches)
    if ranks > most:
        return
    kinds = shardings(mesh, 1 if is_rough else _MOST_SHARDING_DEGREES)
    layouts = [replace(mesh, sharding_stage=level, sharding_degree=n) for level, n in kinds]
    ways = [_Rank(outline, each, batch, room) for each in layouts]
    ways = _unbeaten([*ways, *(_shortest_ring(outline, mesh, batch, room) if ranks == 1 else ())])
    hardware = outline.models(mesh.mesh).hardware
    # The optimizer's copies are never hidden, so it leaves only a device that is nearly full.
    if hardware.target.has_own_memory and ways[0].room < room.nbytes / 2:
        sharing = min(mesh.mesh.size, hardware.devices_per_node or math.inf)
        host_bytes = (hardware.host.memory_bytes or math.inf) / sharing
        more = (_Rank(outline, replace(e, offload=("optimizer",)), batch, room) for e in layouts)
        ways = _unbeaten([*ways, *(way for way in more if way.replicas.host_bytes < host_bytes)])
    ways = [way for way in ways if way.room > 0] or ways[-1:]
    counts = [n for n in CHUNKS if n == 1 or 1 < ranks <= min(most, outline.slabs) / n]
    quick = [n for n in counts if ranks * n <= _MANY_STAGES]
    for chunks in {*counts[:2], *quick[-1:], counts[-1]} if is_rough else counts:
        best = ways[0].forecast(chunks)
        for way in ways[1:]:
            if way.least_seconds < best.score[0]:
                best = min(best, way.forecast(chunks), key=lambda each: each.score)
        yield best


def _shortest_ring(outline: Outline, mesh: Layout, batch: int, room: Room) -> list[_Rank]:
    """At level 3 each micro-batch pays its ring's latency, so spare memory goes to a lower degree.

    Not memory that recomputation must make up for, since the forecasts of that are hopeful.
    """
    ways: list[_Rank] = []
    for degree in divisors(mesh.dp_degree * mesh.cp_degree)[:0:-1]:
        way = _Rank(outline, replace(mesh, sharding_stage=3, sharding_degree=degree), batch, room)
        if way.room <= 0 or way.recomputed_seconds() > _NEXT_TO_NOTHING * outline.seconds:
            break
        ways = [way]
    return ways


def offloaded_share(slabs: float) -> float:
    """Of what a long forward could. A copy must end within its job, so the last ones stay."""
    return slabs / (slabs + 0.5)


def _unbeaten(every: Iterable[_Rank]) -> list[_Rank]:
    """Without those that are both slower and larger than another."""
    ways: list[_Rank] = []
    for way in sorted(every, key=_Rank.beside_seconds):
        if not ways or way.room > ways[-1].room:
            ways.append(way)
    return ways


class _Rank:
    """The fullest of a layout's ranks."""

    def __init__(self, outline: Outline, layout: Layout, batch: int, room: Room) -> None:
        self._outline, self._layout = outline, layout
        share = 1 / layout.pp_degree
        self._model = outline.models(layout.mesh)
        self._own = Figures(*(share * each for each in outline.figures)).slowed(self._model)
        self._microbatches = layout.microbatches(batch)
        self.replicas = ReplicaCosts(outline, layout, outline.weights.scaled(share, share))
        self._limit = room.limit_for(outline, layout)
        fixed = self.replicas.device_bytes + self._microbatches * outline.feed_bytes
        self.room = self._limit - room.misjudged_bytes - fixed - outline.passing_bytes
        """For the activations that it keeps."""

        self._added = self._microbatches * sum(self.replicas.per_microbatch(self._own, 1))
        self.least_seconds = self._microbatches * share * outline.seconds + self._added

    def beside_seconds(self) -> float:
        own = self._own
        return self._added + self.replicas.per_step(own.f, own.b, self._microbatches, 1)

    def recomputed_seconds(self) -> float:
        """Of a lone rank's micro-batch, once it offloads what it can."""
        kept, has_host = self._own.kept_bytes, self._model.hardware.target.has_own_memory
        hidden = hidden_bytes(self._model, self._own.f, kept) * has_host
        return float(np.interp(kept - hidden - self.room, *self._outline.frontier, right=math.inf))

    def forecast(self, chunks: int) -> Forecast:
        outline, own, ranks = self._outline, self._own, self._layout.pp_degree
        hardware, frontier = self._model.hardware, outline.frontier
        messages = 2 * outline.crossing_bytes * min(2 * chunks, ranks * chunks - 1)
        room, kept = self.room - messages * hardware.target.has_streams, max(1.0, own.kept_bytes)
        hidden = hidden_bytes(self._model, own.f, kept) * hardware.target.has_own_memory
        hidden *= offloaded_share(outline.slabs / ranks / chunks)
        # While a layer's backward runs, it has again all that it did not keep.
        lean_room = room - min(kept, outline.figures.kept_bytes / outline.slabs)
        least = max(0.0, kept - hidden - frontier.saved_bytes[-1] / ranks)
        excess = min(kept - room, least - lean_room)

        pipeline = _Pipeline(outline, self._layout, chunks, self._microbatches)
        more_f, more_b = self.replicas.per_microbatch(own, chunks)
        jobs = own._replace(f=own.f + more_f, w=own.w + more_b, b=own.b + more_b)
        options = [(math.inf, math.inf)]
        free = [room / kept, lean_room / (kept - hidden)]
        for held in (*free, *(n for n in pipeline.depths if n > max(free))):
            to_save = kept - lean_room / held if held > max(0.0, free[0]) else 0.0
            if held >= 1 and kept - to_save >= least * (1 - 1e-9):
                again = np.interp((to_save - hidden) * ranks, *frontier) / ranks
                slowed = jobs._replace(i=jobs.i + again, b=jobs.b + again)
                seconds = pipeline.seconds(slowed, held)
                options.append((seconds * (1 + _PREMIUM * (to_save > 0)), held))
        seconds, held = min(options)

        needed = min(held, pipeline.depths[-2]) * kept
        offload = ("activations",) * (hidden > 0 and needed > (1 + 1e-9) * room)
        # Short stages may offload less than was hoped, and must then not starve the pipeline.
        left = needed * (1 - hidden / kept) if offload and ranks == 1 else needed
        layout = replace(
            self._layout,
            chunks=chunks,
            gather_budget=self.replicas.gather_budget or None,
            recompute=seconds == math.inf or left > room - _DOUBT * self._limit,
            offload=offload + self._layout.offload,
        )
        beside = self.replicas.per_step(own.f, own.b, self._microbatches, chunks)
        seconds, excess = float(seconds + beside), float(excess)
        return Forecast(layout, seconds, excess, self._limit, held, self._microbatches)


class _Pipeline:
    """The makespans that `auto` reaches at best. Times are a rank's, for all its chunks."""

    def __init__(self, outline: Outline, layout: Layout, chunks: int, microbatches: int) -> None:
        self._ranks, self._chunks, self._count = ranks, _, _ = (
            layout.pp_degree,
            chunks,
            microbatches,
        )
        model, crossing = outline.models(layout.mesh), outline.crossing_bytes
        hardware, link = model.hardware, model.pipeline_link
        self._hop = link.seconds(crossing) * (ranks > 1)
        ends = min(2 * chunks, ranks * chunks - 1)
        self._per_job = chunks * hardware.job_seconds
        self._per_message = ends * hardware.message_seconds(link, crossing)
        self._may_split = ranks > 1 and layout.sharding_stage < 3
        # A loop of stages takes the micro-batches in even rounds of at least one for each rank.
        rounds = math.ceil(microbatches / max(1, microbatches // ranks))
        self._for_loop = min(microbatches, (rounds * (chunks - 1) + ranks) / chunks)
        # Pairs need both their inputs in time.
        paired = ranks + 1 if chunks == 2 else self._for_loop + ranks / chunks
        self._for_pairs = min(microbatches, paired)
        depths = (1, ranks / 2, 3 * ranks / 4, ranks, self._for_loop, self._for_pairs, 2 * ranks)
        self.depths = [min(microbatches, max(1, depth)) for depth in depths]
        """The numbers of micro-batches in flight that it may be worth recomputing for."""

    def seconds(self, jobs: Figures, held: float) -> float:
        count, overhead = self._count, self._per_job + self._per_message
        f, b, held = jobs.f + overhead, jobs.b + overhead, min(held, count)
        whole = self._unpaired(f, b, 0.0, held)
        split = self._unpaired(f, jobs.i + overhead, jobs.w + self._per_job, held)
        found = [whole, split] if self._may_split else [whole]
        if jobs.pair_saving and held >= self._for_pairs:
            # DualPipeV also splits the backwards with which it drains.
            start = min(whole, split + count * (jobs.b - jobs.i - jobs.w) + self._ranks * f / 2)
            start = start if self._chunks == 2 and self._may_split else whole
            pairs = count - (1 if self._ranks == 1 else self._for_pairs)
            found.append(start - jobs.pair_saving * pairs)
        return min(found)

    def _unpaired(self, f: float, i: float, w: float, held: float) -> float:
        """Until its first gradient comes, a rank can only fill its memory, and after its last
        forward it can only empty it. In between, a micro-batch holds memory for its round trip.
        """
        ranks, chunks, count = self._ranks, self._chunks, self._count
        hops, idle = ranks * chunks * self._hop, 0.0
        for rank in (0, ranks - 1):
            # How many stages lie before its first, and after its last. With even chunks it is a V.
            before, after = rank, ranks - 1 - rank if chunks % 2 else rank
            first_f = before * (f / chunks + self._hop)
            first_gradient = ranks * f + after * i / chunks + hops
            after_last_f = after * f / chunks + ranks * i + hops
            head = max(first_f, first_gradient - held * f)
            idle = max(idle, head + max(0.0, after_last_f - held * (i + w)))
        trip = (ranks * (f + i) + 2 * hops) * (0.5 + 0.5 * (chunks % 2) / chunks) + w / chunks / 2
        if chunks > 2 and held < self._for_loop:  # The search finds no tight order for so many.
            trip = ranks * (f + i + w) + 2 * hops
        return max(idle + count * (f + i + w), count * trip / held)
