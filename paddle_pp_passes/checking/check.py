"""Running a pipeline's step both ways, on all its ranks. Rank 0 also runs the whole model."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import psutil

from paddle_pp_passes.analysis.memory.estimator import FeedShapes
from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from paddle_pp_passes.checking import determinism, verdict
from paddle_pp_passes.checking.dynamic import Reference, dynamic_step
from paddle_pp_passes.checking.figures import Compared, with_figures
from paddle_pp_passes.checking.probes import Probed
from paddle_pp_passes.checking.verdict import CheckReport
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import CheckError, CompileError, ConfigError, DataError
from paddle_pp_passes.frontend.model import Model
from paddle_pp_passes.ir.members import is_stacked, member_views
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import StateKind
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.runtime import weights
from paddle_pp_passes.runtime.runner import Runner
from paddle_pp_passes.runtime.states import held_in
from paddle_pp_passes.runtime.step import StepResult
from paddle_pp_passes.runtime.step_inputs import Feeds
from paddle_pp_passes.units import format_bytes

# Rank 0 has the weights and the gradients of both steps.
_COPIES_OF_MODEL = 5
_MOST_OVERFLOWS = 32
_AT_FULL_SIZE = ", with the kernels of a larger model,"
_NO_LAYER = "no layer was seen to differ, so suspect the loss itself"
_NOT_THE_WHOLE_BATCH = (
    f"{_NO_LAYER}. With ignore_index, dynamic mode ran the unsplit batch: if the loss is a mean "
    "that the compiler cannot read, return (loss_sum, count)"
)
_SHRINK = (
    "check a smaller model on the same ranks, with fewer layers (one for each stage is enough; "
    "in a job, -o Model.num_layers=N), a smaller width or shorter sequences"
)


def _why_too_large(model: Model) -> str | None:
    need = _COPIES_OF_MODEL * sum(weight.full_type.nbytes for weight in model.weights.values())
    if need <= (free := psutil.virtual_memory().available):
        return None
    return (
        f"check runs the whole model in one process, which takes {format_bytes(need)} before any "
        f"activation, and {format_bytes(free)} are free; {_SHRINK}"
    )


def check_step(compiler: Compiler, runner: Runner, feeds: Feeds) -> CheckReport:
    """Every process must call it. All return the same report, or raise the same error."""
    unit, peers = runner.unit, runner.peers
    if too_large := peers.gather(_why_too_large(unit.model))[0]:
        raise ConfigError(too_large)
    runner.state.stores()
    before = runner.device.allocated_bytes()
    saved = runner.state.host_copy()
    saved_bytes = runner.device.allocated_bytes() - before
    try:
        compared = _Check(compiler, runner, feeds).compare()
        if runner.unit is not unit:
            runner.switch(unit)
        seconds, peak, sizes = _measure(runner, feeds)
    finally:
        if not runner.state.refusal:
            runner.switch(unit, saved)
    return with_figures(compared, unit, peers, sizes, seconds, peak - saved_bytes)


def _measure(runner: Runner, feeds: Feeds) -> tuple[float, int, Sequence[FeedShapes]]:
    """The time, the peak and the sizes of a real step, after one that loads the plan."""
    for _ in range(2):
        runner.state.drop_gradients()
        runner.peers.gather(None)  # So that all start together.
        runner.device.take_peak_bytes()
        started = time.perf_counter()
        outcome = runner.run(runner.unit, feeds)
    return time.perf_counter() - started, runner.device.take_peak_bytes(), outcome.sizes(feeds)


class _Check:
    def __init__(self, compiler: Compiler, runner: Runner, feeds: Feeds) -> None:
        self._compiler, self._runner, self._feeds = compiler, runner, feeds
        self._peers, self._model = runner.peers, compiler.model
        self._is_judge = runner.peers.rank == 0
        self.tolerance = verdict.tolerance_for(runner.unit)

    def compare(self) -> Compared:
        """Both losses and the gradients' errors, if the steps agree."""
        runner, peers = self._runner, self._peers
        replicas = self._all_batches()
        states = runner.unit.states.items()
        whole = self._collect({name for name, each in states if each.kind is StateKind.WEIGHT})
        if determinism.is_random(runner.unit):
            self._compile(self._model)
        reference = self._reference(whole, replicas)
        del whole
        summary = Reference(**peers.gather(reference and vars(reference) | {"gradients": {}})[0])
        dynamic_loss, count = summary.loss, summary.count
        if not count or not math.isfinite(dynamic_loss):
            problem = f"a loss of {dynamic_loss}" if count else "no label that counts"
            raise DataError(f"in dynamic mode this batch has {problem}; check with another")

        if summary.joined is not None:
            self._feeds = _only(self._feeds, runner.unit.dp_rank, summary.joined)

        found = self._hold_against(reference or summary)
        # A small model often stands in for a large one, which gets other kernels.
        is_small = any(each.is_for_small_model for each in outcomes_of(runner.unit))
        if any(peers.gather(is_small)):
            self._compiler = self._compiler.but(as_if_large=True)
            self._compile(self._model)
            found = self._hold_against(reference or summary, _AT_FULL_SIZE)
        return found

    def _hold_against(self, reference: Reference, which: str = "") -> Compared:
        runner, peers = self._runner, self._peers
        dynamic_loss, probes, is_unsplit = reference.loss, reference.probes, bool(reference.joined)
        outcome, scale = self._run()
        loss, count = outcome.totals["loss"], outcome.count if is_unsplit else reference.count
        sums = self._collect({each.gradient for each in runner.unit.updates})
        errors = {}
        if self._is_judge:
            trained = {
                k: g for k, g in reference.gradients.items() if runner.unit.optimizer.trains(k)
            }
            errors = verdict.gradient_errors(sums, 1 / (count or 1.0) / scale, trained)
        errors = peers.gather(errors)[0]

        backward = verdict.backward_fault(errors, list(probes), self.tolerance)
        is_same_loss = verdict.are_close(loss, dynamic_loss, self.tolerance)
        if is_same_loss and backward is None:
            return loss, dynamic_loss, errors
        forward = verdict.forward_fault(self._probes(), probes, self.tolerance)
        if not is_same_loss:
            forward = forward or (_NOT_THE_WHOLE_BATCH if is_unsplit else _NO_LAYER)
        raise CheckError(
            f"the compiled step{which} differs from dynamic mode: its loss is {loss:.7g}, against "
            f"{dynamic_loss:.7g}; {forward or backward}"
        )

    def _compile(self, model: Model) -> None:
        with determinism.without_randomness():
            unit = self._compiler.but(model=model).training(self._peers.rank)
        determinism.refuse_randomness(unit)
        self._runner.switch(unit)

    def _run(self) -> tuple[StepResult, float]:
        """Leaves the gradients in the accumulators. Also returns the loss scale."""
        runner = self._runner
        for _ in range(_MOST_OVERFLOWS):
            runner.state.drop_gradients()
            scale = runner.state.loss_scale()
            outcome = runner.run(runner.unit, self._feeds, update=False)
            if outcome.is_finite or runner.state.loss_scale() == scale:
                break
        return outcome, scale or 1.0

    def _probes(self) -> dict[str, float]:
        probed, runner = Probed(self._model.signature), self._runner
        try:
            with probed.attached(self._model.layer):
                self._compile(replace(self._model, signature=probed))
        except CompileError:  # The difference must be told even so.
            return {}
        return runner.run(runner.unit, self._feeds, update=False).totals

    def _reference(self, whole: dict[str, np.ndarray], replicas: list[Feeds]) -> Reference | None:
        reference = failure = None
        try:
            if self._is_judge:
                reference = dynamic_step(self._model, whole, replicas, self._runner.device)
        except MemoryError:
            failure = f"the whole model does not fit on rank 0; {_SHRINK}"
        except Exception as error:  # The user's code may raise anything, and the peers are waiting.
            failure = f"the model fails in dynamic mode: {type(error).__name__}: {error}"
        if failure := self._peers.gather(failure)[0]:
            raise CheckError(failure)
        return reference

    def _collect(self, names: set[str]) -> dict[str, np.ndarray]:
        """The whole tensors of which these states are parts, on rank 0."""
        unit, stores = self._runner.unit, self._runner.state.stores().values()
        stacks = (each for name in names if is_stacked(unit, each := unit.states[name]))
        names = names | {each.name for stack in stacks for each in member_views(unit, stack)}
        held = held_in(stores, unit.process, lambda each: each.name in names and bool(each.key))
        found = weights.collect(unit.model, held, self._peers)
        return {key: array for key, _, array in found if self._is_judge}

    def _all_batches(self) -> list[Feeds]:
        """Each replica's. An array comes from a rank that reads it, since others may have zeros."""
        unit, peers = self._runner.unit, self._peers
        if peers.size == 1:
            return [self._feeds]
        layouts = peers.gather(
            [{name: (a.shape, a.dtype.name) for name, a in each.items()} for each in self._feeds]
        )

        def fetch(replica: int, number: int, name: str) -> np.ndarray:
            source = unit.mesh.pipeline.moved(unit.mesh.data.moved(0, replica), _reader(unit, name))
            own, layout = self._feeds[number][name], layouts[source][number][name]
            array = own if source == peers.rank else np.empty(*layout)
            peers.broadcast(array, source)
            return array

        names = [*map(state.input_name, range(len(unit.model.input_types))), state.SAMPLE_WEIGHT]
        return [
            [{name: fetch(replica, n, name) for name in names} for n in range(len(self._feeds))]
            for replica in range(unit.mesh.dp_degree)
        ]


def _only(feeds: Feeds, replica: int, chosen: list[tuple[int, int]]) -> Feeds:
    """The other micro-batches then only fill their slots."""
    nothing = {state.SAMPLE_WEIGHT: np.zeros((), np.float64)}
    own = {number for owner, number in chosen if owner == replica}
    return [each if n in own else each | nothing for n, each in enumerate(feeds)]


def _reader(unit: Unit, name: str) -> int:
    programs = (
        (rank, each) for rank, plan in unit.plans.items() for each in plan.programs.values()
    )
    return max((rank for rank, each in programs if name in each.inputs), default=0)
