"""What the ranks of one run are asked to do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from paddle_pp_passes.options import Options
from paddle_pp_passes.training.schema import TrainingConfig


class RunRequest(Options):
    """A job with its folders decided, so that all ranks agree on them."""

    config: TrainingConfig
    output: Path
    resume_from: Path | None
    trace: Path | None

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)
