"""Steps per second of a Qwen3 mixture of experts against `transformers`, on 2 CPU cores.

python benchmarks/mixture_speed.py PYTHON [EXPERTS...]    # an interpreter with transformers

Both train the same model from the same weights on the same micro-batches, which their losses must
show, with the same allocator and MKL settings. Ours is a pipeline of 2 ranks with the default
options. Theirs is the fastest of each `experts_implementation`, as one process with 2 threads and
as 2 data-parallel ranks. All take turns step by step, so a change in the machine's speed falls on
both sides. Only `grouped_mm` runs unless EVERY_FORM is set: `eager` takes 8 times as long, and
`batched_mm`, which copies a matrix for each row, 35 times.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from gpt_runs import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, results_of

from paddle_pp_passes.hardware.measured import processor_name
from paddle_pp_passes.runtime.launch.tuning import rank_environment

RANKS, WARM_UP_STEPS, STEPS = 2, 2, 5
IMPLEMENTATIONS = ("grouped_mm", *(("eager", "batched_mm") if os.environ.get("EVERY_FORM") else ()))
FORMS = [f"{name} {layout}" for name in IMPLEMENTATIONS for layout in ("threads", "ranks")]


class Mixture(NamedTuple):
    experts: int
    top_k: int
    expert_width: int
    layers: int = 4
    width: int = 256
    heads: int = 4
    vocabulary: int = 1024
    sequence: int = 128
    microbatches: int = 8
    microbatch_size: int = 2


MIXTURES = (Mixture(32, 4, 192), Mixture(64, 8, 96), Mixture(128, 8, 96))


def build(shape: Mixture) -> tuple[Any, Any, list[Any]]:
    """The first three arguments of `Pipeline`."""
    import paddle

    from paddle_pp_passes.models.llama import Llama, LlamaConfig

    paddle.seed(0)
    config = LlamaConfig(
        *(shape.vocabulary, shape.width, shape.layers, shape.heads, shape.sequence),
        num_key_value_heads=shape.heads // 2,
        qk_norm=True,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        expert_hidden_size=shape.expert_width,
        router_aux_loss_coef=0.0,
    )
    model, clip = Llama(config), paddle.nn.ClipGradByGlobalNorm(CLIP_NORM)
    optimizer = paddle.optimizer.AdamW(
        LEARNING_RATE, parameters=model.parameters(), weight_decay=WEIGHT_DECAY, grad_clip=clip
    )
    spec = paddle.static.InputSpec([shape.microbatch_size, shape.sequence], "int64")
    return model, optimizer, [spec, spec]


def batch_of(shape: Mixture, step: int) -> np.ndarray:
    size = (2, shape.microbatches * shape.microbatch_size, shape.sequence)
    return np.random.default_rng(step).integers(0, shape.vocabulary, size)


def _run_rank(request: dict[str, Any], report: Any) -> None:
    import paddle_pp_passes as pp

    shape, rank = Mixture(*request["shape"]), os.environ["PADDLE_TRAINER_ID"]
    model, *rest = build(shape)
    batches = np.stack([batch_of(shape, step) for step in range(WARM_UP_STEPS + STEPS)])
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    np.savez(Path(request["folder"], f"{rank}.npz"), batches=batches, **weights)
    pipe = pp.Pipeline(model, *rest, pp_degree=RANKS, accumulate_steps=shape.microbatches)
    steps = defaultdict(list)
    with subprocess.Popen(
        [*request["command"], rank],
        env=request["environment"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as peer:
        assert peer.stdout is not None
        for batch in batches:
            started = time.perf_counter()
            loss = pipe.step(*batch)
            steps["ours"].append((time.perf_counter() - started, loss))
            for form in FORMS:
                print(form, file=peer.stdin, flush=True)
                steps[form].append(json.loads(peer.stdout.readline()))
                report({"kind": "alive"})
    report({"kind": "result", "steps": steps})


def time_all(python: str, shape: Mixture) -> dict[str, float]:
    """The median step of ours, and of each of their forms."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment |= rank_environment(RANKS, environment)
    del environment["KMP_BLOCKTIME"]  # Their threads are faster if they may spin.
    with tempfile.TemporaryDirectory() as folder:
        case = shape._asdict() | {"settings": (LEARNING_RATE, WEIGHT_DECAY, CLIP_NORM)}
        Path(folder, "case.json").write_text(json.dumps(case))
        command = [python, str(Path(__file__).with_name("transformers_mixture.py")), folder]
        request = {"shape": shape, "folder": folder, "command": command, "environment": environment}
        (result,) = results_of("mixture_speed:_run_rank", request, RANKS)
    found, expected = {}, [loss for _, loss in result["steps"]["ours"]]
    for name, steps in result["steps"].items():
        seconds, losses = zip(*steps, strict=True)
        np.testing.assert_allclose(losses, expected, rtol=2e-4, err_msg=name)
        found[name] = median(seconds[WARM_UP_STEPS:])
    return found


def compare(python: str, *experts: str) -> None:
    print(processor_name())
    for shape in (each for each in MIXTURES if not experts or str(each.experts) in experts):
        theirs = time_all(python, shape)
        ours = theirs.pop("ours")
        print(f"{shape}\n  ours {ours:.3f} s: {min(theirs.values()) / ours:.2f}× their fastest")
        print("  " + ", ".join(f"{name} {each:.3f} s" for name, each in theirs.items()), flush=True)


if __name__ == "__main__":
    compare(*sys.argv[1:])
