"""The Python API: train any `paddle.nn.Layer` as a pipeline."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from paddle_pp_passes.analysis.cost.utilisation import StepFlops, step_flops
from paddle_pp_passes.analysis.memory import LimitGuard, MemoryEstimator, MemoryReport, check_limit
from paddle_pp_passes.analysis.verify.limits import OPEN_LIMITS
from paddle_pp_passes.checking.check import check_step
from paddle_pp_passes.checking.verdict import CheckReport
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import ConfigError, RunError
from paddle_pp_passes.frontend import parameter_hooks
from paddle_pp_passes.frontend.signature import Signature
from paddle_pp_passes.frontend.tracing import GUARDS
from paddle_pp_passes.hardware import Hardware
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.state import StateKind
from paddle_pp_passes.ir.step.step_count import TERM_COUNTERS
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.options import PipelineOptions, parse_options
from paddle_pp_passes.paddle_internals import patching
from paddle_pp_passes.passes import Pass
from paddle_pp_passes.passes.context_parallel.summary import CONTEXT_PARALLEL
from paddle_pp_passes.passes.tensor_parallel.summary import TENSOR_PARALLEL
from paddle_pp_passes.runtime import randomness, state_dicts, weights
from paddle_pp_passes.runtime.batches import Batches
from paddle_pp_passes.runtime.changes import SettingsWatch, noting_writes, shared_writes
from paddle_pp_passes.runtime.checkpoint import save_load
from paddle_pp_passes.runtime.job_times import measured_timeline
from paddle_pp_passes.runtime.local_weights import LocalWeights
from paddle_pp_passes.runtime.lockstep import Lockstep, fingerprint, shapes
from paddle_pp_passes.runtime.not_finite import first_not_finite
from paddle_pp_passes.runtime.optimizer_link import OptimizerLink
from paddle_pp_passes.runtime.paddle_version import require_working_paddle
from paddle_pp_passes.runtime.prediction import whole_output
from paddle_pp_passes.runtime.runner import Runner
from paddle_pp_passes.runtime.states import held_in
from paddle_pp_passes.runtime.step import StepResult
from paddle_pp_passes.runtime.step_inputs import Feeds
from paddle_pp_passes.runtime.training_state import TrainingState
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.schedule import Timeline
from paddle_pp_passes.schedule.files import PathLike
from paddle_pp_passes.targets.registry import machine_for, target_for

Arguments = Sequence[object] | Mapping[str, object]


class _Whole(NamedTuple):
    """A batch that is still to be cut."""

    positional: Sequence[object]
    named: Mapping[str, object]


_Batch = _Whole | Sequence[Arguments]


class Pipeline:
    """Every rank makes the same calls, in the same order. docs/python-api.md has the options."""

    def __init__(
        self,
        model: paddle.nn.Layer,
        optimizer: paddle.optimizer.Optimizer,
        input_spec: Sequence[object] | Mapping[str, object],
        *,
        loss: Callable[..., object] | None = None,
        label_spec: Sequence[object] | Mapping[str, object] | None = None,
        ignore_index: int | None = None,
        extra_passes: Sequence[Pass | str] = (),
        **options: Any,
    ) -> None:
        require_working_paddle()
        self._options = parse_options(PipelineOptions, options, "Pipeline")
        local_ranks = int(os.environ.get("PADDLE_LOCAL_SIZE", 1))
        machine_for(self._options.device).prepare_process(local_ranks)
        patching.hold(self, parameter_hooks.counting_removals)
        patching.hold(self, noting_writes)
        signature = Signature.of(model, input_spec, loss, label_spec, ignore_index)
        with state_dicts.listing_only():
            compiler = Compiler(model, optimizer, signature, self._options, extra_passes)
        self._peers = peers = Peers(self._options.timeout)
        peers.check_agreement(self._options.model_dump(exclude={"timeout", "schedule_mode"}))
        _check_process_count(self._options, peers.size)

        # Each machine measures its own, and all must cut and order alike.
        hardware = Hardware(**peers.gather(compiler.hardware.model_dump())[0])
        axis = compiler.mesh.pipeline  # A process that is alone runs all of its ranks.
        ranks = [axis.index(peers.rank)] if peers.size > 1 else range(axis.size)
        self._compiled = _Compiled(compiler.but(hardware=hardware, runs=ranks), peers)
        unit = self._compiled.unit
        splits: tuple[Result[Any], ...] = TENSOR_PARALLEL, CONTEXT_PARALLEL
        for split in splits:
            if unit.has(split) and (shortfall := unit.get(split).shortfall()):
                warnings.warn(shortfall, stacklevel=2)
        self._given_state = unit.optimizer.given_state()
        seed = self._options.seed
        if seed is None:
            seed = peers.gather(randomness.current_seed())[0]
        self._state = TrainingState(unit, peers, seed, ranks)
        self._runner = Runner(self._state, timed=self._options.record_times)
        self._lockstep = Lockstep(self._runner)
        self._link = OptimizerLink(optimizer, self._state)
        self._close = weakref.finalize(self, self._runner.close)
        self._close.atexit = False
        self._batches = self._batches_for(signature)
        self._metrics: dict[str, float] = {}
        self._last_step: tuple[StepResult, Feeds] | None = None
        self._evaluated_count: float | None = None
        """What the last evaluation's loss is the mean of, unless its terms count apart."""
        self._has_warned_of_count = False
        if not any(peers.gather(weights.is_lazy(unit.model))):
            self._state.stores(complete=False)

    @property
    def rank(self) -> int:
        """This process's number among all of the job's."""
        return self._peers.rank

    @property
    def dp_rank(self) -> int:
        """The replica that this process belongs to. Each replica passes its own batch."""
        return self._training.dp_rank

    @property
    def metrics(self) -> dict[str, float]:
        """Of the last step or evaluation: "loss", a step's "grad_norm", and the model's scalars."""
        return dict(self._metrics)

    def step(self, /, *batch: object, **named: object) -> float:
        """One optimizer step; returns the loss. The caller steps the LR scheduler."""
        return self._step(_Whole(batch, named))

    def step_microbatches(self, microbatches: Sequence[Arguments]) -> float:
        """`step` on `accumulate_steps` tuples or dicts of arguments, each with its own shapes."""
        return self._step(microbatches)

    def evaluate(self, /, *batch: object, **named: object) -> float:
        """The loss in eval mode, with no backward."""
        return self._evaluate(_Whole(batch, named))

    def evaluate_microbatches(self, microbatches: Sequence[Arguments]) -> float:
        """`evaluate` on what `step_microbatches` takes."""
        return self._evaluate(microbatches)

    def predict(self, /, *batch: object, **named: object) -> Any:
        """The model's output in eval mode, for this replica's whole batch. Labels are optional."""
        whole = self._training.model.signature
        given = whole.match(batch, named, "the batch")
        signature = whole.for_prediction(given)
        unit, batches = self._forward_unit(signature), self._batches_for(signature)
        taken = {each.name: given[each.name] for each in signature.arguments if each.name in given}
        feeds = self._feeds("predict", unit, _Whole((), taken), batches)
        results = self._runner.run(unit, feeds).results
        return whole_output(unit, self._peers, results, batches.samples(batches.cut((), taken)))

    def check(self, /, *batch: object, **named: object) -> CheckReport:
        """Hold the compiled step's loss and gradients against dynamic mode. Changes no state.

        Raises if they differ. Otherwise rank 0 prints the report.
        """
        return self._check(_Whole(batch, named))

    def check_microbatches(self, microbatches: Sequence[Arguments]) -> CheckReport:
        """`check` on what `step_microbatches` takes."""
        return self._check(microbatches)

    def estimate_memory(
        self, /, *batch: object, microbatches: Sequence[Arguments] | None = None, **named: object
    ) -> MemoryReport:
        """Every rank's memory in a step on `batch`, or on the list for `step_microbatches`.

        Neither is needed if `input_spec` has no free dimension. Runs nothing, and asks no peer.
        """
        if (batch or named) and microbatches is not None:
            raise ConfigError("give estimate_memory a batch or microbatches, not both")
        if self._compiled.settings.changed():  # For the plans that the next step will compile.
            estimator = MemoryEstimator(self._compiled.next_compiler().training(self.rank))
        else:
            estimator = self._compiled.estimator
        sizes, batches = [], self._batches
        if batch or named or microbatches is not None:
            parts = (
                batches.cut(batch, named) if microbatches is None else batches.take(microbatches)
            )
            sizes = shapes(batches.feeds(parts, by_samples=True))
        return estimator.with_worst_case(estimator.estimate(sizes), sizes)

    def estimate_last_step_memory(self) -> MemoryReport:
        """`estimate_memory` for the last step, with the rows that this rank's experts got."""
        if self._last_step is None:
            raise ConfigError("estimate_last_step_memory needs a step first")
        outcome, feeds = self._last_step
        return self._compiled.estimator.estimate(outcome.sizes(feeds))

    def mfu(self, step_seconds: float) -> float:
        """The share of all devices' peak FLOPs that a step of that length gives to the model."""
        return self._compiled.flops.mfu(step_seconds)

    def state_dict(self) -> dict[str, paddle.Tensor]:
        """A copy of the whole model's weights, under the model's own keys, in host memory."""
        self._begin("state_dict")
        model, stores = self._training.model, self._state.stores(complete=False).values()
        held = held_in(stores, self.rank, lambda each: each.kind is StateKind.WEIGHT)
        found: dict[str, paddle.Tensor] = {}
        for key, _, array in weights.collect(model, held, self._peers):
            tensor = paddle.to_tensor(array, place=paddle.CPUPlace())
            found |= dict.fromkeys(model.own_weights[key].saved_keys, tensor)
        with state_dicts.listing_only():
            return {key: found[key] for key in model.layer.state_dict()}

    def local_weights(self) -> Iterator[tuple[str, paddle.Tensor]]:
        """A copy of each part of a trained weight that this process holds, after its name."""
        self._begin("local_weights")
        return LocalWeights(self._state).copies()

    def set_local_weights(self, values: Mapping[str, paddle.Tensor]) -> None:
        """Give new values to all that `local_weights` lists."""
        self._begin("set_local_weights")
        LocalWeights(self._state).write(values)

    def save(self, folder: PathLike, *, extra: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint. `extra` is JSON data of the caller's, such as its data position."""
        self._begin("save")
        self._link.check_state_is_here()
        save_load.save(self._state, Path(folder), extra or {})

    def load(self, folder: PathLike, *, weights_only: bool = False) -> dict[str, Any]:
        """Resume from a checkpoint of any layout, and return its `extra`."""
        self._begin("load")
        extra = save_load.load(self._state, Path(folder), weights_only=weights_only)
        if not weights_only:
            self._link.show()
        return extra

    def timeline(self) -> Timeline:
        """When each job of the last step ran on each rank. Needs `record_times=True`."""
        self._begin("timeline")
        return measured_timeline(self._runner)

    def close(self) -> None:
        """Free the executors and all that the model and the optimizer do not share, now."""
        self._close()
        patching.release(self)

    @property
    def _training(self) -> Unit:
        return self._state.unit

    def _step(self, batch: _Batch) -> float:
        self._link.check_state_is_here()
        feeds = self._feeds("step", self._training_unit("step"), batch)
        outcome, scale = self._try_step(feeds, self._state.share_scalars())
        self._last_step = outcome, feeds
        loss = self._record(outcome.totals | ({"loss_scale": scale} if scale else {}))
        # With loss scaling, an overflow is routine: the step is skipped, and the scale falls.
        if not outcome.is_finite and scale is None:
            step_number, cause = self._state.steps_done + 1, first_not_finite(self._runner, feeds)
            raise RunError(
                f"the gradients are not finite at step {step_number}, with a loss of {loss:g}; "
                f"the weights and the optimizer's state are as before that step. {cause}. "
                "Lower the learning rate, or check the data"
            )
        self._state.steps_done += 1
        return loss

    def _try_step(self, feeds: Feeds, uneven: Set[str]) -> tuple[StepResult, float | None]:
        """With its loss scale. The experts of the `uneven` stacks each get their own update."""
        if uneven:
            self._switch(self._compiled.next_compiler(uneven))
            self._state.share_scalars()
        self._link.take_over()
        scale = self._state.loss_scale()
        with self._runner.feed(self._training, feeds) as step:
            outcome = step.run_to_totals()
            is_agreed = self._lockstep.agrees()
            idle = self._state.idle_stacks() if is_agreed and outcome.is_finite else set[str]()
            if is_agreed and not idle:
                step.update(outcome)
        self._state.hand_out_scalars()
        if idle or not (is_agreed and outcome.is_finite):
            self._state.drop_gradients()
        self._lockstep.end()
        return self._try_step(feeds, idle) if idle else (outcome, scale)

    def _evaluate(self, batch: _Batch) -> float:
        unit = self._forward_unit(None)
        outcome = self._runner.run(unit, self._feeds("evaluate", unit, batch))
        del outcome.totals[state.GRAD_NORM]
        self._evaluated_count = None if unit.get(TERM_COUNTERS) else outcome.count
        return self._record(outcome.totals)

    def _check(self, batch: _Batch) -> CheckReport:
        feeds = self._feeds("check", self._training_unit("check"), batch)
        with self._link.moving():
            report = check_step(self._compiled.compiler, self._runner, feeds)
        if self.rank == 0:
            print(report)
        return report

    def _record(self, totals: dict[str, float]) -> float:
        if totals.pop(state.COUNT_FRACTION, 0) and not self._has_warned_of_count:
            self._has_warned_of_count = True
            warnings.warn(
                "the model returns a pair, which is read as (loss_sum, count), but that count is "
                "not whole. If it is a metric, return {'loss': …, 'accuracy': …}; if it is meant, "
                "{'loss': …, 'count': …}",
                stacklevel=4,
            )
        self._metrics = totals
        return totals["loss"]

    def _training_unit(self, call: str) -> Unit:
        """Compiled again if the script has frozen layers or switched modes."""
        if settings := self._compiled.settings.changed():
            self._meet(call, self._training, [], settings)
            self._switch(self._compiled.next_compiler())
        return self._training

    def _switch(self, compiler: Compiler) -> Unit:
        compiled = _Compiled(compiler, self._peers)
        with self._link.moving():
            self._runner.switch(compiled.unit)
        self._compiled = compiled
        return self._training

    def _feeds(self, call: str, unit: Unit, batch: _Batch, batches: Batches | None = None) -> Feeds:
        """Begin a call that runs `unit`. A batch that one rank refuses is refused on all."""
        batches = batches or self._batches
        with self._lockstep.preparing(call):
            parts = batches.cut(*batch) if isinstance(batch, _Whole) else batches.take(batch)
            feeds = batches.feeds(parts, by_samples=unit.loss_is_mean)
            sizes = shapes(feeds)
            for each in sizes if unit.has(TENSOR_PARALLEL) else ():
                unit.get(TENSOR_PARALLEL).check_lengths(each)
            unit.get(OPEN_LIMITS).check(sizes)
            if self._compiled.guard and unit.training:
                self._compiled.guard.check(sizes)
        fed = [each.item() for each in unit.get(GUARDS).feeds().values()]
        self._meet(call, unit, feeds, [*fed, *unit.optimizer.multipliers().values()])
        return feeds

    def _begin(self, call: str) -> None:
        """For a call that runs nothing."""
        self._compiled.settings.take_assigned_buffers()
        self._meet(call, self._training, [], [])

    def _meet(self, call: str, unit: Unit, feeds: Feeds, changes: Sequence[object]) -> None:
        """Meet the other ranks, and take over what the script has written since the last call."""
        written = self._state.written_weights()
        given_state = self._training.optimizer.given_state()
        is_given = given_state is not self._given_state
        changes = [*changes, *shared_writes(self._training, written), *["optimizer"] * is_given]
        self._lockstep.begin(call, unit, feeds, changes)
        if written:
            self._state.take_weights(written)
        if is_given:
            self._link.take_given_state()
            self._given_state = given_state

    def _forward_unit(self, predicting: Signature | None) -> Unit:
        settings, units = self._compiled.settings, self._compiled.forward_only
        settings.take_assigned_buffers()
        key = predicting.input_names if predicting else None, settings.forward_key()
        if key in units and not units[key].get(GUARDS).hold():
            self._meet("evaluate", self._training, [], [0])  # Connecting again takes all ranks.
            self._runner.unload(units.pop(key))
        if key not in units:
            units[key] = self._compiled.compiler.evaluation(self._training, predicting)
        return units[key]

    def _batches_for(self, signature: Signature) -> Batches:
        options = self._options
        return Batches(signature, options.accumulate_steps, may_be_empty=options.dp_degree > 1)


class _Compiled:
    """One compile for training, and all that holds only until the next."""

    def __init__(self, compiler: Compiler, peers: Peers) -> None:
        self.compiler, self.unit = compiler, compiler.training(peers.rank)
        peers.check_agreement(fingerprint(self.unit))
        self.settings = SettingsWatch(self.unit)
        self.forward_only: dict[object, Unit] = {}
        self.guard: LimitGuard | None = None
        """Applies `memory_limit` to each batch, where that cannot be done now."""
        if (limit := compiler.options.memory_limit) is not None:
            if self.estimator.free_feeds.keys() - self.unit.largest_shapes.keys():
                self.guard = LimitGuard(self.estimator, limit, compiler.options)
                self.guard.check_states()
            else:
                check_limit(self.estimator.estimate(), limit, compiler.options)

    @functools.cached_property
    def estimator(self) -> MemoryEstimator:
        return MemoryEstimator(self.unit)

    @functools.cached_property
    def flops(self) -> StepFlops:
        return step_flops(self.unit)

    def next_compiler(self, uneven: Set[str] = frozenset()) -> Compiler:
        """For the optimizer as it is now."""
        return self.compiler.but(optimizer=self.unit.optimizer.successor(self.unit.model, uneven))


def _check_process_count(options: PipelineOptions, processes: int) -> None:
    names, degrees = options.product_of("dp_degree", "cp_degree", "mp_degree", "pp_degree")
    may_share = target_for(options.device).shares_processes
    is_alone = processes == 1 and options.world_size == options.pp_degree and may_share
    if processes != options.world_size and not is_alone:
        raise ConfigError(
            f"{names} is {degrees} = {options.world_size}, but {processes} process(es) run; "
            "start the script with "
            f"python -m paddle.distributed.launch --nproc_per_node {options.world_size}"
        )
