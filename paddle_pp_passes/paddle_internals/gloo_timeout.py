"""Lifting gloo's own time-out, for which Paddle has no setting.

gloo closes a connection on which a call has waited 30 s. A slow stage, a first step or a
checkpoint can take longer, and the pipeline has a time-out of its own. So this calls gloo's
setter, after checking that the objects on the way are what Paddle's headers say. That only saves
time: where it fails, the transport lets no rank wait inside gloo.
"""

from __future__ import annotations

import ctypes
from pathlib import Path

import paddle

from paddle_pp_passes.paddle_internals.binary_patches import require_checked_release

_STRING = "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_MANAGER = "_ZZN3phi11distributed18CommContextManager11GetInstanceEvE8instance"
_HAS = f"_ZNK3phi11distributed18CommContextManager3Has{_STRING}"
_GET = f"_ZNK3phi11distributed18CommContextManager3Get{_STRING}"
_SET_TIMEOUT = "_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"
_COMM_CONTEXT_VTABLE = "_ZTVN3phi11distributed15GlooCommContextE"
_GLOO_CONTEXT_VTABLE = "_ZTVN4gloo10rendezvous7ContextE"
_YEAR_IN_MILLISECONDS = 365 * 24 * 3600 * 1000


class _StdString(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("spare", ctypes.c_char * 16))


class _GlooCommContext(ctypes.Structure):
    _fields_ = (
        ("vtable", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("size", ctypes.c_int),
        ("gloo_context", ctypes.c_void_p),
    )


def lift_timeout(group_id: int) -> bool:
    """False on a build of Paddle where it cannot."""
    try:
        require_checked_release()
        library = _library()
        context = ctypes.c_void_p(_gloo_context(library, group_id))
        library[_SET_TIMEOUT](context, ctypes.c_int64(_YEAR_IN_MILLISECONDS))
    except (OSError, AttributeError, ValueError):
        return False
    return True


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / "libphi_core.so"))


def _gloo_context(library: ctypes.CDLL, group_id: int) -> int:
    def address(symbol: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))

    def is_instance(pointer: int, vtable: str) -> bool:
        # An object points past the two words at the head of its class's table.
        return bool(pointer) and ctypes.c_void_p.from_address(pointer).value == address(vtable) + 16

    key = str(group_id).encode()
    arguments = ctypes.c_void_p(address(_MANAGER)), ctypes.byref(_StdString(key, len(key)))
    has, get = library[_HAS], library[_GET]
    has.restype, get.restype = ctypes.c_bool, ctypes.c_void_p
    if has(*arguments) and is_instance(wrapper := get(*arguments), _COMM_CONTEXT_VTABLE):
        context: int = _GlooCommContext.from_address(wrapper).gloo_context
        if is_instance(context, _GLOO_CONTEXT_VTABLE):
            return context
    raise ValueError("its gloo objects have an unknown layout")
