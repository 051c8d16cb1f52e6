"""A run's metrics as curves for VisualDL and TensorBoard, written by their own libraries."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_pp_passes.errors import SetupError

# By the name in Engine.log_to, which is also that of its extra and its folder.
_WRITER_MODULES = {"visualdl": "visualdl", "tensorboard": "tensorboardX"}
_VISUALDL_FILE = "vdlrecords.run.log"
_FLUSH_SECONDS = 10


def require_writers(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(_WRITER_MODULES[name]) is None:
            raise SetupError(
                f"Engine.log_to: {name} needs the package {_WRITER_MODULES[name]}: "
                f"pip install 'paddle-pp-passes[{name}]'"
            )


def remove_curves(output: Path) -> None:
    for file in (*output.glob(f"visualdl/{_VISUALDL_FILE}"), *output.glob("tensorboard/events.*")):
        file.unlink()


class Dashboards:
    def __init__(self, names: Sequence[str], output: Path, first_step: int) -> None:
        """Continues the curves in `output`."""
        self._writers = [_open(name, output / name, first_step) for name in dict.fromkeys(names)]

    def add(self, metrics: Mapping[str, float]) -> None:
        for tag, value, step in _points(metrics):
            for writer in self._writers:
                writer.add_scalar(tag, float(value), step)

    def close(self) -> None:
        for writer in self._writers:
            with contextlib.suppress(OSError):
                writer.close()


def _points(metrics: Mapping[str, float]) -> Iterator[tuple[str, float, int]]:
    if "eval_loss_before" in metrics:
        yield "eval_loss", metrics["eval_loss_before"], 0
    for name, value in metrics.items():
        if name not in ("step", "eval_loss_before"):
            yield name.replace("%", "percent"), value, int(metrics["step"])  # VisualDL refuses %


def _open(name: str, folder: Path, first_step: int) -> Any:
    module = importlib.import_module(_WRITER_MODULES[name])
    path = str(folder.absolute())  # both libraries would take some relative paths for URLs
    if name == "visualdl":  # it shows only one file of a folder
        return module.LogWriter(path, flush_secs=_FLUSH_SECONDS, file_name=_VISUALDL_FILE)
    # This hides what a run that was cut off wrote after its last checkpoint.
    purge_step = first_step if first_step > 1 else None
    # Files are named by the second and read in the order of their names. Without a number, a run
    # that resumes within that second would overwrite the earlier curves.
    number = len(list(folder.glob("events.*")))
    return module.SummaryWriter(
        path, purge_step=purge_step, flush_secs=_FLUSH_SECONDS, filename_suffix=f".{number:06d}"
    )
