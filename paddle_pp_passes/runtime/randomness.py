"""Seeds that depend on what is drawn, and not on the layout that draws it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle

from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.targets.registry import HOST


def current_seed() -> int:
    """The argument of the last `paddle.seed`, or the seed that Paddle chose."""
    return int(core.default_cpu_generator().initial_seed())


def derive(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def dropout_seeds(seed: int, count: int) -> np.ndarray:
    # To the kernels, 0 means "use the global generator".
    return np.random.default_rng(seed).integers(1, 2**31, count, np.int32)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Paddle's generators for the block, and leave the caller's streams as they were."""
    devices = dict.fromkeys([HOST, paddle.get_device()])
    saved = {device: paddle.get_rng_state(device) for device in devices}
    paddle.seed(seed)
    try:
        yield
    finally:
        for device, states in saved.items():
            paddle.set_rng_state(states, device)
