"""Which of the GPU's passes a job's options ask for."""

from __future__ import annotations

from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.backend import Backend
from paddle_pp_passes.passes.base import Pass
from paddle_pp_passes.targets.cuda.fusions.backward import FuseBiases, KeepSeedsOnHost
from paddle_pp_passes.targets.cuda.fusions.copies import (
    KeepOneShape,
    ReshapeAfterGathers,
    RoundLossGradients,
    ViewKeptValues,
)
from paddle_pp_passes.targets.cuda.fusions.embeddings import AddEmbeddingRows
from paddle_pp_passes.targets.cuda.fusions.experts import AvoidDrains
from paddle_pp_passes.targets.cuda.fusions.forward import FuseForward
from paddle_pp_passes.targets.cuda.fusions.hopper import HopperAttention
from paddle_pp_passes.targets.cuda.fusions.keep_limits import KeepLimits
from paddle_pp_passes.targets.cuda.fusions.logits import WidenLogits
from paddle_pp_passes.targets.cuda.fusions.packing import PackProducts
from paddle_pp_passes.targets.cuda.fusions.rows import MoveRows
from paddle_pp_passes.targets.cuda.fusions.weight_gradients import FuseWeightGradients
from paddle_pp_passes.targets.cuda.upload import UploadMessages


class CUDABackend(Backend):
    def forward_passes(self, options: PipelineOptions) -> list[Pass]:
        fuse = FuseForward(
            flash_attention=options.flash_attention,
            fusions=options.fusions,
            mix_precision=options.mix_precision,
        )
        return [*([fuse] if options.fused_kernels else []), KeepLimits(), AvoidDrains()]

    def kernel_passes(self, options: PipelineOptions) -> list[Pass]:
        fusions, gathers = options.fusions, options.effective_sharding_stage == 3
        packing = PackProducts(always=bool(fusions.packed_products), gathers_weights=gathers)
        return [
            *([FuseBiases(gathers_weights=gathers)] if fusions.bias else []),
            *([] if fusions.packed_products is False else [packing]),
            *([MoveRows(), RoundLossGradients()] if options.fused_kernels else []),
            *([HopperAttention()] if fusions.flash_attention_3 else []),
            ReshapeAfterGathers(),
            KeepSeedsOnHost(),  # The model may call flash attention itself.
        ]

    def accumulation_passes(self, options: PipelineOptions) -> list[Pass]:
        in_place = options.effective_sharding_stage < 2
        products = (
            [FuseWeightGradients(in_place=in_place)] if options.fusions.weight_gradient else []
        )
        return [*products, AddEmbeddingRows(in_place=in_place), KeepOneShape()]

    def job_passes(self, options: PipelineOptions) -> list[Pass]:
        logits = [WidenLogits()] if options.fusions.weight_gradient else []
        return [*logits, ViewKeptValues(), UploadMessages()]
