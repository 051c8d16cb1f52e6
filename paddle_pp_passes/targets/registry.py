"""Finding a target by the name of its device."""

from __future__ import annotations

import functools
import pkgutil
from importlib.metadata import entry_points

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.targets.base import Machine, Target

ENTRY_POINTS = "paddle_pp_passes.targets"
"""Another package replaces a target by an entry point in this group, named after the device."""

HOST = "cpu"

_SHIPPED = {
    HOST: "paddle_pp_passes.targets.cpu.target:CPU",
    "gpu": "paddle_pp_passes.targets.cuda.target:CUDA",
}


@functools.cache
def target_for(device: str) -> Target:
    classes = _SHIPPED | {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if device not in classes:
        raise ConfigError(f"unknown device {device!r}; choose from {', '.join(classes)}")
    target: Target = pkgutil.resolve_name(classes[device])()
    return target


@functools.cache
def machine_for(device: str) -> Machine:
    machine: Machine = pkgutil.resolve_name(target_for(device).machine)()
    return machine


def target_of(paddle_device: str) -> Target:
    """For a device as `paddle.get_device` names it. Any accelerator gets the GPU's plan."""
    return target_for(HOST if paddle_device == HOST else "gpu")
