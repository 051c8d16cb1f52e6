"""`paddle-pp train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from paddle_pp_passes.cli.arguments import ConfigArgument, OverrideOption, complain, load_job_to_run
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.runtime.launch import rank_process
from paddle_pp_passes.runtime.launch.signals import Terminated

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
    one_process: Annotated[
        bool, typer.Option("--one-process", help="Run all ranks in this process, for debugging.")
    ] = False,
) -> None:
    """Train a job. Starts its ranks, unless a launcher already did."""
    from paddle_pp_passes.cli.progress import TrainingDisplay
    from paddle_pp_passes.training.run import train_in_this_process, train_on_new_ranks
    from paddle_pp_passes.training.trainer.agreement import telling_other_machines

    world_size = rank_process.launched_world_size()

    def work() -> None:
        with telling_other_machines():
            job = load_job_to_run(config, override, world_size or (1 if one_process else None))
            if trace is not None:
                _check_trace_file(trace)
        display = TrainingDisplay(job)
        show: rank_process.Report = display.show
        if world_size:
            show = rank_process.with_watchdog(show, job.pipeline_options().timeout)
        run = train_in_this_process if one_process or world_size else train_on_new_ranks
        try:
            with display:
                run(job, show, overwrite=overwrite, trace=trace)
        except (KeyboardInterrupt, Terminated) as stop:
            if rank_process.launched_rank() == 0:
                complain(display.stop_message())
            if isinstance(stop, Terminated):
                raise
            raise typer.Exit(_INTERRUPTED) from None
        if not world_size or rank_process.launched_rank() == 0:
            display.show_summary()

    if world_size:
        rank_process.run_under_other_launcher(work)
    work()


def _check_trace_file(file: Path) -> None:
    from paddle_pp_passes.report.timeline import check_timeline_path

    check_timeline_path(file)
    if file.is_dir():
        raise ConfigError(f"--trace {file}: this is a folder; give the name of a file")
