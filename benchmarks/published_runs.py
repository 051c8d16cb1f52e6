"""Our predictions and plans for published runs on GPUs, beside what those runs measured.

python benchmarks/published_runs.py predict | plan [GROUP | RUN ...]

The groups are a100, dense, mixtures and held-out. `data/published*_runs.json` have the runs, with
their names, settings and sources. `predict` takes each run's own layout, and `plan` its devices.
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from paddle_pp_passes.analysis.cost.step_time import StepTime
from paddle_pp_passes.planner.search import rank_layouts
from paddle_pp_passes.training.config import TrainingConfig, load_config
from paddle_pp_passes.training.memory import estimate_config

DATA, CONFIGS = Path(__file__).parent / "data", Path(__file__).parents[1] / "configs"
GIB = 2**30
# The least and the most error. Our all-to-all sends more than the mixtures' dispatchers.
ERRORS = {"a100": (-0.1, 0.1), "dense": (-0.1, 0.1), "mixtures": (-0.1, math.inf)}
MOST_EXCESS, MOST_EXCESS_GIB = 0.15, 2
MOST_WAIT = 60


class Goal(NamedTuple):
    """For the planner, whose pick must also be no slower than the run's own layout."""

    limit_gib: int = 75
    seconds: float = math.inf
    bubble: float = 1.0


