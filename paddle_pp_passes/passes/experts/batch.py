"""Computing a value for many rows at once, each row being one token's visit to one expert.

A value is asked for with the roles of its axes, and its op is rebuilt on its operands' rows. What
is the same for all of an expert's rows is computed once for each expert, by the same rules.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.traits.axes import constant, named_axes
from paddle_pp_passes.ir.values import FREE, Operation, Value, ValueId, is_float, value_id
from paddle_pp_passes.passes.experts import roles
from paddle_pp_passes.passes.experts.copies import Copies, NotRouted, name_of
from paddle_pp_passes.passes.experts.roles import AxisRole, Roles


@dataclass(frozen=True)
class Rows:
    value: Value
    """One row after the other along its first axis. A row's elements may be in any shape."""
    shape: tuple[int, ...]
    """That of one row."""
    is_computed: bool = False
    """Whether a grouped product went into it."""
    capacity: int | None = None
    """The model keeps only so many of each expert's rows."""

    def shaped(self, shape: Sequence[int]) -> Value:
        """With each row in this shape."""
        count, *own = self.value.shape
        if own == list(shape):
            return self.value
        if [n for n in own if n != 1] != [n for n in shape if n != 1] or FREE not in own:
            if [count, *shape].count(FREE) > 1:
                raise NotRouted("a row has a free size")
            return self.value.reshape([count, *shape])
        gone, new = ([at + 1 for at, n in enumerate(each) if n == 1] for each in (own, shape))
        value = self.value.squeeze(gone) if gone else self.value
        return value.unsqueeze(new) if new else value


Evaluated = Rows | Value
"""A plain value is the same for all rows."""
Rule = Callable[["RowBatch", Value, Roles, Copies], Evaluated]


class RowBatch:
    """With one row for each expert, in their order."""

    def __init__(self, count: int, rebuild: Rule, anchor: Operation) -> None:
        """The new ops go before `anchor`."""
        self.size, self.per_expert = count, self
        self.products: list[Operation] = []
        """Those of the model that have become grouped products."""
        self.stacks: list[Value] = []
        """What the experts have of their own, such as weights."""
        self.counted: Callable[[Value, Copies], Rows] | None = None
        """Gives each expert's number of rows in a value that has the selected ones."""
        self.rebuild, self.anchor = rebuild, anchor
        self._known: dict[tuple[ValueId, Roles, Copies], Evaluated] = {}
        self._moved = builder.Copier()

    def evaluate(self, value: Value, own: Roles, copies: Copies) -> Evaluated:
        own = tuple(
            role if size != 1 else None for role, size in zip(own, value.shape, strict=True)
        )
        if (value_id(value), own, copies) not in self._known:
            self.note(value, own, copies, self._evaluate(value, own, copies))
        return self._known[value_id(value), own, copies]

    def note(self, value: Value, own: Roles, copies: Copies, found: Evaluated) -> None:
        if isinstance(found, Rows) and value.stop_gradient and is_float(found.value):
            found = (
                found if found.value.stop_gradient else replace(found, value=found.value.detach())
            )
        self._known[value_id(value), own, copies] = found

    def rows(self, value: Value, own: Roles, copies: Copies) -> Rows:
        found = self.evaluate(value, own, copies)
        return found if isinstance(found, Rows) else self.repeated(found)

    def repeated(self, value: Value) -> Rows:
        return Rows(value.unsqueeze(0).expand([self.size, *[-1] * value.ndim]), tuple(value.shape))

    def outside(self, value: Value) -> Value:
        """A value that does not vary, or its copy if it lies within a region."""
        op = value.get_defining_op()
        if op is None:
            raise NotRouted("an expert reads what the earlier ones have summed")
        if op.get_parent_block() == self.anchor.get_parent_block():
            return value
        if op.num_regions() or ops.mutated(op):
            raise roles.mixes(op)
        self._moved.copy(op, self.outside)
        return self._moved.copy_of(value)

    def _evaluate(self, value: Value, own: Roles, copies: Copies) -> Evaluated:
        if copies.varies(value):
            stacked = None if any(own) else copies.stacked(value)
            if stacked is not None:
                self.per_expert.stacks.append(stacked)
                return Rows(stacked, tuple(value.shape))
            if value.get_defining_op() is None:
                raise NotRouted("an expert reads what the earlier ones have summed")
            return self.rebuild(self, value, own, copies)
        if AxisRole.EXPERT in own and value.get_defining_op() is not None:
            # A gate or a weight is taken as it is, where no product of the experts comes before it.
            try:
                found = self.rebuild(self, value, own, copies)
                if isinstance(found, Rows) and (found.is_computed or _is_spread(value)):
                    return found
            except NotRouted:
                pass
        return self.gather(value, own) if any(own) else self.outside(value)

    def gather(self, value: Value, own: Roles) -> Rows:
        """The rows of a value that is computed whole."""
        table = in_front(self.outside(value), [own.index(AxisRole.EXPERT)])
        return Rows(table, roles.of_one_row(value, own))


def in_front(value: Value, axes: Sequence[int]) -> Value:
    order = [*axes, *(axis for axis in range(value.ndim) if axis not in axes)]
    return value if order == sorted(order) else value.transpose(order)


def _is_spread(value: Value) -> bool:
    """Whether `value` may only repeat or rearrange a smaller one, and so is better not made."""
    names = ("tile", "expand", "assign", "reshape", "unsqueeze", "squeeze", "transpose", "stack")
    return name_of(value) in names


def expert_slice(op: Operation, copies: Copies) -> int | None:
    """The axis of which `op` takes the expert's own equal part, if it does nothing else."""
    name, given, result = ops.short_name(op), op.operand_source(0), op.result(0)
    if name in ("gather_nd", "gather", "index_select"):
        where = {"gather": 2, "index_select": "axis"}.get(name)
        axes = named_axes(op, where, given.ndim) if where else [0]  # type: ignore[arg-type]
        return axes[0] if axes and copies.is_index(op.operand_source(1)) else None
    axes = named_axes(op, "axes", given.ndim) or []
    starts = copies.numbers(op.operand_source(1))
    if len(axes) != 1 or not starts or given.shape[axes[0]] % copies.count:
        return None
    length, stops = given.shape[axes[0]] // copies.count, copies.numbers(op.operand_source(2))
    found = [(*a, min(*b, given.shape[axes[0]])) for a, b in zip(starts, stops or (), strict=False)]
    is_own = found == [(e * length, (e + 1) * length) for e in range(copies.count)]
    return axes[0] if is_own and result.initialized() else None


def capacity_of(op: Operation, own: Roles) -> int | None:
    """How many rows `op` keeps, if it only cuts off the later ones."""
    starts, stops = (constant(op.operand_source(at)) for at in (1, 2))
    axes = named_axes(op, "axes", op.operand_source(0).ndim) or []
    cuts = len(axes) == 1 and not op.attrs()["decrease_axis"] and own[axes[0]] is AxisRole.TOKEN
    return stops[0] if cuts and starts == [0] and stops and stops[0] >= 0 else None
