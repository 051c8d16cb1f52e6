"""The op table: the families' entries, completed from Paddle's definitions."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from paddle_pp_passes.ir.traits.definitions import definition
from paddle_pp_passes.ir.traits.entry import Family, OpTraits
from paddle_pp_passes.ir.traits.families import (
    attention,
    communication,
    cpu_kernels,
    elementwise,
    layers,
    movement,
    products,
    random,
    reductions,
    structure,
)
from paddle_pp_passes.ir.values import Operation

_DIALECT = "pd_op."
_FAMILIES = (
    *(attention, communication, cpu_kernels, elementwise, layers, movement),
    *(products, random, reductions, structure),
)
ENTRIES: dict[str, OpTraits] = {}
for _name, _entry in (pair for family in _FAMILIES for pair in family.ENTRIES):
    if ENTRIES.setdefault(_name, _entry) is not _entry:
        raise ValueError(f"the op table has two entries for {_name}")

_UNLISTED = OpTraits(is_repeatable=False)


def traits_of(op: Operation) -> OpTraits:
    return traits_named(op.name())


@cache
def traits_named(full_name: str) -> OpTraits:
    """An op without an entry is not repeated and stays wide. If Paddle does not define it either,
    as with a custom op, it is never removed, and is taken to make the host wait.
    """
    name = full_name.removeprefix(_DIALECT)
    plain = name.rstrip("_")
    stem = plain if plain in ENTRIES else plain.removesuffix("_grad")
    is_grad = plain.endswith("_grad")
    traits = replace(ENTRIES.get(stem, _UNLISTED), stem=stem, is_grad=is_grad)
    if is_grad and stem != plain:
        traits = _for_grad_op(traits)
    if name != plain:
        traits = replace(traits, in_place=None)
    defined = definition(name) if full_name.startswith(_DIALECT) else None
    if defined is None:
        return traits if stem in ENTRIES else replace(traits, has_side_effect=True, drains=True)
    is_random = traits.is_random or (stem not in ENTRIES and defined.mentions_seed and not is_grad)
    return replace(
        traits,
        is_random=is_random,
        # To Paddle, advancing the generator is an effect; a draw that nothing uses can still go.
        has_side_effect=traits.has_side_effect or (defined.has_side_effect and not is_random),
        host_operands=traits.host_operands | defined.tensor_attributes,
    )


def _for_grad_op(forward: OpTraits) -> OpTraits:
    return replace(
        forward,
        is_random=False,
        host_operands=forward.host_operands | forward.host_results,
        host_results=frozenset(),
        in_place=forward.grad_in_place,
        scratch=forward.grad_scratch,
        allocated=None,
        result_shapes=None,
    )


def names_in(family: Family) -> frozenset[str]:
    """The full names of a family's forward ops, and of their in-place forms."""
    stems = (stem for stem, traits in ENTRIES.items() if traits.family is family)
    return frozenset(f"{_DIALECT}{stem}{suffix}" for stem in stems for suffix in ("", "_"))


def current_name(name: str) -> str:
    """The name under PIR of an op that a job file may call by its legacy name."""
    return next((stem for stem, traits in ENTRIES.items() if name in traits.legacy_names), name)
