"""Gives the pipeline this replica's share of a step or an evaluation, also of a short one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_pp_passes.analysis.memory import MemoryReport
from paddle_pp_passes.checking.verdict import CheckReport
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.signature import BoundedSpec
from paddle_pp_passes.models.registry import IGNORE_INDEX
from paddle_pp_passes.pipeline import Pipeline
from paddle_pp_passes.training.data.datasets import TrainingData
from paddle_pp_passes.training.data.stream import Arrays, SampleStream
from paddle_pp_passes.training.schema import TrainingConfig
from paddle_pp_passes.training.setup import TrainingSetup
from paddle_pp_passes.training.trainer.row_feeding import RowFeeder, evaluation_weight
from paddle_pp_passes.training.trainer.vocabulary import require_tokenizer


def feeder_for(
    config: TrainingConfig, data: TrainingData, setup: TrainingSetup, start: int = 0, **options: Any
) -> Feeder | RowFeeder:
    """It compiles the job's pipeline, with these further options."""
    require_tokenizer(config, setup.model, data)
    if setup.rows:
        return RowFeeder(config, data, setup, setup.rows, **options)
    section = config.Data.Train.dataset
    if section.packing and (section.factory or config.Model.input_spec):
        raise ConfigError(
            "Data.Train.dataset.packing lays out the conversations of input_dir, so it takes "
            "neither a dataset factory nor Model.input_spec; remove one or the other"
        )
    return Feeder(config, data, setup, start, **options)


class Feeder:
    """A batch is the `count` samples from `position` on, for all replicas together."""

    def __init__(
        self,
        config: TrainingConfig,
        data: TrainingData,
        setup: TrainingSetup,
        start: int,
        **options: Any,
    ) -> None:
        """`start` is the position of the first step."""
        self._config = config
        self._size = config.Global.micro_batch_size
        # A router tells a step's end by its calls, so there an empty place is all padding.
        self._counts_calls = not config.Model.factory and getattr(
            setup.model.config, "router_bias", False
        )
        # A user's loss may count rows of padding, so there a free axis lets rows be missing.
        has_factory = config.Model.factory or config.Data.Train.dataset.factory
        self._fills_up = data.is_padded and not has_factory
        epoch = data.train.epoch_length
        is_uneven = bool(epoch % self._size or start % epoch % self._size)
        self._has_free_axis = config.Engine.counts_epochs and is_uneven and not self._fills_up
        spec = _with_free_batch(setup.input_spec) if self._has_free_axis else setup.input_spec
        options = setup.keywords | data.options | options
        self.pipe = Pipeline(setup.model, setup.optimizer, spec, **options)

    def estimate_memory(self) -> MemoryReport:
        return self.pipe.estimate_memory()

    def step(self, samples: SampleStream, position: int, count: int) -> float:
        if count == self._config.global_batch_size:
            return self.pipe.step(*self._own_share(samples, position))
        return self.pipe.step_microbatches(self._dealt(self._cut(samples.batch(position, count))))

    def check(self, samples: SampleStream, position: int, count: int) -> CheckReport:
        return self.pipe.check_microbatches(self._dealt(self._cut(samples.batch(position, count))))

    def evaluate(self, samples: SampleStream, position: int, count: int) -> tuple[float, float]:
        """The mean loss, and its weight among other batches'."""
        if count == self._config.global_batch_size:
            loss = self.pipe.evaluate(*self._own_share(samples, position))
            return loss, evaluation_weight(self.pipe, lambda: [samples.batch(position, count)])
        parts, copies = self._cut(samples.batch(position, count)), []
        if len(parts[-1][0]) < self._size and not self._has_free_axis:
            # A micro-batch of copies has the loss of the one sample, and leaves the shapes fixed.
            rest = parts.pop()
            copies = [tuple(a[[n] * self._size] for a in rest) for n in range(len(rest[0]))]
        total, weight = self._summed(parts) + self._summed(copies) / self._size
        return total / (weight or 1), weight

    def _summed(self, parts: Sequence[Arrays]) -> np.ndarray:
        """For any number of micro-batches: their loss times their weight, and that weight."""
        most, sums = self._config.global_batch_size // self._size, np.zeros(2)
        for start in range(0, len(parts), most):
            loss = self.pipe.evaluate_microbatches(self._dealt(some := parts[start : start + most]))
            weight = evaluation_weight(self.pipe, list(some).copy)
            sums += loss * weight, weight
        return sums

    def _own_share(self, samples: SampleStream, position: int) -> Arrays:
        size = self._config.local_batch_size
        return samples.batch(position + self.pipe.dp_rank * size, size)

    def _cut(self, batch: Arrays) -> list[Arrays]:
        if self._fills_up:
            rows = (0, -len(batch[0]) % self._size), (0, 0)
            batch = np.pad(batch[0], rows), np.pad(batch[1], rows, constant_values=IGNORE_INDEX)
        starts = range(0, len(batch[0]), self._size)
        return [tuple(array[start : start + self._size] for array in batch) for start in starts]

    def _dealt(self, parts: Sequence[Arrays]) -> list[Arrays]:
        """This replica's micro-batches, and empty ones in the places that are left."""
        own = list(parts[self.pipe.dp_rank :: self._config.Distributed.dp_degree])
        if not own:
            self.pipe._batches.offer_filler(parts[0])
        empty = tuple(array[:0] for array in parts[0])
        if self._counts_calls:
            empty = tuple(np.full_like(a, IGNORE_INDEX * (n == 1)) for n, a in enumerate(parts[0]))
        return own + [empty] * (self._config.local_batch_size // self._size - len(own))


def _with_free_batch(specs: Any) -> Any:
    if isinstance(specs, dict):
        return dict(zip(specs, _with_free_batch(list(specs.values())), strict=True))
    return [BoundedSpec([None, *s.shape[1:]], s.dtype, s.name, s.shape) for s in specs]
