"""A quick forecast of each layout from a profile, to choose the few that are worth compiling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from paddle_pp_passes.analysis.cost.weight_costs import WeightBytes
from paddle_pp_passes.planner.layout import Granularity, Layout, variants
from paddle_pp_passes.planner.profile import Floats, Profile
from paddle_pp_passes.planner.room import Room
from paddle_pp_passes.planner.stages import Recomputed, Stages
from paddle_pp_passes.schedule.stages import MAX_FORWARDS, MAX_STAGES

# Recomputation is chosen to make room for these shares of the micro-batches that fill the pipeline.
_DEPTHS = (1.0, 0.5, 0.0)
# Each further chunk or ZeRO level must gain this share of the step, as the forecast flatters both.
_PREMIUM = 0.005
# By ZeRO level, the share of a micro-batch's work that can hide its collectives: W, or F and B.
_HIDING_SHARE = (0.0, 0.0, 0.25, 0.75)

Score = tuple[float, float]
"""Seconds, then bytes. The seconds are infinite for a layout that does not fit."""
_WORST = (math.inf, math.inf)


class Forecast(NamedTuple):
    layout: Layout
    seconds: float
    """Infinite if it does not fit."""
    peak_bytes: float
    """Of the fullest rank, with one micro-batch at a time."""
    added_bytes: float
    """How much of that is not tensors."""

    @property
    def score(self) -> Score:
        return self.seconds, self.peak_bytes


class MeshScreen:
    """The layouts that have one mesh's degrees, the most promising first."""

    def __init__(self, profile: Profile, mesh: Layout, batch: int, room: Room) -> None:
        cut = functools.cache(functools.partial(Stages, profile, mesh, batch))
        trials = (
            _Trial(profile, layout, batch, room, cut)
            for layout in variants(mesh, batch)
            if profile.covers(layout.micro_batch_size) and _can_be_cut(profile, layout, batch)
        )
        self._trials = sorted(trials, key=lambda trial: trial.bound)
        self.bound = self._trials[0].bound if self._trials else _WORST
        """What none of them can beat."""

    def best(self, cutoff: Score = _WORST) -> Forecast | None:
        """The fastest that fits, or else the leanest, of those that might beat `cutoff`."""
        best = None
        for trial in self._trials:
            if trial.bound >= min(cutoff, best.score if best else _WORST):
                break
            best = min([*filter(None, [best]), *trial.forecasts()], key=lambda each: each.score)
        return best


