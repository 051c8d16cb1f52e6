"""What `train` and `check` share: they run under a launcher, alone, or on ranks that they start."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from paddle_pp_passes.cli.arguments import warn
from paddle_pp_passes.errors import ConfigError, DataError
from paddle_pp_passes.runtime.launch import rank_process
from paddle_pp_passes.runtime.paddle_version import require_quiet_paddle
from paddle_pp_passes.targets.registry import machine_for
from paddle_pp_passes.training.config import ConfigFile, TrainingConfig
from paddle_pp_passes.training.trainer.agreement import telling_other_machines

Work = Callable[[TrainingConfig, bool], None]


def run_job(work: Work, path: Path | None, overrides: list[str] | None, alone: bool) -> None:
    """Call `work` with the job, and whether this process is a rank itself or must start them."""
    launched = rank_process.launched_world_size()

    def load_and_work() -> None:
        with telling_other_machines():
            file = ConfigFile.read(path, overrides or ())
            config = file.config(world_size=launched or int(alone), devices=_count_gpus, warn=warn)
            if file.flat:
                file.flat.require_data(config)
        try:
            work(config, bool(launched) or alone)
        except (ConfigError, DataError) as error:
            if file.flat:
                error.args = (file.flat.with_their_keys(str(error)),)
            raise

    if launched:
        rank_process.run_under_other_launcher(load_and_work)
    load_and_work()


def _count_gpus() -> int | None:
    require_quiet_paddle()
    return machine_for("gpu").ranks_to_fill()
