"""Gives the pipeline conversations, with next to no padding and in micro-batches of even cost."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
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
            name, tokens = type(setup.model).__name__, data.train.batch(0, 1)[0]
            self._arrangement = self._probed(name, tokens, config.Data.Train.dataset.packing)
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

    def evaluate(self, samples: SampleStream, position: int, count: int) -> tuple[float, int]:
        """The mean loss, and how many labels it is the mean of."""
        batch = self._read(samples, position, count)
        labels = sum(int(np.count_nonzero(sample[1] != IGNORE_INDEX)) for sample in batch)
        return self.pipe.evaluate_microbatches(self._microbatches(batch)), labels

    def _read(self, samples: SampleStream, position: int, count: int) -> list[Arrays]:
        dataset: Any = samples.dataset
        read = dataset.__getitem__ if self._arrangement is Arrangement.PADDED else dataset.unpadded
        return list(map(read, samples.indices(position, count)))

    def _microbatches(self, batch: Sequence[Arrays]) -> list[Microbatch]:
        """This replica's."""
        rows, options = self._rows, self._options
        lengths = [len(sample[0]) for sample in batch]
        count = options.accumulate_steps * options.dp_degree
        shared = batching.share_out(lengths, self._arrangement, count, rows.rows, rows.width)
        own = batching.own_share(shared, self.pipe.dp_rank, options.dp_degree)
        order = self._order.best([batching.tokens_in(each, lengths) + _LEAST_COST for each in own])
        return [
            rows.microbatch([joined([batch[index] for index in row]) for row in own[number]])
            for number in order
        ]

    def _stores_scores(self) -> bool:
        """Then a row that is twice as long takes four times the memory."""
        all_ops = ops.ops_of(self.pipe._training.program)
        return not any(traits_of(op).family is Family.ATTENTION for op in all_ops)

    def _probed(self, model: str, tokens: np.ndarray, packs: bool) -> Arrangement:
        if self._rows.is_fixed and not packs:
            return Arrangement.PADDED
        idle = [self._rows.microbatch([], self._rows.width)] * (self._options.accumulate_steps - 1)
        probe = Probe(
            self._rows,
            lambda microbatch: self.pipe.evaluate_microbatches([microbatch, *idle]),
            tokens,
            half=self._options.mix_precision is not None,
        )
        if not packs:
            with contextlib.suppress(CompileError):  # In eval mode it may give no loss.
                if probe.ignores_padding():
                    return Arrangement.TRIMMED
            return Arrangement.PADDED
        if failure := probe.failure_to_keep_apart():
            raise ConfigError(
                f"Data.Train.dataset.packing: {model} does not keep a row's conversations apart, "
                f"since {failure}. Its attention must hide the other conversations, and its "
                "positions must start at 0 in each; or else turn packing off"
            )
        return Arrangement.SHARED_ROWS
