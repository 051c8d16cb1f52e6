"""`python -m paddle_pp_passes.targets.probe DEVICE FILE` writes the description."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import paddle
import yaml

from paddle_pp_passes.hardware import Hardware, read_hardware, usual
from paddle_pp_passes.hardware.measured import processor_name
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.runtime.launch.tuning import tune_process, usable_cores
from paddle_pp_passes.targets.probe import executor, link
from paddle_pp_passes.targets.probe.kernels import kernel_rates
from paddle_pp_passes.targets.registry import machine_for, target_for


def measure(device: str) -> Hardware:
    """On a GPU the links, and the fixed costs of ops and jobs, stay a shipped description's."""
    tune_process(usable_cores())
    # As in the executor, where a transpose copies.
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    paddle.set_device(device)
    own: dict[str, Any]
    if target_for(device).has_own_memory:
        own = {"name": paddle.device.cuda.get_device_name()}
        own["memory_bytes"] = device_for(device).memory_bytes()
        own["compute_capability"] = machine_for(device).compute_capability()
        base = read_hardware("h100") if "H100" in own["name"] else usual(device)
    else:
        base, own = usual(device), {"name": processor_name(), "cores": usable_cores()}
        own["link"] = link.loopback()  # First, since it forks, which threads would not survive.
        own |= executor.fixed_costs()
    own["name"] = f"{own['name']}, measured"
    return Hardware.model_validate(base.model_dump() | own | kernel_rates(device))


if __name__ == "__main__":
    values = measure(sys.argv[1]).model_dump(exclude_none=True)
    Path(sys.argv[2]).write_text(yaml.safe_dump(values, sort_keys=False), encoding="utf-8")
