"""Which of a plan's values stay in host memory on a GPU, and where the host waits for the GPU.

Paddle runs an op on the device if any operand that its kernel computes with is there. So sizes,
seeds, and whatever is computed from those alone, stay on the host.
"""

from __future__ import annotations

from collections.abc import Iterable

from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.ir.traits import host
from paddle_pp_passes.ir.traits.table import traits_named
from paddle_pp_passes.ir.values import Operation, Value, ValueId, value_id


class Places:
    def __init__(self, plan: RankPlan) -> None:
        self.host_variables: set[str] = set()
        """The names under which jobs hand each other a value in host memory."""
        self.drains: dict[str, list[Operation]] = {}
        """By program: the ops in which the host waits until all of the device's streams are idle.

        That is what CUDA's blocking copy does, by which the host reads a value of the device.
        """
        self._on_host: set[ValueId] = set()
        for name in dict.fromkeys((*(job.program for job in plan.jobs), *plan.programs)):
            program = plan.programs[name].program
            arguments = ops.arguments_of(program)
            self._mark(arguments[each] for each in arguments.keys() & self.host_variables)
            self.drains[name] = [op for op in ops.ops_of(program) if self._place(op)]

    def is_on_host(self, value: Value) -> bool:
        """For a vector: whether all its elements are."""
        return value_id(value) in self._on_host

    def communicates_from_host(self, op: Operation) -> bool:
        has_payload = op.name() in collectives.COMMUNICATION and op.num_operands()
        return bool(has_payload) and self.is_on_host(op.operand_source(0))

    def _mark(self, values: Iterable[Value]) -> None:
        self._on_host.update(map(value_id, values))

    def _place(self, op: Operation) -> bool:
        """Note which results of `op` are on the host, and return whether it drains the device."""
        if op.num_regions():
            self._place_region(op)
            return True
        name = op.name()
        if name == ops.OUTPUT:
            if self.is_on_host(op.operand_source(0)):
                self.host_variables.add(str(ops.output_name(op)))
            return False
        traits = traits_named(name)
        if (traits.host_results or op.has_attr("place")) and not ops.state_name(op):
            self._mark(host.host_results(op))
        if not op.num_operands():
            return traits.drains or _has_free_shape(op, name)
        read = host.host_operands(op) if traits.host_operands else []
        runs_on_host = name not in collectives.COMMUNICATION and self._has_host_operands(op, read)
        if runs_on_host:
            self._mark(ops.outputs(op))
        return (
            _has_free_shape(op, name)
            or (traits.drains and not runs_on_host)
            or not all(map(self.is_on_host, read))
        )

    def _has_host_operands(self, op: Operation, read: list[Value]) -> bool:
        """Whether all that its kernel computes with is on the host."""
        first = op.operand_source(0)
        if not read and first.initialized() and not self.is_on_host(first):  # The usual case.
            return False
        operands = set(map(value_id, ops.inputs(op))).difference(map(value_id, read))
        return bool(operands) and operands <= self._on_host

    def _place_region(self, op: Operation) -> None:
        """A branch's results are where its first block leaves them, a loop's where they began."""
        first, *_ = blocks = list(op.blocks())
        starts = op.operands_source()[1:]
        carried = zip(ops.block_arguments(first), starts, strict=False)
        self._mark(argument for argument, start in carried if self.is_on_host(start))
        for inner in (inner for block in blocks for inner in block.ops):
            self._place(inner)
        sources = starts if op.name() == ops.WHILE else tensor_inputs(first.back())
        pairs = zip(op.results(), sources, strict=False)
        self._mark(result for result, source in pairs if self.is_on_host(source))


PLACES = Result[dict[int, Places]]("the places of the jobs' values")
"""By pipeline rank, before the jobs have streams."""


def _has_free_shape(op: Operation, name: str) -> bool:
    """Such a message's shape passes through the host first."""
    return name in collectives.TRANSFERS and collectives.has_dynamic_shape(op)
