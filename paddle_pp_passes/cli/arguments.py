"""Arguments that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_pp_passes.decoding import escape_controls
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.runtime.launch import rank_process

if TYPE_CHECKING:
    from paddle_pp_passes.training.config import TrainingConfig

ConfigArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[CONFIG]",
        help="A YAML job file. Without it, the built-in small job.",
        show_default=False,
    ),
]
OverrideOption = Annotated[
    list[str] | None,
    typer.Option(
        "-o",
        "--override",
        metavar="Section.key=value",
        help="Override one key of the job. Can be repeated.",
        show_default=False,
    ),
]
OneProcess = Annotated[
    bool, typer.Option("--one-process", help="Run all ranks in this process, for debugging.")
]


def load_given_config(path: Path | None, overrides: list[str] | None) -> TrainingConfig:
    """Load a command's job, with the warning about unused keys on standard error."""
    from paddle_pp_passes.training.config import load_config

    return load_config(path, overrides or (), warn=warn)


def run_job(
    work: Callable[[TrainingConfig, bool], None],
    path: Path | None,
    keys: list[str] | None,
    alone: bool,
) -> None:
    """Call `work` with the job, and whether this process is a rank itself or must start them."""
    from paddle_pp_passes.training.config import ConfigFile
    from paddle_pp_passes.training.trainer.agreement import telling_other_machines

    launched = rank_process.launched_world_size()

    def load_and_work() -> None:
        with telling_other_machines():
            file = ConfigFile.read(path, keys or ())
            training = file.config(
                world_size=launched or int(alone), devices=_count_gpus, warn=warn
            )
            if file.flat:
                file.flat.require_data(training)
        work(training, bool(launched) or alone)

    if launched:
        rank_process.run_under_other_launcher(load_and_work)
    load_and_work()


def _count_gpus() -> int | None:
    from paddle_pp_passes.runtime.paddle_version import require_quiet_paddle
    from paddle_pp_passes.targets.registry import machine_for

    require_quiet_paddle()
    return machine_for("gpu").ranks_to_fill()


def warn(message: str) -> None:
    complain(f"warning: {message}")


def complain(message: str) -> None:
    """Print lines on standard error. They may hold any path or value of the user's."""
    typer.echo(escape_controls(message, but="\n"), err=True)


def check_new_file(file: Path, *, overwrite: bool) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise ConfigError(f"cannot write {file}: give the name of a file in a folder that exists")
    if file.exists() and not overwrite:
        raise ConfigError(f"{file} exists; choose another name, or replace it with --overwrite")
