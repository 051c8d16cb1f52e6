"""How far apart a tensor's values must be, where they follow from integers or truth values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.values import Value, is_float

_KEEP_VALUES = ("cast", "reshape", "unsqueeze", "squeeze", "expand", "tile", "slice", "transpose")


def least_gap(value: Value, constants: Constants) -> float:
    """Two elements that differ do so by this much or more, but for rounding. 0 if not known."""
    if not is_float(value):
        return 1.0
    if constants.number(value) is not None:
        return math.inf
    op = value.get_defining_op()
    if op is None or ops.is_overwritten(value):
        return 0.0
    name, operands = ops.short_name(op), op.operands_source()
    if name in _KEEP_VALUES:
        return least_gap(operands[0], constants)
    if affine := constants.affine(op):
        gap = least_gap(affine[0], constants)
        return gap and gap * abs(affine[1])
    if name == "subtract":
        varying = [each for each in operands if constants.number(each) is None]
        return least_gap(varying[0], constants) if len(varying) == 1 else 0.0
    choices = {"where": operands[1:], "masked_fill": operands[::2]}.get(name, [])
    numbers = [number for each in choices if (number := constants.number(each)) is not None]
    return gap_among(numbers) if len(numbers) == 2 else 0.0


def gap_among(numbers: Iterable[float]) -> float:
    return min((b - a for a, b in itertools.pairwise(sorted(set(numbers)))), default=math.inf)
