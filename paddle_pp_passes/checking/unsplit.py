"""Joining micro-batches into one batch again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import FREE, TensorType
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import _C_ops


class Unsplit:
    def __init__(self, types: Sequence[TensorType]) -> None:
        self._types = {state.input_name(index): kind for index, kind in enumerate(types)}
        self._has_free_batch = any(kind.shape[:1] == (FREE,) for kind in types)
        self._parts: list[Mapping[str, np.ndarray]] = []

    def add(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """False for one that does not fit the first, as from a replica with longer sequences."""
        first = self._parts[0] if self._parts else arrays
        for name in self._types:
            axis, own, other = self._batch_axis(name, first), arrays[name], first[name]
            if axis is None:
                fits = np.array_equal(own, other)
            else:
                fits = np.array_equal(np.delete(own.shape, axis), np.delete(other.shape, axis))
            if not fits:
                return False
        self._parts.append(arrays)
        return True

    def arrays(self) -> dict[str, np.ndarray]:
        first, joined = self._parts[0], {}
        for name in self._types:
            axis, parts = self._batch_axis(name, first), [each[name] for each in self._parts]
            joined[name] = parts[0] if axis is None else np.concatenate(parts, axis)
        return joined

    def patches(self) -> list[Patch]:
        """Batch norm still takes its statistics from each micro-batch, as in any pipeline."""
        samples = [int(each[state.SAMPLE_WEIGHT]) for each in self._parts]
        batch_norm = _C_ops.batch_norm

        def by_microbatch(x: Any, *others: Any) -> Any:
            rows, rest = divmod(x.shape[0], sum(samples))
            parts = [x] if rest or not rows else x.split([rows * n for n in samples])
            results = [batch_norm(part, *others) for part in parts]
            return paddle.concat([each[0] for each in results]), *results[-1][1:]

        return [(_C_ops, "batch_norm", by_microbatch)]

    def _batch_axis(self, name: str, arrays: Mapping[str, np.ndarray]) -> int | None:
        samples, shape = arrays[state.SAMPLE_WEIGHT], arrays[name].shape
        if not shape:
            return None
        sizes = enumerate(zip(self._types[name].shape, shape, strict=True))
        free = [axis for axis, pair in sizes if pair == (FREE, samples)]
        return free[0] if free and (self._has_free_batch or shape[0] != samples) else 0
