"""Building the same few ops many times: Paddle copies an op far faster than it builds one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import paddle

from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.paddle_internals.private import _pir_ops, core, pir, pir_core

_Build = TypeVar("_Build", bound=Callable[..., Any])
_OPTIONS = pir.CloneOptions(False, True, False)
_MOST_KEPT = 256


def stencilled(build: _Build) -> _Build:
    """For a function that inserts ops without regions, and returns a value or a list of them.

    Its ops must follow from the types of its value arguments, and from the others, which must be
    hashable. They are not fit to be differentiated.
    """
    stencils: dict[tuple[object, ...], _Stencil] = {}

    @functools.wraps(build)
    def stamp(*arguments: Any) -> Any:
        key = tuple(map(_key_of, arguments))
        if key not in stencils:
            if len(stencils) == _MOST_KEPT:
                stencils.clear()
            stencils[key] = _Stencil(build, arguments)
        return stencils[key].stamp([each for each in arguments if type(each) is pir.Value])

    return cast(_Build, stamp)


def _key_of(argument: Any) -> object:
    if type(argument) is not pir.Value:
        return argument
    is_plain = argument.is_dense_tensor_type() and not argument.is_dist_dense_tensor_type()
    return (argument.dtype.value, *argument.shape) if is_plain else str(argument.type())


class _Stencil:
    def __init__(self, build: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._program = pir.Program()
        with pir_core.program_guard(self._program):
            own = [_stand_in(each) if type(each) is pir.Value else each for each in arguments]
            self._results = build(*own)
        self._operands = [each for each in own if type(each) is pir.Value]
        self._ops = list(self._program.global_block().ops)[len(self._operands) :]

    def stamp(self, operands: Sequence[Value]) -> Any:
        mapping = pir.IrMapping()
        for own, given in zip(self._operands, operands, strict=True):
            mapping.add(own, given)
        for op in self._ops:
            op.clone(mapping, _OPTIONS)
        if isinstance(self._results, list):
            return list(map(mapping.look_up, self._results))
        return mapping.look_up(self._results)


def _stand_in(value: Value) -> Value:
    own = _pir_ops.data("operand", [], paddle.float32, core.Place())
    own.set_type(value.type())
    return own
