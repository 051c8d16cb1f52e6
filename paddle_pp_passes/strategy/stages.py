"""Giving the ops of the engine's whole program their stages, by dataflow.

Paddle's chunk ids come from counting layers, which fits neither a V nor an uneven placement.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.values import Operation, ValueId, users, value_id
from paddle_pp_passes.strategy.meshes import RESHARD, MeshRoute, mesh_of


def label_stages(
    all_ops: Sequence[Operation], route: MeshRoute, placement: Sequence[int], seg_method: str
) -> None:
    """Label what depends on the batch, in the first stage of its mesh that has its inputs.

    The other ops, such as a weight's cast or a recomputation, later join their first user.
    """
    forward = [op for op in all_ops if labels.role(op) is Role.FORWARD]
    feeds = [op.result(0) for op in all_ops if ops.feed_name(op)]
    stages = _Stages(route, placement)
    stages.spread(forward, dict.fromkeys(map(value_id, feeds), 0), step=1)
    for _, run in groupby(range(len(placement)), key=placement.__getitem__):
        _share_out(forward, list(run), route, seg_method)

    backward = [op for op in all_ops if labels.role(op) is Role.BACKWARD]
    if seed := next((op for op in backward if not ops.is_source(op)), None):
        Label(stage=len(placement) - 1).apply(seed)
        stages.remember_forward(all_ops)
        stages.spread(
            backward, dict.fromkeys(map(value_id, seed.results()), len(placement) - 1), -1
        )


def crosses_ranks(op: Operation, route: MeshRoute) -> bool:
    if op.name() != RESHARD:
        return False
    source = route.rank_of(op.operand_source(0).dist_attr().process_mesh)
    return source is not None and source != route.rank_of(mesh_of(op))


class _Stages:
    def __init__(self, route: MeshRoute, placement: Sequence[int]) -> None:
        self._route = route
        self._placement = placement
        self._made_in: dict[ValueId, int] = {}

    def spread(self, some_ops: Sequence[Operation], reached: dict[ValueId, int], step: int) -> None:
        """From the values in `reached`, towards later (`step` 1) or earlier stages (-1)."""
        for op in some_ops:
            known = [reached[key] for key in map(value_id, ops.inputs(op)) if key in reached]
            if not known and step == 1 and crosses_ranks(op, self._route):
                source = self._route.rank_of(op.operand_source(0).dist_attr().process_mesh)
                known = [self._placement.index(source)]
            if not known:
                continue
            stage = max(known) if step == 1 else min(known)
            rank = self._route.rank_of(mesh_of(op))
            if rank is not None:
                stage = self._next_on(rank, stage, step, op)
                stage = stage if step == 1 else self._beside_its_forward(op, stage)
                Label(stage=stage).apply(op)
            elif crosses_ranks(op, self._route):
                raise CompileError(
                    f"{ops.describe(op)} spreads a value from one stage over several in every "
                    "micro-batch, which stops a pipeline; reshard it to the one mesh that needs it"
                )
            reached |= dict.fromkeys(map(value_id, ops.outputs(op)), stage)

    def remember_forward(self, all_ops: Sequence[Operation]) -> None:
        """Note the forward stage of each activation, recomputed ones included."""
        recomputed: dict[int, int] = {}
        for op in all_ops:
            stage = labels.stage(op) if labels.role(op) is Role.FORWARD else None
            if op.has_attr("bwd_recompute_id"):
                stage = recomputed.get(op.int_attr("bwd_recompute_id"))
            elif op.has_attr("fwd_recompute_id") and stage is not None:
                recomputed[op.int_attr("fwd_recompute_id")] = stage
            if stage is not None:
                self._made_in |= dict.fromkeys(map(value_id, ops.outputs(op)), stage)

    def _latest_activation(self, op: Operation) -> int | None:
        keys = map(value_id, ops.inputs(op))
        return max((self._made_in[key] for key in keys if key in self._made_in), default=None)

    def _beside_its_forward(self, op: Operation, stage: int) -> int:
        """Where a V turns, two stages follow each other on one rank."""
        made_in = self._latest_activation(op)
        if made_in is None or made_in > stage or len(set(self._placement[made_in : stage + 1])) > 1:
            return stage
        return made_in

    def _next_on(self, rank: int, stage: int, step: int, op: Operation) -> int:
        for candidate in range(stage, len(self._placement) if step == 1 else -1, step):
            if self._placement[candidate] == rank:
                return candidate
        raise CompileError(
            f"{_describe(op)} runs on pipeline rank {rank}, and needs a value from stage "
            f"{stage}, which a micro-batch reaches later; put that value on an earlier mesh"
        )


def _describe(op: Operation) -> str:
    """A reshard that Paddle has added has no line, so its reader's stands for it."""
    while op.name() == RESHARD and (readers := users(op.result(0))):
        op = readers[0]
    return ops.describe(op)


def _share_out(
    forward: Sequence[Operation], run: list[int], route: MeshRoute, seg_method: str
) -> None:
    """Divide the ops in the first of some adjacent stages of one rank evenly among them."""
    own = [op for op in forward if labels.stage(op) == run[0] and not crosses_ranks(op, route)]
    if len(run) == 1 or not own:
        return
    layers = [_layer(op, seg_method) for op in own]
    starts = [layers.index(name) for name in dict.fromkeys(layers) if name]
    if len(starts) < len(run):
        starts = [index for index, op in enumerate(own) if _reads_weight(op)] or [0]
    for count, stage in enumerate(run[1:], 1):
        for op in own[starts[len(starts) * count // len(run)] :]:
            Label(stage=stage).apply(op)


def _layer(op: Operation, seg_method: str) -> str | None:
    """The layer around `op` whose class `vpp_seg_method` matches."""
    path = op.str_attr("struct_name") if seg_method and op.has_attr("struct_name") else ""
    found = path and re.search(f"({seg_method})[^/]*", path, re.IGNORECASE)
    return found[0] if found else None


def _reads_weight(op: Operation) -> bool:
    producers = (value.get_defining_op() for value in ops.inputs(op))
    return any(p is not None and p.name() == "builtin.parameter" for p in producers)
