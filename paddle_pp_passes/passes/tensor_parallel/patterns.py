"""The option `tensor_parallel`: from patterns of sublayer names to a style for each weight."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.model import Model
from paddle_pp_passes.options import TensorStyle, suggest


def styles_by_weight(model: Model, patterns: Mapping[str, TensorStyle]) -> dict[str, TensorStyle]:
    """A pattern covers the matrices within the sublayers that it matches. A later one wins."""
    layers = dict(model.layer.named_sublayers(remove_duplicate=False))
    styles: dict[str, TensorStyle] = {}
    for pattern, style in patterns.items():
        # With the dot, "*.head" also matches the model's own `head`.
        names = [n for n in layers if fnmatchcase(n, pattern) or fnmatchcase(f".{n}", pattern)]
        if not names:
            raise ConfigError(
                f"tensor_parallel: {pattern!r} matches no sublayer; {suggest(pattern, layers)}"
            )
        # `parameters()` fails within a pass, where Paddle is in static mode.
        within = (each for name in names for each in layers[name].sublayers(include_self=True))
        tensors = (t for each in within for t in each._parameters.values() if t is not None)
        matrices = [w.key for t in tensors if len(t.shape) > 1 and (w := model.weight_of(t))]
        if not matrices:
            raise ConfigError(f"tensor_parallel: {pattern!r} matches no sublayer that has a matrix")
        styles |= dict.fromkeys(map(model.holder, matrices), style)
    return styles
