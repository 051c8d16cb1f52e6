"""What the fusion passes made of a model, as plain text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcome, outcomes_of
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.report.job_style import printable


def fusion_lines(unit: Unit) -> list[str]:
    """One for each fusion that was made, then one for each reason why one was not."""
    found = (each for each in outcomes_of(unit) if not each.fusion.endswith("experts"))
    return [
        f"not fused  {where}: {obstacle}" if obstacle else f"fused      {where}"
        for where, obstacle in _grouped(found)
    ]


def expert_lines(unit: Unit) -> list[str]:
    """Which routed experts were recognised, why others were not, and how they are updated."""
    found = (each for each in outcomes_of(unit) if each.fusion.endswith("experts"))
    lines = [
        f"not recognised  {where}: {obstacle}; they run as they are written"
        if obstacle
        else f"recognised      {where}: a dispatch, a grouped product for each matrix, a combine"
        for where, obstacle in _grouped(found)
    ]
    stacks: dict[str, list[str]] = defaultdict(list)
    for weight in (each for each in unit.model.weights.values() if each.members) if lines else ():
        update = "one update" if unit.optimizer.trains(weight.key) else "frozen"
        if reason := unit.optimizer.why_updated_apart(weight):
            update = f"an update for each expert, since {reason}"
        stacks[update].append(printable(weight.key))
    return lines + [f"stacked         {_first(keys)}: {update}" for update, keys in stacks.items()]


def _first(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _grouped(outcomes: Iterable[FusionOutcome]) -> list[tuple[str, str | None]]:
    layers: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    for outcome in outcomes:
        layers[outcome.obstacle, outcome.fusion].append(printable(outcome.layer) or "the model")
    ordered = sorted(layers.items(), key=lambda item: bool(item[0][0]))
    return [(f"{fusion} in {_first(found)}", obstacle) for (obstacle, fusion), found in ordered]
