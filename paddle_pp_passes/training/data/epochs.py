"""How a run's samples fall into steps."""

from __future__ import annotations

import math
from fractions import Fraction

from paddle_pp_passes.training.schema import TrainingConfig


class Steps:
    """By `max_steps`, a batch runs on into the next epoch. By epochs, it ends with its epoch."""

    def __init__(self, config: TrainingConfig, epoch_length: int) -> None:
        self._engine = config.Engine
        self._batch = config.global_batch_size
        self._epoch = epoch_length

    def samples_at(self, position: int) -> int:
        """Of the step that starts at `position`, for all replicas together."""
        if not self._engine.counts_epochs:
            return self._batch
        return min(self._batch, self._epoch - position % self._epoch)

    def last(self, steps_done: int, position: int) -> int:
        """The number of the last step. Those done may have had another batch size."""
        if not self._engine.counts_epochs:
            return self._engine.max_steps
        epochs, part = divmod(Fraction(str(self._engine.num_train_epochs)), 1)
        left = max(0, epochs * self._epoch + math.ceil(part * self._epoch) - position)
        first = min(left, -position % self._epoch)
        whole, rest = divmod(left - first, self._epoch)
        return (
            steps_done + self._steps(first) + whole * self._steps(self._epoch) + self._steps(rest)
        )

    def is_due(self, every: int | str, step: int, last: int, position: int) -> bool:
        """After `step`, which ended at `position`. -1 means the last step alone, and 0 never."""
        if isinstance(every, str):
            is_short = self._engine.counts_epochs
            return step == last or position % self._epoch < (1 if is_short else self._batch)
        return every != 0 and (step == last or (every > 0 and step % every == 0))

    def _steps(self, samples: int) -> int:
        return -(-samples // self._batch)
