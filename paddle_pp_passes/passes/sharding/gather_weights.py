"""ZeRO level 3: gathering weights within the jobs that read them."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, NamedTuple

import paddle

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.ir import builder, labels, views
from paddle_pp_passes.ir.distributed.collectives import all_gather
from paddle_pp_passes.ir.distributed.sharding import FlatBucket, Read, flats_needed
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import OpGroup, Splitter, SubProgram, is_copied_to_users
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.sharding.op_graph import GraphBuilder, work_ops
from paddle_pp_passes.schedule.ops import NodeKind, OpGraph, OpNode, Policy, choose_loads, order_ops


class _Reader(NamedTuple):
    """An op, its reads of sharded weights, and the graph node that gathers each bucket for it."""

    op: Operation
    reads: list[Read]
    gathers: dict[FlatBucket, int]


@register_pass
class GatherWeights(Pass):
    """Inserts all-gathers for the weights that a job does not find gathered, and orders its ops.

    An op reads a weight through a view of its gathered bucket, so nothing is copied. Compute waits
    for the gather where the view is made, and the executor frees the bucket with its last view. The
    pass reports the simulated `SimulatedRun` of each program that gathers, by the program's name.
    """

    name: ClassVar[str] = "pp_gather_weights"
    requires = (Fact.SHARDS, Fact.KEPT_WEIGHTS, Fact.JOBS)
    provides = (Fact.GATHERS,)
    conflicts = (Fact.STREAMS, Fact.SKIP_GC)

    gather_policy: Policy = "prefetch"

    def run(self, unit: Unit) -> None:
        unit.put(self.report, {})
        model = CostModel(unit, PlanSizes(unit))
        for rank, plan in unit.plans.items():
            programs = {
                name: self._rewrite(unit, model, name, p) for name, p in plan.programs.items()
            }
            unit.plans[rank] = replace(plan, programs=programs)
        unit.states = {name: s for name, s in unit.states.items() if not unit.sharding.missing(s)}

    def _rewrite(
        self, unit: Unit, model: CostModel, name: str, subprogram: SubProgram
    ) -> SubProgram:
        reads = {
            op.id(): found for op, found in unit.sharding.reads(subprogram.program, unit.states)
        }
        if not reads:
            return subprogram
        all_ops = work_ops(subprogram)
        readers = [(op, reads.get(op.id(), [])) for op in all_ops]
        room = unit.sharding.room[labels.stage_of(all_ops[0])]
        # To hold a bucket for a later op saves a gather, but may leave no room to gather ahead.
        ahead = unit.sharding.typical_bytes if self.gather_policy == "prefetch" else 0
        sizes = [{flat: flat.type.nbytes for flat in flats_needed(own)} for _, own in readers]
        many, few = (choose_loads(sizes, held) for held in (room, room - ahead))
        options = []
        for loads, served in [many] if many == few else [many, few]:
            graph, meanings = _graph(unit, model, subprogram, readers, loads, served)
            order = order_ops(graph, self.gather_policy, room)
            options.append(
                (graph.simulate(order), [(n, meanings[n]) for n in order if n in meanings])
            )
        unit.get(self.report)[name], steps = min(options, key=lambda option: option[0].seconds)
        with builder.editing(subprogram.program):
            ordered = _emit(unit, steps, all_ops[0])
        return Splitter(subprogram.program).copy(OpGroup(ordered), set())


def gather(unit: Unit, flat: FlatBucket) -> Value:
    """Insert the all-gather of `flat`."""
    bucket = flat.bucket
    # Evaluation may read a weight in a dtype that training keeps no copy in.
    source = flat if flat in bucket.read else bucket.master
    if source.shard_name not in unit.states:
        held = source.states(whole=unit.sharding.is_whole(source))
        unit.states |= {each.name: each for each in held if each.key is None}
    shard = unit.refer(source.shard_name).astype(flat.form.dtype)
    return all_gather(shard, unit.rings.gather(bucket.group).id, bucket.degree)


def _graph(
    unit: Unit,
    model: CostModel,
    subprogram: SubProgram,
    readers: list[tuple[Operation, list[Read]]],
    loads: list[FlatBucket],
    served: list[dict[FlatBucket, int]],
) -> tuple[OpGraph, dict[int, FlatBucket | _Reader]]:
    """The scheduler's graph of the job, and the gather or op that each node stands for."""
    graph = GraphBuilder(subprogram, unit.buffer_of)
    nodes = []
    for flat in loads:
        replicas, nbytes = unit.rings.gather(flat.bucket.group).groups[0], flat.type.nbytes
        seconds = model.collective_seconds("all_gather", nbytes, replicas)
        nodes.append(graph.add(OpNode(NodeKind.GATHER, seconds, nbytes)))
    meanings: dict[int, FlatBucket | _Reader] = dict(zip(nodes, loads, strict=True))
    for (op, reads), own in zip(readers, served, strict=True):
        gathers = {flat: nodes[load] for flat, load in own.items()}
        node = graph.add_op(op, model.seconds(op), list(gathers.values()))
        meanings[node] = _Reader(op, reads, gathers)
    return OpGraph(graph.nodes), meanings


def _emit(
    unit: Unit, order: list[tuple[int, FlatBucket | _Reader]], first: Operation
) -> list[Operation]:
    """Insert the gathers and views before `first`, and return all of the job's ops in `order`."""
    ordered: list[Operation] = []
    gathered: dict[int, Value] = {}
    # One view for all readers: the executor may overwrite a value at its last use.
    made: dict[tuple[int, str], Value] = {}

    def stand_in(read: Read, node: int | None) -> Value:
        weight = read.weight
        if node is None:
            return paddle.empty(weight.type.shape, weight.type.dtype)
        if (node, weight.name) not in made:
            offset = read.flat.bucket.offsets[str(weight.key)]
            made[node, weight.name] = views.view(gathered[node], weight.type.shape, offset)
        return made[node, weight.name]

    for node, step in order:
        if isinstance(step, FlatBucket):
            label = Label(labels.role(first), labels.stage(first), labels.job(first))
            with builder.inserting(label, before=first) as added:
                gathered[node] = gather(unit, step)
            ordered += added
            continue
        if step.reads:
            with builder.inserting(Label.of(step.op), before=first) as added:
                values = {
                    value_id(r.value): stand_in(r, step.gathers.get(r.flat)) for r in step.reads
                }
            builder.redirect(step.op, values)
            ordered += added
        ordered.append(step.op)
    return [op for op in ordered if not is_copied_to_users(op)]
