"""Our own kernels for the experts' products, in place of the Python ops."""

from __future__ import annotations

from typing import ClassVar

from paddle_pp_passes.ir import builder, grouped, ops
from paddle_pp_passes.ir.replacement import replace_op
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.targets.cpu.native import library, usage

_KERNELS = {
    grouped.PRODUCT: "pp_experts_product",
    grouped.TRANSPOSED: "pp_experts_product_transposed",
    grouped.OUTER: "pp_experts_outer",
}


@register_pass
class CPUExpertKernels(Pass):
    """It comes last, so that other passes know the grouped products under one name."""

    name: ClassVar[str] = "pp_cpu_expert_kernels"
    requires = (Fact.JOBS,)
    optionally_requires = (Fact.MODEL, Fact.GATHERS)
    conflicts = (Fact.STREAMS, Fact.SKIP_GC)

    def run(self, unit: Unit) -> None:
        for each in (each for plan in unit.plans.values() for each in plan.programs.values()):
            found = [op for op in ops.ops_of(each.program) if _has_kernel(op)]
            if found and not usage.obstacle(unit):
                with builder.editing(each.program):
                    for op in found:
                        replace_op(op, _kernel_call)


def _has_kernel(op: Operation) -> bool:
    return op.name() in _KERNELS and usage.are_float32(op.result(0))


def _kernel_call(op: Operation) -> list[Value]:
    return library.call(_KERNELS[op.name()], *op.operands_source())
