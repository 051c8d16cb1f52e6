"""Our predictions for Megatron-LM's published runs, beside what those runs measured.

python benchmarks/published_runs.py [22B | 175B ...]

`data/published_runs.json` has the runs, their settings and their source. The paper measured its
seconds; its activations are the first rank's, by its own formula.
Ours are all that the first rank holds above its states.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import NamedTuple

from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.memory import estimate_config

BASE = Path(__file__).parents[1] / "configs" / "gpt_base.yaml"
MOST_ERROR = 0.12
MOST_EXCESS, MOST_EXCESS_GIB = 0.15, 2

RECOMPUTATION = {
    "none": {},
    "full": {"Model.use_recompute": True},
    "selective": {
        "Model.use_recompute": True,
        "Model.recompute_granularity": "core_attn",
        "Model.sequence_parallel": True,
    },
}


class Run(NamedTuple):
    name: str
    hidden: int
    layers: int
    heads: int
    pp: int
    chunks: int
    batch: int
    micro_batch: int
    seconds: dict[str, float]
    activation_gib: dict[str, float]

    def overrides(self, recomputation: str) -> list[str]:
        keys = {
            "Global.hardware": "a100",
            "Global.global_batch_size": self.batch,
            "Global.micro_batch_size": self.micro_batch,
            "Engine.mix_precision.dtype": "float16",
            "Model.hidden_size": self.hidden,
            "Model.num_layers": self.layers,
            "Model.num_attention_heads": self.heads,
            "Model.use_flash_attn": False,
            "Model.virtual_pp_degree": self.chunks,
            "Distributed.mp_degree": 8,
            "Distributed.pp_degree": self.pp,
            "Distributed.pipeline.schedule_mode": "VPP" if self.chunks > 1 else "1F1B",
        }
        return [f"{key}={value}" for key, value in (keys | RECOMPUTATION[recomputation]).items()]


PUBLISHED = json.loads((Path(__file__).parent / "data" / "published_runs.json").read_text())
RUNS = {run["name"]: Run(**run) for run in PUBLISHED["runs"]}


def compare(name: str, recomputation: str) -> bool:
    """Print one row, and return whether it is within the tolerances."""
    run = RUNS[name]
    memory, step, *_ = estimate_config(load_config(BASE, run.overrides(recomputation)))
    gib = (memory.ranks[0].peak_bytes - memory.ranks[0].resident_bytes) / 2**30
    seconds, paper_gib = run.seconds.get(recomputation), run.activation_gib.get(recomputation)
    error = step.seconds / seconds - 1 if seconds else 0.0
    cells = [
        *(name, recomputation, f"{seconds:.2f} s" if seconds else ""),
        f"{step.seconds:.2f} s" + (f" ({error:+.1%})" if seconds else ""),
        *(f"{paper_gib:.1f}" if paper_gib else "", f"{gib:.1f}"),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    is_small = paper_gib is None or gib <= paper_gib * (1 + MOST_EXCESS) + MOST_EXCESS_GIB
    return abs(error) <= MOST_ERROR and is_small


def main(*names: str) -> None:
    print("| Model | Recomputation | Measured step | Predicted | The paper's GiB | Ours |")
    results = [compare(name, each) for name in names or RUNS for each in RECOMPUTATION]
    if not all(results):
        sys.exit("a prediction is outside its tolerance")


if __name__ == "__main__":
    main(*sys.argv[1:])
