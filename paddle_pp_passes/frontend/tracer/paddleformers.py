"""What is special to tracing the models of PaddleFormers 1.2."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import paddle

from paddle_pp_passes.frontend.tracer.numbers import shape_of
from paddle_pp_passes.paddle_internals.patching import Around, Patch


def patches() -> Iterator[Patch]:
    """None unless the library is in use."""
    if module := sys.modules.get("paddleformers.generation.utils"):
        yield module, "_make_sliding_window_mask", _sliding_window_mask
    if module := sys.modules.get("paddleformers.transformers.masking_utils"):
        for name in ("create_causal_mask_and_row_indices", "create_causal_masks_and_row_indices"):
            yield module, name, Around(_without_shortcut)
        yield module, "prepare_sliding_window_startend_row_indices", _sliding_window_rows


def _sliding_window_mask(
    input_shape: Any, past_key_values_length: int = 0, window_size: int = 5
) -> Any:
    """The library fills it row by row."""
    batch, length = input_shape
    keys = paddle.arange(past_key_values_length + length)
    distance = paddle.arange(length).unsqueeze(-1) + past_key_values_length - keys
    return ((distance >= 0) & (distance < window_size)).unsqueeze([0, 1]).tile([batch, 1, 1, 1])


def _sliding_window_rows(startend_row_indices: Any, window_size: int = 5) -> Any:
    """The library fills them one by one."""
    if (rows := startend_row_indices) is None:
        return None
    ends = paddle.arange(shape_of(rows)[2], dtype=rows.dtype).unsqueeze(-1) + window_size
    return paddle.concat(
        [paddle.minimum(rows[..., :1], ends), *[rows[..., 1:]] * (rows.shape[3] - 1)], -1
    )


def _without_shortcut(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The library drops a padding mask that is all ones, which only a run can tell. Keeping it
    gives the same attention, unless the shortcut also drops a sliding window.
    """
    given = inspect.signature(create).bind(*args, **kwargs).arguments
    config, mask = given["config"], given.get("attention_mask")
    windows = getattr(config, "sliding_window", None), getattr(config, "layer_types", [])
    has_window = windows[0] is not None and "sliding_attention" in windows[1]
    if mask is None or (has_window and config._attn_implementation != "eager"):
        return create(**given)
    prepare = functools.partial(_with_mask, given["prepare_decoder_attention_mask"], mask)
    eager = SimpleNamespace(sliding_window=windows[0], layer_types=windows[1])
    changes = {"attention_mask": None, "prepare_decoder_attention_mask": prepare}
    return create(**given | changes | {"config": eager})


def _with_mask(prepare: Callable[..., Any], mask: Any, **options: Any) -> Any:
    return prepare(**options | {"attention_mask": mask})
