"""What is changed in Paddle while a model is traced, and put back afterwards."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer import (
    buffers,
    call_stacks,
    calls,
    free_sizes,
    identity,
    in_place,
    journal,
    methods,
    operators,
    out_argument,
    own_backward,
    paddleformers,
    parameters,
    reshape,
    result_types,
    scalars,
    size_arguments,
)
from paddle_pp_passes.frontend.tracer.flow import explicit
from paddle_pp_passes.frontend.tracer.state import draws
from paddle_pp_passes.ir import ops
from paddle_pp_passes.paddle_internals.patching import Patch, applied
from paddle_pp_passes.paddle_internals.private import (
    PyLayer,
    PyLayerMeta,
    StaticFunction,
    convert_call_func,
    layers,
    lazy_init_helper,
)

StandIn = Callable[[Any], Any]
"""Gives the replacement of a function that the model has kept by another name."""


@contextlib.contextmanager
def patched_tracer(extra: Iterable[Patch] = (), *, training: bool = True) -> Iterator[StandIn]:
    patches: list[Patch] = [
        *out_argument.patches(),
        *in_place.patches(),
        *buffers.patches(),
        *methods.patches(),
        *operators.patches(),
        *explicit.patches(),
        *scalars.patches(),
        *reshape.patches(),
        *size_arguments.patches(),
        *free_sizes.patches(),
        *result_types.patches(),
        *draws.patches(calls.is_tracing),
        *paddleformers.patches(),
        parameters.as_states(),
        *extra,
        *identity.patches(),
        (PyLayer, "apply", classmethod(own_backward.apply)),
        (paddle.pir.Value, "register_hook", lambda value, hook: own_backward.Hook(value, hook)),
        (StaticFunction, "__call__", StaticFunction._call_dygraph_function),
        # Paddle's `recompute` would have the source of its function rewritten.
        (convert_call_func, "convert_call", lambda function: function),
        # It lists the whole program for each layer, to set an attribute that we do not use.
        (layers, "name_struct", contextlib.nullcontext),
        # Its own handles to them dangle.
        (paddle.pir.Block, "args", ops.block_arguments),
        call_stacks.patch(),
        # Within a `LazyGuard` it cannot make the program's parameters.
        (lazy_init_helper(), "_state", False),
    ]
    functions = {
        id(getattr(owner, name)): (owner, name)
        for owner, name, _ in patches
        if inspect.ismodule(owner) and callable(getattr(owner, name, None))
    }

    def stand_in(item: Any) -> Any:
        if type(item) is BuiltinMethodType and type(item.__self__) is PyLayerMeta:
            return getattr(item.__self__, item.__name__)
        return getattr(*functions[id(item)]) if id(item) in functions else item

    with applied(patches), journal.keeping(training=training):
        yield stand_in
