"""Telling Paddle's passes which layer made each op, and which ops are recomputed.

Paddle goes by the ops' positions, which shift as our tracer declares a parameter at its first use.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.values import Program
from paddle_pp_passes.paddle_internals.engine import interface
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.strategy.meshes import RESHARD


def name_structures(program: Program, model: paddle.nn.Layer) -> None:
    """From the ops' layers, as `vpp_seg_method` reads them: `/Model_0/Block_3/`."""
    named = enumerate(model.named_sublayers(include_self=True))
    parts = {name: f"{type(layer).__name__}_{index}" for index, (name, layer) in named}
    for op in ops.ops_of(program):
        if not (ops.state_name(op) or ops.feed_name(op) or op.name() == RESHARD):
            path = [parts[name] for name in dict.fromkeys(labels.ancestors(op))]
            op.set_str_attr("struct_name", "/".join(["", *path, ""]))


def patches() -> list[Patch]:
    numbers = itertools.count()

    def recompute(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            block, number = paddle.static.default_main_program().global_block(), next(numbers)
            last = block.back().id()
            output = function(*args, **kwargs)
            for op in block.ops:
                if op.id() > last and not (ops.state_name(op) or ops.feed_name(op)):
                    op.set_int_attr("fwd_recompute_id", number)
            return output

        return call

    return [(interface, "recompute", recompute)]
