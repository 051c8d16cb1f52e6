"""Gives the pipeline conversations, with next to no padding and in micro-batches of even cost."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddle_pp_passes.analysis.memory import MemoryReport
from paddle_pp_passes.checking.verdict import CheckReport
from paddle_pp_passes.errors import CompileError, ConfigError
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits import Family, traits_of
from paddle_pp_passes.models.registry import IGNORE_INDEX
from paddle_pp_passes.pipeline import Pipeline
from paddle_pp_passes.schedule.uneven import OrderSearch
from paddle_pp_passes.training.data import batching
from paddle_pp_passes.training.data.batching import Arrangement
from paddle_pp_passes.training.data.datasets import TrainingData
from paddle_pp_passes.training.data.packing import joined
from paddle_pp_passes.training.data.stream import Arrays, SampleStream
from paddle_pp_passes.training.rows import Microbatch, RowFormat
from paddle_pp_passes.training.schema import TrainingConfig
from paddle_pp_passes.training.setup import TrainingSetup
from paddle_pp_passes.training.trainer.probing import Probe

# Reading the weights makes even an empty micro-batch cost about as much as this many tokens.
_LEAST_COST = 16


def evaluation_weight(pipe: Pipeline, evaluated: Callable[[], Sequence[Arrays]]) -> float:
    """The count of the last evaluation's loss. If its terms have several, that of the labels."""
    if pipe._evaluated_count is not None:
        return pipe._evaluated_count
    return sum(int(np.count_nonzero(each[1] != IGNORE_INDEX)) for each in evaluated())


class RowFeeder:
    """A batch is the `count` samples from `position` on, for all replicas together."""

    def __init__(
        self,
        config: TrainingConfig,
        data: TrainingData,
        setup: TrainingSetup,
        rows: RowFormat,
        **options: Any,
    ) -> None:
        self._rows, self._options = rows, setup.options
        self.pipe = Pipeline(
            setup.model, setup.optimizer, setup.input_spec, **setup.keywords | options
        )
        self._order = OrderSearch(self.pipe._training.schedule)
        if config.Model.factory:
            self._arrangement = self._probed(type(setup.model).__name__, config, data)
        elif rows.is_fixed or self._stores_scores():
            self._arrangement = Arrangement.SHARED_ROWS
        else:
            self._arrangement = Arrangement.ONE_ROW

    def estimate_memory(self) -> MemoryReport:
        return self.pipe.estimate_memory()

    def step(self, samples: SampleStream, position: int, count: int) -> float:
        return self.pipe.step_microbatches(self._microbatches(self._read(samples, position, count)))

    def check(self, samples: SampleStream, position: int, count: int) -> CheckReport:
        return self.pipe.check_microbatches(
            self._microbatches(self._read(samples, position, count))
        )

    def evaluate(self, samples: SampleStream, position: int, count: int) -> tuple[float, float]:
        """The mean loss, and its weight among other batches'."""
        batch = self._read(samples, position, count)
        loss = self.pipe.evaluate_microbatches(self._microbatches(batch))
        return loss, evaluation_weight(self.pipe, lambda: batch)

    def _read(self, samples: SampleStream, position: int, count: int) -> list[Arrays]:
        unpadded = getattr(samples.dataset, "unpadded", None)  # A factory's has no such form.
        if self._arrangement is Arrangement.PADDED or unpadded is None:
            return list(zip(*samples.batch(position, count), strict=True))
        return list(map(unpadded, samples.indices(position, count)))

    def _microbatches(self, batch: Sequence[Arrays]) -> list[Microbatch]:
        """This replica's."""
        rows, options = self._rows, self._options
        lengths = [len(sample[0]) for sample in batch]
        count = options.accumulate_steps * options.dp_degree
        shared = batching.share_out(lengths, self._arrangement, count, rows.rows, rows.width)
        own = batching.own_share(shared, self.pipe.dp_rank, options.dp_degree)
        order = self._order.best([batching.tokens_in(each, lengths) + _LEAST_COST for each in own])
        return [
            self._microbatch([joined([batch[index] for index in row]) for row in own[number]])
            for number in order
        ]

    def _microbatch(self, rows: Sequence[Arrays]) -> Microbatch:
        arrays = self._rows.microbatch(rows)
        if rows or self._arrangement is not Arrangement.PADDED:
            return arrays
        return {name: array[:0] for name, array in arrays.items()}  # Its loss may count padding.

    def _stores_scores(self) -> bool:
        """Then a row that is twice as long takes four times the memory."""
        all_ops = ops.ops_of(self.pipe._training.program)
        return not any(traits_of(op).family is Family.ATTENTION for op in all_ops)

    def _probed(self, model: str, config: TrainingConfig, data: TrainingData) -> Arrangement:
        idle = [self._rows.microbatch([], self._rows.width)] * (self._options.accumulate_steps - 1)
        probe = Probe(
            self._rows,
            lambda microbatch: self.pipe.evaluate_microbatches([microbatch, *idle]),
            data.train.batch(0, 1)[0],
            half=self._options.mix_precision is not None,
        )
        if not config.Data.Train.dataset.packing:
            with contextlib.suppress(CompileError):  # In eval mode it may give no loss.
                if probe.ignores_padding():
                    return Arrangement.TRIMMED
            return Arrangement.PADDED
        has_padding = data.is_padded or data.held_out or config.Engine.counts_epochs
        if has_padding and probe.counts_padding(lambda: self.pipe._evaluated_count):
            raise ConfigError(
                f"Data.Train.dataset.packing: {model} divides its loss by more than the labels, "
                f"as Paddle's cross_entropy does. Return the sum and the count of those other "
                f"than {IGNORE_INDEX}, or else turn packing off"
            )
        if failure := probe.failure_to_keep_apart():
            raise ConfigError(
                f"Data.Train.dataset.packing: {model} does not keep a row's conversations apart, "
                f"since {failure}. Its attention must hide the other conversations, and its "
                "positions must start at 0 in each; or else turn packing off"
            )
        return Arrangement.SHARED_ROWS
