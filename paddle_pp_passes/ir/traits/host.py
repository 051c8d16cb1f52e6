"""The host's part in an op on a device that has memory of its own."""

from __future__ import annotations

from paddle_pp_passes.ir.traits.table import traits_of
from paddle_pp_passes.ir.values import Operation, Value


def host_operands(op: Operation) -> list[Value]:
    """The operands that the host reads before it launches `op`. It waits for those on the device.

    A list of sizes is a vector, whose elements it reads.
    """
    names = traits_of(op).host_operands
    if not names:
        return []
    if op.num_regions():  # The condition; these ops have no names for their operands.
        return [op.operand_source(0)]
    named = zip(op.get_input_names(), op.operands_source(), strict=False)
    return [value for name, value in named if name in names and value.initialized()]


def host_results(op: Operation) -> list[Value]:
    """The results that `op` makes in host memory, wherever its operands are."""
    if op.has_attr("place") and op.attrs()["place"].is_cpu_place():
        return op.results()
    names = traits_of(op).host_results
    named = zip(op.get_output_names(), op.results(), strict=False) if names else ()
    return [value for name, value in named if name in names and value.initialized()]
