"""What an op and a job cost on Paddle's CPU executor, beside their kernels' work.

In a step, kernels drive the executor's code and data out of the core's caches. So each op here
follows a matrix product: several in a row would take a fraction of the time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.split import SubProgram
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.paddle_internals.private import _C_ops, core
from paddle_pp_passes.paddle_internals.prompt_frees import prompt_frees
from paddle_pp_passes.runtime.executor import in_program_order
from paddle_pp_passes.runtime.program_executor import ProgramExecutor
from paddle_pp_passes.targets.probe.timing import rounded, seconds_in_turn

_Layer = Callable[[Value, Value], Value]
# One op each, on a tiny matrix and a row.
_LAYERS: tuple[_Layer, ...] = (
    lambda x, row: _C_ops.layer_norm(x, row, row, 1e-5, 1),
    lambda x, row: paddle.addmm(row, x, x),
    lambda x, _: paddle.nn.functional.gelu(x),
    lambda x, _: paddle.t(x),
    lambda x, _: paddle.matmul(x, x),
    lambda x, _: paddle.nn.functional.softmax(x),
    lambda x, row: x + row,
    lambda x, _: x * x,
)
_PRODUCT_WIDTH = 256
# An op's time is the small difference of two large ones.
_ROUNDS = 99


def fixed_costs() -> dict[str, float]:
    scope = core.Scope()
    with in_program_order(), prompt_frees():
        jobs = {
            "products": _job([lambda x, _: x] * len(_LAYERS), scope),
            "products and ops": _job(_LAYERS, scope),
            "empty": _job([], scope),
        }
        seconds = seconds_in_turn(jobs, rounds=_ROUNDS)
    op_seconds = max(0.0, seconds["products and ops"] - seconds["products"]) / len(_LAYERS)
    return {"op_seconds": rounded(op_seconds), "job_seconds": rounded(seconds["empty"])}


def _job(layers: Sequence[_Layer], scope: core.Scope) -> Callable[[], None]:
    """One that runs a product before each of `layers`."""
    program = builder.new_program()
    with builder.editing(program):
        small, row = paddle.zeros([2, 2]), paddle.zeros([2])
        large = paddle.zeros([_PRODUCT_WIDTH if layers else 1] * 2)
        for layer in layers:
            large = large @ large
            small = layer(small, row)
        outputs = {"small": small, "large": large}
        for name, value in outputs.items():
            builder.output(value, name)
    executor = ProgramExecutor("probe", SubProgram.of(program), outputs, scope, core.CPUPlace())
    return lambda: executor.run({}, [])
