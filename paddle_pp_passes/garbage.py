"""Pausing Python's cycle collector during work that makes many objects and few cycles."""

from __future__ import annotations

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Also a decorator. Each full collection would walk all of Paddle's modules in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def stop_collection() -> None:
    """For a short command: none from now on, nor when the interpreter ends."""
    gc.disable()
    atexit.register(gc.freeze)