GOALS = {
    "llama-8b": Goal(seconds=12.0),
    "llama-70b": Goal(seconds=13.3),
    "meta-128k": Goal(bubble=0.15),
    "qwen3-30b": Goal(72, 18),
    "qwen3-235b": Goal(72, 15.5),
}
RECOMPUTATION = {
    "none": {},
    "full": {"Model.use_recompute": True},
    "selective": {
        "Model.use_recompute": True,
        "Model.recompute_granularity": "core_attn",
        "Model.sequence_parallel": True,
    },
}
BASES = {"gpt2": "gpt_base.yaml", "llama": "llama_base.yaml", "qwen3_moe": "qwen3_30B_A3B.yaml"}
MODEL_KEYS = {
    "num_hidden_layers": "num_layers",
    "intermediate_size": "ffn_hidden_size",
    "moe_intermediate_size": "expert_hidden_size",
    **{key: key for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")},
    **{key: key for key in ("vocab_size", "max_position_embeddings")},
}


class Run(NamedTuple):
    name: str
    group: str
    base: str
    keys: dict[str, Any]
    seconds: float | None
    activation_gib: float | None = None
    """The first rank's, by the paper's formula. Ours are all that it holds above its states."""

    def job(self, **more: Any) -> TrainingConfig:
        keys = self.keys | more
        return load_config(CONFIGS / self.base, [f"{key}={value}" for key, value in keys.items()])

    def in_own_layout(self) -> TrainingConfig:
        """Each stage has as many layers as the others. Where that needs two more, the embedding
        and the head count as one each.
        """
        layers = self.keys["Model.num_layers"]
        stages = self.keys["Distributed.pp_degree"] * self.keys["Model.virtual_pp_degree"]
        ends = bool(layers % stages)
        firsts = (stage * (layers + 2 * ends) // stages - ends for stage in range(1, stages))
        points = ", ".join(f"layers.{first}" if first < layers else "norm" for first in firsts)
        return self.job(**{"Distributed.pipeline.split_points": f"[{points}]"} if points else {})


def _layout(tp: int, pp: int, chunks: int) -> dict[str, Any]:
    return {
        "Distributed.mp_degree": tp,
        "Distributed.pp_degree": pp,
        "Model.virtual_pp_degree": chunks,
        "Distributed.pipeline.schedule_mode": "VPP" if chunks > 1 else "1F1B",
    }


def a100_runs() -> Iterator[Run]:
    published = json.loads((DATA / "published_runs.json").read_text())
    for run, way in product(published["runs"], RECOMPUTATION):
        keys = {
            "Global.hardware": "a100",
            "Global.global_batch_size": run["batch"],
            "Global.micro_batch_size": run["micro_batch"],
            "Engine.mix_precision.dtype": "float16",
            "Model.hidden_size": run["hidden"],
            "Model.num_layers": run["layers"],
            "Model.num_attention_heads": run["heads"],
            "Model.use_flash_attn": False,
            **_layout(8, run["pp"], run["chunks"]),
            **RECOMPUTATION[way],
        }
        figures = run["seconds"].get(way), run["activation_gib"].get(way)
        yield Run(f"{run['name']}-{way}", "a100", BASES["gpt2"], keys, *figures)


def h100_runs() -> Iterator[Run]:
    """Routing is taken to be balanced. Not every run's source says that it was."""
    published = json.loads((DATA / "published_h100_runs.json").read_text())
    for run in published["runs"] + published["held_out"]:
        model = published["models"][run["model"]]
        keys = {
            **{f"Model.{ours}": model[key] for key, ours in MODEL_KEYS.items() if key in model},
            "Model.num_layers": run.get("layers", model["num_hidden_layers"]),
            "Model.use_recompute": False,
            "Model.sequence_parallel": run["tp"] > 1,
            "Global.hardware": "h100",
            "Global.global_batch_size": run["global_batch"],
            "Global.micro_batch_size": 1,
            "Data.Train.dataset.max_seq_len": run["sequence_length"],
            "Distributed.expert_imbalance": 1,
            "Distributed.sharding.sharding_stage": 1,
            "Distributed.sharding.sharding_degree": run["dp"] * run["cp"],
            **{f"Distributed.{axis}_degree": run[axis] for axis in ("dp", "cp", "ep")},
            **_layout(run["tp"], run["pp"], run["vpp"]),
        }
        group = "mixtures" if run["ep"] > 1 else "dense" if run in published["runs"] else "held-out"
        yield Run(run["name"], group, BASES[model["model_type"]], keys, run["step_seconds"])


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def parts_of(step: StepTime) -> str:
    parts = step.breakdown._asdict().items()
    return ", ".join(f"{part} {seconds:.2f}" for part, seconds in parts if seconds >= 0.005)


def predict(run: Run) -> bool:
    memory, step, *_ = estimate_config(run.in_own_layout())
    first, paper_gib = memory.ranks[0], run.activation_gib
    gib = (first.peak_bytes - first.resident_bytes) / GIB
    error = step.seconds / run.seconds - 1 if run.seconds else 0.0
    show(
        *(run.name, f"{run.seconds:.2f} s" if run.seconds else ""),
        f"{step.seconds:.2f} s" + (f" ({error:+.1%})" if run.seconds else ""),
        parts_of(step),
        f"peak {memory.peak_bytes / GIB:.1f} GiB",
        f"activations {gib:.1f} GiB" + (f", the paper's {paper_gib:.1f}" if paper_gib else ""),
    )
    is_small = paper_gib is None or gib <= paper_gib * (1 + MOST_EXCESS) + MOST_EXCESS_GIB
    least, most = ERRORS.get(run.group, (-math.inf, math.inf))
    return least <= error <= most and is_small


def plan(run: Run) -> bool:
    if run.name not in GOALS and run.group not in ("dense", "held-out"):
        return True
    goal, job, started = GOALS.get(run.name, Goal()), run.job(), time.process_time()
    best = rank_layouts(job, job.pipeline_options().world_size, goal.limit_gib * GIB).candidates[0]
    wait, (memory, step, *_) = time.process_time() - started, best.estimate
    own = estimate_config(run.in_own_layout()).step.seconds
    show(
        *(run.name, str(best.layout), f"{step.seconds:.2f} s", f"bubble {step.bubble:.1%}"),
        *(f"forecast {best.forecast_seconds:.2f} s", parts_of(step)),
        f"peak {memory.peak_bytes / GIB:.1f} GiB, reserved {memory.reserved_bytes / GIB:.1f}",
        *(f"its own layout {own:.2f} s", f"measured {run.seconds} s", f"{wait:.0f} CPU s"),
    )
    is_fast = step.seconds <= min(goal.seconds, own) and step.bubble < goal.bubble
    return is_fast and bool(memory.fits) and wait <= MOST_WAIT


def main(what: str = "", *names: str) -> None:
    runs, modes = [*a100_runs(), *h100_runs()], {"predict": predict, "plan": plan}
    known = dict.fromkeys([run.group for run in runs] + [run.name for run in runs])
    if what not in modes or not set(names) <= set(known):
        sys.exit(f"give predict or plan, and then any of: {' '.join(known)}")
    chosen = [run for run in runs if not names or {run.name, run.group} & set(names)]
    if missed := [run.name for run in chosen if not modes[what](run)]:
        sys.exit(f"these miss their targets: {' '.join(missed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
