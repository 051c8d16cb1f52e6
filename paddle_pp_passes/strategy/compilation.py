"""Compiling one mode of Paddle's auto-parallel engine with our passes.

Paddle differentiates and partitions the model as if it had no pipeline. We watch it do so, to find
the stages, and then take this rank's program.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.mutation import isolate_mutations
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.topology import Mesh, Ring
from paddle_pp_passes.ir.labels import Role
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Operation, Program, Value
from paddle_pp_passes.paddle_internals.engine import collective, get_process_group, pir_pass
from paddle_pp_passes.paddle_internals.patching import Patch, applied, around
from paddle_pp_passes.passes import run_passes
from paddle_pp_passes.passes.backend import backend_for
from paddle_pp_passes.passes.imported.pipeline import PipelinePass
from paddle_pp_passes.schedule import canonical_name, looped_placement
from paddle_pp_passes.schedule.stages import StagePlacement
from paddle_pp_passes.strategy import hops, own_rules, settings
from paddle_pp_passes.strategy.kernels import mend_kernels
from paddle_pp_passes.strategy.meshes import MeshRoute, find_route
from paddle_pp_passes.strategy.stage_placement import misplaced, placements_for, visits_of
from paddle_pp_passes.strategy.stages import label_stages
from paddle_pp_passes.targets.registry import target_of

ENGINE = "paddle.distributed.auto_parallel.static.engine"
_WATCHED = (f"{ENGINE}:set_all_ops_op_role", f"{ENGINE}:apply_partition_pass")
_COMPLETE_MESHES = f"{ENGINE}:apply_mix2dist_pass"
_STATIC = "paddle.distributed.auto_parallel.static"
NEEDED = (
    *_WATCHED,
    _COMPLETE_MESHES,
    own_rules.GRADIENT_OF_AN_OP,
    f"{_STATIC}.pir_pass:complete_chunk_id",
    f"{_STATIC}.pir_pass:ReshardPasses.decompose_reshard_pass",
    f"{_STATIC}.pir_pass:ReshardPasses.fold_reshard_pass",
)
"""What a compile patches or calls, beyond what is patched all the time."""
_RESULT = "@result"


@dataclass(frozen=True)
class Compiled:
    unit: Unit
    """It has this rank's plan alone, or none if the rank has no ops."""
    passes: PipelinePass
    results: tuple[int, ...]
    """Which of the mode's results this rank computes."""
    num_results: int


def on_cpu() -> bool:
    return not target_of(paddle.get_device()).has_own_memory


def compile_mode(engine: Any, mode: str, partition: Callable[[], None]) -> Compiled:
    """`partition` runs Paddle's own part."""
    strategy = engine._strategy
    asked = settings.pipeline_pass(strategy)  # Refuse a wrong strategy before any work.
    num_results = _name_results(engine, mode)
    _prepare_forward(engine._fwd_main_progs[mode])
    finder = _StageFinder(strategy, engine._startup_progs[mode], training=mode == "train")
    watchers = [
        around(_WATCHED[0], finder.after_roles),
        around(_WATCHED[1], finder.after_partition),
    ]
    divisor = (asked.accumulate_steps or 1) if asked.avg else 1
    engine._job_plan = None
    with (
        applied([(engine, "_strategy", _without_pipeline(strategy))]),
        applied(watchers if strategy.pipeline.enable else []),
        applied([own_rules.differentiating(divisor), _removing_rules()]),
    ):
        partition()

    program = engine._pir_dense_main_progs[mode].clone()
    unit = Unit(
        program,
        mesh=Mesh(pp_degree=max(finder.placement) + 1),
        device=target_of(paddle.get_device()).name,
        training=mode == "train",
    )
    unit.num_stages = len(finder.placement)
    _adopt_communication(unit, finder)
    mend_kernels(unit)
    results = _take_results(program)
    passes = settings.pipeline_pass(
        strategy,
        placement=finder.placement,
        fetch_list=tuple(results.values()),
        fetch_at_end=True,
        check_gradients=unit.training,
    )
    run_passes([passes], unit)
    run_passes(backend_for(unit.device).lowering_passes(list(unit.plans)), unit)
    return Compiled(unit, passes, tuple(results), num_results)


def _removing_rules() -> Patch:
    """The engine completes the ops' meshes before it differentiates, and again right after."""
    calls = itertools.count()

    def complete(original: Callable[[Program], None], program: Program) -> None:
        if next(calls):
            own_rules.remove(program)
        original(program)

    return around(_COMPLETE_MESHES, complete)


def _without_pipeline(strategy: Any) -> Any:
    plain = copy.deepcopy(strategy)
    plain.pipeline.enable = plain.gradient_merge.enable = False
    return plain


def _name_results(engine: Any, mode: str) -> int:
    """Names are what survives Paddle's passes."""
    helper = engine.program_helper
    results = paddle.utils.flatten(helper.output_vars) if mode == "predict" else engine._losses[:1]
    results = [value for value in results if isinstance(value, paddle.pir.Value)]
    with builder.editing(engine._fwd_main_progs[mode]):
        for index, value in enumerate(results):
            builder.output(value, f"{_RESULT}{index}")
    return len(results)


