"""The memory that compiled plans will use. Needs no weights, no device and no peers."""

from paddle_pp_passes.analysis.memory.estimator import MemoryEstimator, estimate_memory
from paddle_pp_passes.analysis.memory.limit import LimitGuard, check_limit, judgement
from paddle_pp_passes.analysis.memory.report import (
    JobMemory,
    LiveTensor,
    MemoryReport,
    MemoryUse,
    RankMemory,
)

__all__ = [
    "JobMemory",
    "LimitGuard",
    "LiveTensor",
    "MemoryEstimator",
    "MemoryReport",
    "MemoryUse",
    "RankMemory",
    "check_limit",
    "estimate_memory",
    "judgement",
]
