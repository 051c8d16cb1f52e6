"""Making the engine's sends and receives those that a schedule expects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.values import Operation, Program
from paddle_pp_passes.paddle_internals.engine import ReshardPasses, copy_dist_attr_with_new_member
from paddle_pp_passes.paddle_internals.private import _C_ops
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.strategy.meshes import MeshRoute
from paddle_pp_passes.strategy.stages import crosses_ranks


class Hop(NamedTuple):
    """A value passes between two neighbouring stages on different ranks."""

    source: int
    target: int

    def label(self, *, sending: bool) -> Label:
        if self.source < self.target:
            role, job = Role.FORWARD, Kind.SEND_F if sending else Kind.RECV_F
        else:
            role, job = Role.BACKWARD, Kind.SEND_B if sending else Kind.RECV_B
        return Label(role, self.source if sending else self.target, job)


def separate_transfers(program: Program) -> None:
    """Let a reshard either move a value or change its layout, and let no two do the same."""
    ReshardPasses.decompose_reshard_pass(program)
    ReshardPasses.fold_reshard_pass(program)


def find_hops(program: Program, route: MeshRoute, placement: Sequence[int]) -> list[Hop]:
    """Relay what skips stages, as `pp_transfer` does. Returns all hops, in program order."""
    with builder.editing(program):
        for op in _transfers(program, route):
            _relay(op, route, placement)
    ReshardPasses.fold_reshard_pass(program)
    return [
        Hop(labels.stage_of(op) - _step(op), labels.stage_of(op))
        for op in _transfers(program, route)
    ]


def _transfers(program: Program, route: MeshRoute) -> list[Operation]:
    per_batch = (op for op in ops.ops_of(program) if labels.role(op) is not Role.OPTIMIZE)
    return [op for op in per_batch if crosses_ranks(op, route)]


def _step(op: Operation) -> int:
    return 1 if labels.role(op) is Role.FORWARD else -1


def _relay(op: Operation, route: MeshRoute, placement: Sequence[int]) -> None:
    value, step, target = op.operand_source(0), _step(op), labels.stage(op)
    if target is None:
        raise CompileError(
            f"the backward reads a result of {ops.describe(value.get_defining_op())} on another "
            "mesh than the forward does; recompute only what lies within one stage"
        )
    home = route.rank_of(value.dist_attr().process_mesh)
    start = target
    while placement[start] != home:
        start -= step
    arrivals = [
        stage
        for stage in range(start + step, target + step, step)
        if placement[stage] != placement[stage - step]
    ]
    for stage in arrivals:
        there = op.result(0).dist_attr()
        if stage != arrivals[-1]:
            mesh = route.meshes[placement[stage]]
            there = copy_dist_attr_with_new_member(there, new_process_mesh=mesh)
        with builder.inserting(Label(labels.role(op), stage), before=op):
            value = _C_ops.reshard_v2(value, there)
    op.result(0).replace_all_uses_with(value)
    op.erase()


def label_transfers(
    transfers: Sequence[Operation], hops: Sequence[Hop], placement: Sequence[int], rank: int
) -> None:
    """The engine turns each hop into a send on one rank and a receive on the other, in order."""
    own = [hop for hop in hops if rank in (placement[hop.source], placement[hop.target])]
    sending = [placement[hop.source] == rank for hop in own]
    if sending != [op.name() == collectives.SEND for op in transfers]:
        raise CompileError(
            "Paddle did not turn the reshards between stages into plain sends and receives; "
            "give the meshes of all stages the same shape"
        )
    for op, hop, is_send in zip(transfers, own, sending, strict=True):
        hop.label(sending=is_send).apply(op)
