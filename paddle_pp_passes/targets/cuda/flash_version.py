"""The plans' attention ops are FlashAttention 2's, whatever the process has asked Paddle for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_pp_passes.paddle_internals.private import core

_FLAG = "FLAGS_flash_attn_version"


@contextmanager
def flash_attention_2() -> Iterator[None]:
    """At 3 the same ops throw on an A100, and on an H100 with any mask.

    The kernels read the flag at each launch (phi/kernels/gpu/flash_attn_kernel.cu).
    """
    flags = core.globals()
    previous = {_FLAG: flags[_FLAG]} if _FLAG in flags else {}  # A CPU build lacks it.
    for name in previous:
        flags[name] = 2
    try:
        yield
    finally:
        for name, value in previous.items():
            flags[name] = value
