"""The processes of a job, and what they tell each other outside a step."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from paddle_pp_passes import errors
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.runtime.launch.rank_process import launched_rank, launched_world_size
from paddle_pp_passes.runtime.transport.gloo import GlooTransport
from paddle_pp_passes.runtime.transport.roll_call import roll_call


class Peers:
    """Every process must make the same calls. A process that is alone gets its own input back."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.size = launched_world_size() or 1
        self.rank = launched_rank() if self.size > 1 else 0
        self.transport = GlooTransport(self.rank, timeout)
        self._ring = Ring(0, "control", (tuple(range(self.size)),))
        if self.size > 1:
            self.transport.connect([self._ring])
            roll_call.begin_meeting(lambda: self.transport.star(self._ring))

    def gather(self, item: Any) -> list[Any]:
        """Every process's `item`, as JSON would give it back."""
        text = json.dumps(item).encode()
        if self.size == 1:
            return [json.loads(text)]
        lengths = self.start_all_gather(np.array([len(text)], np.int64))()
        padded = np.frombuffer(text.ljust(int(lengths.max())), np.uint8).copy()
        return [json.loads(row.tobytes()) for row in self.start_all_gather(padded)()]

    def broadcast(self, array: np.ndarray, source: int) -> None:
        """Overwrite `array`, which must be contiguous, with that of process `source`."""
        if self.size > 1:
            self.transport.broadcast(self._ring, array, source)()

    def on_any_rank(self, is_so: bool) -> bool:
        return (
            is_so if self.size == 1 else bool(self.start_all_gather(np.array([is_so + 0]))().any())
        )

    @contextmanager
    def failing_together(self, kind: type[errors.Error] = errors.Error) -> Iterator[None]:
        """If the block raises such an error on any rank, it does on all."""
        try:
            yield
        except kind as error:
            self.gather([type(error).__name__, str(error)])
            raise
        for rank, theirs in enumerate(self.gather(None)):
            if theirs:
                raise getattr(errors, theirs[0], kind)(f"on rank {rank}: {theirs[1]}")

    def check_agreement(self, settings: Mapping[str, Any]) -> None:
        """Raise on every process if their settings differ."""
        first, *others = self.gather(settings)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise errors.ConfigError(
                        f"ranks 0 and {rank} were started with different configs: {name} is "
                        f"{first.get(name)!r} on one and {theirs.get(name)!r} on the other"
                    )

    def start_all_gather(self, part: np.ndarray) -> Callable[[], np.ndarray]:
        """Returns a function that waits for every process's `part`, as the rows of one array."""
        whole = np.empty((self.size, *part.shape), part.dtype)
        wait = self.transport.all_gather(self._ring, part, whole)

        def result() -> np.ndarray:
            wait()
            return whole

        return result
