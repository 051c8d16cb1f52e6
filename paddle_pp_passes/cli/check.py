"""`paddle-pp check`."""

from __future__ import annotations

import typer

from paddle_pp_passes.cli.arguments import ConfigArgument, OneProcess, OverrideOption


def check(
    config: ConfigArgument = None, override: OverrideOption = None, one_process: OneProcess = False
) -> None:
    """Hold a job's compiled step against dynamic mode, on its real ranks. Writes no results."""
    from paddle_pp_passes.cli.running import run_job
    from paddle_pp_passes.training.check import check_job

    run_job(
        lambda training, is_rank: check_job(training, typer.echo, is_rank),
        config,
        override,
        one_process,
    )
