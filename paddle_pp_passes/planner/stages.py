"""A profile cut into the stages of a layout, as if a slab could be cut anywhere."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paddle_pp_passes.analysis.cost.stage_costs import in_flight_bytes, with_messages
from paddle_pp_passes.analysis.cost.weight_costs import WeightBytes
from paddle_pp_passes.planner.layout import Granularity, Layout
from paddle_pp_passes.planner.profile import Figures, Profile
from paddle_pp_passes.schedule.auto.fitting import Option, least_makespan
from paddle_pp_passes.schedule.auto.workload import JobCost, StageCost
from paddle_pp_passes.schedule.stages import stages_by_rank, v_placement


class Recomputed(NamedTuple):
    granularity: Granularity | None = None
    layers: frozenset[int] = frozenset()


class Stages:
    """Stages of equal time, placed on a V. Nothing here depends on the sharding."""

    def __init__(
        self,
        profile: Profile,
        mesh: Layout,
        batch: int,
        size: int,
        chunks: int,
        recomputed: Recomputed,
    ) -> None:
        is_chosen = [layer in recomputed.layers for layer in profile.layers]
        lean, plain = (profile.figures(size, each) for each in (recomputed.granularity, None))
        self._figures = figures = Figures(*np.where(is_chosen, lean, plain))
        self._hardware, self._mesh = profile.cost_model.hardware, mesh
        self._microbatches = replace(mesh, micro_batch_size=size).microbatches(batch)
        self._placement = v_placement(mesh.pp_degree, chunks)

        ends = np.concatenate([[0], np.cumsum(figures.seconds + 1e-15)])
        times = np.linspace(0, ends[-1], len(self._placement) + 1)
        edges = np.interp(times, ends, np.arange(len(ends)))
        self._by_stage = np.diff(np.clip(edges[:, None] - np.arange(len(ends) - 1), 0, 1), axis=0)
        # A cut within a slab passes about as much as the nearest one between two.
        nearest = np.clip(edges[1:-1].round(), 1, len(ends) - 2).astype(int)
        self._crossing = figures.received_bytes[nearest].tolist()
        by_rank = stages_by_rank(self._placement)

        self.seconds = float(ends[-1])
        """Of one micro-batch on all stages."""
        self.shares = self._by_stage[by_rank].sum(axis=1)
        """For each rank, its share of each slab."""
        weights = profile.weights_of(self.shares)
        self.weights = WeightBytes(*weights.T)
        """Each field has a number for each rank."""
        self.most_weights = WeightBytes(*weights.max(axis=0).tolist())
        self.kept_bytes = self.shares @ figures.kept_bytes
        """For each rank, the activations that one micro-batch leaves for its backward."""
        self.other_bytes = (
            self._microbatches * figures.feed_bytes.max()
            + np.max((self.shares > 0) * figures.transient_bytes, axis=1)
            + [in_flight_bytes(own, self._crossing, self._hardware.target) for own in by_rank]
        )
        """For each rank: its feeds, a running job's temporaries, and messages."""
        self.least_makespan = functools.cache(self._least_makespan)

    def _least_makespan(self, may_split: bool) -> float:
        """With unlimited memory."""
        figures, mesh, overhead = self._figures, self._mesh, self._hardware.job_seconds
        rows = (self._by_stage @ np.array(figures[:5]).T).tolist()
        costs = [
            StageCost(
                JobCost(f + overhead, kept, kept),
                JobCost(i + overhead, 0.0, kept_for_w - kept),
                JobCost(w + overhead, 0.0, -kept_for_w),
                JobCost(i + w + overhead, 0.0, -kept),
            )
            for f, i, w, kept, kept_for_w in rows
        ]
        link = self._hardware.link_between(0, mesh.mesh.replica(0)[-1])
        workload = with_messages(costs, self._crossing, self._hardware, link, self._microbatches)
        unlimited = Option(self._placement, (math.inf,) * mesh.pp_degree)
        return least_makespan(replace(workload, may_split=may_split), [unlimited])
