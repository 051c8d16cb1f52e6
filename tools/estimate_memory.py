"""A `memory_estimation_tool` for Paddle's auto-tuner: prints the fullest rank's peak in MiB.

The tuner passes the layout and the GPT's sizes. Everything else comes from the job file that
PADDLE_PP_JOB names; without one it is AdamW in bfloat16 on GPUs.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

# The tuner starts this with whatever `python` is on the path, where the package may be absent.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from paddle_pp_passes.errors import Error
from paddle_pp_passes.runtime.paddle_version import require_quiet_paddle
from paddle_pp_passes.training.config import TrainingConfig, load_config, update_config

_KEYS = {
    "mp_degree": "Distributed.mp_degree",
    "pp_degree": "Distributed.pp_degree",
    "vpp_degree": "Model.virtual_pp_degree",
    "sharding_degree": "Distributed.sharding.sharding_degree",
    "sharding_stage": "Distributed.sharding.sharding_stage",
    "use_recompute": "Model.use_recompute",
    "recompute_granularity": "Model.recompute_granularity",
    "hidden_size": "Model.hidden_size",
    "num_attention_heads": "Model.num_attention_heads",
    "num_layers": "Model.num_layers",
    "max_sequence_length": "Data.Train.dataset.max_seq_len",
    "vocab_size": "Model.vocab_size",
    "intermediate_size": "Model.ffn_hidden_size",
}
_COUNTS = ("dp_degree", "sharding_degree", "pp_degree", "micro_batch_size")
_WITHOUT_A_JOB_FILE = {
    "Global.device": "gpu",
    "Engine.mix_precision.enable": True,
    "Model.max_position_embeddings": None,
    "Model.vocab_size_divisible_unit": 1,
}


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in _COUNTS:
        parser.add_argument(f"--{name}", type=int, default=1)
    for name in (name for name in _KEYS if name not in _COUNTS):
        parser.add_argument(f"--{name}", type=lambda text: None if text == "None" else text)
    return parser.parse_args(argv)


def _job(arguments: argparse.Namespace) -> TrainingConfig:
    path = os.environ.get("PADDLE_PP_JOB") or None
    base = load_config(path, warn=lambda message: print(message, file=sys.stderr))
    given = {key: getattr(arguments, name) for name, key in _KEYS.items()}
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    # The tuner does not pass the batch size. Past this count, 1F1B and VPP hold no more.
    microbatches = 2 * arguments.pp_degree
    changes |= {
        # The tuner counts sharding on top of data parallelism.
        "Distributed.dp_degree": arguments.dp_degree * arguments.sharding_degree,
        "Global.micro_batch_size": arguments.micro_batch_size,
        "Global.local_batch_size": arguments.micro_batch_size * microbatches,
        "Global.global_batch_size": None,
        "Engine.accumulate_steps": None,
    }
    return update_config(base, ({} if path else _WITHOUT_A_JOB_FILE) | changes)


def main(argv: list[str] | None = None) -> int:
    try:
        job = _job(_parse(argv))
        require_quiet_paddle()
        from paddle_pp_passes.analysis.memory import judgement
        from paddle_pp_passes.training.memory import estimate_config

        report = estimate_config(job).memory
        print(f"{report.peak_bytes / 2**20:.2f}")
        if report.fits is False:  # The tuner reads only the number, and stops at any other status.
            print(f"warning: {judgement(report)}", file=sys.stderr)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
