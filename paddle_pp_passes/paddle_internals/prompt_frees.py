"""Freeing a CPU tensor as soon as its last reader ends, for which Paddle has no setting.

On CPU the executor hands dead tensors to a background thread, so a step's peak depends on when
that thread gets a core. The collector that Paddle uses on GPUs frees them on the spot, and needs
only what the two inherit. So while a plan runs, the first borrows the second's method.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from paddle.base import libpaddle

from paddle_pp_passes.paddle_internals.binary_patches import require_checked_release

_BACKGROUND = "N6paddle9framework36InterpreterCoreEventGarbageCollector"
_PROMPT = "N6paddle9framework35InterpreterCoreFastGarbageCollector"
_COLLECT = "3AddEPNS0_8VariableEPKNS0_15InstructionBaseE"
# Two words of header, two destructors, and two forms of the method.
_TABLE_WORDS = 6


class _Method:
    """The entry for that method in the background collector's table of virtual methods."""

    def __init__(self) -> None:
        library = ctypes.CDLL(libpaddle.__file__)

        def address(symbol: str) -> int:
            return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))

        self._own, self._borrowed = (address(f"_Z{c}{_COLLECT}") for c in (_BACKGROUND, _PROMPT))
        table = (ctypes.c_void_p * _TABLE_WORDS).from_address(address(f"_ZTV{_BACKGROUND}E"))
        offset = list(table).index(self._own) * ctypes.sizeof(ctypes.c_void_p)
        self._entry = ctypes.c_void_p.from_buffer(table, offset)
        page = ctypes.c_void_p(ctypes.addressof(self._entry) // mmap.PAGESIZE * mmap.PAGESIZE)
        if ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError("its collector cannot be changed")
        self._lock = threading.Lock()
        self._users = 0

    def count_user(self, change: int) -> None:
        with self._lock:
            self._users += change
            self._entry.value = self._borrowed if self._users else self._own


@functools.cache
def _method() -> _Method | None:
    try:
        require_checked_release()
        return _Method()
    except (OSError, AttributeError, ValueError) as error:
        message = f"with this Paddle, frees lag, so CPU peaks may exceed their estimates ({error})"
        warnings.warn(message, stacklevel=1)
        return None


@contextmanager
def prompt_frees() -> Iterator[None]:
    """Around a run of an executor. Warns on a build of Paddle where it cannot work."""
    method = _method()
    if method is None:
        yield
        return
    method.count_user(+1)
    try:
        yield
    finally:
        method.count_user(-1)