def _can_be_cut(profile: Profile, layout: Layout, batch: int) -> bool:
    stages = layout.pp_degree * layout.chunks
    most = min(profile.most_stages, MAX_STAGES, MAX_FORWARDS // layout.microbatches(batch))
    return stages <= most and (layout.chunks == 1 or stages <= len(profile.layers))


def _kinds_of_weights(profile: Profile, layout: Layout) -> list[tuple[float, range, int]]:
    """The ordinary ones and the experts': their share, their replicas' ranks, and ZeRO's shards."""
    mesh, share = layout.mesh, profile.spread_share
    kinds = []
    for own, axis in ((1 - share, mesh.data), (share, mesh.expert_replicas)):
        last = axis.moved(0, axis.size - 1)
        stride = max(1, last // max(1, axis.size - 1))
        shards = math.gcd(axis.size, layout.sharding_degree)
        kinds += [(own, range(0, axis.size * stride, stride), shards)] if own else []
    return kinds


class _Trial:
    """One layout, with each useful choice of recomputed layers."""

    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        batch: int,
        room: Room,
        cut: Callable[[int, int, Recomputed], Stages],
    ) -> None:
        self._profile, self._layout, self._limit = profile, layout, room.nbytes
        self._added = functools.partial(room.added, profile, layout)
        self._cut = functools.partial(cut, layout.micro_batch_size, layout.chunks)
        self._microbatches = layout.microbatches(batch)
        self._premium = 1 + _PREMIUM * (layout.chunks - 1 + layout.sharding_stage)
        self._kinds = _kinds_of_weights(profile, layout)
        self.bound = self._bound()

    def _bound(self) -> Score:
        """With equal ranks: the time if memory were unlimited, and the least memory."""
        layout, ranks = self._layout, self._layout.pp_degree
        f, i, w, activations = self._profile.least(layout.micro_batch_size)
        weights = WeightBytes(*(nbytes / ranks for nbytes in self._profile.all_weights))
        peak = self._states(weights) + activations / ranks
        if peak > self._limit:
            return math.inf, peak
        work, first_forwards = (f + i + w) / ranks, f * (1 - 1 / ranks) / layout.chunks
        pipeline = max(first_forwards + self._microbatches * work, f + i)
        return (pipeline + self._beside_jobs(weights, work)) * self._premium, peak

    def forecasts(self) -> Iterator[Forecast]:
        """Without recomputation, and with as much of it as each depth of the pipeline needs."""
        plain = self._cut(Recomputed())
        yield self._forecast(self._layout, plain)
        for depth in _DEPTHS[: self._layout.pp_degree]:
            if self._excess(plain, depth).max() > 0:
                found = (self._recomputing(each, depth) for each in get_args(Granularity))
                yield from filter(None, found)

    def _recomputing(self, granularity: Granularity, depth: float) -> Forecast | None:
        """Recompute more layers on each rank that is too full. That moves the cuts, so repeat."""
        saving = self._profile.savings(self._layout.micro_batch_size, granularity)
        layers, chosen = self._profile.layers, set[int]()
        useful = np.argsort(-saving, kind="stable")[: np.count_nonzero(saving > 0)]
        while True:
            before = frozenset(chosen)
            stages = self._cut(Recomputed(granularity, before) if chosen else Recomputed())
            excesses = self._excess(stages, depth) / self._in_flight(depth)
            for rank in np.flatnonzero(excesses > 0):
                shares, excess = stages.shares[rank], excesses[rank]
                for slab in useful[shares[useful] > 0]:
                    if excess > 0 and (layer := layers[slab]) not in (None, *before):
                        chosen.add(layer)
                        excess -= shares[slab] * saving[slab]
            if chosen == before:
                break
        spared = tuple(sorted(set(range(self._profile.num_layers)) - chosen))
        layout = replace(self._layout, granularity=granularity, spared_layers=spared)
        return self._forecast(layout, stages) if chosen else None

    def _in_flight(self, depth: float) -> Floats:
        """For each rank, that share of the micro-batches that it holds in a full pipeline."""
        ranks = self._layout.pp_degree
        full = ranks - np.arange(ranks) * (self._layout.chunks == 1)
        return np.clip(np.ceil(depth * full), 1, self._microbatches)

    def _states(self, weights: WeightBytes) -> Any:
        """Of one rank, or of each if the fields are arrays."""
        level = self._layout.sharding_stage
        own = (share * weights.resident(level, shards) for share, _, shards in self._kinds)
        return sum(own) + self._added(weights)

    def _room(self, stages: Stages) -> Floats:
        """What each rank has left for the activations that its forwards keep."""
        return self._limit - stages.other_bytes - self._states(stages.weights)

    def _excess(self, stages: Stages, depth: float) -> Floats:
        return self._in_flight(depth) * stages.kept_bytes - self._room(stages)

    def _forecast(self, layout: Layout, stages: Stages) -> Forecast:
        peak = self._limit + float(self._excess(stages, 0.0).max())
        added = float(self._added(stages.most_weights))
        if peak > self._limit:
            return Forecast(layout, math.inf, peak, added)
        may_split = layout.pp_degree > 1 and layout.sharding_stage < 3
        pipeline = stages.least_makespan(may_split) * self._starvation(stages)
        beside = self._beside_jobs(stages.most_weights, stages.seconds / layout.pp_degree)
        return Forecast(layout, float(pipeline + beside) * self._premium, peak, added)

    def _starvation(self, stages: Stages) -> float:
        """How much slower a pipeline runs if its ranks hold fewer micro-batches than fill it."""
        held = np.maximum(1, self._room(stages) // np.maximum(1, stages.kept_bytes))
        shortage = max(1.0, float(max(self._in_flight(1.0) / held)))
        # On a V, orders that need less memory win back a part of it.
        return shortage if self._layout.chunks == 1 else math.sqrt(shortage)

    def _beside_jobs(self, weights: WeightBytes, work: float) -> float:
        """A step's gathers, reductions and update. `work` is a micro-batch's time on the rank."""
        return sum(
            self._for_replicas(WeightBytes(*(share * b for b in weights)), share * work, ranks, n)
            for share, ranks, n in self._kinds
        )

    def _for_replicas(
        self, weights: WeightBytes, work: float, replicas: range, shards: int
    ) -> float:
        level, model = self._layout.sharding_stage, self._profile.cost_model
        # Each bucket pays the ring's latency, which outweighs its bytes on a long ring.
        buckets = max(1.0, weights.gradients / self._profile.bucket_bytes)

        def seconds(kind: str, nbytes: float, group: range) -> float:
            return buckets * model.collective_seconds(kind, nbytes / buckets, group)

        gather = seconds("all_gather", weights.read, replicas[:shards])
        scatter = seconds("reduce_scatter", weights.gradients, replicas[:shards])
        own_gradients = weights.gradients / shards
        reduce = seconds("all_reduce", own_gradients, replicas[::shards])
        each_time = (0.0, 0.0, scatter, scatter + 2 * gather)[level]
        if model.hardware.target.has_streams:
            each_time = max(0.0, each_time - work * _HIDING_SHARE[level])
        once = (0.0, scatter + gather, gather, 0.0)[level] + reduce
        update = own_gradients * self._profile.update_seconds_per_byte
        return self._microbatches * each_time + once + update
