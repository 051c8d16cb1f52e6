"""All the passes that an imported program needs, as one."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.options import DEFAULT_BUCKET_BYTES, Bytes, PipelineOptions
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.gradients.fuse_all_reduce import FuseAllReduce
from paddle_pp_passes.passes.graph.complete_roles import CompleteRoles
from paddle_pp_passes.passes.imported.check_gradients import CheckGradients
from paddle_pp_passes.passes.imported.complete_stages import CompleteStages
from paddle_pp_passes.passes.imported.fetch import Fetch
from paddle_pp_passes.passes.imported.gradient_merge import MergeGradients
from paddle_pp_passes.passes.manager import run_passes
from paddle_pp_passes.passes.partition.schedule import BuildSchedule
from paddle_pp_passes.passes.partition.split_backward import SplitBackward
from paddle_pp_passes.passes.plan.plan_passes import plan_passes


@register_pass
class PipelinePass(BuildSchedule):
    """Runs the passes that turn one rank's training program into a plan."""

    name: ClassVar[str] = "pp_pipeline"
    requires: ClassVar[tuple[str, ...]] = ()
    optionally_requires = (Fact.ROLES,)
    provides: ClassVar[tuple[str, ...]] = (Fact.STAGES,)
    conflicts = (Fact.MODEL,)

    avg: bool = True
    overlap_reductions: bool = True
    max_memory_size: Bytes = DEFAULT_BUCKET_BYTES
    stream_sync: Literal["events", "explicit"] = "events"
    fetch_list: tuple[Any, ...] = ()
    fetch_at_end: bool = False
    check_gradients: bool = False

    def run(self, unit: Unit) -> None:
        schedule = self._as(BuildSchedule)
        ranks = unit.mesh.pp_degree
        is_split = unit.training and self.needs_split_backward(ranks, unit.num_stages // ranks)
        steps = self.accumulate_steps or 1
        options = PipelineOptions(device=unit.device, stream_sync=self.stream_sync)
        passes: list[Pass] = [
            *([] if unit.has(Fact.ROLES) else [CompleteRoles()]),
            self._as(Fetch),
            CompleteStages(),
            self._as(MergeGradients, accumulate_steps=steps),
            *([SplitBackward()] if is_split else []),
            schedule,
            *([CheckGradients()] if self.check_gradients else []),
            self._as(FuseAllReduce),
            *plan_passes(options),
        ]
        run_passes(passes, unit)

    def _as(self, kind: type[Pass], **changed: object) -> Pass:
        return kind(**{name: getattr(self, name) for name in kind.model_fields} | changed)
