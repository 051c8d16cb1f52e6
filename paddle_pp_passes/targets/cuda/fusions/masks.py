"""A model's attention masks, in the forms that the flash kernels read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import paddle

from paddle_pp_passes.analysis.patterns.attention import HIDING, Attention, Mask
from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.analysis.patterns.gaps import gap_among, least_gap
from paddle_pp_passes.ir.sizes import Size, Sizes
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.passes.graph.key_ends import BEYOND_ALL_QUERIES, size_of
from paddle_pp_passes.passes.graph.rewriting import in_dtype_of

# In float32 a score vanishes in its sum with a mask below this.
_ABSORBING = -1e8
# Scores shrink by its square, to below the rounding of half precision.
_SHRINK = 2.0**-8
_BATCH, _HEADS, _QUERIES, _KEYS = range(4)


@dataclass(frozen=True)
class MaskShape:
    """What is known of an attention's masks before the program is changed."""

    is_for_keys: bool
    """They are the same for all queries, as padding is."""
    heads: Size
    only_hides: bool
    """Each key is hidden, or else gets the same as all others that are not."""
    stretched: dict[int, int | tuple[Value, int] | None]
    """The axes along which they may be broadcast. Each has its size, or a feed's axis with it."""

    @classmethod
    def of(cls, attention: Attention, sizes: Sizes, constants: Constants) -> MaskShape:
        masks, rank = attention.scores.masks, len(attention.sizes)
        full = _with_heads(attention.sizes)
        own = [_with_heads([1] * (rank - m.value.ndim) + list(sizes(m.value))) for m in masks]
        along = [set(each) for each in zip(*own, strict=True)]
        if all(mask.hides_where is not None for mask in masks):
            gap = gap_among([0, *(mask.factor for mask in masks)])
        else:
            gap = 0 if masks[1:] else least_gap(masks[0].value, constants) * abs(masks[0].factor)
        stretched = {
            axis: size if isinstance(size := full[axis], int) else sizes.feed_axis(size)
            for axis in (_BATCH, _QUERIES, _KEYS)
            if full[axis] not in along[axis]
        }
        heads = next(iter(along[_HEADS] - {1}), 1)
        return cls(along[_QUERIES] == {1}, heads, gap >= -HIDING, stretched)


def _with_heads(sizes: Sequence[Size]) -> list[Size]:
    return [*sizes] if len(sizes) == 4 else [sizes[0], 1, *sizes[1:]]


class KernelMask:
    """Inserts each form when it is first asked for, so that layers can share it."""

    def __init__(self, attention: Attention, shape: MaskShape, query: Value, key: Value) -> None:
        masks, rank = attention.scores.masks, len(attention.sizes)
        self._shape = shape
        self._like = {_BATCH: (query, 0), _QUERIES: (query, 1), _KEYS: (key, 1)}
        total = _on_zeros(masks, query)
        if total.ndim < rank:
            total = total.unsqueeze(list(range(rank - total.ndim)))
        total = total if total.ndim == 4 else total.unsqueeze(1)
        top = total.max(-1, keepdim=True)
        self.adds = any(mask.hides_where is None for mask in masks)
        sees = top > (_ABSORBING if self.adds else HIDING / 2)
        sees = sees.astype(total.dtype)
        if self.adds:  # A NaN in the mask must spoil the result, as it does the model's.
            sees = sees + 0 * paddle.tanh(total).sum(-1, keepdim=True)
        self.sees = sees.transpose([0, 2, 1, 3])
        """1 or 0 for whether each query sees any key.

        The kernel has no result for a query that sees none. In the model the masks alone decide
        its weights, as they do in the kernel for a query of zeros.
        """
        self._relative = paddle.masked_fill(total - top, ~(top > -math.inf), 0.0)

    @cached_property
    def dense(self) -> Value:
        """To add to the scores. The kernel broadcasts it only over the heads."""
        return self._stretched(_BATCH, _QUERIES, _KEYS)

    @cached_property
    def hidden_rows(self) -> Value:
        """For each key: the first query that does not see it, and none before the diagonal."""
        first = (self._of_keys > HIDING / 2).astype("int32") * BEYOND_ALL_QUERIES
        return paddle.stack([first, paddle.zeros_like(first)], -1)

    @cached_property
    def bias(self) -> Value:
        """What is added for the keys that are not hidden, as [batch, keys, heads, 1]."""
        return self._of_keys.clip(min=HIDING / 2).transpose([0, 2, 1]).unsqueeze(-1)

    @cached_property
    def shrinking(self) -> tuple[Value, Value]:
        """A factor that is 1 for a query that sees a key and else tiny, and its inverse."""
        factor = self.sees * (1 - _SHRINK) + _SHRINK
        return factor, paddle.reciprocal(factor)

    @cached_property
    def _of_keys(self) -> Value:
        return self._stretched(_BATCH, _KEYS).squeeze(_QUERIES)

    def _stretched(self, *axes: int) -> Value:
        sizes = {
            axis: size if isinstance(size, int) else size_of(*(size or self._like[axis]))
            for axis, size in self._shape.stretched.items()
            if axis in axes
        }
        shape = [sizes.get(axis, -1) for axis in range(4)]
        return paddle.expand(self._relative, shape) if sizes else self._relative


def _on_zeros(masks: Sequence[Mask], like: Value) -> Value:
    """What the masks, in the model's order, make of scores that are zero."""
    terms: list[Value] = []
    for mask in masks:
        if mask.hides_where is None:
            added = in_dtype_of(mask.value, like)
            terms.append(added if mask.factor == 1 else added * mask.factor)
        else:
            hidden = mask.value if mask.hides_where else ~mask.value
            zeros = paddle.zeros_like(hidden, like.dtype)
            earlier = sum(terms, zeros)
            terms = [paddle.masked_fill(earlier, hidden, mask.factor)]
    return sum(terms[1:], terms[0])
