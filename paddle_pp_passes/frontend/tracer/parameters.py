"""The traced value that stands for a tensor of dynamic mode, such as a weight."""

from __future__ import annotations

from collections.abc import Callable

import paddle

from paddle_pp_passes.frontend.tracer import call_stacks, journal
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.values import Program, Value, type_of
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import (
    NON_PERSISTABLE_VAR_NAME_SUFFIX,
    ParametersRecorder,
    _global_parameter_recorder,
    pir_core,
)


def as_states() -> Patch:
    """Paddle's parameters take a quarter of a trace to make."""
    return _once_for_each(_state)


def as_parameters() -> Patch:
    """With all that Paddle's engine expects of one."""
    return _once_for_each(_parameter)


def _once_for_each(make: Callable[[Program, paddle.Tensor], Value]) -> Patch:
    def handle_of(program: Program, tensor: paddle.Tensor) -> Value:
        log = journal.current()
        if id(tensor) not in log.handles:
            with call_stacks.unrecorded():
                log.add_state(tensor, make(program, tensor))
        return log.handles[id(tensor)]

    return _global_parameter_recorder, "get", handle_of


def _state(program: Program, tensor: paddle.Tensor) -> Value:
    # Paddle takes the mark of a state off such a value again.
    if NON_PERSISTABLE_VAR_NAME_SUFFIX in tensor.name or tensor.is_dist():
        return _parameter(program, tensor)
    value = builder.outermost_feed(tensor.name, type_of(tensor))
    value.persistable, value.stop_gradient = True, tensor.stop_gradient
    return value


def _parameter(program: Program, tensor: paddle.Tensor) -> Value:
    # Paddle goes through the whole startup program for each new parameter.
    earlier = pir_core.switch_startup_program(builder.new_program())
    try:
        return ParametersRecorder.get(_global_parameter_recorder, program, tensor)
    finally:
        pir_core.switch_startup_program(earlier)
