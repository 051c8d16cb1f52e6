"""The plans' attention ops are FlashAttention 2's, whatever the process has asked Paddle for."""

from __future__ import annotations

from contextlib import AbstractContextManager

from paddle_pp_passes.paddle_internals.patching import entries
from paddle_pp_passes.paddle_internals.private import core

_FLAG = "FLAGS_flash_attn_version"


def flash_attention_2() -> AbstractContextManager[None]:
    """At 3 the same ops throw on an A100, and on an H100 with any mask.

    The kernels read the flag at each launch (phi/kernels/gpu/flash_attn_kernel.cu).
    """
    flags = core.globals()
    return entries(flags, {_FLAG: 2} if _FLAG in flags else {})  # A CPU build lacks it.
