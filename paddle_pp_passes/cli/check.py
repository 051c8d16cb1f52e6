"""`paddle-pp check`."""

from __future__ import annotations

from typing import Annotated

import typer

from paddle_pp_passes.cli.arguments import ConfigArgument, OverrideOption, load_job_to_run
from paddle_pp_passes.runtime.launch import rank_process


def check(
    config: ConfigArgument = None,
    override: OverrideOption = None,
    one_process: Annotated[
        bool, typer.Option("--one-process", help="Run all ranks in this process, for debugging.")
    ] = False,
) -> None:
    """Hold a job's compiled step against dynamic mode, on its real ranks. Writes no results."""
    from paddle_pp_passes.training.check import check_in_this_process, check_on_new_ranks
    from paddle_pp_passes.training.trainer.agreement import telling_other_machines

    world_size = rank_process.launched_world_size()

    def show(event: rank_process.RankEvent) -> None:
        if event["kind"] == "checked":
            typer.echo(event["text"])

    def work() -> None:
        with telling_other_machines():
            job = load_job_to_run(config, override, world_size or (1 if one_process else None))
        (check_in_this_process if one_process or world_size else check_on_new_ranks)(job, show)

    if world_size:
        rank_process.run_under_other_launcher(work)
    work()
