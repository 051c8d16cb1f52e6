"""Sharing out each stage's weights, gradients and optimizer state among the replicas."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from pydantic import PositiveInt

from paddle_pp_passes.errors import MemoryLimitError
from paddle_pp_passes.ir import labels, ops, views
from paddle_pp_passes.ir.distributed.sharding import (
    Bucket,
    Form,
    Sharding,
    bucket_runs,
    flats_needed,
    state_values,
)
from paddle_pp_passes.ir.distributed.topology import MeshAxis
from paddle_pp_passes.ir.labels import Role
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import State, StateKind
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import value_id
from paddle_pp_passes.options import DEFAULT_BUCKET_BYTES, Budget, Bytes
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.units import format_bytes

# A stage in one bucket would be whole whenever it ran, and nothing could overlap its gather.
_BUCKETS_PER_STAGE = 8
_SMALL_BUCKET_BYTES = 64 * 2**10
# A budget should hold the buckets on both sides of an op, and those that are on their way.
_BUCKETS_PER_BUDGET = 4


class _BucketKey(NamedTuple):
    """What the weights of one bucket agree in."""

    stages: tuple[int, ...]
    read_as: tuple[Form, ...]
    is_trained: bool
    is_reused: bool
    """Several forward ops read it, perhaps far apart, so it should keep no other weight waiting."""
    dtype: str
    across: MeshAxis
    group: MeshAxis


class _Use(NamedTuple):
    form: Form
    role: Role | None
    writes: bool


@register_pass
class Shard(Pass):
    """Packs each stage's weights into buckets, and declares this replica's shard of each.

    Buffers, and parameters that the forward itself changes, stay whole. So do frozen parameters
    below ZeRO level 3.
    """

    name: ClassVar[str] = "pp_shard"
    requires = (Fact.MODEL, Fact.STAGES, Fact.ACCUMULATORS, Fact.SCHEDULE)
    provides = (Fact.SHARDS,)
    conflicts = (Fact.REDUCTIONS, Fact.JOBS)

    sharding_stage: Literal[1, 2, 3] = 1
    sharding_degree: PositiveInt | None = None
    """By default all replicas. A weight with fewer gets the most that divides both."""
    max_memory_size: Bytes = DEFAULT_BUCKET_BYTES
    """The most bytes in one bucket. A larger weight has a bucket of its own."""
    gather_budget: Budget | None = None
    """By default what the neediest op reads, and two more buckets."""

    def run(self, unit: Unit) -> None:
        kinds = self._weights_by_kind(unit)
        if self.sharding_stage == 3:
            sharding = self._fit_budget(unit, kinds)
        else:
            sharding = self._lay_out(unit, kinds, self.max_memory_size)
        unit.sharding = sharding
        sharding.gather_rings(unit.rings)  # Numbered now, since the runtime may need them too.
        for bucket in sharding.buckets:
            gradients = [bucket.gradient] if bucket.is_trained else []
            for flat in dict.fromkeys((bucket.master, *bucket.read, *gradients)):
                unit.states |= {s.name: s for s in flat.states(whole=sharding.is_whole(flat))}

    def _weights_by_kind(self, unit: Unit) -> dict[_BucketKey, list[State]]:
        """Each list is in order of first use, so that a bucket serves neighbouring ops."""
        uses = _uses(unit)
        kinds: dict[_BucketKey, list[State]] = defaultdict(list)
        for key in dict.fromkeys((*uses, *unit.weight_stages)):
            weight, own = unit.states[key], uses[key]
            is_trained = state.slot_name(key, state.GRADIENT_SLOT) in unit.states
            is_wanted = is_trained or (self.sharding_stage == 3 and _is_parameter(unit, key))
            replicas, _ = unit.mesh.reductions(weight.partial_gradient)
            degree = math.gcd(replicas.size, self.sharding_degree or replicas.size)
            if is_wanted and degree > 1 and weight.type.numel and not any(u.writes for u in own):
                read_as = tuple(sorted({use.form for use in own}, key=str))
                is_reused = sum(use.role is Role.FORWARD for use in own) > 1
                details = unit.weight_stages[key], read_as, is_trained, is_reused, weight.type.dtype
                kinds[_BucketKey(*details, *replicas.cut(degree))].append(weight)
        return kinds

    def _lay_out(
        self, unit: Unit, kinds: Mapping[_BucketKey, Sequence[State]], limit: int
    ) -> Sharding:
        stage_bytes: dict[int, int] = defaultdict(int)
        for kind, weights in kinds.items():
            for stage in kind.stages:
                stage_bytes[stage] += sum(weight.type.nbytes for weight in weights)
        # One layout serves the masters and their copies, so the narrowest dtype decides.
        alignment = views.aligned_elements(unit.target.alignment, "float16")
        buckets = []
        for kind, weights in kinds.items():
            share = max(stage_bytes[kind.stages[0]] // _BUCKETS_PER_STAGE, _SMALL_BUCKET_BYTES)
            details = kind.stages, kind.read_as, kind.is_trained, kind.across, kind.group
            buckets += [
                Bucket(run, *details, unit.index(kind.group), alignment)
                for run in bucket_runs(weights, min(limit, share), kind.group.size, alignment)
            ]
        return Sharding(self.sharding_stage, buckets)

    def _fit_budget(self, unit: Unit, kinds: Mapping[_BucketKey, Sequence[State]]) -> Sharding:
        """Make the buckets smaller until every op's own fit into the budget."""
        budget, limit = self.gather_budget, self.max_memory_size
        if budget is not None:
            limit = 0 if budget == "least" else min(limit, budget // _BUCKETS_PER_BUDGET)
        for tried in dict.fromkeys((limit, limit // _BUCKETS_PER_BUDGET, 0)):
            sharding = self._lay_out(unit, kinds, tried)
            need, names = _largest_need(unit, sharding)
            if not isinstance(budget, int):
                sharding.budget = need + (0 if budget else sharding.lookahead_bytes)
                return sharding
            if need <= budget:
                sharding.budget = budget
                return sharding
        raise MemoryLimitError(
            f"gather_budget is {budget} bytes, but one op reads {' and '.join(names)} whole; "
            f"the least budget that works is {need} bytes ({format_bytes(need)})"
        )


def _uses(unit: Unit) -> dict[str, list[_Use]]:
    """How the ops read or write each weight, by the weight's key."""
    state_of = state_values(unit.program, unit.states)
    uses: dict[str, list[_Use]] = defaultdict(list)
    for op in (each for each in ops.ops_of(unit.program) if not is_copied_to_users(each)):
        for value in map(value_id, tensor_inputs(op)):
            used = state_of.get(value)
            if used and used.kind in (StateKind.WEIGHT, StateKind.WORKING_COPY):
                form, writes = (
                    Form(used.slot, used.type.dtype),
                    value in map(value_id, ops.mutated(op)),
                )
                uses[str(used.key)].append(_Use(form, labels.role(op), writes))
    return uses


def _is_parameter(unit: Unit, key: str) -> bool:
    weight = unit.model.weights[key]
    return weight.full_type.is_float and hasattr(weight.tensor, "trainable")


def _largest_need(unit: Unit, sharding: Sharding) -> tuple[int, list[str]]:
    """The most bytes that must be gathered for one op, and the weights that this op reads."""
    needs = [
        (sum(flat.type.nbytes for flat in flats_needed(reads)), [str(r.weight.key) for r in reads])
        for _, reads in sharding.reads(unit.program, unit.states)
    ]
    return max(needs, default=(0, []), key=lambda need: need[0])
