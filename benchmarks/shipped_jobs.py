"""What each GPU job in configs/ reserves. Fails if one does not fit its device.

python benchmarks/shipped_jobs.py [HARDWARE]
"""

from __future__ import annotations

import sys
from pathlib import Path

from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.memory import estimate_config

CONFIGS = Path(__file__).parents[1] / "configs"


def main(hardware: str = "a100") -> None:
    print("| Job | Tensors | Streams' pools | NCCL | Context | Reserved | Device |")
    too_large = []
    for file in sorted(CONFIGS.glob("*.yaml")):
        if file.stem.endswith("_base") or load_config(file).Global.device != "gpu":
            continue
        report = estimate_config(load_config(file, [f"Global.hardware={hardware}"])).memory
        rank = report.most_reserving
        sizes = rank.peak_bytes, *rank.added.values(), rank.reserved_bytes, report.memory_bytes
        print(f"| `{file.stem}` | {' | '.join(f'{n / 2**30:.1f}' for n in sizes)} |", flush=True)
        too_large += [] if report.fits else [file.name]
    if too_large:
        sys.exit(f"too large for the device: {', '.join(too_large)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
