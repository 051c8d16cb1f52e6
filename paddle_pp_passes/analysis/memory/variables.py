"""A block as the executor sees it: buffers, and the ops that fill and free them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paddle_pp_passes.ir import ops, views
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.step import segments
from paddle_pp_passes.ir.traits import einsum
from paddle_pp_passes.ir.traits.in_place import OpUse, shared_buffers
from paddle_pp_passes.ir.values import Operation, Value, ValueId, is_tensor, value_id
from paddle_pp_passes.targets.base import Target

# The first name of a variable that was published with no buffer of its own.
_NO_MEMORY = ""


@dataclass(eq=False)
class Variable:
    """One buffer, which in-place results and views share with the value that first had it."""

    value: Value
    """A value of its size; for an element of a vector, that vector until it is unpacked."""
    made_at: int | None
    """The position of the op that allocates it; None if it comes from outside."""
    last_use: int | None
    """The position of the op after which it is freed, unless it is kept."""
    name: str | None = None
    """The first of its names in the scope."""
    is_bound: bool = False
    """Whether a state takes it over, until another program has the state let go."""


class BlockVariables:
    """All of a block's buffers but those that live from step to step."""

    def __init__(
        self,
        block_ops: Sequence[Operation],
        arguments: Mapping[str, Value],
        target: Target,
        aliases: dict[str, str] | None = None,
    ) -> None:
        """`aliases` maps a buffer's further names to its first one, and gains this block's."""
        self.ops = block_ops
        self._aliases = {} if aliases is None else aliases
        uses = list(map(OpUse.of, block_ops))
        cuts = segments.cuts_of(block_ops)
        crossing = segments.Lifetimes(block_ops, arguments).crossing(cuts) if cuts else {}
        self._shared = shared_buffers(uses, target, crossing)
        self._homes: dict[ValueId, list[Variable | None]] = {}
        self._taken: dict[str, Variable] = {}
        self._states = {value_id(v): name for name, v in arguments.items() if v.persistable}
        for name, value in arguments.items():
            if is_tensor(value) and not value.persistable:
                self._take(name, value)
        for position, use in enumerate(uses):
            self._add(position, use)
        found = (variable for home in self._homes.values() for variable in home if variable)
        self.variables = [v for v in dict.fromkeys(found) if not v.value.is_combine()]

    def _home(self, value: Value) -> list[Variable | None]:
        """One for each element of a vector. None stands for memory that is not the block's."""
        return self._homes.get(value_id(value), [None])

    def _take(self, name: str, value: Value) -> None:
        name = self._aliases.get(name, name)
        if name != _NO_MEMORY:
            variable = self._taken.setdefault(name, Variable(value, None, None, name))
            self._homes[value_id(value)] = [variable]

    def _add(self, position: int, use: OpUse) -> None:
        op, kind, read, results = use
        if kind in ops.NAMING:
            self._add_name(op)
        elif kind == ops.COMBINE:
            self._homes[value_id(op.result(0))] = [self._home(v)[0] for v in op.operands_source()]
        elif kind in ops.UNPACKING:
            self._unpack(op)
        elif kind == views.BIND and value_id(op.operand_source(0)) in self._states:
            self._bind(position, *op.operands_source()[:2])
        else:
            made = {
                value_id(result): self._result_home(position, use, index)
                for index, result in enumerate(results)
                if result.initialized()
            }
            self._homes |= made
            for key in (*read, *made):
                for variable in self._homes.get(key, ()):
                    if variable:
                        variable.last_use = position

    def _add_name(self, op: Operation) -> None:
        if name := ops.feed_name(op):
            self._take(name, op.result(0))
        elif name := ops.output_name(op):
            self._publish(name, self._home(op.operand_source(0))[0])

    def _publish(self, name: str, variable: Variable | None) -> None:
        if variable is None:
            self._aliases[name] = _NO_MEMORY
        elif variable.name is None:
            variable.name = name
        elif variable.name != name:
            self._aliases[name] = variable.name

    def _bind(self, position: int, state: Value, source: Value) -> None:
        name, (variable,) = self._states[value_id(state)], self._home(source)
        if ops.is_source(source.get_defining_op()):  # A placeholder: the state lets go.
            if self._aliases.get(name) == name:
                self._homes[value_id(state)] = [Variable(state, None, position, name)]
        elif variable is not None and not variable.is_bound:
            variable.name = self._aliases[name] = name
            variable.is_bound = True

    def _unpack(self, op: Operation) -> None:
        parts = self._home(op.operand_source(0))[ops.first_unpacked(op) :]
        for result, variable in zip(op.results(), parts, strict=False):
            self._homes[value_id(result)] = [variable]
            if variable is not None and variable.value.is_combine() and is_tensor(result):
                variable.value = result

    def _result_home(self, position: int, use: OpUse, index: int) -> list[Variable | None]:
        op, result = use.op, use.results[index]
        if use.name in (streams.ALIAS, views.BIND):
            return self._home(op.operand_source(int(use.name == views.BIND)))
        if use.name == "pd_op.einsum" and index:
            return self._einsum_cache(position, op) if index == 1 else [None, None]
        if value_id(result) in self._shared:
            return self._home(self._shared[value_id(result)])
        if is_tensor(result):
            return [None if result.persistable else Variable(result, position, position)]
        vector = result.type().as_vec_type()
        return [Variable(result, position, position) for _ in (vector.as_list() if vector else ())]

    def _einsum_cache(self, position: int, op: Operation) -> list[Variable | None]:
        """It saves each operand for its backward: a transposed copy, or else the very buffer."""
        operands = ops.inputs(op.operand_source(0).get_defining_op())
        is_copied = einsum.transposes(*einsum.equation_of(op)).operands
        return [
            Variable(value, position, position) if copied else self._home(value)[0]
            for value, copied in zip(operands, is_copied, strict=True)
        ]
