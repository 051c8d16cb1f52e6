"""Making each dropout mask a function of a seed that the runtime feeds."""

from __future__ import annotations

from typing import ClassVar

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, TensorType
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.tensor_parallel.summary import TENSOR_PARALLEL

_SEED_OPERAND = 1
_OWN_PART, _PARTS = "pp_own_part", "pp_parts"


def note_split(op: Operation, index: int, degree: int) -> None:
    """Along one more mesh axis, `op` draws only for its rank's part of a value."""
    own, parts = _part(op)
    op.set_int_attr(_OWN_PART, own * degree + index)
    op.set_int_attr(_PARTS, parts * degree)


def _part(op: Operation) -> tuple[int, int]:
    """Which part of its result this rank draws for, and of how many."""
    return (op.int_attr(_OWN_PART), op.int_attr(_PARTS)) if op.has_attr(_PARTS) else (0, 1)


@register_pass
class SeedDropout(Pass):
    """A mask then depends on neither the schedule nor the layout, and can be recomputed."""

    name: ClassVar[str] = "pp_seed_dropout"
    requires = (Fact.MODEL,)
    optionally_requires = (TENSOR_PARALLEL,)
    conflicts = (Fact.FUSED_FORWARD, Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        dropouts = [
            (op, outer)
            for outer in ops.ops_of(unit.program)
            for op in _run_at_most_once(outer)
            if op.name() == "pd_op.dropout" and ops.is_random(op) and not op.attrs()["fix_seed"]
        ]
        parts = max((_part(op)[1] for op, _ in dropouts), default=1)
        # The layers that a folded program leaves out keep their numbers.
        layers = [(labels.layer(outer), True) for _, outer in dropouts]
        every = list(unit.repeats.spread(layers, lambda pair: pair[0], lambda *_: ("", False)))
        numbers = [number for number, (_, is_present) in enumerate(every) if is_present]
        seeds_type = TensorType((len(every) * parts,), "int32")
        for number, (op, outer) in zip(numbers, dropouts, strict=True):
            # Ranks must drop the same elements of a value that they all hold.
            index = _part(op)[0] * len(every) + number
            with builder.inserting(Label.of(outer), before=outer):
                # The kernel reads its seed on the host, and would stop a GPU to fetch it.
                seeds = builder.feed(state.DROPOUT_SEEDS, seeds_type, on_host=True)
                seed = seeds.slice([0], [index], [index + 1])
            op.operand(_SEED_OPERAND).set_source(seed)


def _run_at_most_once(op: Operation) -> list[Operation]:
    """`op`, and the ops of its branches. In a loop, one seed would give every turn one mask."""
    blocks = op.blocks() if op.name() == ops.IF else ()
    return [op, *(each for b in blocks for inner in b.ops for each in _run_at_most_once(inner))]
