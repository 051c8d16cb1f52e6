"""How true the predicted step is, how good the planner's pick, and how long planning takes.

python benchmarks/planning.py prediction | pick | speed [NAME ...]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import paddle
from gpt_runs import Shape, build_gpt, time_in_turn

from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.hardware import read_hardware
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.planner.layout import Layout, meshes, variants
from paddle_pp_passes.planner.search import rank_layouts
from paddle_pp_passes.training.config import load_config

SCHEDULES = ("FThenB", "1F1B", "ZBH1", "VPP", "ZBV", "auto")
# These jobs' measured times include their waits, which are what the prediction must find.
WAITING_JOBS = ("RECV_F", "RECV_B", "TOTALS")
LIMITS = {"1 GiB": 2**30, "100 MiB": 100 * 2**20}
FINALISTS = 5
CONFIGS = Path(__file__).parents[1] / "configs"
COMMANDS = {
    "6.7B": "plan gpt_6.7B.yaml --devices 1024",
    "175B": "plan gpt_175B.yaml --devices 64 -o Global.global_batch_size=64",
    "estimate": "estimate gpt_175B.yaml",
}


def prediction() -> None:
    shape = Shape()
    layouts = [{"pp_degree": 2, "schedule_mode": name} for name in SCHEDULES]
    cases = [(shape, each | {"record_times": timed}) for each in layouts for timed in (False, True)]
    # In turn with the steps, since the machine's speed changes.
    with tempfile.TemporaryDirectory() as folder:
        results = time_in_turn(2, cases, 15, rates=folder)
        descriptions = [read_hardware(str(file)) for file in Path(folder).iterdir()]
    print("| schedule | measured step | from job times | from hardware: median | least | most |")
    for options, plain, timed in zip(layouts, results[::2], results[1::2], strict=True):
        with paddle.LazyGuard():
            checked = PipelineOptions(accumulate_steps=shape.microbatches, **options)
            unit = Compiler(*build_gpt(shape), checked).training()
        jobs = {name: s for name, s in timed["programs"].items() if not name.endswith(WAITING_JOBS)}
        real = median(plain["seconds"])
        from_jobs, from_hardware = [], []
        for hardware in descriptions:
            unit.hardware = hardware
            from_jobs.append(estimate_step_time(unit, jobs).seconds)
            from_hardware.append(estimate_step_time(unit).seconds)
        predicted = median(from_jobs), median(from_hardware), min(from_hardware), max(from_hardware)
        cells = " | ".join(f"{seconds / real - 1:+.1%}" for seconds in predicted)
        print(f"| {options['schedule_mode']} | {real:.3f} s | {cells} |")


def pick() -> None:
    """The built-in job on 2 ranks, against every layout without recomputation."""
    config = load_config()
    batch = config.global_batch_size
    picks = {name: rank_layouts(config, 2, limit).candidates[0] for name, limit in LIMITS.items()}
    every = [layout for mesh in meshes(2, batch) for layout in variants(mesh, batch)]

    def case(layout: Layout, limit: int | None) -> tuple[Shape, dict]:
        options = layout.applied_to(config, limit).pipeline_options().model_dump(exclude_unset=True)
        sizes = options.pop("accumulate_steps"), layout.micro_batch_size
        return Shape(microbatches=sizes[0], microbatch_size=sizes[1]), options

    results = time_in_turn(2, [case(layout, None) for layout in every], 5)
    tried = sorted(zip(every, results, strict=True), key=lambda item: median(item[1]["seconds"]))
    for layout, result in tried:
        print(f"{median(result['seconds']):.3f} s {result['peak_bytes'] / 2**20:6.1f} MiB {layout}")
    for name, limit in LIMITS.items():
        # Five steps cannot tell close layouts apart, so the fastest run again beside the pick.
        fitting = [case(layout, None) for layout, result in tried if result["peak_bytes"] <= limit]
        cases = [case(picks[name].layout, limit), *fitting[:FINALISTS]]
        own, *others = (median(result["seconds"]) for result in time_in_turn(2, cases, 25))
        best = min(others)
        print(
            f"within {name}: {picks[name].layout}\n  predicted {picks[name].step.seconds:.3f} s, "
            f"measured {own:.3f} s, {own / best - 1:+.1%} against the fastest of {len(tried)}"
        )


def speed(*names: str) -> None:
    """The CPU time of whole commands, with Python's and Paddle's start."""
    for name in names or COMMANDS:
        action, file, *flags = COMMANDS[name].split()
        before = os.times()
        command = [sys.executable, "-m", "paddle_pp_passes", action, str(CONFIGS / file), *flags]
        subprocess.run(command, check=True)
        seconds = sum(os.times()[2:4]) - sum(before[2:4])
        print(f"paddle-pp {COMMANDS[name]}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    # Cached rates would be those of another time, when the machine had another speed.
    with tempfile.TemporaryDirectory() as os.environ["PADDLE_PP_CACHE"]:
        {"prediction": prediction, "pick": pick, "speed": speed}[sys.argv[1]](*sys.argv[2:])
