"""What a `dist.Strategy` asks of our passes."""

from __future__ import annotations

import os
from typing import Any

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.options import parse_options
from paddle_pp_passes.passes.imported.pipeline import PipelinePass


def schedule_mode(strategy: Any) -> str:
    mode = strategy.pipeline.schedule_mode if strategy.pipeline.enable else "1F1B"
    if not isinstance(mode, (str, os.PathLike)):
        raise ConfigError(f"schedule_mode must be a schedule's name or a CSV file, not {mode!r}")
    return str(os.fspath(mode))


def vpp_degree(strategy: Any) -> int:
    degree = strategy.pipeline.vpp_degree
    if not isinstance(degree, int) or degree < 1:
        raise ConfigError(f"vpp_degree must be a whole number of at least 1, not {degree!r}")
    return degree


def pipeline_pass(strategy: Any, **options: object) -> PipelinePass:
    """The pass for the engine's `strategy`, with `options` added."""
    pipeline, merge, fusion = strategy.pipeline, strategy.gradient_merge, strategy.dp_optimization
    options |= {"schedule_mode": schedule_mode(strategy), "accumulate_steps": 1}
    if pipeline.enable:
        if merge.enable and merge.k_steps != pipeline.accumulate_steps:
            raise ConfigError(
                f"gradient_merge.k_steps is {merge.k_steps} and pipeline.accumulate_steps is "
                f"{pipeline.accumulate_steps}; a pipeline merges gradients itself, so turn "
                "gradient_merge off"
            )
        limit = pipeline.memory_limit_times
        options |= {
            "accumulate_steps": pipeline.accumulate_steps,
            "split_backward": pipeline.split_backward,
            "program_runtimes": pipeline.program_runtimes,
            "memory_limit_times": None if limit == -1 else limit,
            "stream_sync": "events" if pipeline.enable_send_recv_overlap else "explicit",
        }
    elif merge.enable:
        options |= {"accumulate_steps": merge.k_steps, "avg": merge.avg}
    fuses = fusion.enable and fusion.fuse_all_reduce_ops
    options["max_memory_size"] = f"{fusion.fuse_grad_size_in_MB}MiB" if fuses else 0
    options["overlap_reductions"] = fusion.overlap_comm_cacl
    return parse_options(PipelinePass, options, "strategy")
