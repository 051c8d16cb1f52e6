"""Taking the randomness out of a model, alike in dynamic mode and while it is traced."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir import kernel_ops, ops
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.paddle_internals.patching import Around, Patch, applied
from paddle_pp_passes.paddle_internals.private import _C_ops

# These still run, with the argument at that position set so that they draw nothing that counts.
_DISARMED = {
    "dropout": (2, 0.0),
    "fused_dropout_add": (3, 0.0),
    "flash_attn": (5, 0.0),
    "flashmask_attention": (5, 0.0),
    "memory_efficient_attention": (10, 0.0),
    "rnn": (5, 0.0),
    "rrelu": (3, True),
}


def _uniform(shape: Any, dtype: Any, low: Any, high: Any, *_: Any, **__: Any) -> Any:
    # High enough that a mask which is made by hand keeps everything.
    return paddle.full(shape, low + 0.9 * (high - low), dtype)


def _gaussian(shape: Any, mean: Any, std: Any, _seed: Any, dtype: Any, *_: Any, **__: Any) -> Any:
    # Not the mean, which would leave a learned deviation without a gradient.
    return paddle.full(shape, mean + std / 2, dtype)


_REPLACED: dict[str, Callable[..., Any]] = {
    "uniform": _uniform,
    "gaussian": _gaussian,
    "bernoulli": lambda x, *_, **__: (x > 0).astype(x.dtype),
    "randint": lambda low, _high, shape, dtype, *_, **__: paddle.full(shape, low, dtype),
    "randperm": lambda count, dtype, *_, **__: paddle.arange(count).astype(dtype),
    "multinomial": lambda x, count, *_, **__: paddle.topk(x, count)[1],
}


def without_randomness() -> AbstractContextManager[None]:
    """Paddle's functions of both modes end in `_C_ops`."""
    changed = _REPLACED | {name: _disarmed(*how) for name, how in _DISARMED.items()}
    patches: list[Patch] = [(_C_ops, name, function) for name, function in changed.items()]
    return applied([*patches, (kernel_ops, "insert", Around(_insert_disarmed))])


def _insert_disarmed(insert: Callable[..., Any], /, *args: Any, **attributes: Any) -> Any:
    """A GPU's attention is traced without `_C_ops`."""
    return insert(*args, **attributes | {k: np.float32(0) for k in attributes if k == "dropout"})


def _disarmed(position: int, value: object) -> Around:
    return Around(
        lambda draw, *args, **kwargs: draw(*args[:position], value, *args[position + 1 :], **kwargs)
    )


def is_random(unit: Unit) -> bool:
    all_ops = ops.ops_of(unit.program)
    return any(ops.is_random(op) or ops.feed_name(op) == state.DROPOUT_SEEDS for op in all_ops)


def refuse_randomness(unit: Unit) -> None:
    """For a unit that was compiled `without_randomness`."""
    for op in ops.deep_ops(unit.program):
        is_disarmed = ops.short_name(op).rstrip("_") in _DISARMED
        if not op.num_regions() and ops.is_random(op) and not is_disarmed:
            raise ConfigError(
                f"check cannot take the randomness out of {ops.describe(op)}; switch that part of "
                "the model off for the check, for instance with eval()"
            )
