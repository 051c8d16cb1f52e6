"""Summing sharded gradients, so that each replica ends with the sum of its own slice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

import paddle

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.distributed.collectives import reduce_scatter
from paddle_pp_passes.ir.distributed.sharding import Bucket
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.step.state import StateKind
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.gradients.reduce_gradients import Owners, reduce_tied
from paddle_pp_passes.schedule import Kind


@register_pass
class ScatterGradients(Pass):
    """Reduce-scatters the gradients, so that each replica ends with the sum for its own shard.

    ZeRO level 1 does so once per step. Levels 2 and 3 have no whole accumulators: each backward
    reduce-scatters a bucket as soon as it has all its terms, and adds the result to the shard.
    """

    name: ClassVar[str] = "pp_scatter_gradients"
    requires = (Fact.MODEL, Fact.SCHEDULE, Fact.SHARDS)
    provides = (Fact.SCATTERS,)
    conflicts = (Fact.REDUCTIONS, Fact.JOBS)

    def run(self, unit: Unit) -> None:
        if unit.sharding.level > 1:
            for additions in _additions_by_job(unit):
                _scatter_in_backward(unit, additions)
        owners = Owners(unit)
        for bucket in (each for each in unit.sharding.buckets if each.is_trained):
            holders = owners.of(bucket.stages)
            for rank, stage in holders.items():
                _finish_shard(unit, bucket, stage)
                reduce_tied(unit, bucket.gradient.shard_name, rank, list(holders))


# The ops that add a term to an accumulator, each with its weight's key.
_Additions = list[tuple[str, Operation]]


def _additions_by_job(unit: Unit) -> list[dict[Bucket, _Additions]]:
    """Within a job, buckets come in the order in which they become complete."""
    jobs: dict[object, dict[Bucket, _Additions]] = defaultdict(dict)
    for op in ops.ops_of(unit.program):
        for value in ops.mutated(op):
            target = unit.states.get(ops.state_of(value) or "")
            if target and target.kind is StateKind.GRADIENT and unit.sharding.missing(target):
                job, key = jobs[labels.stage(op), labels.job(op)], str(target.key)
                bucket = unit.sharding.bucket_of[key]
                job[bucket] = [*job.pop(bucket, []), (key, op)]
    return list(jobs.values())


def starts_convoy(sizes: Iterable[int]) -> Iterator[bool]:
    """For each of a job's buckets in turn, whether compute first waits for all that are under way.

    Smaller buckets follow a large one without a wait, up to half of its bytes in all. Otherwise a
    bias, which is whole just after its matrix, would leave the matrix's sum nothing to hide behind.
    """
    room = 0
    for nbytes in sizes:
        yield (is_first := nbytes > room)
        room = nbytes // 2 if is_first else room - nbytes


def _scatter_in_backward(unit: Unit, buckets: dict[Bucket, _Additions]) -> None:
    arriving: list[tuple[Bucket, Value]] = []

    def add_to_shard(*, waits: bool = True) -> None:
        for bucket, part in arriving:
            total = builder.add_in_place(unit.refer(bucket.gradient.shard_name), part)
            if not waits:
                stream = collectives.own_stream(part.get_defining_op())
                streams.set_stream(total.get_defining_op(), stream)
        arriving.clear()

    firsts = list(starts_convoy(bucket.gradient.type.nbytes for bucket in buckets))
    for (bucket, additions), is_first in zip(buckets.items(), firsts, strict=True):
        sums, last = _sum_terms(additions), additions[-1][1]
        ring = unit.rings.scatter(bucket.group).id
        with builder.inserting(Label.of(last), before=last):
            if is_first:  # Only now, so that the earlier ones travelled while this was computed.
                add_to_shard()
            arriving.append((bucket, reduce_scatter(_flatten(bucket, sums), ring, bucket.degree)))
    # The last convoy travels beside the next job. Some wait must stay, or gradients would pile up.
    with builder.inserting(Label.of(last)):
        add_to_shard(waits=sum(firsts) == 1 or not unit.target.has_streams)
    for additions in buckets.values():
        for _, op in additions:
            op.erase()


def _sum_terms(additions: _Additions) -> dict[str, Value]:
    sums: dict[str, Value] = {}
    for key, op in additions:
        with builder.inserting(Label.of(op), before=op):
            sums[key] = sums[key] + op.operand_source(1) if key in sums else op.operand_source(1)
    return sums


def _flatten(bucket: Bucket, sums: dict[str, Value]) -> Value:
    flat = bucket.gradient.type
    _, *ends = *bucket.offsets.values(), flat.numel
    parts = []
    for weight, end in zip(bucket.weights, ends, strict=True):
        padding = end - bucket.offsets[weight.name]
        if weight.name in sums:
            parts.append(sums[weight.name].reshape([weight.type.numel]))
            padding -= weight.type.numel
        if padding:
            parts.append(paddle.zeros([padding], flat.dtype))
    return paddle.concat(parts) if len(parts) > 1 else parts[0]


def _finish_shard(unit: Unit, bucket: Bucket, stage: int) -> None:
    """Leave in the gradient's shard the sum over all replicas."""
    gradient, label = bucket.gradient, Label(Role.OPTIMIZE, stage, Kind.REDUCE_GRAD)
    is_whole = unit.sharding.is_whole(gradient)
    with builder.inserting(label):
        part = unit.refer(gradient.name if is_whole else gradient.shard_name)
        if is_whole:
            part = reduce_scatter(part, unit.rings.scatter(bucket.group).id, bucket.degree)
        # On the collective's own stream, whose pool then needs room for one result and not for all.
        if is_at_once := is_whole and unit.target.has_streams:
            for op in _keep_only(unit, bucket, part):
                streams.set_stream(op, collectives.own_stream(part.get_defining_op()))
            part = unit.refer(gradient.shard_name)
        if bucket.across.size > 1:
            part = collectives.all_reduce_in_place(part, unit.rings.over(bucket.across).id)
            collectives.keep_alone(part.get_defining_op())
    if is_whole and not is_at_once:
        first_stage = unit.first_stage(unit.schedule.placement[stage])
        with builder.inserting(replace(label, stage=first_stage, job=Kind.TOTALS)):
            _keep_only(unit, bucket, part)


def _keep_only(unit: Unit, bucket: Bucket, part: Value) -> list[Operation]:
    """Clear the whole gradient for the next step, and put `part` into its shard."""
    cleared = builder.zero_in_place(unit.refer(bucket.gradient.name))
    kept = builder.overwrite(unit.refer(bucket.gradient.shard_name), part)
    return [cleared.get_defining_op(), kept.get_defining_op()]
