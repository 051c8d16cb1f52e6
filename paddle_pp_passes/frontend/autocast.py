"""What a model says with `paddle.amp.auto_cast` while it is traced.

Mixed precision is a later pass, so a scope casts nothing here, and only marks the ops to be left
alone. Every form of it, however imported, ends in `amp_guard`, which sets Paddle's AMP attributes
on entry and on exit. It is given attributes of ours.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from typing import Any

import paddle.amp  # noqa: F401  Its function `auto_cast` hides the module of that name.

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.traits.table import current_name
from paddle_pp_passes.ir.values import HALVES, Program
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.targets.base import Target

_AMP: Any = sys.modules["paddle.amp.auto_cast"]

_Scope = dict[str, Any] | None
"""The arguments of the innermost `auto_cast`."""


class Scopes:
    def __init__(self, target: Target, dtype: str | None) -> None:
        """`dtype` is that of `mix_precision`."""
        self._dtype = dtype
        self._has_effect = "float16" in target.float_dtypes  # As in dynamic mode.
        self._first_ops = [-1]  # Op ids rise with time.
        self._scopes: list[_Scope] = [None]

    def patches(self) -> list[Patch]:
        return [
            (_AMP, "core", _Core(self, self._dtype)),
            (_AMP, "_g_amp_state_", None),  # A scope around the caller is not the model's.
        ]

    def note(self) -> None:
        """That a scope has just begun or ended."""
        scope = _AMP.amp_state()
        if _casts(scope) and self._has_effect and (asked := _dtype_of(scope)) != self._dtype:
            raise ValueError(
                f"the model turns on auto_cast with {asked}; give the job "
                f"mix_precision={{'dtype': {asked!r}}}, or take auto_cast out of the model"
            )
        marker = builder.integers([]).get_defining_op()
        self._first_ops.append(marker.id())
        self._scopes.append(scope)
        marker.erase()

    def mark(self, program: Program) -> None:
        """The bodies of `if` and `while` need no mark, since they always keep their precision."""
        if self._dtype is None or len(self._scopes) == 1:
            return
        for op in ops.ops_of(program):
            scope = self._scopes[bisect_right(self._first_ops, op.id()) - 1]
            if scope is not None and not ops.is_source(op):
                wide = map(current_name, scope["custom_black_list"] or ())
                Label(keeps_precision=not _casts(scope) or ops.short_name(op) in wide).apply(op)


def _casts(scope: _Scope) -> bool:
    return bool(scope and scope["enable"] and scope["level"].upper() != "O0")


def _dtype_of(scope: Any) -> str:
    return str(getattr(scope["dtype"], "name", scope["dtype"])).lower()


class _Core:
    """`paddle.base.core`, as `amp_guard` and `is_autocast_enabled` see it."""

    def __init__(self, scopes: Scopes, dtype: str | None) -> None:
        self._scopes = scopes
        self._amp_level = core.AmpLevel.O1 if dtype in HALVES else core.AmpLevel.O0
        self._amp_dtype, self._use_promote = dtype, True

    def __getattr__(self, name: str) -> Any:
        return getattr(core, name)

    def _get_amp_attrs(self) -> _Core:
        return self

    def _set_amp_op_list(self, *_: object) -> None:
        self._scopes.note()
