"""The training loop, as each rank runs it."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import CheckpointError, RunError
from paddle_pp_passes.report.timeline import write_timeline
from paddle_pp_passes.runtime.checkpoint.format import Checkpoint
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.runtime.launch.rank_process import Report
from paddle_pp_passes.runtime.launch.signals import Terminated, deferring_sigterm
from paddle_pp_passes.training.config import update_config
from paddle_pp_passes.training.data.datasets import load_data
from paddle_pp_passes.training.data.epochs import Steps
from paddle_pp_passes.training.data.stream import SampleStream
from paddle_pp_passes.training.output import OutputFolder
from paddle_pp_passes.training.setup import build_setup, model_notes
from paddle_pp_passes.training.trainer import capacity, resume
from paddle_pp_passes.training.trainer.agreement import check_same_config, telling_other_machines
from paddle_pp_passes.training.trainer.dashboards import Dashboards
from paddle_pp_passes.training.trainer.feeding import feeder_for
from paddle_pp_passes.training.trainer.request import RunRequest

# The first step also builds the executor, so a later one is traced where the run has one.
_TRACED_STEP_OF_RUN = 3
# The samples by which ranks compare their data. The batch may yet be refused as too large.
_COMPARED = 64
# A model's metric of such a name gets a prefix.
_OWN_METRICS = (
    *("step", "step_seconds", "lr", "tokens_per_second", "samples_per_second", "mfu"),
    *("peak_memory_bytes", "eval_loss", "eval_loss_before"),
)


def train_rank(request: dict[str, Any], report: Report) -> None:
    """Train as a dumped `RunRequest` says. Every rank reports progress; rank 0 also results."""
    _Trainer(RunRequest.model_validate(request), report).run()


class _Trainer:
    def __init__(self, request: RunRequest, report: Report) -> None:
        self._request = request
        self._config = config = request.config
        self._output = OutputFolder(request.output)
        self._report = report
        self._device = device_for(config.Global.device)
        self._dashboards: Dashboards | None = None
        self._sigterm = threading.Event()
        self._is_stopping = False

        # Whatever is wrong with the data or the model shows before any rank waits for a peer.
        with telling_other_machines():
            checkpoint = Checkpoint(request.resume_from) if request.resume_from else None
            start = resume.position(checkpoint) if checkpoint else (0, 0)
            self._steps_done, self._samples_seen = start
            self._steps_saved = self._steps_done
            paddle.seed(config.Global.seed)  # a dataset factory may draw from it
            self._data = data = load_data(config)
            first_samples = data.train.batch(start[1], min(config.local_batch_size, _COMPARED))
            capacity.check_batch_fits(first_samples, config.local_batch_size)
            self._steps = Steps(config, data.train.epoch_length)
            self._last = self._steps.last(*start)
            # The learning rate's schedule spans the run, whose length the data may decide.
            self._setup = setup = build_setup(
                update_config(config, {"Engine.max_steps": self._last})
            )
            self._description = resume.describe_setup(config, setup.model, data)
            warnings = [warning for source in data.sources for warning in source.warnings]
            warnings += model_notes(config)
            if checkpoint:
                warnings += resume.check_resume(checkpoint, config, self._description)
        facts = {
            "the step to start from": self._steps_done,
            "the last step": self._last,
            "--trace": request.trace is not None,
            "the checksum of the first batch": [zlib.crc32(a.tobytes()) for a in first_samples],
        }
        self._peers = check_same_config(config, facts)
        for warning in warnings:
            self._announce("warning", text=warning)
        report({"kind": "status", "text": "compiling"})
        is_timed = request.trace is not None
        self._feeder = feeder_for(config, data, setup, start[1], record_times=is_timed)
        self._pipe = self._feeder.pipe
        for warning in capacity.check_fits(self._feeder.estimate_memory, setup.options):
            self._announce("warning", text=warning)

    def run(self) -> None:
        request, engine, held_out = self._request, self._config.Engine, self._data.held_out
        start = self._steps_done
        if request.resume_from:
            self._pipe.load(request.resume_from)
            self._setup.lr_schedule.step(start)  # the job's schedule may have been changed
        self._announce("training", steps_done=start, last_step=self._last)
        baseline = {"eval_loss_before": self._evaluate(held_out)} if held_out and not start else {}
        with deferring_sigterm(engine.save_load.grace_seconds) as self._sigterm:
            try:
                while self._steps_done < self._last and not self._is_stopping:
                    self._step(start, baseline if self._steps_done == 0 else {})
            finally:
                if self._dashboards:
                    self._dashboards.close()
            self._peers.gather(None)  # a launcher kills the others once one rank has left
            self._pipe.close()
        if self._steps_done < self._last:
            raise Terminated

    def _step(self, start: int, baseline: dict[str, float]) -> None:
        """One step of a run that began after step `start`, and all that is due after it."""
        request, engine, held_out = self._request, self._config.Engine, self._data.held_out
        metrics = self._train_step() | baseline
        step, last, _ = now = self._steps_done, self._last, self._samples_seen
        if step == start + 1 and self._peers.rank == 0:  # only a run that works replaces results
            with _writing(self._output.path):
                self._output.begin(self._config.to_yaml(), request.resume_from, start)
                self._dashboards = Dashboards(engine.log_to, self._output.path, step)
        metrics["peak_memory_bytes"] = self._exchange_news()
        if request.trace and step == min(start + _TRACED_STEP_OF_RUN, last):
            self._write_trace(request.trace)
        if held_out and self._steps.is_due(engine.eval_freq, *now):
            metrics["eval_loss"] = self._evaluate(held_out)
        if self._dashboards:
            with _writing(self._output.path):
                self._output.append_metrics(metrics)
                self._dashboards.add(metrics)
        self._announce("step", metrics=metrics)
        if self._is_stopping or self._steps.is_due(engine.save_load.save_steps, *now):
            self._save()

    def _exchange_news(self) -> int:
        """Agree on whether any rank has had a SIGTERM. Returns the fullest rank's peak memory."""
        news = self._peers.gather([self._sigterm.is_set(), self._device.take_peak_bytes()])
        self._is_stopping = any(has_sigterm for has_sigterm, _ in news)
        return int(max(peak for _, peak in news))

    def _train_step(self) -> dict[str, float]:
        self._device.take_peak_bytes()
        step, count = self._steps_done + 1, self._steps.samples_at(self._samples_seen)
        started = time.perf_counter()
        learning_rate = self._setup.lr_schedule()
        loss = self._feeder.step(self._data.train, self._samples_seen, count)
        _check_finite(loss, "the loss", step)
        self._setup.lr_schedule.step()
        seconds = time.perf_counter() - started
        tokens = self._data.tokens_at(self._samples_seen, count)
        self._steps_done = step
        self._samples_seen += count

        metrics = {"step": step, "loss": loss, "step_seconds": seconds, "lr": learning_rate}
        fullness = count / self._config.global_batch_size
        if self._data.tokens_per_sample is None:
            metrics["samples_per_second"] = count / seconds
        else:
            metrics["tokens_per_second"] = tokens / seconds
            planned = rows.typical_width if (rows := self._setup.rows) else None
            fullness *= tokens / (count * (planned or self._data.tokens_per_sample))
        metrics["mfu"] = self._pipe.mfu(seconds) * fullness
        for name, value in self._pipe.metrics.items():
            metrics[f"model_{name}" if name in _OWN_METRICS else name] = value
        return metrics

    def _evaluate(self, held_out: SampleStream) -> float:
        """Always on the same samples, so that evaluations can be compared, and on each once."""
        size, iterations = self._config.global_batch_size, self._config.Engine.eval_iters
        end = min(held_out.epoch_length, iterations * size if iterations > 0 else math.inf)
        losses, weights = [], []
        for position in range(0, int(end), size):
            self._report({"kind": "alive"})
            self._exchange_news()
            if self._is_stopping:  # the grace period may not last to the end
                self._save()
            loss, weight = self._feeder.evaluate(held_out, position, min(size, int(end) - position))
            _check_finite(loss, "the held-out loss", self._steps_done)
            losses.append(loss)
            weights.append(weight)
        return float(np.dot(losses, weights) / (sum(weights) or 1))

    def _write_trace(self, file: Path) -> None:
        timeline = self._pipe.timeline()
        if self._pipe.rank == 0:
            write_timeline(timeline, file)
        self._announce("traced", file=str(file), step=self._steps_done)

    def _save(self) -> None:
        settings = self._config.Engine.save_load
        if settings.save_steps == 0 or self._steps_saved == self._steps_done:
            return
        folder = self._output.checkpoint(self._steps_done)
        position = {"step": self._steps_done, "samples": self._samples_seen}
        rounded = {"rounded": resume.rounded_weights(self._pipe._training)}
        try:
            self._pipe.save(folder, extra=position | self._description | rounded)
        except CheckpointError as error:  # a full disk is no mistake in the job
            raise RunError(str(error)) from error
        self._steps_saved = self._steps_done
        self._announce("saved", folder=str(folder))
        if settings.keep_last and self._peers.rank == 0:
            with _writing(self._output.path):
                self._output.keep_last(settings.keep_last)

    def _announce(self, kind: str, **details: Any) -> None:
        self._report({"kind": kind, **details} if self._peers.rank == 0 else {"kind": "alive"})


def _check_finite(loss: float, name: str, step: int) -> None:
    if not math.isfinite(loss):
        raise RunError(
            f"{name} is not finite ({loss}) at step {step}; "
            "lower the learning rate, clip the gradients, or check the data"
        )


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}") from error
