"""How long ops and messages take on a unit's hardware."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_pp_passes.hardware import Hardware, Link, usual
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.sizes import Sizes
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits import Family, traits_of
from paddle_pp_passes.ir.traits.call import SizedOp
from paddle_pp_passes.ir.traits.work import (
    NOMINAL_SIZE,
    kernel_name,
    size_in_bytes,
    work_of,
)
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, dtype_name, tensors_among


class CostModel:
    """A roofline: an op takes as long as its arithmetic, or as moving its bytes."""

    def __init__(
        self, unit: Unit, sizes: Sizes | None = None, imbalance: float | None = None
    ) -> None:
        """`sizes` is for ops other than those of the unit's one program."""
        imbalance = imbalance or unit.expert_imbalance
        self.hardware: Hardware = unit.hardware or usual(unit.device)
        sizes = sizes or Sizes(op for each in [unit.program] for op in ops.ops_of(each))
        self.shape_of = sizes.given(unit.typical_shapes, NOMINAL_SIZE, imbalance)
        self.largest_shape_of = sizes.given(unit.largest_shapes, NOMINAL_SIZE, imbalance)
        hardware, mesh = self.hardware, unit.mesh
        self._groups = {ring.id: sorted(ring.groups[0]) for ring in unit.rings.all()}
        ranks_per_node = min(mesh.size, hardware.devices_per_node or mesh.size)
        cores = (hardware.cores or ranks_per_node) / ranks_per_node
        self._speed = hardware.efficiency * min(1.0, cores)
        # On a CPU only the products use more than one thread.
        self._threads = max(1, int(cores))
        self.bytes_per_second = hardware.bytes_per_second * self._speed
        self.pipeline_link = hardware.link_between(0, mesh.replica(0)[-1])
        self._ring_links: dict[tuple[int, int, int], Link] = {}
        self._known: dict[tuple[object, ...], float] = {}

    def seconds(self, op: Operation) -> float:
        if is_copied_to_users(op):
            return 0.0
        if op.num_regions():
            return sum(self.seconds(inner) for block in op.blocks() for inner in block.ops)
        if op.name() in collectives.COLLECTIVES:
            return self._collective_op_seconds(op)
        # Layers repeat, and so do their ops.
        tensors = tensors_among((*tensor_inputs(op), *op.results()))
        dtypes = (tensors[0].dtype, tensors[-1].dtype) if tensors else ()
        key = kernel_name(op), *dtypes, *map(tuple, map(self.shape_of, tensors))
        if key not in self._known:
            self._known[key] = self._kernel_seconds(op)
        return self._known[key]

    def _kernel_seconds(self, op: Operation) -> float:
        work, hardware = work_of(op, self.shape_of), self.hardware
        if not work.bytes or op.name() in collectives.TRANSFERS:
            return 0.0
        moving = work.bytes / self.bytes_per_second
        if work.flops:
            computing = work.flops / self._flops_per_second(op)
            # A core packs its operands before it multiplies them; a GPU does both at once.
            both = max(computing, moving) if hardware.target.has_streams else computing + moving
            # A core goes from one product to the next at no cost.
            kernels = self._launches(op) if hardware.target.has_streams else 1
            return kernels * hardware.op_seconds + both
        if rate := hardware.elements_per_second.get(kernel_name(op)):
            moving = work.elements / (rate * self._speed)
        return hardware.op_seconds + moving

    def host_seconds(self, op: Operation) -> float:
        """How long the host takes to queue `op` on a device, which may still be at earlier ones."""
        if op.num_regions():
            return sum(self.host_seconds(inner) for block in op.blocks() for inner in block.ops)
        if is_copied_to_users(op) or op.name() in ops.UNPACKING or op.name() in ops.NAMING:
            return 0.0
        if traits_of(op).is_product:
            return self._launches(op) * self.hardware.product_launch_seconds
        return self.hardware.launch_seconds

    def _launches(self, op: Operation) -> float:
        rule = traits_of(op).launches
        return rule(SizedOp(op, self.shape_of)) if rule else 1

    def peak_flops_per_second(self, op: Operation) -> float:
        """One rank's peak rate in the dtype of this product."""
        rates: dict[str, float] = dict(self.hardware.flops_per_second.items())
        rate = rates.get(dtype_name(tensor_inputs(op)[0].dtype), min(rates.values()))
        return rate * self._threads

    def _flops_per_second(self, op: Operation) -> float:
        share = {
            Family.CONVOLUTION: self.hardware.convolution_efficiency,
            Family.ATTENTION: self.hardware.attention_efficiency,
        }.get(traits_of(op).family, 1)
        return self.peak_flops_per_second(op) * share * self._speed

    def collective_seconds(self, kind: str, nbytes: float, group: Sequence[int]) -> float:
        """Among the rising ranks of `group`. `nbytes` is the whole tensor's, not a shard's."""
        if len(group) == 1:
            return 0.0
        row = collectives.collective(f"pd_op.{kind}")
        if row.connects_pairs and self.hardware.target.has_streams:
            return self.hardware.op_seconds + self.hardware.pairwise_seconds(nbytes, group)
        if (key := (group[0], group[-1], len(group))) not in self._ring_links:
            self._ring_links[key] = self._ring_link(group)
        link = self._ring_links[key]
        rounds = row.rounds(self.hardware, link, len(group))
        return self.hardware.op_seconds + rounds * link.gather_seconds(nbytes, len(group))

    def _ring_link(self, group: Sequence[int]) -> Link:
        """Between nodes, a collective runs a ring through each member's network adapter."""
        hardware, node = self.hardware, self.hardware.devices_per_node
        link = hardware.link_between(group[0], group[-1])
        if link is hardware.link or node is None:
            return link
        adapters = sum(rank // node == group[0] // node for rank in group[:node])
        rate = min(adapters * link.bytes_per_second, hardware.link.bytes_per_second)
        return link.model_copy(update={"bytes_per_second": max(rate, link.bytes_per_second)})

    def _collective_op_seconds(self, op: Operation) -> float:
        # The rings of an imported program are Paddle's own.
        group = self._groups.get(collectives.ring_id(op), (0, 1))
        ends = (*ops.inputs(op), *ops.outputs(op))
        nbytes = max((size_in_bytes(value, self.shape_of) for value in ends), default=0)
        return self.collective_seconds(ops.short_name(op), nbytes, group)
