"""The passes that a kind of device adds to a compile."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence

from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.base import Pass
from paddle_pp_passes.passes.gradients.updates import UpdateRewrite
from paddle_pp_passes.targets.registry import target_for


class Backend:
    def forward_passes(self, options: PipelineOptions) -> list[Pass]:
        """Passes that fuse forward ops, before mixed precision and differentiation."""
        return []

    def kernel_passes(self, options: PipelineOptions) -> list[Pass]:
        """Passes that choose this device's best kernels, once the backward ops exist."""
        return []

    def job_passes(self, options: PipelineOptions) -> list[Pass]:
        """Passes on the jobs' sub-programs, before they get streams and are verified."""
        return []

    def accumulation_passes(self, options: PipelineOptions) -> list[Pass]:
        """Passes that fuse gradients with their accumulation, before the backward is split."""
        return []

    def update_rewrite(self, options: PipelineOptions) -> UpdateRewrite | None:
        """What chooses the optimizer's kernels."""
        return None

    def lowering_passes(self, pipeline_ranks: Sequence[int]) -> list[Pass]:
        """Passes that these ranks' verified plans need before they can run."""
        return []


def backend_for(device: str) -> Backend:
    backend: Backend = pkgutil.resolve_name(target_for(device).backend)()
    return backend
