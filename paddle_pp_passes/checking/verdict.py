"""Comparing the two steps, and saying where they part."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle

from paddle_pp_passes.checking.probes import INPUT, OUTPUT
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.units import format_bytes

# Of a gradient's relative error, by the narrowest dtype. The loss gets a tenth.
_TOLERANCES = {"bfloat16": 1e-1, "float16": 3e-2, "float32": 1e-3, "float64": 1e-7}
# A GPU may multiply float32 matrices with 10 bits of mantissa.
_TF32_TOLERANCE = 5e-3
# A gradient that should be 0 is all rounding, so errors are also held against the whole norm.
_SHARE_OF_WHOLE_NORM = 1e-2


class RankFigures(NamedTuple):
    rank: int
    predicted_peak_bytes: int | None
    measured_peak_bytes: int | None
    """None where one process runs several ranks."""


@dataclass(frozen=True)
class CheckReport:
    loss: float
    dynamic_loss: float
    gradient_errors: dict[str, float]
    """By weight: the norm of the difference, relative to that of the gradient."""
    tolerance: float
    predicted_step_seconds: float | None
    measured_step_seconds: float
    has_free_sizes: bool
    """If so, the predicted time is for sizes that the compiler assumed."""
    ranks: tuple[RankFigures, ...]
    caveats: tuple[str, ...] = ()
    """Why an estimate is None, or what it may miss."""

    def __str__(self) -> str:
        worst = max(self.gradient_errors, key=self.gradient_errors.__getitem__)
        seconds = self.predicted_step_seconds
        lines = [
            "The compiled step agrees with dynamic mode.",
            f"loss: {self.loss:.7g} compiled, {self.dynamic_loss:.7g} dynamic",
            f"gradients: {len(self.gradient_errors)} compared; the largest relative error is "
            f"{self.gradient_errors[worst]:.1e} ({worst}), and {self.tolerance:g} is allowed",
            f"step time: {self.measured_step_seconds:.3g} s measured, "
            + ("not predicted" if seconds is None else f"{seconds:.3g} s predicted")
            + (" (for assumed sizes; fix those in input_spec)" if self.has_free_sizes else ""),
        ]
        for rank, predicted, measured in self.ranks:
            found, expected = (
                "not" if n is None else format_bytes(n) for n in (measured, predicted)
            )
            lines.append(f"peak memory of rank {rank}: {found} measured, {expected} predicted")
        return "\n".join([*lines, *(f"note: {each}" for each in self.caveats)])


def tolerance_for(unit: Unit) -> float:
    """From the dtypes of the weights and their working copies."""
    dtypes = {each.type.dtype for each in unit.states.values() if each.key}
    tolerance = next(_TOLERANCES[dtype] for dtype in _TOLERANCES if dtype in dtypes)
    may_round = "float32" in dtypes and unit.target.has_own_memory
    return max(tolerance, _TF32_TOLERANCE) if may_round else tolerance


def are_close(compiled: float, dynamic: float, tolerance: float) -> bool:
    return math.isclose(compiled, dynamic, rel_tol=tolerance / 10, abs_tol=tolerance / 1000)


def gradient_errors(
    compiled: Mapping[str, np.ndarray], factor: float, dynamic: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """`compiled` has sums, which `factor` makes gradients. One that a side lacks is zero."""
    norms = {key: _norm(_wide(array)) for key, array in dynamic.items()}
    floor = _SHARE_OF_WHOLE_NORM * math.hypot(*norms.values()) or 1.0
    zero = np.zeros(())
    errors = {}
    for key in {**compiled, **dynamic}:
        difference = _wide(compiled.get(key, zero)) * factor - _wide(dynamic.get(key, zero))
        error = _norm(difference) / (norms.get(key, 0) + floor)
        errors[key] = math.inf if math.isnan(error) else error
    return errors


def _wide(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint16:  # The bits of bfloat16.
        array = paddle.to_tensor(array, place=paddle.CPUPlace()).astype("float32").numpy()
    return array.astype(np.float64)


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.reshape(-1)))


def forward_fault(
    compiled: Mapping[str, float], dynamic: Mapping[str, float], tolerance: float
) -> str | None:
    """Where the probes first differ. `dynamic` has them in the order of the forward."""
    agreed = None
    for name in (name for name in dynamic if name in compiled):
        if math.isfinite(dynamic[name]) and not are_close(compiled[name], dynamic[name], tolerance):
            layer = name.removeprefix(INPUT).removeprefix(OUTPUT)
            last = f", while {agreed} agrees" if agreed else ""
            return f"the first layer that differs is {layer}: {name} differs{last}"
        agreed = name
    return None


def backward_fault(errors: Mapping[str, float], order: list[str], tolerance: float) -> str | None:
    """The wrong gradient that is nearest to the loss. `order` has the probes' names."""
    position = {name: index for index, name in enumerate(order)}

    def finished_at(key: str) -> int:
        return position.get(OUTPUT + key.rpartition(".")[0], -1)

    backward = sorted(errors, key=finished_at)[::-1]
    wrong = [key for key in backward if errors[key] > tolerance]
    if not wrong:
        return None
    key = wrong[0]
    layer = key.rpartition(".")[0] or "the model itself"
    later = [each for each in backward if finished_at(each) > finished_at(key)]
    return (
        f"{len(wrong)} of {len(errors)} gradients differ. Going back from the loss, the first "
        f"layer that differs is {layer}: the gradient of {key} has a relative error of "
        f"{errors[key]:.1e}, and {tolerance:g} is allowed. The fault is there, or between there "
        f"and {later[-1].rpartition('.')[0] if later else 'the loss'}"
    )
