"""Running a model once, symbolically, to get its forward program."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import paddle

from paddle_pp_passes.frontend.equal_blocks import settings_of_copies, skipping
from paddle_pp_passes.frontend.model import Model
from paddle_pp_passes.frontend.returned import Returned
from paddle_pp_passes.frontend.signature import layers_of
from paddle_pp_passes.frontend.tracer.function import Traced, Tracer
from paddle_pp_passes.frontend.tracer.state.guards import Guards
from paddle_pp_passes.frontend.tracer.state.heap import Place
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.repeats import Repeats
from paddle_pp_passes.ir.step.state import input_name
from paddle_pp_passes.ir.values import Program, Value
from paddle_pp_passes.paddle_internals.patching import applied

GUARDS = Result[Guards]("what the forward read from Python")
"""Capture provides it."""


def trace(model: Model, tracer: Tracer, skipped: Repeats) -> Traced:
    """Trace `model(*inputs)`, without the copies in `skipped`. Leaves the model as it was found."""
    layer, types = model.layer, model.input_types
    all_layers = layers_of(layer, model.signature.loss)
    specs = [
        paddle.static.InputSpec(kind.shape, kind.dtype, input_name(index), stop_gradient=True)
        for index, kind in enumerate(types)
    ]
    with (
        evaluation_mode(all_layers if not tracer.training else []),
        skipping(layer, skipped),
        layer_log(layer) as log,
    ):

        def call(inputs: list[Value]) -> Returned:
            log.begin()
            return model.signature.call(layer, inputs)

        constants = [argument.spec for argument in model.signature.arguments]
        traced = tracer.trace(
            call,
            specs,
            f"{type(layer).__name__} cannot be captured as a static program for inputs "
            + ", ".join(map(str, types)),
            [model.signature.loss, *constants],
        )
    tracer.guards.add(settings_of_copies(layer, skipped))
    # A step watches the modes itself, and evaluation does not depend on them.
    tracer.guards.remove(Place(vars(each), "training") for each in all_layers)
    log.label(traced.program, traced.last_forward_op)
    return traced


def evaluation_mode(layers: list[paddle.nn.Layer]) -> AbstractContextManager[None]:
    # For training, keep each layer's own mode: users freeze batch norm with `eval()`.
    return applied((sublayer, "training", False) for sublayer in layers)


class _LayerLog:
    """Which sublayer was running when each op was made. Op ids rise with time."""

    def __init__(self) -> None:
        self._running = [""]
        self._last_op_ids = [-1]
        self._names = [""]

    def begin(self) -> None:
        """An earlier try may have ended inside a sublayer."""
        self._running = [""]
        self._note()

    def enter(self, name: str) -> None:
        self._running.append(name)
        self._note()

    def leave(self) -> None:
        self._running.pop()
        self._note()

    def _note(self) -> None:
        last = paddle.static.default_main_program().global_block().back().id()
        self._last_op_ids.append(max(last, self._last_op_ids[-1]))
        self._names.append(self._running[-1])

    def label(self, program: Program, last_forward_op: int) -> None:
        name = ""
        for op in reversed(ops.ops_of(program)):
            if op.id() <= last_forward_op:  # One that was inserted later belongs to the next.
                name = self._names[bisect_left(self._last_op_ids, op.id()) - 1]
            Label(Role.FORWARD, layer=name).apply(op)


@contextmanager
def layer_log(layer: paddle.nn.Layer) -> Iterator[_LayerLog]:
    log = _LayerLog()
    with ExitStack() as hooks:
        for name, sublayer in layer.named_sublayers():
            on_entry = sublayer.register_forward_pre_hook(lambda *_, name=name: log.enter(name))
            on_exit = sublayer.register_forward_post_hook(lambda *_: log.leave())
            hooks.callback(on_entry.remove)
            hooks.callback(on_exit.remove)
        yield log
