"""What became of each pattern that a pass found, for `paddle-pp compile` to report."""

from __future__ import annotations

from typing import NamedTuple

from paddle_pp_passes.ir.repeats import Repeats
from paddle_pp_passes.ir.unit import Unit


class FusionOutcome(NamedTuple):
    fusion: str
    layer: str
    obstacle: str | None = None
    """Why it was not fused."""
    is_for_small_model: bool = False
    """It would be the other way round in a larger model."""


class FusionOutcomes(list[FusionOutcome]):
    """A fusion pass's report."""

    def spread(self, repeats: Repeats) -> FusionOutcomes:
        """With those of the layers that the program left out."""
        return FusionOutcomes(
            repeats.spread(
                self,
                lambda each: each.layer,
                lambda each, rename: each._replace(layer=rename(each.layer)),
            )
        )


def outcomes_of(unit: Unit) -> list[FusionOutcome]:
    lists = (result for result in unit.results.values() if isinstance(result, FusionOutcomes))
    return [outcome for each in lists for outcome in each]
