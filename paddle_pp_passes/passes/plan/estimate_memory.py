"""Estimating the memory of the plans."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, NonNegativeInt

from paddle_pp_passes.analysis.memory import check_limit, estimate_memory
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.options import Bytes
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class EstimateMemory(Pass):
    """Leaves a `MemoryReport` in the unit's results, and changes nothing."""

    name: ClassVar[str] = "pp_estimate_memory"
    requires = (Fact.SKIP_GC, Fact.JOBS, Fact.STAGES, Fact.SCHEDULE)
    optionally_requires = (Fact.MODEL,)
    conflicts = ()

    feed_shapes: dict[str, tuple[NonNegativeInt, ...]] = Field(default_factory=dict)
    """One micro-batch's shape for each feed that has a free dimension."""
    memory_limit: Bytes | None = None

    def run(self, unit: Unit) -> None:
        report = unit.put(self.report, estimate_memory(unit, [self.feed_shapes]))
        if self.memory_limit is not None:
            check_limit(report, self.memory_limit)
