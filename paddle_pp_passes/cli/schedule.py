"""`paddle-pp schedule`."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from paddle_pp_passes import schedule as schedules
from paddle_pp_passes.cli.arguments import warn
from paddle_pp_passes.report import timeline as timeline_files
from paddle_pp_passes.report.job_style import printable
from paddle_pp_passes.report.timeline_terminal import terminal_timeline
from paddle_pp_passes.schedule import Costs, Schedule, Simulation
from paddle_pp_passes.schedule.costs_file import CostsFile, read_costs
from paddle_pp_passes.schedule.stages import check_count, check_sizes

_DEFAULT_RANKS = 4
_DEFAULT_MICROBATCHES = 8


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def schedule(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME_OR_CSV", help=f"{', '.join(schedules.SCHEDULE_NAMES)}, or a CSV file."
        ),
    ],
    ranks: Annotated[int | None, _option("P", "Pipeline ranks; by default 4.")] = None,
    microbatches: Annotated[int | None, _option("M", "Micro-batches; by default 8.")] = None,
    stages_per_rank: Annotated[
        int | None, _option("V", "Stages on each rank; by default what the schedule needs.")
    ] = None,
    costs: Annotated[
        Path | None, _option("FILE", "Sizes, times and memory as JSON; by default all costs are 1.")
    ] = None,
    memory_limit: Annotated[
        float | None, _option("LIMIT", "Activations that a rank may hold, in the costs' unit.")
    ] = None,
    effort: Annotated[float, _option("FACTOR", "Scale the work that auto may spend.")] = 1.0,
    csv: Annotated[Path | None, _option("OUT", "Write the schedule as a CSV file.")] = None,
    comms: Annotated[
        bool, typer.Option("--comms", help="List sends, receives, gathers and reductions too.")
    ] = False,
    plot: Annotated[Path | None, _option("OUT", "Draw a picture (.png, .svg, .pdf).")] = None,
    trace: Annotated[Path | None, _option("OUT", "Write a trace for Perfetto (.json).")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Build, check, simulate and draw a schedule. Needs no Paddle."""
    if plot:
        timeline_files.check_timeline_path(plot, timeline_files.PICTURE_SUFFIXES)
    if trace:
        timeline_files.check_timeline_path(trace, timeline_files.TRACE_SUFFIXES)
    file = read_costs(costs, warn) if costs else None
    ranks, microbatches, chunks = _sizes(name, ranks, microbatches, stages_per_rank, file)
    model = file.costs(ranks, ranks * chunks) if file else Costs.uniform(ranks * chunks)
    if memory_limit is not None:
        model = replace(model, memory_limit=memory_limit)

    if schedules.canonical_name(name) == "auto":
        found = schedules.search(ranks, microbatches, model, effort=effort)
        built, model, bound = found.schedule, found.costs, found.lower_bound
    else:
        built, bound = schedules.build_schedule(name, ranks, microbatches, chunks, model), None
    simulation = schedules.simulate(built, model)
    listed = schedules.compute_only(built)
    if comms:
        listed = schedules.add_unshard_reshard(schedules.lower(built))

    title = f"{built.name}: {ranks} ranks × {microbatches} micro-batches"
    title += f" × {chunks} stages per rank" if chunks > 1 else ""
    timeline = simulation.timeline(f"{title} (simulated)")
    if csv:
        schedules.write_csv(listed, csv)
    for path in filter(None, (plot, trace)):
        timeline_files.write_timeline(timeline, path)
    if as_json:
        typer.echo(json.dumps(_as_json(listed, simulation, bound)))
        return
    console = Console()
    typer.echo(printable(timeline.title))
    console.print(terminal_timeline(timeline, console.width), soft_wrap=True)
    typer.echo("\n".join(_summary(simulation, bound)))
    if comms and not csv:
        for rank, row in enumerate(listed.rows):
            typer.echo(f"rank {rank}: {' '.join(map(str, row))}")
    for path in filter(None, (csv, plot, trace)):
        typer.echo(f"wrote {printable(str(path))}")


def _sizes(
    name: str,
    ranks: int | None,
    microbatches: int | None,
    chunks: int | None,
    file: CostsFile | None,
) -> tuple[int, int, int]:
    """Each size from the command line, else the costs file, else the CSV file or the defaults."""
    given = {"--ranks": ranks, "--microbatches": microbatches, "--stages-per-rank": chunks}
    for option, size in given.items():
        if size is not None:
            check_count(option, size)
    if file:
        ranks, microbatches = ranks or file.ranks, microbatches or file.microbatches
        if ranks == file.ranks or not file.num_stages:
            chunks = chunks or file.stages_per_rank
    if schedules.canonical_name(name) is None:
        read = schedules.read_schedule(name, ranks, microbatches, chunks)
        return read.num_ranks, read.num_microbatches, read.num_stages // read.num_ranks
    stages = file.num_stages if file else None
    if stages and ranks and stages % ranks == 0:
        chunks = chunks or stages // ranks
    chunks = schedules.stages_per_rank_of(name, chunks)
    ranks = ranks or (max(1, stages // chunks) if stages else _DEFAULT_RANKS)
    microbatches = microbatches or _DEFAULT_MICROBATCHES
    check_sizes(ranks, microbatches, chunks)
    return ranks, microbatches, chunks


def _as_json(listed: Schedule, simulation: Simulation, bound: float | None) -> dict[str, Any]:
    result = {
        "name": listed.name,
        "ranks": listed.num_ranks,
        "microbatches": listed.num_microbatches,
        "stages_per_rank": listed.num_stages // listed.num_ranks,
        "placement": listed.placement,
        "makespan": simulation.makespan,
        "span": simulation.span,
        "bubble": simulation.bubble,
        "bubble_by_span": simulation.bubble_by_span,
        "peak": simulation.peak,
        "memory_limit": [x if math.isfinite(x) else None for x in simulation.limits],
        "fits": simulation.fits,
    }
    if bound is not None:
        result |= {"lower_bound": bound, "gap": schedules.gap(simulation.makespan, bound)}
    return result | {"rows": [list(map(str, row)) for row in listed.rows]}


def _summary(simulation: Simulation, bound: float | None) -> list[str]:
    lines = [
        f"makespan  {simulation.makespan:.10g}, bubble {simulation.bubble:.1%}",
        f"span      {simulation.span:.10g}, bubble {simulation.bubble_by_span:.1%}",
        f"peak      {' '.join(f'{peak:g}' for peak in simulation.peak)}",
    ]
    limits = simulation.limits if len(set(simulation.limits)) > 1 else simulation.limits[:1]
    if any(map(math.isfinite, limits)):
        verdict = "fits" if simulation.fits else "DOES NOT FIT; try auto"
        lines.append(f"limit     {' '.join(f'{limit:g}' for limit in limits)}, {verdict}")
    if bound is not None:
        gap = schedules.gap(simulation.makespan, bound)
        verdict = f"the makespan is {gap:.2%} above it" if gap else "so the makespan is optimal"
        lines.append(f"bound     {bound:.10g}, {verdict}")
    return lines
