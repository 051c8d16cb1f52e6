"""Keeping a size known through a reshape that leaves it to `-1`.

`x.reshape([batch, length, -1, 64])` has a fixed number of heads, but with a free batch axis Paddle
makes it free too, and all that follows from it. Tensor parallelism and the fusions need to know it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_pp_passes.ir.sizes import Sizes, fixed, quotient
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.paddle_internals.patching import Around, Patch

_DEEPEST = 8


def patches() -> Iterator[Patch]:
    for owner in (paddle.pir.Value, paddle):
        yield owner, "reshape", Around(_resolving)


def _resolving(original: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
    x, *rest = args or [None]
    sizes = rest[0] if rest and isinstance(rest[0], (list, tuple)) else rest
    if isinstance(x, paddle.pir.Value) and (known := _resolved(x, list(sizes))):
        return original(x, known)
    return original(*args, **kwargs)


def _resolved(x: Value, target: list[Any]) -> list[Any] | None:
    rests = [isinstance(size, int) and size == -1 for size in target]
    if sum(rests) != 1 or not any(isinstance(size, paddle.pir.Value) for size in target):
        return None
    sizes = Sizes()
    known: Any = [sizes.number(n) if isinstance(n, paddle.pir.Value) else fixed(n) for n in target]
    sizes.follow(x, _DEEPEST)
    if None in known or not (rest := fixed(quotient(math.prod(sizes(x)), -1 * math.prod(known)))):
        return None
    return [rest if is_rest else size for size, is_rest in zip(target, rests, strict=True)]
