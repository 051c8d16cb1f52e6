"""Estimated against measured memory, on two real CPU ranks. The bytes do not depend on load.

python benchmarks/memory_measured.py schedules   # every schedule, model and recompute setting
python benchmarks/memory_measured.py levers      # micro-batch counts and recomputation, on the GPT

Exits with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from paddle_pp_passes.runtime.launch import supervisor
from paddle_pp_passes.runtime.launch.rank_process import RankEvent, Report

SCHEDULES = (
    *("FThenB", "1F1B", "Eager1F1B", "VPP", "LoopedBFS", "ZBH1", "InterleavedZeroBubble"),
    *("ZBV", "ZBVPP", "DualPipeV", "auto"),
)
MODELS = ("GPT", "MLP", "ConvNet")
RANKS, MICROBATCH_SIZE = 2, 2
MOST_GROWTH = 0.03
MIB = 2**20

Case = tuple[str, str, int, bool]
"""A model, a schedule, a number of micro-batches, and whether to recompute."""


def problem_named(name: str) -> Any:
    from paddle_pp_passes.models.gpt import GPT, GPTConfig
    from tests.support import problems
    from tests.support.reference import Problem

    def gpt(width: int, layers: int, length: int) -> Problem:
        config = GPTConfig(256, width, layers, 4, length, None, 0.1, 0.1)
        return Problem(partial(GPT, config), partial(problems.tokens, length=length), ())

    return {
        "GPT": gpt(64, 4, 64),
        "large GPT": gpt(256, 8, 128),
        "MLP": Problem(
            partial(problems.MLP, 8, 128),
            lambda rng, samples: tuple(rng.random((2, samples, 64, 128), "float32")),
        ),
        "ConvNet": Problem(partial(problems.ConvNet, 4, 16), partial(problems.images, size=32)),
    }[name]


def run_cases(cases: list[Case], report: Report) -> None:
    from tests.analysis.memory.probes import estimated_and_measured
    from tests.support.reference import clipped_adamw

    for case in cases:
        model, schedule, count, recompute = case
        problem = problem_named(model)
        options = {"schedule_mode": schedule, "accumulate_steps": count, "recompute": recompute}
        batch = problem.batch(MICROBATCH_SIZE * count)
        (estimate, _), (peak, resident) = estimated_and_measured(
            problem, clipped_adamw, batch, pp_degree=RANKS, **options
        )
        report({"kind": "case", "case": case, "bytes": [estimate, peak, resident]})


def measure(cases: list[Case]) -> dict[Case, list[list[int]]]:
    """For each case and rank: the estimated peak, the measured peak, and the resident bytes."""
    found: dict[Case, dict[int, list[int]]] = defaultdict(dict)

    def collect(event: RankEvent) -> None:
        if event["kind"] == "case":
            found[tuple(event["case"])][event["rank"]] = event["bytes"]

    root = str(Path(__file__).resolve().parents[1])
    os.environ["PYTHONPATH"] = os.pathsep.join([root, *sys.path])
    with tempfile.TemporaryDirectory() as logs:
        function = f"{Path(__file__).stem}:run_cases"
        supervisor.run_ranks(
            function, cases, ranks=RANKS, log_dir=Path(logs), timeout=600, on_event=collect
        )
    return {case: [found[case][rank] for rank in range(RANKS)] for case in cases}


def worst_error(ranks: list[list[int]]) -> float:
    return max(abs(estimate / peak - 1) for estimate, peak, _ in ranks)


def schedules() -> bool:
    columns = [(model, recompute) for model in MODELS for recompute in (False, True)]
    results = measure([(m, name, 4, r) for name in SCHEDULES for m, r in columns])
    print("Rank 0's measured peak in MiB, and the largest error on any rank")
    print("| schedule |", " | ".join(m + ", recomputed" * r for m, r in columns), "|")
    for name in SCHEDULES:
        cells = (results[model, name, 4, recompute] for model, recompute in columns)
        row = (f"{ranks[0][1] / MIB:.2f} ({worst_error(ranks):.2%})" for ranks in cells)
        print(f"| {name} |", " | ".join(row), "|")
    misses = [abs(estimate - peak) for ranks in results.values() for estimate, peak, _ in ranks]
    print(f"{misses.count(0)} of {len(misses)} are exact; the largest miss is {max(misses)} bytes")
    return not any(misses)


def levers() -> bool:
    rows = [("1F1B", count, False) for count in (4, 8, 32)]
    rows += [("FThenB", 8, False), ("FThenB", 8, True), ("1F1B", 8, True)]
    results = measure([("large GPT", *row) for row in rows])
    print("| schedule | micro-batches | recompute | peak by rank (MiB) | above resident | error |")
    above = {}
    for (_, *row), ranks in results.items():
        above[tuple(row)] = [peak - resident for _, peak, resident in ranks]
        sizes = [peak for _, peak, _ in ranks], above[tuple(row)]
        cells = [" / ".join(f"{size / MIB:.2f}" for size in each) for each in sizes]
        print("|", " | ".join([*map(str, row), *cells, f"{worst_error(ranks):.2%}"]), "|")

    def ratio(first: tuple[str, int, bool], second: tuple[str, int, bool]) -> float:
        return max(a / b for a, b in zip(above[first], above[second], strict=True))

    growth = ratio(("1F1B", 32, False), ("1F1B", 4, False))
    recomputed = ratio(("FThenB", 8, True), ("FThenB", 8, False))
    print(f"Above resident: 1F1B from 4 to 32 ×{growth:.3f}; FThenB recomputed ×{recomputed:.3f}")
    return growth <= 1 + MOST_GROWTH and recomputed <= 0.5


if __name__ == "__main__":
    tables = {"schedules": schedules, "levers": levers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    sys.exit(0 if tables[parser.parse_args().table]() else 1)
