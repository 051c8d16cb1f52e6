"""The engine's forward program, from our tracer in place of Paddle's `to_static`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import paddle

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend import nll_loss
from paddle_pp_passes.frontend.signature import layers_of
from paddle_pp_passes.frontend.tracer import gpu_kernels
from paddle_pp_passes.frontend.tracer.function import Traced, Tracer
from paddle_pp_passes.frontend.tracer.parameters import as_parameters
from paddle_pp_passes.frontend.tracer.state.guards import Guards
from paddle_pp_passes.frontend.tracer.state.heap import Place
from paddle_pp_passes.frontend.tracer.state.history import History
from paddle_pp_passes.frontend.tracing import evaluation_mode, layer_log
from paddle_pp_passes.ir import builder, ops, own_gradient
from paddle_pp_passes.ir.values import Program, Value
from paddle_pp_passes.paddle_internals.engine import DistributedInputSpec, to_list, to_placements
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import (
    ConcreteProgram,
    ParametersRecorder,
    _pir_ops,
    pir_core,
)
from paddle_pp_passes.strategy import regions, settings
from paddle_pp_passes.strategy.arguments import moving_arguments
from paddle_pp_passes.strategy.changes import ForwardWatch
from paddle_pp_passes.strategy.compilation import on_cpu
from paddle_pp_passes.strategy.counts import Shares


class Forward(NamedTuple):
    """What a step needs to know of a trace."""

    watch: ForwardWatch
    shares: Shares

    @classmethod
    def untraced(cls) -> Forward:
        (guards := Guards(set())).arm()
        return cls(ForwardWatch([], guards), Shares())


def build_program(engine: Any, mode: str, history: History) -> Forward:
    """Leave the engine's `ProgramHelper` as its own `build_program` would."""
    helper, guards = engine.program_helper, Guards(history.changing)
    # A feed for each use, since Paddle puts a value on the mesh of its first reader.
    tracer = Tracer(history, guards, [*_patches()], training=mode == "train", shares_feeds=False)
    traced = _trace(engine, mode, tracer)
    inputs, labels, outputs, loss = traced.output
    proxy = helper.proxy_layer
    proxy.set_mode(mode)
    proxy._input_vars[mode], proxy._label_vars[mode] = inputs, labels
    shares = Shares(paddle.utils.flatten([engine._inputs_spec, engine._labels_spec]))
    with builder.editing(traced.program):
        _refuse_tensor_tests(traced.program)
        if isinstance(loss, paddle.pir.Value) and _is_a_mean_of_parts(engine):
            whole = [v.name for t, v in traced.tensors if t.stop_gradient and not t.is_dist()]
            loss = shares.weighted(traced.program, loss, whole)
        proxy._output_vars[mode], proxy._loss_vars[mode] = outputs, loss
        if mode != "predict":
            proxy.append_loss_to_shadow_output(mode)
    parameters = [tensor for tensor, _ in traced.tensors], [value for _, value in traced.tensors]
    startup = _startup_program(parameters[0])
    concrete = ConcreteProgram([inputs, labels], None, parameters, None, traced.program, startup)
    setattr(proxy, f"_{mode}", SimpleNamespace(concrete_program=concrete))
    guards.arm()
    return Forward(ForwardWatch(layers_of(engine._model, engine._loss), guards), shares)


def _is_a_mean_of_parts(engine: Any) -> bool:
    asked = settings.pipeline_pass(engine._strategy)
    return asked.avg and asked.accumulate_steps != 1


def _trace(engine: Any, mode: str, tracer: Tracer) -> Traced:
    model, loss = engine._model, engine._loss
    given = [engine._inputs_spec, engine._labels_spec or []]
    specs, all_layers = paddle.utils.flatten(given), layers_of(model, loss)

    def call(feeds: list[Value]) -> tuple[Any, ...]:
        log.begin()
        inputs, labels = paddle.utils.pack_sequence_as(given, list(map(_placed, feeds, specs)))
        outputs = model(*inputs)
        if mode == "predict" or loss is None:
            return inputs, labels, outputs, []
        return inputs, labels, outputs, loss(*to_list(outputs), *to_list(labels))

    failure = f"{type(model).__name__} cannot be captured as a static program"
    with (
        evaluation_mode([] if tracer.training else all_layers),
        moving_arguments(model),
        layer_log(model) as log,
    ):
        traced = tracer.trace(call, specs, failure, [loss])
    log.label(traced.program, traced.last_forward_op)
    regions.name_structures(traced.program, model)
    for layer in all_layers:
        for name in vars(layer).keys() & layer._parameters.keys():
            del vars(layer)[name]  # What the hooks of a tied weight have left there.
    if not tracer.training:
        tracer.guards.remove(Place(vars(layer), "training") for layer in all_layers)
    return traced


def _placed(feed: Value, spec: Any) -> Value:
    if not isinstance(spec, DistributedInputSpec):
        return feed
    return _pir_ops.shard_tensor(feed, spec.mesh, to_placements(spec.dims_mapping, spec))


def _patches() -> Iterator[Patch]:
    yield as_parameters()
    yield from gpu_kernels.definitions() if on_cpu() else ()
    yield from nll_loss.patches()
    yield from regions.patches()


def _refuse_tensor_tests(program: Program) -> None:
    """Paddle gives a region no mesh, so that every rank would run it."""
    for op in ops.deep_ops(program):
        if op.num_regions() and not own_gradient.is_rule(op):
            raise CompileError(
                f"{ops.describe(op)} depends on a tensor's value, and Paddle's engine cannot "
                "partition an `if` or a `while`; use paddle.where, or pp.Pipeline"
            )


def _startup_program(tensors: Sequence[paddle.Tensor]) -> Program:
    """Paddle's passes look for each parameter there. Those that exist are not made again."""
    main, startup, recorder = builder.new_program(), builder.new_program(), ParametersRecorder()
    with builder.editing(main), pir_core.program_guard(main, startup):
        for tensor in tensors:
            recorder.get(main, tensor)
    return startup