def _prepare_forward(program: Program) -> None:
    """Once the results have names, since this replaces values."""
    with builder.editing(program):
        isolate_mutations(program, may_fill_slots=False)
        own_rules.mark(program)


def _take_results(program: Program) -> dict[int, Value]:
    """Remove the forward's named outputs, which would only keep tensors alive."""
    results = {}
    for op in ops.ops_of(program):
        name = ops.output_name(op)
        if name and name.startswith(_RESULT):
            results[int(name.removeprefix(_RESULT))] = op.operand_source(0)
        if name and labels.role(op) is Role.FORWARD and not op.operand_source(0).persistable:
            op.erase()
    return dict(sorted(results.items()))


class _StageFinder:
    def __init__(self, strategy: Any, startup: Program, *, training: bool) -> None:
        self.placement: StagePlacement = (0,)
        self.route = MeshRoute((), ())
        self.hops: list[hops.Hop] = []
        self._strategy = strategy
        self._startup = startup
        self._training = training

    def after_roles(self, original: Callable[..., None], block: Any, role: Any) -> None:
        """With the forward alone: let Paddle deal out layers that lie in order, as its VPP does."""
        original(block, role)
        route, pipeline = find_route(block.ops), copy.deepcopy(self._strategy.pipeline)
        ranks = len(route.meshes)
        if ranks < 2 or route.visits != tuple(range(ranks)) or not pipeline.vpp_seg_method:
            return
        wanted = self._placements(ranks)
        chunks = len(wanted[0]) // ranks
        if chunks > 1 and wanted[0] == looped_placement(ranks, chunks):
            pipeline.schedule_mode, pipeline.pp_degree, pipeline.vpp_degree = "VPP", ranks, chunks
            try:
                pir_pass.complete_chunk_id(block.program, self._startup, pipeline)
            except (AssertionError, IndexError, ValueError) as error:
                raise ConfigError(
                    f"Paddle cannot deal out the layers that vpp_seg_method="
                    f"{pipeline.vpp_seg_method!r} names, {chunks} groups to a rank: {error}"
                ) from error

    def after_partition(self, original: Callable[..., None], program: Program) -> None:
        """Every value that changes its mesh now does so in a reshard op."""
        original(program)
        hops.separate_transfers(program)
        all_ops = ops.ops_of(program)
        self.route = find_route(all_ops)
        self.placement = self._choose_placement()
        label_stages(all_ops, self.route, self.placement, self._strategy.pipeline.vpp_seg_method)
        self.hops = hops.find_hops(program, self.route, self.placement)

    def _placements(self, ranks: int) -> list[StagePlacement]:
        mode = settings.schedule_mode(self._strategy)
        return placements_for(mode, ranks, settings.vpp_degree(self._strategy))

    def _choose_placement(self) -> StagePlacement:
        visits, ranks = self.route.visits or (0,), max(1, len(self.route.meshes))
        mode, declared = settings.schedule_mode(self._strategy), self._strategy.pipeline.pp_degree
        if declared not in (1, ranks):
            raise ConfigError(
                f"pp_degree is {declared}, and the model's layers are on {ranks} separate mesh(es)"
            )
        wanted = self._placements(ranks)
        for placement in wanted:
            if visits_of(placement) == visits:
                return placement
        # A prediction may end before the mesh of the loss, and auto fits itself to the model.
        if not self._training or (canonical_name(mode) == "auto" and len(visits) % ranks == 0):
            return visits
        raise misplaced(mode, wanted[0], visits)


def _adopt_communication(unit: Unit, finder: _StageFinder) -> None:
    """Record the rings that the program uses, and say what each op on them is for."""
    all_ops, transfers = ops.ops_of(unit.program), []
    twins: Counter[tuple[int, ...]] = Counter()
    for ring in sorted({ring for op in all_ops for ring in collectives.rings_used(op)}):
        # Ids differ from rank to rank, so a ring goes by its members.
        members = _members(ring)
        name = ",".join(map(str, members)) + "'" * twins[members]
        unit.rings.add(Ring(ring, name, (members,), is_imported=True))
        twins[members] += 1
    for op in all_ops:
        if labels.role(op) is Role.OPTIMIZE:
            continue
        if op.name() in (collectives.SEND, collectives.RECEIVE):
            transfers += [op] if _joins_stages(op, finder.route) else []
        elif op.name() in collectives.ALL_REDUCES:
            # pp_accumulate replaces those that sum over the replicas.
            op.set_bool_attr("use_model_parallel", True)
    rank = finder.route.rank_of_processes([paddle.distributed.get_rank()])
    if rank is not None:
        hops.label_transfers(transfers, finder.hops, finder.placement, rank)


def _joins_stages(op: Operation, route: MeshRoute) -> bool:
    return route.rank_of_processes(_members(collectives.ring_id(op))) is None


def _members(ring: int) -> tuple[int, ...]:
    group = get_process_group(ring) or collective._get_group_map()[ring]
    return tuple(group.ranks)
