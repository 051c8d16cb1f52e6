"""A timeline as a picture: a row per rank, and under them each rank's memory."""

from __future__ import annotations

import math
import warnings
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from paddle_pp_passes.report.job_style import Palette, printable
from paddle_pp_passes.schedule import Action, Timeline

_SETTINGS = {
    "font.size": 9,
    "text.parse_math": False,  # a title may be a user's file name, with dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "timeline",  # the same timeline gives the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LABEL_POINTS = 7
_DIGIT_INCHES = 0.65 * _LABEL_POINTS / 72
_MOST_VECTOR_JOBS = 20_000  # past this, the bars of an SVG are one embedded image
_MOST_RANK_TICKS = 32
_MOST_NAMED_CURVES = 8


def save_picture(timeline: Timeline, path: Path) -> None:
    undated = {"Date": None} if path.suffix.lower() == ".svg" else None
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        _figure(timeline).savefig(path, dpi=130, metadata=undated)


def _figure(timeline: Timeline) -> Figure:
    width = min(24.0, max(10.0, 0.07 * max(map(len, timeline.ranks))))
    heights = [min(12.0, 0.34 * len(timeline.ranks) + 0.1)] + ([1.3] if timeline.memory else [])
    figure = Figure(figsize=(width, sum(heights) + 1.3), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    palette = Palette(timeline)
    # Measured times in seconds read better in milliseconds.
    scale, unit = (1e3, "ms") if timeline.unit == "s" else (1.0, timeline.unit)
    length = (timeline.end - timeline.start) * scale or 1.0

    _draw_jobs(panels[0], timeline, palette, scale, inches_per_unit=(width - 1.5) / length)
    if timeline.memory:
        _draw_memory(panels[1], timeline, scale, length)
    panels[0].set_title(printable(timeline.title), loc="left")
    panels[-1].set(xlim=(0, length), xlabel=f"time ({unit})" if unit else "time")
    meanings, styles = zip(*palette.legend(), strict=True)
    figure.legend(
        [Patch(facecolor=style.fill) for style in styles],
        meanings,
        loc="outside lower center",
        ncols=min(len(meanings), int(width / 1.4)),
        frameon=False,
    )
    return figure


def _draw_jobs(
    axes: Axes, timeline: Timeline, palette: Palette, scale: float, inches_per_unit: float
) -> None:
    zero, ranks = timeline.start, len(timeline.ranks)
    boxes, fills, borders = [], [], []
    # Numbers get the room of the longest, or only the first ten would show in a dense picture.
    jobs = (span.job for row in timeline.ranks for span in row)
    digits = max((len(_label(job)) for job in jobs if isinstance(job, Action)), default=0)
    for rank, row in enumerate(timeline.ranks):
        top, bottom = rank - 0.43, rank + 0.43
        for job, start, end in row:
            left, right, style = (start - zero) * scale, (end - zero) * scale, palette.of(job)
            inches = (right - left) * inches_per_unit
            boxes.append([(left, top), (right, top), (right, bottom), (left, bottom)])
            fills.append(style.fill)
            borders.append(min(0.5, inches * 8))  # a border must not hide a thin job
            label = _label(job)
            if label and ranks <= 64 and max(len(label), digits) * _DIGIT_INCHES < inches:
                axes.text(
                    (left + right) / 2,
                    rank,
                    label,
                    ha="center",
                    va="center_baseline",
                    color=style.ink,
                    fontsize=_LABEL_POINTS,
                    in_layout=False,
                )
    bars = PolyCollection(boxes, facecolors=fills, edgecolors="white", linewidths=borders)
    bars.set_rasterized(len(boxes) > _MOST_VECTOR_JOBS)
    axes.add_collection(bars, autolim=False)
    ticks = range(0, ranks, math.ceil(ranks / _MOST_RANK_TICKS))
    axes.set_yticks(ticks, [f"rank {rank}" for rank in ticks])
    axes.set_ylim(ranks - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _label(job: Action | str) -> str:
    if isinstance(job, str):
        return printable(job)
    return str(job.microbatch) if job.kind.is_compute else ""


def _draw_memory(axes: Axes, timeline: Timeline, scale: float, length: float) -> None:
    zero, ranks = timeline.start, len(timeline.memory)
    highest = max((level for curve in timeline.memory for _, level in curve), default=0.0)
    named = {round(k * (ranks - 1) / (_MOST_NAMED_CURVES - 1)) for k in range(_MOST_NAMED_CURVES)}
    for rank, curve in enumerate(timeline.memory):
        if curve:
            times = [*((time - zero) * scale for time, _ in curve), length]
            levels = [level for _, level in (*curve, curve[-1])]
            axes.step(
                times,
                levels,
                where="post",
                linewidth=1.1 if ranks <= _MOST_NAMED_CURVES else 0.6,
                color=matplotlib.colormaps["viridis"](0.9 * rank / max(1, ranks - 1)),
                label=f"rank {rank}" if rank in named else None,
            )
    # A limit far above the curves would flatten them.
    for index, limit in enumerate(sorted({x for x in timeline.memory_limit if x <= 3 * highest})):
        name = None if index else "limit"
        axes.axhline(limit, color="#b00020", linestyle="--", linewidth=0.9, label=name)
    axes.set(ylabel="memory", ylim=(0, None))
    if any(timeline.memory):
        axes.legend(
            loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7, labelspacing=0.2
        )
