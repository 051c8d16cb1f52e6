"""Arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_pp_passes.decoding import escape_controls
from paddle_pp_passes.errors import ConfigError

if TYPE_CHECKING:
    from paddle_pp_passes.training.config import JobConfig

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


def load_job_config(path: Path | None, overrides: list[str] | None) -> JobConfig:
    """Load a command's job, with the warning about unused keys on standard error."""
    from paddle_pp_passes.training.config import load_config

    return load_config(path, overrides or (), warn=warn)


def load_job_to_run(path: Path | None, overrides: list[str] | None, ranks: int | None) -> JobConfig:
    """For a command that reads data. `ranks` is None if the command itself will start them."""
    from paddle_pp_passes.training.config import JobFile

    file = JobFile.read(path, overrides or ())
    job = file.config(world_size=ranks, devices=_count_gpus, warn=warn)
    if file.flat:
        file.flat.require_data(job)
    return job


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
