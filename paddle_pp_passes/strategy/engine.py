"""The patches to Paddle's auto-parallel engine that apply on every device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import ConfigError, Error
from paddle_pp_passes.frontend.signature import layers_of
from paddle_pp_passes.frontend.tracer.state.history import History
from paddle_pp_passes.paddle_internals.patching import applied, around
from paddle_pp_passes.paddle_internals.private import unique_name
from paddle_pp_passes.runtime.transport.gloo_groups import global_store
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.strategy import tracing
from paddle_pp_passes.strategy.compilation import ENGINE, compile_mode, on_cpu
from paddle_pp_passes.strategy.core_plan import to_core_plan
from paddle_pp_passes.strategy.gradient_hooks import refuse_late_registration
from paddle_pp_passes.strategy.optimizer import EngineUpdate
from paddle_pp_passes.strategy.session import TIMEOUT, Session
from paddle_pp_passes.strategy.weights import EngineWeights, initialize_lazy

TRACING = "paddle.distributed.auto_parallel.static.helper:ProgramHelper.build_program"
_DIST_MODEL = "paddle.distributed.auto_parallel.api:DistModel"
_Original = Callable[..., Any]


class _Changed(ConfigError):
    """All ranks raise it before a step, and `DistModel` then follows the change."""


class _Kept:
    """What an engine's compiles share."""

    def __init__(self, engine: Any) -> None:
        self.history, self.weights, self.peers = History(), EngineWeights(), Peers(TIMEOUT)
        self.optimizer = engine._optimizer
        """Before Paddle wraps it for mixed precision."""
        self.names: Any = None
        """Paddle's name generator, as it was before the first update was built."""
        self.forward = tracing.Forward.untraced()
        """Of the last trace."""


def _kept(engine: Any) -> _Kept:
    if "_pp_kept" not in vars(engine):
        engine._pp_kept = _Kept(engine)
    kept: _Kept = engine._pp_kept
    return kept


def sessions_of(engine: Any) -> dict[str, Session]:
    """By mode, for the modes that we compiled."""
    sessions: dict[str, Session] = vars(engine).setdefault("_pp_sessions", {})
    return sessions


def is_ours(engine: Any) -> bool:
    """Paddle keeps an engine that needs nothing of ours."""
    strategy = engine._strategy
    asked = strategy.pipeline.enable or strategy.gradient_merge.enable
    needs_gloo = on_cpu() and engine._nranks > 1
    return bool(engine._in_pir_mode and (asked or strategy.dp_optimization.enable or needs_gloo))


@contextmanager
def _compiling(engine: Any) -> Iterator[_Kept]:
    try:
        with _kept(engine).peers.failing_together():
            yield _kept(engine)
    except Error:
        paddle.disable_static()  # As the caller would have, after a compile that succeeds.
        raise


def _build(original: _Original, engine: Any, mode: str) -> None:
    if not is_ours(engine) or not isinstance(engine._model, paddle.nn.Layer):
        original(engine, mode)
        return

    def build_program(*_: object) -> None:
        if not sessions_of(engine):
            initialize_lazy(engine._model.parameters())
        kept.forward = tracing.build_program(engine, mode, kept.history)

    with _compiling(engine) as kept, applied([around(TRACING, build_program)]):
        if mode == "train":
            refuse_late_registration(layers_of(engine._model, engine._loss), kept.optimizer)
        original(engine, mode)


def _parallel_pir(original: _Original, engine: Any, mode: str) -> None:
    """Paddle's own pipeline pass accepts three schedules, and offers no way to add one."""
    if not is_ours(engine):
        original(engine, mode)
        return
    with _compiling(engine) as kept:
        is_trained = mode == "train" and kept.optimizer is not None
        with _building_update(engine, kept) if is_trained else nullcontext() as update:
            compiled = compile_mode(engine, mode, lambda: original(engine, mode))
    session = Session(compiled, update, kept.forward, kept.peers)
    if earlier := sessions_of(engine).get(mode):
        session.steps_done = earlier.steps_done
        earlier.close()
    sessions_of(engine)[mode] = session
    engine._job_plan = to_core_plan(compiled.unit) if compiled.unit.plans else None


@contextmanager
def _building_update(engine: Any, kept: _Kept) -> Iterator[EngineUpdate]:
    """A later compile gives the optimizer's state the same names, and so goes on from it."""
    tensors, values = engine.concrete_program.parameters
    by_name = {value.name: tensor for tensor, value in zip(tensors, values, strict=True)}
    engine._optimizer, amp = kept.optimizer, engine._strategy.amp
    engine._parameter_name_list = [name for name in by_name if not by_name[name].stop_gradient]
    update = EngineUpdate(
        kept.optimizer, by_name, scales_loss=amp.enable and amp.dtype != "bfloat16"
    )
    kept.names = kept.names or copy.deepcopy(unique_name.generator)
    with unique_name.guard(names := copy.deepcopy(kept.names)), update.building():
        yield update
    for stem, count in names.ids.items():  # Or another engine would find this one's state.
        unique_name.generator.ids[stem] = max(unique_name.generator.ids[stem], count)


def _initialize(original: _Original, engine: Any, mode: str, *args: Any) -> None:
    """Paddle puts the weights in place only when it prepares to train, and then all of them."""
    if not is_ours(engine):
        original(engine, mode, *args)
        return
    helper, program = engine.program_helper, engine._pir_dist_main_progs[mode]
    if mode == "train":
        engine._executor = None  # So that the startup program makes what is still missing.
    with _kept(engine).weights.only_new(helper, program):
        original(engine, mode, *args)
        if mode != "train":
            helper.init_pir(program, engine._place)
    sessions_of(engine)[mode].connect()


