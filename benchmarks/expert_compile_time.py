"""How compiling a mixture depends on its number of experts, in CPU seconds.

PYTHONPATH=. python benchmarks/expert_compile_time.py [LAYERS] [FORM ...]

The forms are those of tests/support/mixtures.py.
"""

from __future__ import annotations

import sys
import time
from unittest import mock

import paddle

from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.ir import ops
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.experts.recognise import RecogniseExperts
from tests.support import mixtures
from tests.support.reference import clipped_adamw

COUNTS = (8, 32, 128)
FORMS = ("dense_einsum", "zero_token", "skipping")


def measure(form: str, layers: int, count: int) -> tuple[float, float, float, int]:
    """The seconds for tracing, for recognition and for all later passes; the ops of all jobs."""
    problem = mixtures.problem(getattr(mixtures, form), count=count, depth=layers)
    with paddle.LazyGuard():
        model = problem.model()
    options = PipelineOptions(pp_degree=2, accumulate_steps=4)
    compiler = Compiler(model, clipped_adamw(model), problem.input_spec(), options)
    times = [time.process_time()]
    recognise = RecogniseExperts.run

    def timed(*arguments: object) -> None:
        times.append(time.process_time())
        recognise(*arguments)
        times.append(time.process_time())

    with mock.patch.object(RecogniseExperts, "run", timed):
        unit = compiler.training()
    started, traced, recognised = times
    rest = time.process_time() - recognised
    programs = (each.program for plan in unit.plans.values() for each in plan.programs.values())
    every = (inner for each in programs for op in ops.ops_of(each) for inner in ops.nested_ops(op))
    return traced - started, recognised - traced, rest, sum(1 for _ in every)


def main(layers: str = "4", *forms: str) -> None:
    print(f"{'form':<16}{'experts':>8}{'tracing':>10}{'recognition':>13}{'the rest':>10}{'ops':>8}")
    for form in forms or FORMS:
        measure(form, 2, 4)  # Paddle's imports and caches.
        for count in COUNTS:
            tracing, recognition, rest, size = measure(form, int(layers), count)
            print(
                f"{form:<16}{count:>8}{tracing:>9.2f}s{recognition:>12.2f}s{rest:>9.2f}s{size:>8}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
