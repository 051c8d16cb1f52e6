"""A model as a chain of slabs, its layers and what lies between them, with the costs of each."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_pp_passes.analysis.cost.stage_costs import StageFigures, StageProfiler
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.cost.weight_costs import WeightBytes, WeightCosts
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.sharding import bucket_runs
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.traits.work import size_in_bytes
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.passes import Pass, run_passes
from paddle_pp_passes.passes.experts.spread import expert_counts
from paddle_pp_passes.passes.graph.recompute import Recompute
from paddle_pp_passes.passes.manager import split_at
from paddle_pp_passes.passes.partition.forward_ops import ForwardOps
from paddle_pp_passes.passes.partition.stages import cut_at
from paddle_pp_passes.passes.tensor_parallel.split_model import placed_weights
from paddle_pp_passes.planner.layout import Granularity

Floats = NDArray[np.float64]


class Figures(NamedTuple):
    """For one micro-batch. Each field has a number for each slab."""

    f_seconds: Floats
    i_seconds: Floats
    w_seconds: Floats
    kept_bytes: Floats
    kept_for_w_bytes: Floats
    transient_bytes: Floats
    received_bytes: Floats
    feed_bytes: Floats

    @property
    def seconds(self) -> Floats:
        return self.f_seconds + self.i_seconds + self.w_seconds


class Profile:
    """Of one way to split a layer. Costs are taken as linear in the micro-batch's size."""

    def __init__(
        self, compiler_for: Callable[[int], Compiler], sizes: Sequence[int], more_layers: int = 0
    ) -> None:
        """`compiler_for` takes each of `sizes`, which are one or two micro-batch sizes.

        Its model may be a shallow stand-in for one that has its second layer `more_layers` more
        times.
        """
        self._samples = {size: _Sample(compiler_for(size)) for size in sizes}
        first = self._samples[sizes[0]]
        self._sources, layers = _deepened(first.layers, more_layers)
        self.layers = layers
        """For each slab, its position among the layers that can be recomputed, or None."""
        self.num_layers = first.num_layers + more_layers
        self.most_stages = first.most_stages * len(layers) // len(first.layers)
        self.cost_model = CostModel(first.plain)

        costs, keys = WeightCosts(first.plain), defaultdict(list)
        for key, slabs in first.plain.weight_stages.items():
            keys[slabs].append(key)
        own_keys = [keys.pop((slab,), []) for slab in range(len(first.layers))]
        own = list(map(costs.of, own_keys))
        self._own_weights = np.array(own)[self._sources]
        self._tied = [(np.isin(self._sources, at), costs.of(group)) for at, group in keys.items()]
        self.all_weights = WeightBytes(*self.weights_of(np.ones((1, len(layers))))[0].tolist())
        placed = placed_weights(first.plain, first.plain.mesh.experts)
        spread = (filter(placed.__contains__, group) for group in own_keys)
        spread_bytes = np.array([sum(costs.of(group)) for group in spread])[self._sources].sum()
        self.spread_share = float(spread_bytes / max(1.0, sum(self.all_weights)))
        """The share of a rank's weights that are its own experts'."""
        self.experts = math.gcd(*expert_counts(first.plain))
        """What every layer's number of experts is a multiple of; 0 without any."""
        weights = [[first.plain.states[key] for key in group] for group in own_keys]
        buckets = [len(list(bucket_runs(group, first.bucket_limit))) for group in weights]
        count = sum(buckets[source] for source in self._sources) + len(keys)
        self.bucket_bytes = max(1.0, self.all_weights.gradients / max(1, count))
        """The gradients in an average bucket."""
        update = sum(map(self.cost_model.seconds, ops.ops_of(costs.update)))
        self.update_seconds_per_byte = update / costs.updated_bytes
        self.exchanged_bytes = _exchanged_bytes(first.plain, self.cost_model) / sizes[0]
        """For each op and sample, the bytes that tensor parallelism hands between streams."""
        self.figures = functools.cache(self._figures)
        self.least = functools.cache(self._least)

    def covers(self, size: int) -> bool:
        return len(self._samples) > 1 or size in self._samples

    def weights_of(self, shares: Floats) -> Floats:
        """The fields of `WeightBytes` for ranks that have these shares of the slabs, by row."""
        nbytes: Floats = shares @ self._own_weights
        for users, weights in self._tied:
            nbytes += np.outer(shares[:, users].max(axis=1), weights)
        return nbytes

    def savings(self, size: int, granularity: Granularity) -> Floats:
        """The activations that recomputing each slab frees."""
        return self.figures(size, None).kept_bytes - self.figures(size, granularity).kept_bytes

    def _least(self, size: int) -> tuple[float, float, float, float]:
        """A micro-batch's F, I and W with no recomputation, and its kept bytes with the most."""
        plain, lean = self.figures(size, None), self.figures(size, "full")
        kept = np.minimum(plain.kept_bytes, lean.kept_bytes)
        f, i, w = (float(seconds.sum()) for seconds in plain[:3])
        return f, i, w, float(kept.sum())

    def _figures(self, size: int, granularity: Granularity | None) -> Figures:
        (low, first), *others = self._samples.items()
        plain, own = first.figures(None), first.figures(granularity)
        slope = plain / low
        for high, second in others:
            if second.layers == first.layers:  # Unless the model has other layers at that size.
                slope = (second.figures(None) - plain) / (high - low)
        table = plain + slope * (size - low) + (own - plain) * size / low
        return Figures(*table[:, self._sources])


