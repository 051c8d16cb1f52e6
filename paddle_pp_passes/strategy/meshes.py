"""Finding the pipeline in the engine's whole program, while it still has every rank's ops.

Each op there has a process mesh. The meshes that the activations pass through are the pipeline
ranks, and each visit to one is a stage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.labels import Role
from paddle_pp_passes.ir.values import Operation, ValueId, value_id

RESHARD = "dist_op.reshard"


@dataclass(frozen=True)
class MeshRoute:
    meshes: tuple[Any, ...]
    """Each pipeline rank's."""
    visits: tuple[int, ...]
    """The pipeline ranks in the order in which a micro-batch passes through them."""

    def rank_of(self, mesh: Any) -> int | None:
        """None for a mesh that spans pipeline ranks, and for no mesh."""
        return self.rank_of_processes(mesh.process_ids) if mesh is not None else None

    def rank_of_processes(self, processes: Sequence[int]) -> int | None:
        holding = (r for r, m in enumerate(self.meshes) if set(processes) <= set(m.process_ids))
        return next(holding, None)


def mesh_of(op: Operation) -> Any:
    """Where `op` leaves its result, or None."""
    if op.name() == RESHARD:
        return op.result(0).dist_attr().process_mesh
    return op.dist_attr.process_mesh if op.dist_attr else None


def find_route(all_ops: Sequence[Operation]) -> MeshRoute:
    spine = _activation_ops(all_ops)
    computing = [op for op in spine if op.name() != RESHARD and mesh_of(op) is not None]
    by_processes = {frozenset(mesh.process_ids): mesh for mesh in map(mesh_of, computing)}
    # Experts, for one, live on parts of their stage's mesh.
    outermost = [m for own, m in by_processes.items() if not any(own < o for o in by_processes)]
    route = MeshRoute(tuple(outermost), ())
    visits: list[int] = []
    reached: dict[ValueId, int] = {}
    for op in spine:
        at = max(reached.get(value_id(value), 0) for value in ops.inputs(op))
        rank = route.rank_of(mesh_of(op)) if op.name() != RESHARD else None
        if rank is not None:
            if rank not in visits[at:]:
                visits.append(rank)
            at = visits.index(rank, at)
        reached |= dict.fromkeys(map(value_id, ops.outputs(op)), at)
    return MeshRoute(route.meshes, tuple(visits))


def _activation_ops(all_ops: Sequence[Operation]) -> list[Operation]:
    """The forward ops that depend on both the batch and a weight. Masks and labels do not."""
    from_batch: set[ValueId] = set()
    from_weights: set[ValueId] = set()
    found = []
    for op in all_ops:
        read = set(map(value_id, ops.inputs(op)))
        reads_batch, reads_weight = bool(read & from_batch), bool(read & from_weights)
        if reads_batch or ops.feed_name(op):
            from_batch.update(map(value_id, ops.outputs(op)))
        if reads_weight or op.name() == "builtin.parameter":
            from_weights.update(map(value_id, ops.outputs(op)))
        if reads_batch and reads_weight and labels.role(op) is Role.FORWARD:
            found.append(op)
    return found
