"""The entry point of `paddle-pp`. A command imports Paddle only once it runs and needs it."""

from __future__ import annotations

import io
import sys

import typer

from paddle_pp_passes.cli.arguments import complain
from paddle_pp_passes.cli.check import check
from paddle_pp_passes.cli.compile import compile_command
from paddle_pp_passes.cli.estimate import estimate
from paddle_pp_passes.cli.export import export
from paddle_pp_passes.cli.plan import plan
from paddle_pp_passes.cli.schedule import schedule
from paddle_pp_passes.cli.train import train
from paddle_pp_passes.errors import Error
from paddle_pp_passes.runtime.launch.rank_process import exit_status

app = typer.Typer(
    help="A pipeline-parallel compiler for PaddlePaddle.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(train)
app.command()(check)
app.command("compile")(compile_command)
app.command()(estimate)
app.command()(schedule)
app.command()(plan)
app.command()(export)


def main() -> None:
    """Run a command. An error of ours becomes a message and an exit status, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    try:
        app(prog_name="paddle-pp")
    except Error as error:
        complain(f"error: {error}")
        sys.exit(exit_status(error))
