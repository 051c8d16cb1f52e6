"""Steps per second against `torch.distributed.pipelining`, on 2 single-threaded CPU ranks.

python benchmarks/against_pytorch.py PYTHON    # an interpreter with torch==2.13.0 and NumPy

Both train the same model from the same weights, which their losses must show, and get the same
allocator and MKL settings. Our default settings, which keep to the memory of 1F1B, stand against
PyTorch's fastest schedule, whatever memory that takes. The share of the peak is the step's
arithmetic in products over what two cores do in that time in one large product.

Each of our ranks has one of PyTorch's as a child, so that all schedules take turns step by step and
a change in the machine's speed falls on both sides.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import gpt_runs
import numpy as np
from gpt_runs import WARM_UP_STEPS, Shape, build_gpt, results_of

from paddle_pp_passes.hardware.measured import processor_name
from paddle_pp_passes.runtime.launch.tuning import rank_environment

SHAPES = (
    *(Shape(), Shape(4, 512, 256, 4, 1, 4096), Shape(12, 128, 64, 16, 2)),
    *(Shape(8, 320, 96, 6, 2), Shape(12, 192, 64, 8, 4), Shape(vocabulary=1024, is_llama=True)),
)
TORCH_SCHEDULES = (
    *("1F1B", "GPipe", "Interleaved1F1B", "LoopedBFS"),
    *("InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"),
)
DEFAULT, UNFUSED = "default", "Paddle's kernels"
OURS = {DEFAULT: {}, UNFUSED: {"fused_kernels": False}}
RANKS, STEPS = 2, 9

_Seconds = dict[str, float]


def time_both(python: str, shape: Shape) -> tuple[_Seconds, _Seconds, float]:
    """The median steps of both sides, and the time of a step's products at their peak rate."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment |= rank_environment(RANKS, environment)
    with tempfile.TemporaryDirectory() as folder:
        weights = {key: value.numpy() for key, value in build_gpt(shape)[0].state_dict().items()}
        np.savez(Path(folder, "weights.npz"), batch=shape.batch(), **weights)
        settings = gpt_runs.LEARNING_RATE, gpt_runs.WEIGHT_DECAY, gpt_runs.CLIP_NORM
        case = shape._asdict() | {"heads": shape.heads, "settings": settings}
        Path(folder, "case.json").write_text(json.dumps(case))
        request = {
            "shape": shape,
            "command": [python, str(Path(__file__).with_name("torch_ranks.py")), folder],
            "environment": environment,
        }
        (result,) = results_of("against_pytorch:_run_rank", request, RANKS)
    expected = [loss for _, loss in result["ours"][DEFAULT]]

    def checked_median(name: str, steps: list[tuple[float, float]]) -> float:
        seconds, losses = zip(*steps, strict=True)
        # Only the first steps, since training can magnify differences in rounding.
        np.testing.assert_allclose(losses[:7], expected[:7], rtol=1e-3, err_msg=name)
        return median(seconds[WARM_UP_STEPS:])

    ours, theirs = (
        {name: checked_median(name, steps) for name, steps in result[side].items()}
        for side in ("ours", "theirs")
    )
    return ours, theirs, result["product_seconds"]


def _run_rank(request: dict[str, Any], report: Any) -> None:
    import paddle_pp_passes as pp
    from paddle_pp_passes.analysis.cost.utilisation import step_flops

    shape = Shape(*request["shape"])
    batch, layout = shape.batch(), {"pp_degree": RANKS, "accumulate_steps": shape.microbatches}
    pipes = {
        name: pp.Pipeline(*build_gpt(shape), **layout, **options) for name, options in OURS.items()
    }
    ours, theirs, rates = defaultdict(list), defaultdict(list), []
    with subprocess.Popen(
        [*request["command"], os.environ["PADDLE_TRAINER_ID"], str(RANKS)],
        env=request["environment"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as torch_rank:
        for _ in range(WARM_UP_STEPS + STEPS):
            for own, other in zip_longest(pipes, TORCH_SCHEDULES):
                if own:
                    started = time.perf_counter()
                    loss = pipes[own].step(*batch)
                    ours[own].append((time.perf_counter() - started, loss))
                print(other, file=torch_rank.stdin, flush=True)
                if not (reply := torch_rank.stdout.readline()):
                    raise RuntimeError(f"PyTorch's rank failed under {other}")
                theirs[other].append(json.loads(reply))
            rates.append(_product_rate())
            report({"kind": "alive"})
    seconds = step_flops(pipes[DEFAULT]._training).model_flops / median(rates) / RANKS
    report({"kind": "result", "ours": ours, "theirs": theirs, "product_seconds": seconds})


def _product_rate(size: int = 1024) -> float:
    import paddle

    matrix = paddle.ones([size, size])
    started = time.perf_counter()
    paddle.matmul(matrix, matrix)
    return 2 * size**3 / (time.perf_counter() - started)


def compare(python: str) -> None:
    print(processor_name())
    rows = []
    for shape in SHAPES:
        ours, theirs, product_seconds = time_both(python, shape)
        other, best = min((step, name) for name, step in theirs.items())
        rows.append((other / ours[DEFAULT], other / ours[UNFUSED], product_seconds / ours[DEFAULT]))
        print(f"{shape}\n  ours {ours[DEFAULT]:.3f} s, PyTorch {other:.3f} s ({best})")
        print(f"  {describe(*rows[-1])}", flush=True)
    print(f"geometric mean: {describe(*map(geometric_mean, zip(*rows, strict=True)))}")


def describe(ratio: float, unfused: float, share: float) -> str:
    return f"{ratio:.2f}×; {unfused:.2f}× with {UNFUSED} alone; {share:.0%} of the products' peak"


if __name__ == "__main__":
    compare(sys.argv[1])
