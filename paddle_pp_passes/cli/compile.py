"""`paddle-pp compile`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_pp_passes.cli.arguments import ConfigArgument, OverrideOption, load_given_config
from paddle_pp_passes.errors import ConfigError

if TYPE_CHECKING:
    from paddle_pp_passes.ir.unit import Unit
    from paddle_pp_passes.passes import Pass


def compile_command(
    config: ConfigArgument = None,
    override: OverrideOption = None,
    rank: Annotated[int, typer.Option(metavar="K", help="The rank to show.")] = 0,
    print_after: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PASS",
            help="Also print the IR after this pass, or after 'all'. Can be repeated.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Print a rank's sub-programs, job order and skip-GC sets. Needs no peers, weights or GPU."""
    from paddle_pp_passes.runtime.paddle_version import require_quiet_paddle

    settings = load_given_config(config, override)
    ranks = settings.pipeline_options().world_size
    if not 0 <= rank < ranks:
        raise ConfigError(f"--rank {rank}: the job's ranks are 0 to {ranks - 1}")
    require_quiet_paddle()
    from paddle_pp_passes.report import listing
    from paddle_pp_passes.training.setup import compiler_for

    compiler = compiler_for(settings)
    own = compiler.mesh.pipeline.index(rank)
    compiler = compiler.but(runs=[own])
    shown = _chosen_passes(print_after or [], [*compiler.passes, *compiler.lowering_passes])

    def observe(done: Pass, unit: Unit) -> None:
        if done.name in shown:
            typer.echo(f"{listing.heading(f'IR after {done.name}')}\n{listing.ir(unit, own)}\n")

    unit = compiler.training(rank, observe)
    typer.echo(listing.compiled_rank(unit, own))


def _chosen_passes(names: Sequence[str], passes: Sequence[Pass]) -> set[str]:
    """The prefix `pp_` may be left out."""
    known = [each.name for each in passes]
    chosen = set()
    for name in names:
        matches = [each for each in known if name in ("all", each, each.removeprefix("pp_"))]
        if not matches:
            raise ConfigError(
                f"--print-after {name}: this job runs no such pass; "
                f"choose from {', '.join(known)}, or all"
            )
        chosen.update(matches)
    return chosen
