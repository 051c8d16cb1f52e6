"""What lowered code calls."""
# ruff: noqa: F401

from paddle_pp_passes.frontend.tracer.flow.builtin_calls import callee
from paddle_pp_passes.frontend.tracer.flow.expressions import (
    both,
    choose,
    compared,
    either,
    is_in,
    is_same,
    negated,
    required,
    truth,
)
from paddle_pp_passes.frontend.tracer.flow.statements import Frame
