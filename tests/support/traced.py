"""Running what the tracer makes of a function, with no pipeline around it."""

import paddle

from paddle_pp_passes.frontend.mutation import isolate_mutations
from paddle_pp_passes.frontend.tracer.function import Tracer
from paddle_pp_passes.frontend.tracer.state.guards import Guards
from paddle_pp_passes.frontend.tracer.state.history import History
from paddle_pp_passes.ir import builder


def run_traced(function, arrays, free=0):
    """The tensors in the list that `function(*tensors)` returns; its other items as they are.

    The first `free` axes of each tensor are free.
    """
    specs = [
        paddle.static.InputSpec([*[None] * free, *a.shape[free:]], a.dtype.name, f"x{n}")
        for n, a in enumerate(arrays)
    ]
    tracer = Tracer(History(), Guards(set()))
    traced = tracer.trace(lambda inputs: function(*inputs), specs, "refused", [function])
    values = [each for each in traced.output if isinstance(each, paddle.pir.Value)]
    with builder.editing(traced.program):
        copies = list(map(builder.copy, values))
        isolate_mutations(traced.program)
        feed = {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
        executor = paddle.static.Executor(paddle.CPUPlace())
        found = iter(executor.run(traced.program, feed, copies) if copies else ())
    return [next(found) if isinstance(each, paddle.pir.Value) else each for each in traced.output]
