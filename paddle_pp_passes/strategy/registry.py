"""Our passes under Paddle's own `new_pass`, `PassManager` and `PassContext`."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend import imported
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import Program
from paddle_pp_passes.paddle_internals.engine import PassBase
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.passes import new_pass, registered_passes, run_passes
from paddle_pp_passes.strategy.core_plan import to_core_plan
from paddle_pp_passes.targets.registry import target_of

_UNITS = "pp_units"
# These programs are imported, and the released name of their accumulation is that of a model's.
_FOR_IMPORTED = {"pp_accumulate": "pp_merge_gradients"}
_turns = itertools.count()


class _PaddlePass(PassBase):
    """The passes that share a context and a program share a unit."""

    name: str

    def _check_self(self) -> bool:
        # `PassManager` calls this in the order of its list, and `apply` just before it runs.
        self._turn = next(_turns)
        self._pass = new_pass(_FOR_IMPORTED.get(self.name, self.name), self._attrs)
        return True

    def _check_conflict(self, other_pass: Any) -> bool:
        """Whether this may follow `other_pass`.

        Paddle reorders or silently drops passes by these answers. Ours keep the order given, and
        a wrong order is an error that names what is missing.
        """
        return not isinstance(other_pass, _PaddlePass) or other_pass._turn < self._turn

    _check_conflict_including_common_rules = _check_conflict

    def _apply_single_impl(self, main_program: Program, startup: Program, context: Any) -> None:
        unit = _unit_of(main_program, context)
        had_plan = bool(unit.plans)
        run_passes([self._pass], unit)
        if unit.plans and not had_plan:
            with builder.editing(startup):
                added = imported.added_states(unit.states.values())
                imported.append_zeros(added, unit.target.alignment)
        for name in unit.results.keys() & registered_passes():
            context.set_attr(name, unit.results[name])
        if len(unit.plans) == 1:
            context.set_attr("plan", to_core_plan(unit))


def _unit_of(program: Program, context: Any) -> Unit:
    if not isinstance(program, paddle.pir.Program):
        raise CompileError(
            f"the pp_ passes take a PIR program, not {type(program).__module__}."
            f"{type(program).__name__}; convert a legacy one with "
            "paddle.pir.translate_to_pir(program.desc), or build it with FLAGS_enable_pir_api=1"
        )
    units: list[Unit] = context.get_attr(_UNITS, [])
    unit = next((each for each in units if each.program is program), None)
    if unit is None:
        unit = Unit(program, device=target_of(paddle.get_device()).name)
        context.set_attr(_UNITS, [*units, unit])
    return unit


@functools.cache
def _paddle_class(name: str) -> type[_PaddlePass]:
    return type(name, (_PaddlePass,), {"name": name})


class _OurPasses(Mapping[str, type[_PaddlePass]]):
    """A live view, so that a pass that is registered later shows too."""

    def __getitem__(self, name: str) -> type[_PaddlePass]:
        return _paddle_class(registered_passes()[name].name)

    def __iter__(self) -> Iterator[str]:
        return iter(registered_passes())

    def __len__(self) -> int:
        return len(registered_passes())


def patch() -> Patch:
    both = ChainMap(PassBase._REGISTERED_PASSES, _OurPasses())  # type: ignore[arg-type]
    return PassBase, "_REGISTERED_PASSES", both
