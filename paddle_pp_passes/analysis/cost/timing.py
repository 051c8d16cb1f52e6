"""How long ops and messages take on a unit's hardware."""

from __future__ import annotations

import math
from collections.abc import Sequence

from paddle_pp_passes.analysis.memory.kernels import scratch_bytes
from paddle_pp_passes.hardware import Hardware, Link, nccl, usual
from paddle_pp_passes.hardware.description import ALL_TO_ALL_CHANNELS, MAX_P2P_CHANNELS
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.distributed import collectives, host_copies
from paddle_pp_passes.ir.sizes import Sizes
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits import Family, traits_of
from paddle_pp_passes.ir.traits.call import SizedOp
from paddle_pp_passes.ir.traits.families.attention import skips_half
from paddle_pp_passes.ir.traits.work import (
    NOMINAL_SIZE,
    Work,
    kernel_name,
    launches_nothing,
    size_in_bytes,
    work_of,
)
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, dtype_name, tensors_among

_QUERY_BLOCK = 128
_SCRATCH_PASSES = 3  # Attention's sums are zeroed, added to and read.


class CostModel:
    """A roofline: an op takes as long as its arithmetic, or as moving its bytes."""

    def __init__(
        self, unit: Unit, sizes: Sizes | None = None, imbalance: float | None = None
    ) -> None:
        """`sizes` is for ops other than those of the unit's one program."""
        imbalance = imbalance or unit.expert_imbalance
        self.hardware: Hardware = unit.hardware or usual(unit.device)
        sizes = sizes or Sizes(op for each in [unit.program] for op in ops.ops_of(each))
        self.sizes = sizes
        self.shape_of = sizes.given(unit.typical_shapes, NOMINAL_SIZE, imbalance)
        self.largest_shape_of = sizes.given(unit.largest_shapes, NOMINAL_SIZE, imbalance)
        hardware, mesh = self.hardware, unit.mesh
        self._groups = {ring.id: sorted(ring.groups[0]) for ring in unit.rings.all()}
        ranks_per_node = min(mesh.size, hardware.devices_per_node or mesh.size)
        self._ranks, self._is_gpu = mesh.size, hardware.target.has_streams
        cores = hardware.cores / ranks_per_node if hardware.cores and not self._is_gpu else 1
        self._speed = hardware.efficiency * min(1.0, cores)
        # On a CPU only the products use more than one thread.
        self._threads = max(1, int(cores))
        memory_speed = (hardware.memory_efficiency or hardware.efficiency) * min(1.0, cores)
        self.bytes_per_second = hardware.bytes_per_second * memory_speed
        self._pipeline_span = mesh.pipeline.stride * mesh.pp_degree
        link = self._slowest_link(range(self._pipeline_span))
        is_raised = mesh.experts.size > 1 and link is hardware.link
        channels = ALL_TO_ALL_CHANNELS if is_raised else MAX_P2P_CHANNELS
        rate = min(link.bytes_per_second, channels * (link.channel_bytes_per_second or math.inf))
        self.pipeline_link = link.model_copy(update={"bytes_per_second": rate})
        # The host queues a receive from each neighbour long before it is sent to, and it spins.
        self.unheld = 1 - self._share_of_device(channels * min(2, mesh.pp_degree - 1))
        self.host_rate = hardware.host_rate(mesh.size)
        self._duplex_rate = hardware.host_rate(mesh.size, both_ways=True)
        self._known: dict[tuple[object, ...], float] = {}

    def seconds(self, op: Operation) -> float:
        if is_copied_to_users(op):
            return 0.0
        if op.num_regions():
            return sum(self.seconds(inner) for block in op.blocks() for inner in block.ops)
        if op.name() in collectives.COLLECTIVES:
            return self._collective_op_seconds(op)
        if move := host_copies.move_of(op):
            nbytes = size_in_bytes(op.result(0), self.shape_of)
            is_update = labels.role(op) is labels.Role.OPTIMIZE
            return self.host_copy_seconds(nbytes, both_ways=is_update) if move.copies else 0.0
        if self._is_gpu and launches_nothing(op):
            return 0.0
        # Layers repeat, and so do their ops.
        tensors = tensors_among((*tensor_inputs(op), *op.results()))
        dtypes = (tensors[0].dtype, tensors[-1].dtype) if tensors else ()
        key: tuple[object, ...]
        key = kernel_name(op), *dtypes, *map(tuple, map(self.shape_of, tensors))
        if traits_of(op).family is Family.ATTENTION:
            key = *key, skips_half(op)
        if key not in self._known:
            self._known[key] = self._kernel_seconds(op)
        return self._known[key]

    def _kernel_seconds(self, op: Operation) -> float:
        work, hardware = work_of(op, self.shape_of), self.hardware
        if not work.bytes or op.name() in collectives.TRANSFERS:
            return 0.0
        moving = work.bytes / self.bytes_per_second
        if work.flops and self._is_gpu:
            fixed = hardware.product_seconds or hardware.op_seconds
            return self._launches(op) * fixed + self._gpu_seconds(op, work, moving)
        if work.flops:  # A core packs its operands before it multiplies them.
            return hardware.op_seconds + work.flops / self._flops_per_second(op) + moving
        if rate := hardware.elements_per_second.get(kernel_name(op)):
            if (rows := traits_of(op).scatters) and not traits_of(op).is_grad:  # Not its table's.
                adding = SizedOp(op, self.shape_of).size(rows) / (rate * self._speed)
                return hardware.op_seconds + max(moving, adding)
            return hardware.op_seconds + work.elements / (rate * self._speed)
        return hardware.op_seconds + moving / hardware.kernel_efficiencies.get(kernel_name(op), 1)

    def _gpu_seconds(self, op: Operation, work: Work, moving: float) -> float:
        hardware, traits = self.hardware, traits_of(op)
        by_kernel: dict[str, dict[int, float]] = dict(hardware.attention_by_head_size.items())
        shares = by_kernel.get(traits.stem)
        if not shares or traits.family is not Family.ATTENTION:
            shorter, longer = sorted((work.flops / self._flops_per_second(op), moving))
            return longer + hardware.unhidden_share * shorter
        batch, length, heads, size = self.shape_of(op.operand_source(0))
        padded = min((each for each in shares if each >= size), default=max(shares))
        rate = self.peak_flops_per_second(op) * self._speed * self.unheld * shares[padded]
        # The last wave of blocks leaves half of the multiprocessors idle.
        blocks = max(1, batch * heads * math.ceil(length / _QUERY_BLOCK))
        waves = 1 + (hardware.multiprocessors or 0) / 2 / blocks
        summing = _SCRATCH_PASSES * scratch_bytes(op, self.shape_of) / self.bytes_per_second
        return work.flops * max(1, padded / size) * waves / rate + moving + summing

    def host_copy_seconds(self, nbytes: float, *, both_ways: bool = False) -> float:
        """To or from pinned memory."""
        rate = self._duplex_rate if both_ways else self.host_rate
        return self.hardware.host.latency + nbytes / rate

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
        return self.peak_flops_per_second(op) * share * self._speed * self.unheld

    def collective_seconds(self, kind: str, nbytes: float, group: Sequence[int]) -> float:
        """Among the rising ranks of `group`. `nbytes` is the whole tensor's, not a shard's."""
        if len(group) == 1:
            return 0.0
        row = collectives.collective(f"pd_op.{kind}")
        hardware, members = self.hardware, len(group)
        link, in_node = self._slowest_link(group), self._in_node(group)
        rounds = row.rounds(hardware, link, members)
        if not self._is_gpu:
            return hardware.op_seconds + rounds * link.gather_seconds(nbytes, members)
        if row.connects_pairs:
            return hardware.op_seconds + nccl.pairwise_seconds(hardware, nbytes, members, in_node)
        moving = rounds and nccl.ring_seconds(hardware, rounds, nbytes, members, in_node)
        return hardware.op_seconds + moving

    def held_share(self, op: Operation) -> float:
        """The share of a GPU that a collective takes from the kernels beside it."""
        if collectives.collective(op.name()).connects_pairs:
            return self._share_of_device(ALL_TO_ALL_CHANNELS)
        return self.share_held_by_ring(self._group_of(op))

    def share_held_by_ring(self, group: Sequence[int]) -> float:
        return self._share_of_device(nccl.ring_channels(len(group), self._in_node(group)))

    def _in_node(self, group: Sequence[int]) -> int:
        # Where nodes hold whole pipelines, the first one stands for all, also in its tied weights.
        span, node = self._pipeline_span, self.hardware.devices_per_node or 0
        is_typical = group[-1] < span and node % span == 0
        return nccl.fewest_in_node(self.hardware, group, span if is_typical else self._ranks)

    def _slowest_link(self, group: Sequence[int]) -> Link:
        network, is_far = self.hardware.network, self._in_node(group) < len(group)
        return network if is_far and network else self.hardware.link

    def _share_of_device(self, channels: int) -> float:
        return min(0.5, channels / (self.hardware.multiprocessors or math.inf))

    def queues_of(self, op: Operation) -> list[int | str]:
        """A ring runs one call at a time. The replicas' rings also share their ranks' links.

        An exchange is short, and passes beside those.
        """
        ring, group = collectives.ring_id(op), self._group_of(op)
        is_short = labels.has_mark(op, labels.Mark.EXCHANGE)
        return [ring] if is_short else [ring, f"links to {group[-1]} of {len(group)}"]

    def _group_of(self, op: Operation) -> Sequence[int]:
        # The rings of an imported program are Paddle's own.
        return self._groups.get(collectives.ring_id(op), (0, 1))

    def _collective_op_seconds(self, op: Operation) -> float:
        ends = (*ops.inputs(op), *ops.outputs(op))
        nbytes = max((size_in_bytes(value, self.shape_of) for value in ends), default=0)
        return self.collective_seconds(ops.short_name(op), nbytes, self._group_of(op))
