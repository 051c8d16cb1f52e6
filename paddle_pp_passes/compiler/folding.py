"""Running the first passes on a program that has only a few of the model's repeated layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile

from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes import Pass, run_passes
from paddle_pp_passes.passes.base import is_built_in
from paddle_pp_passes.passes.experts.recognise import RecogniseExperts
from paddle_pp_passes.passes.folding.fold import FoldLayers, UnequalLayersError
from paddle_pp_passes.passes.folding.unfold import UnfoldLayers
from paddle_pp_passes.passes.manager import Observer


def run_folded(
    capture: Callable[[bool], Unit],
    passes: Sequence[Pass],
    options: PipelineOptions,
    observer: Observer | None,
) -> Unit:
    """The same unit as `passes` would make of `capture(False)`, whose argument is `may_fold`."""
    unseen = () if observer else passes
    first = list(takewhile(lambda each: is_built_in(each) and each._takes_folded, unseen))
    unit = capture(bool(first))
    if first:
        try:
            fold = FoldLayers(tensor_parallel=options.tensor_parallel)
            # Recognition comes first, since a layer with an `if` for each expert cannot be folded.
            at = int(isinstance(first[0], RecogniseExperts))
            run_passes([*first[:at], fold, *first[at:], UnfoldLayers()], unit)
        except UnequalLayersError:
            unit, first = capture(False), []
    run_passes(passes[len(first) :], unit, observer)
    return unit
