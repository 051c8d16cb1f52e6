"""The search: forecast every layout from a few profiles, then compile the most promising ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from paddle_pp_passes.analysis.cost.hardware_choice import hardware_for
from paddle_pp_passes.analysis.cost.step_time import StepTime
from paddle_pp_passes.analysis.memory import MemoryReport
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.compiler.estimate import estimate_step
from paddle_pp_passes.errors import CompileError, ConfigError, MemoryLimitError
from paddle_pp_passes.garbage import without_collection
from paddle_pp_passes.hardware import Hardware
from paddle_pp_passes.planner.layout import Layout, divisors, meshes
from paddle_pp_passes.planner.profile import Profile
from paddle_pp_passes.planner.room import HEADROOM, Room
from paddle_pp_passes.planner.screening import Forecast, MeshScreen
from paddle_pp_passes.training.config import update_config
from paddle_pp_passes.training.schema import TrainingConfig
from paddle_pp_passes.training.setup import compiler_for
from paddle_pp_passes.units import format_bytes

# The first and the last layer have other neighbours than the rest.
_PROFILED_LAYERS = 3
_USUAL_TOP = 3
# Unless `top` is given: once this many layers have been compiled, another layout is compiled only
# if its forecast beats the fastest so far by this share, which is more than forecasts flatter.
_COMPILED_LAYERS, _WORTH_A_COMPILE = 48, 0.2
# Compiles that may be spent on layouts that turn out not to fit.
_SPARE_COMPILES = 4
# A layout that missed the limit makes the forecasts of its mesh aim this much lower again.
_RETRY_MARGIN = 0.01
# How often a layout is compiled again because a GPU adds another amount than was forecast.
_CORRECTIONS = 2

Progress = Callable[[str, int, int], None]
"""What begins now, how many parts of the search are done, and how many there are."""


class Candidate(NamedTuple):
    """A compiled layout: its figures come from its real plans."""

    layout: Layout
    config: TrainingConfig
    step: StepTime
    mfu: float
    memory: MemoryReport
    recomputed_layers: int

    @property
    def peak_bytes(self) -> int:
        return self.memory.peak_bytes


@dataclass(frozen=True)
class Ranking:
    candidates: tuple[Candidate, ...]
    """Those that fit, the fastest first."""
    hardware: Hardware


def rank_layouts(
    config: TrainingConfig,
    devices: int,
    memory_limit: int | None = None,
    *,
    top: int | None = None,
    progress: Progress = lambda *_: None,
) -> Ranking:
    """The `top` fastest layouts, each with other degrees. Raises if none fits.

    `memory_limit` bounds the tensors. Without it, all that a rank reserves must fit its device.
    """
    return _Search(config, devices, memory_limit, top, progress).run()


class _Search:
    def __init__(
        self,
        config: TrainingConfig,
        devices: int,
        limit: int | None,
        top: int | None,
        progress: Progress,
    ) -> None:
        self._config, self._devices = config, devices
        self._top = top or _USUAL_TOP
        self._batch = config.global_batch_size
        self._progress, self._parts_done = progress, 0
        self._meshes = meshes(devices, self._batch)
        self._degrees = sorted({mesh.mp_degree for mesh in self._meshes})
        self._profiles: dict[tuple[int, int], Profile] = {}
        self._profiled: list[Layout] = []
        self._refusals: list[str] = []
        self._parts = 1 + 2 * len(self._degrees) + self._top
        self._begin("reading the model")
        compiler = compiler_for(Layout(pp_degree=devices).applied_to(config, None))
        model = compiler.model
        self._hardware = hardware_for(compiler.options, model)
        self._room = Room.of(limit, self._hardware)
        self._least_compiled = top or max(1, _COMPILED_LAYERS // len(model.block_names()))

    def run(self) -> Ranking:
        forecasts: dict[Layout, Forecast] = {}
        for degree in self._degrees:
            if self._is_worth_a_profile(degree, forecasts):
                self._forecast(degree, 1, forecasts)
                for experts in self._expert_degrees(degree, forecasts):
                    self._parts += 2
                    self._forecast(degree, experts, forecasts)
        self._parts = self._parts_done + min(self._top, len(forecasts))
        compiled = self._compile_best(forecasts)
        if not compiled:
            raise ConfigError(
                f"no layout uses all {self._devices} devices: dp_degree must divide the global "
                f"batch of {self._batch}, and the model must split over the other ranks"
                + "".join(f"\n  - {reason}" for reason in dict.fromkeys(self._refusals))
            )
        fitting = sorted(filter(self._fits, compiled), key=lambda each: each.step.seconds)
        if not fitting:
            raise self._does_not_fit(min(compiled, key=self._needed))
        return Ranking(tuple(fitting), self._hardware)

    def _forecast(self, degree: int, experts: int, forecasts: dict[Layout, Forecast]) -> None:
        name = f"mp_degree {degree}" + (f" and ep_degree {experts}" if experts > 1 else "")
        self._begin(f"profiling {name}")
        if self._profile(degree, experts):
            self._begin(f"forecasting the layouts with {name}")
            self._screen_meshes((degree, experts), forecasts)

    def _expert_degrees(self, degree: int, forecasts: dict[Layout, Forecast]) -> Iterator[int]:
        """The job's own, and the largest within a node. Larger ones only while nothing fits."""
        sizes = [mesh.dp_degree * degree for mesh in self._meshes if mesh.mp_degree == degree]
        count, node = self._profiles[1, 1].experts, self._hardware.devices_per_node or math.inf
        every = [n for n in divisors(count)[1:] if any(size % n == 0 for size in sizes)]
        near = max((n for n in every if n <= node), default=1)
        for each in every:
            is_needed = each > near and all(f.seconds == math.inf for f in forecasts.values())
            if is_needed or each in (near, self._config.Distributed.ep_degree):
                yield each

    def _does_not_fit(self, nearest: Candidate) -> MemoryLimitError:
        room, advice = format_bytes(self._room.nbytes), "Allow that much, or use more devices"
        if self._room.counts_reserved:
            room += f", which is {1 - HEADROOM:.0%} of {self._hardware.name}"
            advice = "Use more devices, or larger ones"
        needed = self._needed(nearest)
        return MemoryLimitError(
            f"no layout on {self._devices} device(s) fits in {room}. The nearest needs "
            f"{format_bytes(needed)} ({needed} bytes) per device: {describe(nearest)}. {advice}"
        )

    def _begin(self, part: str) -> None:
        self._progress(part, self._parts_done, max(self._parts, self._parts_done + 1))
        self._parts_done += 1

    def _is_worth_a_profile(self, degree: int, forecasts: dict[Layout, Forecast]) -> bool:
        """Not if no good layout has the degree before it, or if it needlessly spans nodes."""
        fitting = sorted(
            (f for f in forecasts.values() if f.seconds < math.inf), key=lambda f: f.score
        )
        if not fitting:
            return True
        if degree > (self._hardware.devices_per_node or math.inf):
            return False
        best_degrees = {each.layout.mp_degree for each in fitting[: self._top]}
        return max(self._profiles)[0] in best_degrees

    @without_collection()
    def _profile(self, degree: int, experts: int) -> bool:
        # With the fewest replicas, so that any batch fits and the backward is split.
        replicas = experts // math.gcd(experts, degree)
        ranks = self._devices // degree // replicas
        mesh = Layout(replicas, ranks, degree, granularity="full", ep_degree=experts)
        shallow, more_layers = _shallow(self._config)

        def at_size(layout: Layout, size: int) -> Compiler:
            return self._compiler(replace(layout, micro_batch_size=size).applied_to(shallow, None))

        # On a CPU a reduce-scatter costs more than the all-reduce that it would replace.
        is_wanted = self._hardware.target.has_streams or self._config.Model.sequence_parallel
        splits = (True, False) if degree > 1 and is_wanted else (False,)
        # A model that cannot be traced at small sizes keeps the size that its job gives it.
        own_size = (self._config.Global.micro_batch_size,)
        all_sizes = dict.fromkeys((tuple(divisors(self._batch // replicas)[:2]), own_size))
        for sizes, splits_sequence in itertools.product(all_sizes, splits):
            compiler = partial(at_size, replace(mesh, sequence_parallel=splits_sequence))
            try:
                self._profiles[degree, experts] = Profile(compiler, sizes, more_layers)
            except (ConfigError, CompileError) as error:
                refusal = error
            else:
                self._profiled += [
                    replace(m, sequence_parallel=splits_sequence, ep_degree=experts)
                    for m in self._meshes
                    if m.mp_degree == degree and m.dp_degree % replicas == 0
                ]
                return True
        if degree == experts == 1:
            raise refusal
        self._refusals.append(str(refusal))
        return False

    def _screen_meshes(self, splits: tuple[int, int], forecasts: dict[Layout, Forecast]) -> None:
        """Add the forecasts of those meshes that could be among the few that get compiled."""
        screens = {mesh: self._screen(mesh) for mesh in self._profiled if mesh.splits == splits}
        for mesh, screen in sorted(screens.items(), key=lambda item: item[1].bound):
            scores = sorted(each.score for each in forecasts.values())
            last_compiled = scores[self._top + _SPARE_COMPILES - 1 :][:1]
            if found := screen.best(*last_compiled):
                forecasts[mesh] = found

    def _screen(self, mesh: Layout, reserved: float = 0) -> MeshScreen:
        profile = self._profiles[mesh.splits]
        room = replace(self._room, nbytes=int(self._room.nbytes - reserved))
        return MeshScreen(profile, mesh, self._batch, room)

    def _compile_best(self, forecasts: dict[Layout, Forecast]) -> list[Candidate]:
        compiled: list[Candidate] = []
        while forecasts and len(compiled) < self._top + _SPARE_COMPILES:
            mesh = min(forecasts, key=lambda each: forecasts[each].score)
            forecast = forecasts.pop(mesh)
            if self._is_done(compiled, forecast):
                break
            self._begin(f"compiling {mesh.degrees}")
            compiled.append(self._compile_within_room(mesh, forecast))
            if not self._fits(compiled[-1]):
                error = self._needed(compiled[-1]) - forecast.peak_bytes
                margin = _RETRY_MARGIN * self._room.nbytes
                again = self._screen(mesh, max(0.0, error) + margin).best()
                if again and all(again.layout != each.layout for each in compiled):
                    forecasts[mesh] = again
        return compiled

    def _is_done(self, compiled: list[Candidate], following: Forecast) -> bool:
        fitting = [each.step.seconds for each in compiled if self._fits(each)]
        if following.seconds < math.inf or not compiled:
            if self._least_compiled <= len(fitting) < self._top:
                return following.seconds > (1 - _WORTH_A_COMPILE) * min(fitting)
            return len(fitting) >= self._top
        # Nothing else is expected to fit. Go on only to find the nearest.
        return bool(fitting) or following.peak_bytes >= min(map(self._needed, compiled))

    def _compile_within_room(self, mesh: Layout, forecast: Forecast) -> Candidate:
        """The job's `memory_limit` is on its tensors, so it is the room less what a GPU adds."""
        limit = max(1, int(self._room.nbytes - forecast.added_bytes))
        candidate = self._compile(forecast.layout, limit)
        for _ in range(_CORRECTIONS):
            left = self._room.nbytes - self._needed(candidate) + candidate.peak_bytes
            if self._fits(candidate) or candidate.peak_bytes > max(limit, left) or left <= 0:
                break
            layout, limit = candidate.layout, left
            if candidate.peak_bytes > left:
                # A leaner job has other pools, so aim a little lower.
                limit = int(left * (1 - _RETRY_MARGIN))
                error = self._room.nbytes - forecast.added_bytes - limit
                again = self._screen(mesh, error).best()
                layout = again.layout if again else layout
            candidate = self._compile(layout, limit)
        return candidate

    def _compile(self, layout: Layout, limit: int) -> Candidate:
        config = layout.applied_to(self._config, limit)
        memory, step, mfu, *_ = estimate_step(self._compiler(config))
        layers = self._profiles[layout.splits].num_layers - len(layout.spared_layers)
        recomputed = layers if layout.granularity else 0
        return Candidate(layout, config, step, mfu, memory, recomputed)

    def _compiler(self, config: TrainingConfig) -> Compiler:
        return compiler_for(config).but(hardware=self._hardware)

    def _fits(self, candidate: Candidate) -> bool:
        limit = candidate.config.Distributed.pipeline.memory_limit or 0
        return candidate.peak_bytes <= limit and self._needed(candidate) <= self._room.nbytes

    def _needed(self, candidate: Candidate) -> int:
        return self._room.needed(candidate.memory)


def _shallow(config: TrainingConfig) -> tuple[TrainingConfig, int]:
    """A built-in model repeats one layer, so a few show all its costs. Also how many are left."""
    model = config.Model
    if model.factory or model.pretrained or not isinstance(model.use_recompute, bool):
        return config, 0
    layers = min(model.num_layers, _PROFILED_LAYERS)
    changes = {"Model.num_layers": layers, "Model.no_recompute_layers": None}
    return update_config(config, changes), model.num_layers - layers


def describe(candidate: Candidate) -> str:
    layout = candidate.layout
    parts = [layout.degrees]
    if layout.sequence_parallel:
        parts.append("sequence parallel")
    parts.append(f"micro-batches of {layout.micro_batch_size}")
    if layout.chunks > 1:
        parts.append(f"{layout.chunks} chunks")
    if layout.sharding_stage:
        parts.append(f"ZeRO level {layout.sharding_stage} over {layout.sharding_degree}")
    if layout.granularity:
        parts.append(f"{candidate.recomputed_layers} layer(s) recomputed ({layout.granularity})")
    return ", ".join(parts)
