"""The buffers of a rank's plan and their lifetimes, which do not depend on the batch's sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from paddle_pp_passes.analysis.memory.program import ProgramRun, ValueBytes
from paddle_pp_passes.analysis.memory.states import resident_tensors
from paddle_pp_passes.analysis.memory.variables import BlockVariables
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.ir.traits.call import ShapeOf
from paddle_pp_passes.ir.unit import Unit


class RankBuffers:
    def __init__(self, unit: Unit, pipeline_rank: int) -> None:
        self.plan = plan = unit.plans[pipeline_rank]
        self.resident = resident_tensors(unit, pipeline_rank)
        self.blocks: dict[str, BlockVariables] = {}
        self._target = unit.target
        aliases: dict[str, str] = {}
        for name in dict.fromkeys(job.program for job in plan.jobs):
            program = plan.programs[name].program
            arguments = ops.arguments_of(program)
            self.blocks[name] = BlockVariables(ops.ops_of(program), arguments, unit.target, aliases)
        self._kept = _kept_buffers(plan, aliases)

    def runs(self, microbatches: Sequence[ShapeOf]) -> list[ProgramRun]:
        """One for each job. A program is walked once for each set of shapes and of kept buffers."""
        sizes = {shapes: ValueBytes(shapes, self._target) for shapes in microbatches}
        walked: dict[tuple[ShapeOf, str, frozenset[str]], ProgramRun] = {}
        runs = []
        for job, kept in zip(self.plan.jobs, self._kept, strict=True):
            shapes = microbatches[job.scope % len(microbatches)]
            if (key := (shapes, job.program, kept)) not in walked:
                walked[key] = ProgramRun(self.blocks[job.program], sizes[shapes], kept)
            runs.append(walked[key])
        return runs


def _kept_buffers(plan: RankPlan, aliases: Mapping[str, str]) -> list[frozenset[str]]:
    """For each job, the buffers that outlive it: those that any of their names still holds."""
    shared = {name for pair in aliases.items() if pair[0] != pair[1] for name in pair}
    if not shared:
        return [job.skip_gc for job in plan.jobs]
    holders: dict[int, frozenset[str]] = defaultdict(frozenset)
    kept = []
    for job in plan.jobs:
        untouched = holders[job.scope] - plan.programs[job.program].inputs
        holders[job.scope] = untouched | (job.skip_gc & shared)
        kept.append(job.skip_gc | {aliases.get(name, name) for name in holders[job.scope]})
    return kept
