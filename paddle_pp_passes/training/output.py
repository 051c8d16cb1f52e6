"""A run's output folder: its metrics, its checkpoints, and who may write there."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from paddle_pp_passes.errors import CheckpointError, ConfigError
from paddle_pp_passes.locks import file_lock
from paddle_pp_passes.runtime.checkpoint.format import MANIFEST, Checkpoint, is_checkpoint
from paddle_pp_passes.training.config import TrainingConfig, load_config
from paddle_pp_passes.training.trainer.dashboards import remove_curves

DEFAULT_OUTPUT = Path("output")

_JOB_FILE = "resolved-job.yaml"
_LATER_JOB_FILE = "resolved-job-from-step-{}.yaml"
_CHECKPOINT_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """The folders that are named like checkpoints, whole or not, oldest first."""
        names = (_CHECKPOINT_NAME.fullmatch(entry.name) for entry in self.path.glob("step-*"))
        return dict(sorted((int(name[1]), self.path / name[0]) for name in names if name))

    def newest_checkpoint(self) -> Path | None:
        """The newest checkpoint that is whole."""
        return next(filter(is_checkpoint, reversed(self.checkpoints().values())), None)

    def holds_other_run(self, resumed: Path | None) -> bool:
        """Whether a run that starts from `resumed` would replace results that are not its own."""
        if resumed and (newest := self.newest_checkpoint()) and newest.samefile(resumed):
            return False
        return bool(self.checkpoints()) or (
            self.metrics.is_file() and self.metrics.stat().st_size > 0
        )

    def begin(self, config_yaml: str, resumed: Path | None, steps_done: int) -> None:
        """Drop the results that the new run replaces: all, or those after its own checkpoint."""
        continues = resumed is not None and resumed.resolve().parent == self.path.resolve()
        last_kept = steps_done if continues else 0
        for step, folder in self.checkpoints().items():
            if step > last_kept:
                _remove_checkpoint(folder)
        if self.metrics.exists() and not continues:
            remove_curves(self.path)
        with self.metrics.open("a+b") as file:
            file.seek(0)
            kept = itertools.takewhile(lambda line: 0 < _step_of(line) <= last_kept, file)
            file.truncate(sum(map(len, kept)))
        self._record_job(config_yaml, last_kept + 1)

    def _record_job(self, config_yaml: str, first_step: int) -> None:
        """A continued run leaves the settings of earlier steps as they are."""
        files = {1: self.path / _JOB_FILE} if (self.path / _JOB_FILE).exists() else {}
        for file in self.path.glob(_LATER_JOB_FILE.format("[0-9]" * 6 + "*")):
            files[int(re.findall(r"\d+", file.name)[0])] = file
        for step in [step for step in files if step >= first_step]:
            files.pop(step).unlink()
        if not files or files[max(files)].read_bytes() != config_yaml.encode():
            name = _LATER_JOB_FILE.format(f"{first_step:06d}") if files else _JOB_FILE
            (self.path / name).write_bytes(config_yaml.encode())

    def append_metrics(self, metrics: dict[str, float]) -> None:
        """JSON has no NaN or infinity, so those are null."""
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def keep_last(self, count: int) -> None:
        """Remove all that is older than the newest `count` whole checkpoints."""
        folders = list(self.checkpoints().values())
        kept = list(filter(is_checkpoint, folders))[-count:]
        for folder in folders[: folders.index(kept[0])]:
            _remove_checkpoint(folder)


def _remove_checkpoint(folder: Path) -> None:
    if folder.is_symlink():  # the user has moved it elsewhere
        folder.unlink()
    elif folder.is_dir():
        (folder / MANIFEST).unlink(missing_ok=True)  # first, so that no half passes for whole
        shutil.rmtree(folder)


def stored_config(checkpoint: Checkpoint) -> TrainingConfig | None:
    """The job that wrote a checkpoint: from its manifest, or else from the file beside it."""
    extra = checkpoint.manifest.extra
    try:
        if "job" in extra:
            return TrainingConfig.model_validate(extra["job"])
        return load_config(checkpoint.folder.resolve().parent / _JOB_FILE, warn=lambda _: None)
    except ValueError:
        return None


def find_checkpoint(folder: Path) -> Path:
    """`folder` itself if it is a checkpoint, or else the newest whole one inside it."""
    if found := folder if is_checkpoint(folder) else OutputFolder(folder).newest_checkpoint():
        return found
    problem = "is not a whole checkpoint and holds none" if folder.exists() else "does not exist"
    raise CheckpointError(f"{folder} {problem}; give a checkpoint or a run's output folder")


@contextlib.contextmanager
def claim_output(
    chosen: Path | None, resumed: Path | None, *, overwrite: bool
) -> Iterator[OutputFolder]:
    """Lock the `chosen` folder for one run, or else the first default folder that is free."""
    numbered = (DEFAULT_OUTPUT / f"run-{number}" for number in itertools.count(2))
    for path in [chosen] if chosen else itertools.chain([DEFAULT_OUTPUT], numbered):
        folder = OutputFolder(path)
        with _locked(path) as acquired:
            if acquired and (overwrite or not folder.holds_other_run(resumed)):
                yield folder
                return
            if chosen and not acquired:
                raise ConfigError(
                    f"a running job is writing to {path}; "
                    "choose another Engine.save_load.output_dir"
                )
            if chosen:
                resume = shlex.quote(f"Engine.save_load.ckpt_dir={path}")
                can_continue = folder.newest_checkpoint() is not None
                how = f". Continue it with -o {resume}," if can_continue else ", but no checkpoint;"
                raise ConfigError(
                    f"{path} already holds the output of a run{how} "
                    "choose another Engine.save_load.output_dir, or replace it with --overwrite"
                )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").open("a").close()
    except OSError as error:
        raise ConfigError(
            f"cannot write to the folder {folder}: {error.strerror}; "
            "choose another Engine.save_load.output_dir"
        ) from None
    with contextlib.ExitStack() as stack:
        acquired = True
        try:
            stack.enter_context(file_lock(folder / ".lock").acquire(blocking=False))
        except OSError as error:  # some cluster file systems have no locks at all
            acquired = not isinstance(error, TimeoutError)
        yield acquired


def _step_of(line: bytes) -> int:
    """0 for a line that a kill cut short."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
