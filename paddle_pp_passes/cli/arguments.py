"""Arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_pp_passes.decoding import escape_controls
from paddle_pp_passes.errors import ConfigError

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