def _exchanged_bytes(unit: Unit, model: CostModel) -> float:
    own = [op for op in ops.ops_of(unit.program) if not ops.is_source(op)]
    moved = (op for op in own if op.name() in (collectives.ALL_GATHER, collectives.REDUCE_SCATTER))
    ends = (value for op in moved for value in (*ops.inputs(op), *ops.outputs(op)))
    return sum(size_in_bytes(value, model.shape_of) for value in ends) / len(own)


def _deepened(layers: list[int | None], more: int) -> tuple[list[int], list[int | None]]:
    """Repeat the second layer's slabs. Returns each new slab's original, and its layer."""
    if not more:
        return list(range(len(layers))), layers
    start, stop = layers.index(1), layers.index(2)
    pairs = [
        *((slab, 0) for slab in range(start)),
        *((slab, shift) for shift in range(more + 1) for slab in range(start, stop)),
        *((slab, more) for slab in range(stop, len(layers))),
    ]
    shifted = [None if (at := layers[slab]) is None else at + shift for slab, shift in pairs]
    return [slab for slab, _ in pairs], shifted


class _Slabs(NamedTuple):
    layers: list[int | None]
    num_layers: int
    most_stages: int


_SLABS = Result[_Slabs]("slabs")


class _CutAtLayers(Pass):
    """Stands in for `pp_partition`: each layer, and what lies between two, becomes a stage."""

    name: ClassVar[str] = "pp_cut_at_layers"
    requires = (Fact.MODEL, Fact.GRADIENTS)
    provides = (Fact.STAGES, _SLABS)

    recompute: Recompute
    """Says what the layers are."""

    def run(self, unit: Unit) -> None:
        positions = {name: n for n, name in enumerate(self.recompute.chosen_layers(unit.model))}
        forward = ForwardOps(unit.program)
        owners = [
            next((positions[name] for name in labels.ancestors(op) if name in positions), None)
            for op in forward.ops
        ]
        points = np.flatnonzero(forward.can_cut)[1:-1]
        cuts = [int(point) for point in points if owners[point - 1] != owners[point]]
        cut_at(unit, forward, cuts)
        layers = [owners[start] for start in (0, *cuts)]
        unit.put(_SLABS, _Slabs(layers, len(positions), len(points) + 1))


class _Sample:
    """The model at one micro-batch size, with a stage for each slab. It must recompute."""

    def __init__(self, compiler: Compiler) -> None:
        on_the_graph, _, _ = split_at(compiler.passes, Fact.SCHEDULE)
        early, _, later = split_at(on_the_graph, Fact.STAGES)
        (self._recompute,) = (each for each in later if isinstance(each, Recompute))
        self._later = [each for each in later if each is not self._recompute]
        self._unit = compiler.run([*early, _CutAtLayers(recompute=self._recompute)])
        self.layers, self.num_layers, self.most_stages = self._unit.get(_SLABS)
        self.bucket_limit = compiler.options.max_memory_size
        self.plain = self._finished([])
        self.figures = functools.cache(self._figures)

    def _finished(self, first: Sequence[Recompute]) -> Unit:
        unit = self._unit.clone()
        run_passes([*first, *self._later], unit)
        return unit

    def _figures(self, granularity: Granularity | None) -> Floats:
        unit = self.plain
        if granularity:
            update = {"recompute_granularity": granularity}
            try:
                unit = self._finished([self._recompute.model_copy(update=update)])
            except ConfigError:  # The model has nothing to recompute at that granularity.
                return self.figures(None)
        overhead = CostModel(unit).hardware.job_seconds
        return np.array([_row(each, overhead) for each in StageProfiler(unit).all_figures()]).T


def _row(slab: StageFigures, overhead: float) -> list[float]:
    """Leaves out what slabs pay only once when they share a stage: a job's overhead, and a
    value that two of them keep."""
    f, i, w, _ = jobs = slab.jobs
    return [
        *(max(0.0, job.seconds - overhead) for job in (f, i, w)),
        *(f.left_bytes - slab.doubled_bytes, -w.left_bytes, jobs.transient_bytes),
        *(slab.received_bytes, slab.feed_bytes),
    ]