def _prepare_program(
    original: _Original, engine: Any, mode: str, *args: Any, **kwargs: Any
) -> None:
    """Paddle forgets to leave the labels out of a prediction."""
    if is_ours(engine) and mode != "train":
        _prepare_training(engine)
    with applied([(engine, "_labels_spec", [])] if is_ours(engine) and mode == "predict" else []):
        original(engine, mode, *args, **kwargs)


def _prepare_training(engine: Any) -> None:
    if engine._optimizer and engine._loss and not engine._has_prepared["train"]:
        engine._prepare_program("train", init_parameters=False)


def _run(
    original: _Original,
    engine: Any,
    data: Any = None,
    feed: Any = None,
    fetch_list: Any = None,
    mode: str | None = None,
) -> Any:
    """Paddle keeps one plan for all modes, and looks for the loss in jobs of its own naming."""
    session = sessions_of(engine).get(mode or engine._mode)
    if session is None:
        return original(engine, data, feed, fetch_list, mode)
    if engine._pir_fetch_values:
        raise ConfigError("after pp.register() a step returns the loss or the outputs, and no more")
    engine.to_mode(mode or engine._mode)
    feeds = engine._prepare_feed(data, feed, engine._mode)
    results = session.run(_begin_step(engine, session, feeds), feeds, engine._place)
    found = results if any(each is not None for each in results) else [None]
    outputs = found[0] if len(found) == 1 else found
    return {"outputs": outputs, "loss": outputs}


def _begin_step(engine: Any, session: Session, feeds: dict[str, Any]) -> list[dict[str, Any]]:
    """One exchange tells all ranks whether any has something to say."""
    kept, microbatches, failure, is_changed = _kept(engine), [], None, False
    try:
        is_changed = not session.is_current() or kept.weights.were_written()
        microbatches = [] if is_changed else session.cut(feeds)
    except Error as error:
        failure = error
    if kept.peers.on_any_rank(is_changed or failure is not None):
        with kept.peers.failing_together():
            if failure:
                raise failure
        raise _Changed(
            "the model or its optimizer has changed since it was compiled; what dist.to_static "
            "returns follows such changes, and Engine.run does not"
        )
    return microbatches


def _call(original: _Original, model: Any, *args: Any) -> Any:
    """A compile must begin in dynamic mode, which Paddle's method leaves."""
    try:
        return original(model, *args)
    except _Changed:
        pass
    engine, kept = model._engine, _kept(model._engine)
    try:
        kept.weights.place_written(kept.peers, engine._place)
        if kept.peers.on_any_rank(not sessions_of(engine)[model._mode].is_current()):
            _refuse_another_compile(engine, kept)
            engine._prepare_program(model._mode, init_parameters=False)
    finally:
        paddle.disable_static()
    return original(model, *args)


def _refuse_another_compile(engine: Any, kept: _Kept) -> None:
    """Each of these makes other tensors of the model's parameters."""
    strategy = engine._strategy
    for option, is_on in {
        "sharding.enable_tensor_fusion": type(kept.optimizer).__name__ == "ShardingOptimizerStage1",
        "FLAGS_enable_fused_ffn_qkv_pass": engine.fused_ffn_qkv is not None,
        "replace_with_c_embedding": strategy.mp_optimization.replace_with_c_embedding,
        "auto_parallel_sync_shared_params": strategy.pipeline.auto_parallel_sync_shared_params,
    }.items():
        if is_on:
            raise ConfigError(
                "something that the forward or the optimizer reads has changed, and with "
                f"{option} the engine cannot compile again; turn that off, or keep what changes "
                "in a buffer"
            )


def _predict(original: _Original, model: Any) -> None:
    """Paddle divides the batch by `accumulate_steps` a second time."""
    engine = model._engine
    if is_ours(engine) and not engine._has_prepared["predict"]:
        engine._prepare_program("predict", init_parameters=False)
        model._feed_name_list["predict"] = [spec.name for spec in engine._inputs_spec]
    original(model)


def _rank_along(original: _Original, mesh: Any, dim: Any, process_id: int) -> Any:
    """Paddle converts a one-element array with `int`, which NumPy 2.4 refuses."""
    try:
        return original(mesh, dim, process_id)
    except TypeError:
        axis = dim if isinstance(dim, int) else mesh.dim_names.index(dim)
        return int(np.argwhere(mesh.mesh == process_id)[0, axis])


PATCHES = (
    around(f"{ENGINE}:Engine._build", _build),
    around(f"{ENGINE}:Engine._parallel_pir", _parallel_pir),
    around(f"{ENGINE}:Engine._prepare_program", _prepare_program),
    around(f"{ENGINE}:Engine.run", _run),
    around(f"{ENGINE}:Engine._initialize", _initialize),
    around(f"{_DIST_MODEL}.__call__", _call),
    around(f"{_DIST_MODEL}.predict", _predict),
    around("paddle.distributed:ProcessMesh.get_rank_by_dim_and_process_id", _rank_along),
    # The store stays on the job's interface, whoever makes it.
    around("paddle.base.core:create_or_get_global_tcp_store", lambda _: global_store()),
)
