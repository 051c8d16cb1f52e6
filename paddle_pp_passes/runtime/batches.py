"""From a caller's batch to the feeds of each micro-batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.frontend.signature import Signature
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import FREE, TensorType

Microbatch = tuple[np.ndarray, ...]
"""One array for each input of the signature."""


class Batches:
    def __init__(self, signature: Signature, count: int, *, may_be_empty: bool):
        """`may_be_empty`: whether other replicas may have all of a step's samples."""
        self._signature = signature
        self._types = signature.input_types
        self._count = count
        self._may_be_empty = may_be_empty
        self._filler: Microbatch | None = None

    def cut(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Microbatch]:
        """Cut each array along its batch axis. A scalar goes to every micro-batch."""
        arrays = self._arrays(args, kwargs, "the batch")
        size = self._batch_size(arrays)
        parts = []
        for array, kind in zip(arrays, self._types, strict=True):
            if not array.ndim:
                parts.append([array] * self._count)
            elif (axis := self._batch_axis(array, kind, size)) is not None:
                parts.append(np.array_split(array, self._count, axis))
            else:
                raise DataError(
                    "the batch's arrays must be equally long on axis 0, not "
                    f"{[len(each) for each in arrays if each.ndim]}, unless input_spec fixes that "
                    "axis and leaves the batch's free; step_microbatches takes any sizes"
                )
        advice = f" (a batch of {size} cut into {self._count})"
        return self._checked(list(zip(*parts, strict=True)), advice)

    def _batch_size(self, arrays: Microbatch) -> int:
        """From the first array that is longer or shorter than input_spec says."""
        pairs = [(a, kind) for a, kind in zip(arrays, self._types, strict=True) if a.ndim]
        telling = [len(a) for a, kind in pairs if kind.shape[:1] != (len(a),)]
        return next(iter(telling + [len(a) for a, _ in pairs]), 1)

    def _batch_axis(self, array: np.ndarray, kind: TensorType, size: int) -> int | None:
        sizes = enumerate(zip(kind.shape, array.shape, strict=False))
        free = [axis for axis, pair in sizes if pair == (FREE, size)]
        is_other_axis = kind.shape[:1] == (len(array),) and len(free) == 1
        # Its first axis may be as long as the batch by chance.
        has_free_batch = any(each.shape[:1] == (FREE,) for each in self._types)
        if is_other_axis and (len(array) != size or (has_free_batch and size > 1)):
            return free[0]
        return 0 if len(array) == size else None

    def take(self, microbatches: Sequence[Any]) -> list[Microbatch]:
        """Each is a tuple of arguments, or a dict of keyword arguments."""
        if not isinstance(microbatches, Sequence) or len(microbatches) != self._count:
            given = len(microbatches) if isinstance(microbatches, Sequence) else microbatches
            raise DataError(f"expected a list of {self._count} (accumulate_steps), not {given!r}")
        arrays = []
        for number, each in enumerate(microbatches):
            what = f"micro-batch {number}"
            if not isinstance(each, (list, tuple, Mapping)):
                raise DataError(f"{what} must be a tuple or a dict, not {type(each).__name__}")
            args, kwargs = ((), each) if isinstance(each, Mapping) else (each, {})
            arrays.append(self._arrays(args, kwargs, what))
        return self._checked(arrays, "")

    def samples(self, microbatches: Sequence[Microbatch]) -> list[int]:
        """How many each has. Where its arrays differ, the labels decide, or else the most arrays.

        An array that is empty while others are not, such as a batch's images, has no say.
        """
        lengths = {
            index: tuple(_length(arrays[index]) for arrays in microbatches)
            for index, kind in enumerate(self._types)
            if kind.shape
        }
        if not lengths:
            return [1] * len(microbatches)
        longest = list(map(max, zip(*lengths.values(), strict=True)))
        gapless = [i for i in lengths if list(map(bool, lengths[i])) == list(map(bool, longest))]
        voters = [i for i in gapless if not _may_have_batch_elsewhere(self._types[i])] or gapless
        if self._signature.labels in voters:
            return list(lengths[self._signature.labels])
        return list(Counter(lengths[i] for i in voters).most_common(1)[0][0]) if voters else longest

    def feeds(
        self, microbatches: Sequence[Microbatch], *, by_samples: bool
    ) -> list[dict[str, np.ndarray]]:
        """An empty micro-batch runs on real samples, so that its loss is finite, and counts 0."""
        counted = list(zip(microbatches, self.samples(microbatches), strict=True))
        self._filler = next((arrays for arrays, samples in counted if samples), self._filler)
        feeds = []
        for arrays, samples in counted:
            weight = samples if by_samples else min(1, samples)
            fed = arrays if weight else self._filler or self._zeros_like(arrays)
            named = {state.input_name(i): np.asarray(a, order="C") for i, a in enumerate(fed)}
            feeds.append(named | {state.SAMPLE_WEIGHT: np.array(weight, np.float64)})
        return feeds

    def offer_filler(self, args: Sequence[object]) -> None:
        """Real samples for a replica that gets none. On zeros, a model's loss may not be finite."""
        self._filler = self._arrays(args, {}, "a micro-batch")

    def _zeros_like(self, empty: Microbatch) -> Microbatch:
        return tuple(
            np.zeros(np.maximum(np.maximum(kind.shape, array.shape), 1), array.dtype)
            if kind.shape
            else array
            for array, kind in zip(empty, self._types, strict=True)
        )

    def _arrays(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> Microbatch:
        items = self._signature.inputs(self._signature.match(args, kwargs, what), what)
        try:
            return tuple(
                x.numpy() if isinstance(x, paddle.Tensor) else np.asarray(x) for x in items
            )
        except ValueError as error:
            raise DataError(f"{what} must be NumPy arrays or tensors: {error}") from None

    def _checked(self, microbatches: list[Microbatch], origin: str) -> list[Microbatch]:
        samples = self.samples(microbatches)
        if not self._may_be_empty and not any(samples):
            raise DataError("the batch has no samples")
        for number, arrays in enumerate(microbatches):
            for position, (array, kind) in enumerate(zip(arrays, self._types, strict=True)):
                if problem := _misfit(array, kind, is_empty=not samples[number]):
                    raise DataError(
                        f"argument {position} ({self._signature.input_names[position]}) of "
                        f"micro-batch {number}{origin} is {array.dtype}{list(array.shape)}, "
                        f"but input_spec says {kind}; {problem}"
                    )
        return microbatches


def _length(array: np.ndarray) -> int:
    return (len(array) if array.ndim else 1) if array.size else 0


def _may_have_batch_elsewhere(kind: TensorType) -> bool:
    return FREE in kind.shape and kind.shape[0] != FREE


def _misfit(array: np.ndarray, kind: TensorType, *, is_empty: bool) -> str | None:
    if array.dtype != kind.numpy_dtype:
        return f"convert it with astype({kind.dtype!r})"
    if array.ndim != len(kind.shape):
        return f"it needs {len(kind.shape)} axes"
    for axis in range(is_empty, array.ndim):
        if kind.shape[axis] not in (FREE, array.shape[axis]):
            return f"input_spec describes one micro-batch; put None on axis {axis} to let it vary"
    return None
