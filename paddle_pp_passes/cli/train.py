"""`paddle-pp train`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_pp_passes.cli.arguments import ConfigArgument, OneProcess, OverrideOption, complain
from paddle_pp_passes.runtime.launch import rank_process
from paddle_pp_passes.runtime.launch.signals import Terminated

if TYPE_CHECKING:
    from paddle_pp_passes.training.schema import TrainingConfig

_INTERRUPTED = 130


def train(
    config: ConfigArgument = None,
    override: OverrideOption = None,
    trace: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Record when each job of one step ran: a picture (.png, .svg) or a trace (.json).",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the results in the output folder.")
    ] = False,
    one_process: OneProcess = False,
) -> None:
    """Train a job. Starts its ranks, unless a launcher already did."""
    from paddle_pp_passes.cli.progress import TrainingDisplay
    from paddle_pp_passes.cli.running import run_job
    from paddle_pp_passes.training.run import train_job

    def work(training: TrainingConfig, is_rank: bool) -> None:
        display = TrainingDisplay(training)
        show: rank_process.Report = display.show
        if rank_process.launched_world_size():
            show = rank_process.with_watchdog(show, training.pipeline_options().timeout)
        try:
            with display:
                train_job(training, show, is_rank, overwrite=overwrite, trace=trace)
        except (KeyboardInterrupt, Terminated) as stop:
            if rank_process.launched_rank() == 0:
                complain(display.stop_message())
            if isinstance(stop, Terminated):
                raise
            raise typer.Exit(_INTERRUPTED) from None
        if rank_process.launched_rank() == 0:
            display.show_summary()

    run_job(work, config, override, one_process)
