"""`paddle-pp export`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from paddle_pp_passes.cli.arguments import check_new_file, load_given_config, warn
from paddle_pp_passes.decoding import escape_controls
from paddle_pp_passes.errors import CheckpointError, ConfigError


class Format(str, enum.Enum):
    SAFETENSORS = "safetensors"
    HF = "hf"
    PEFT = "peft"


def export(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINT", help="A checkpoint, or an output folder for its newest one."
        ),
    ],
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="The file to write, or for hf and peft the folder."),
    ],
    file_format: Annotated[
        Format,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="One file under the model's own keys, a model for Hugging Face transformers, "
            "or LoRA's adapter alone, for peft.",
        ),
    ] = Format.SAFETENSORS,
    job: Annotated[
        Path | None,
        typer.Option(
            metavar="CONFIG",
            help="For a folder: the job file that describes the model, if not the checkpoint's.",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
) -> None:
    """Write a checkpoint's weights for the plain model, for transformers or for peft."""
    from paddle_pp_passes.runtime.checkpoint.format import Checkpoint
    from paddle_pp_passes.training.output import find_checkpoint

    folder = find_checkpoint(checkpoint)
    if file_format is not Format.SAFETENSORS:
        _export_folder(folder, file, file_format, job, overwrite=overwrite)
    elif job:
        raise ConfigError("--job is for --format hf or peft")
    else:
        check_new_file(file, overwrite=overwrite)
        (stored := Checkpoint(folder)).export(file)
        if any(weight.digest for weight in stored.manifest.weights.values()):
            warn(f"{file} has only the adapters; --format hf merges them with their base")
    typer.echo(escape_controls(f"Wrote the weights of {folder} to {file}"))


def _export_folder(
    checkpoint: Path, folder: Path, kind: Format, job: Path | None, *, overwrite: bool
) -> None:
    from paddle_pp_passes.runtime.checkpoint.format import Checkpoint
    from paddle_pp_passes.runtime.paddle_version import require_quiet_paddle
    from paddle_pp_passes.training.output import stored_config

    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file, and --format {kind.value} writes a folder")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise ConfigError(
            f"{folder} is not empty; choose another, or replace the model in it with --overwrite"
        )
    config = load_given_config(job, None) if job else stored_config(Checkpoint(checkpoint))
    if config is None:
        raise CheckpointError(f"{checkpoint} does not say which job wrote it; name one with --job")
    require_quiet_paddle()
    from paddle_pp_passes.training.export import export_to_hugging_face

    export_to_hugging_face(
        Checkpoint(checkpoint), config, folder, warn, for_peft=kind is Format.PEFT
    )
