"""What `pp_tensor_parallel` did, for later passes, for the runtime and for the user."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir.distributed.topology import MeshAxis
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.sizes import FeedAxis

NO_SEQUENCE = "sequence_parallel has no effect, since no row's result has a sequence axis"


@dataclass(frozen=True)
class TensorParallelism:
    axis: MeshAxis
    split: Mapping[str, str]
    """By the key of each split weight: how."""
    whole: Mapping[str, str]
    """By the key of each matrix that stays whole: why."""
    stopped: tuple[str, ...]
    """The keys of those whose split an op or a size has stopped."""
    gathers: tuple[str, ...]
    """The ops that cannot work on a part, so that their operand is gathered for them."""
    sequence_rows: int | None
    """How many sums are split along the sequence; None without sequence parallelism."""
    free_lengths: frozenset[tuple[FeedAxis, int]]
    """The feeds' axes that are split as the sequence, each with what is added to its length."""

    def shortfall(self) -> str | None:
        """What a user who asked for this degree would not expect, in one message."""
        notes = [
            f"{len(self.stopped)} weight(s) stay whole, such as {key}: {self.whole[key]}"
            for key in self.stopped[:1]
        ]
        if self.sequence_rows == 0:
            notes.append(NO_SEQUENCE)
        return f"{self.axis}: {'; '.join(notes)}" if notes else None

    def check_lengths(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a micro-batch, given its feeds' shapes, whose sequence cannot be split."""
        for (feed, axis), added in self.free_lengths:
            length = shapes[feed][axis] + added
            if length % self.axis.size:
                raise ConfigError(
                    f"sequence_parallel: {self.axis} does not divide this batch's "
                    f"sequence length {length}; pad the sequences"
                )


TENSOR_PARALLEL = Result[TensorParallelism]("a split over tensor-parallel ranks")
