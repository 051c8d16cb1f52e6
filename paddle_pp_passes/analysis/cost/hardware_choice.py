"""Which hardware a job's costs are worked out for."""

from __future__ import annotations

import math

from paddle_pp_passes.frontend.model import Model
from paddle_pp_passes.hardware import Hardware, choose_hardware
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.targets.registry import machine_for


def hardware_for(options: PipelineOptions, model: Model) -> Hardware:
    """Nothing is measured for a job of one stage, where costs decide no cut and no order."""
    has_choice = options.pp_degree > 1
    size = sum(math.prod(weight.full_type.shape) for weight in model.weights.values())
    present = machine_for(options.device).identity()
    return choose_hardware(options.hardware, options.device, present, size * has_choice)
