"""Which of the CPU's passes a job's options ask for."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.backend import Backend
from paddle_pp_passes.passes.base import Pass
from paddle_pp_passes.passes.gradients.updates import UpdateRewrite
from paddle_pp_passes.targets.cpu.kernels import CPUKernels
from paddle_pp_passes.targets.cpu.lowering import LowerToCPU
from paddle_pp_passes.targets.cpu.nans import KeepNaNs
from paddle_pp_passes.targets.cpu.native.experts import CPUExpertKernels
from paddle_pp_passes.targets.cpu.native.forward import FuseCPUForward
from paddle_pp_passes.targets.cpu.native.gradients import FuseCPUWeightGradients, fuse_update


class CPUBackend(Backend):
    def forward_passes(self, options: PipelineOptions) -> list[Pass]:
        fuse = FuseCPUForward(flash_attention=options.flash_attention, fusions=options.fusions)
        return [fuse, KeepNaNs()] if _may_fuse(options) else [KeepNaNs()]

    def kernel_passes(self, options: PipelineOptions) -> list[Pass]:
        fuses = options.fusions.bias and options.effective_sharding_stage < 3
        return [CPUKernels(fuse_linears=fuses, own_kernels=_may_fuse(options))]

    def accumulation_passes(self, options: PipelineOptions) -> list[Pass]:
        # From level 2 on, sharding takes the whole accumulators away.
        fuses = options.fusions.weight_gradient and options.effective_sharding_stage < 2
        return [FuseCPUWeightGradients()] if fuses and _may_fuse(options) else []

    def job_passes(self, options: PipelineOptions) -> list[Pass]:
        return [CPUExpertKernels()] if _may_fuse(options) else []

    def update_rewrite(self, options: PipelineOptions) -> UpdateRewrite | None:
        return fuse_update if _may_fuse(options) else None

    def lowering_passes(self, pipeline_ranks: Sequence[int]) -> list[Pass]:
        return [LowerToCPU(pipeline_ranks=tuple(pipeline_ranks))]


def _may_fuse(options: PipelineOptions) -> bool:
    """Our own kernels are for plain float32."""
    return bool(options.fused_kernels) and options.mix_precision is None
