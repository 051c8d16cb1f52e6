"""Our predictions and plans for Megatron-Core's published runs of mixtures on H100s.

python benchmarks/published_mixtures.py predict | plan [qwen3-30b | qwen3-235b]

`data/published_h100_runs.json` has the runs. Their routing is balanced, and so is ours here.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

from paddle_pp_passes.planner.search import describe, rank_layouts
from paddle_pp_passes.training.config import TrainingConfig, load_config
from paddle_pp_passes.training.memory import estimate_config

BASE = Path(__file__).parents[1] / "configs" / "qwen3_30B_A3B.yaml"
PUBLISHED = json.loads((Path(__file__).parent / "data" / "published_h100_runs.json").read_text())
MOST_BELOW, MOST_WAIT, LIMIT = 0.1, 60, 72 * 2**30
MOST_STEP_SECONDS = {"qwen3-30b": 18, "qwen3-235b": 15.5}


def job(run: dict[str, Any]) -> TrainingConfig:
    """In the run's own layout, with no overlap of micro-batches."""
    model = PUBLISHED["models"][run["model"]]
    keys = {
        "Global.global_batch_size": run["global_batch"],
        "Data.Train.dataset.max_seq_len": run["sequence_length"],
        "Model.hidden_size": model["hidden_size"],
        "Model.num_layers": model["num_hidden_layers"],
        "Model.num_attention_heads": model["num_attention_heads"],
        "Model.expert_hidden_size": model["moe_intermediate_size"],
        "Model.use_recompute": False,
        "Model.sequence_parallel": run["tp"] > 1,
        "Model.virtual_pp_degree": run["vpp"],
        "Distributed.expert_imbalance": 1,
        "Distributed.mp_degree": run["tp"],
        "Distributed.sharding.sharding_degree": run["dp"],
        "Distributed.pipeline.schedule_mode": "VPP" if run["vpp"] > 1 else "1F1B",
        **{f"Distributed.{axis}_degree": run[axis] for axis in ("dp", "pp", "ep")},
    }
    return load_config(BASE, [f"{key}={value}" for key, value in keys.items()])


def predict(run: dict[str, Any]) -> bool:
    memory, step, *_ = estimate_config(job(run))
    error = step.seconds / run["step_seconds"] - 1
    layout = " × ".join(f"{axis} {run[axis]}" for axis in ("dp", "pp", "tp")) + f", ep {run['ep']}"
    cells = [
        run["model"],
        layout,
        f"{run['step_seconds']} s",
        f"{step.seconds:.1f} s ({error:+.0%})",
    ]
    print(f"| {' | '.join(cells)} | {memory.peak_bytes / 2**30:.1f} GiB |", flush=True)
    return error >= -MOST_BELOW


def plan(run: dict[str, Any]) -> bool:
    if "overlapped_step_seconds" not in run:
        return True
    started = time.process_time()
    best = rank_layouts(job(run), run["gpus"], LIMIT).candidates[0]
    wait = time.process_time() - started
    print(f"| {run['model']} | {describe(best)} | {best.step.seconds:.1f} s | {wait:.0f} CPU s |")
    return best.step.seconds <= MOST_STEP_SECONDS[run["model"]] and wait <= MOST_WAIT


def main(what: str, *names: str) -> None:
    runs = [run for run in PUBLISHED["runs"] if run["model"] in (names or MOST_STEP_SECONDS)]
    results = list(map({"predict": predict, "plan": plan}[what], runs))
    if not all(results):
        sys.exit("a figure misses its target")


if __name__ == "__main__":
    main(*sys.argv[1:])
