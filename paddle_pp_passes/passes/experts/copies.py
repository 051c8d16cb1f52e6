"""The code that each expert runs, as one template and what varies in it from expert to expert."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import paddle

from paddle_pp_passes.analysis.patterns.matching import integers
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.values import Operation, Value, ValueId, is_tensor, type_of, value_id

VIEWS = ("assign", "share_data_", "reshape", "squeeze", "unsqueeze", "flatten")
"""They keep their operand's elements, in their order."""
_NUMBERS = ("full", "full_int_array")
_NOT_MEANING = frozenset({"op_callstack", "pp_layer", "struct_name", "op_namescope"})


class NotRouted(Exception):
    """Why some ops stay as they are."""


def name_of(value: Value) -> str:
    """Of the op that made it."""
    op = value.get_defining_op()
    return "" if op is None else ops.short_name(op)


def first_operand(value: Value) -> Value:
    return value.get_defining_op().operand_source(0)


def before(value: Value, *names: str) -> Value:
    while name_of(value) in names:
        value = first_operand(value)
    return value


def are_equal(first: Value, second: Value) -> bool:
    """Whether they are computed alike from the same values."""
    if first.is_same(second):
        return True
    if not _are_alike([first, second]):
        return False
    one, other = first.get_defining_op(), second.get_defining_op()
    pairs = zip(ops.inputs(one), ops.inputs(other), strict=True)
    is_same_op = _meaning(one) == _meaning(other) and not ops.is_random(one)
    return is_same_op and all(are_equal(*pair) for pair in pairs)


class Copies:
    """Nothing varies. The experts then lie along an axis of the tensors."""

    def __init__(self, count: int) -> None:
        self.count = count

    def varies(self, value: Value) -> bool:
        return False

    def twins(self, value: Value) -> Sequence[Value]:
        """What stands for it in the code of each expert that has code of its own."""
        return [value]

    def stacked(self, value: Value) -> Value | None:
        """Insert all experts' forms of a value that no op of the template computes."""
        return None

    def numbers(self, value: Value) -> list[list[float]] | None:
        """For each expert, the contents of a value that is known now."""
        found = integers(value)
        return None if None in found else [found] * self.count  # type: ignore[list-item]

    def is_index(self, value: Value) -> bool:
        """Whether `value` holds nothing but the expert's number."""
        return self.varies(value) and self.numbers(value) == [[e] for e in range(self.count)]


class Unrolled(Copies):
    """Python has looped over the experts. The first one's ops are the template."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._twins: dict[ValueId, Sequence[Value]] = {}
        self._varying: set[ValueId] = set()

    def match(self, twins: Sequence[Value]) -> None:
        """Take these for one value of each expert, and likewise all that they are made of."""
        first, key = twins[0], value_id(twins[0])
        if key in self._twins:
            if list(map(value_id, self._twins[key])) != list(map(value_id, twins)):
                raise NotRouted(f"the experts differ in what they take from {_where(first)}")
            return
        self._twins[key] = twins
        if all(map(first.is_same, twins)):
            return
        if not _are_alike(twins):
            if len({each.stop_gradient for each in twins}) > 1:
                raise NotRouted("some experts are frozen, and others are not")
            raise NotRouted(f"the experts differ at {_where(first)}")
        made = [each.get_defining_op() for each in twins]
        if ops.state_name(made[0]) or self._whole(twins) is not None:
            self._varying.add(key)
            return
        is_number = ops.short_name(made[0]) in _NUMBERS
        meanings = [_meaning(op) for op in made]
        differing = {name for m in meanings for name in m if m[name] != meanings[0].get(name)}
        if differing - ({"value"} if is_number else set()):
            raise NotRouted(f"the experts differ in the {min(differing)} of {_where(first)}")
        operands = list(zip(*map(ops.inputs, made), strict=True))
        for each in operands:
            self.match(each)
        if differing or ops.is_random(made[0]) or any(self.varies(each[0]) for each in operands):
            self._varying.add(key)

    def varies(self, value: Value) -> bool:
        return value_id(value) in self._varying

    def twins(self, value: Value) -> Sequence[Value]:
        return self._twins[value_id(value)]

    def stacked(self, value: Value) -> Value | None:
        twins = self._twins[value_id(value)]
        if ops.state_name(value.get_defining_op()):
            return paddle.stack(list(twins))
        if (whole := self._whole(twins)) is not None:
            return whole
        if name_of(value) == "full" and set(value.shape) <= {1}:
            first, second, *_ = numbers = [n for (n,) in self.numbers(value) or ()]
            if numbers == [first + e * (second - first) for e in range(self.count)]:
                steps = paddle.arange(self.count, dtype="float64")
                return (steps * (second - first) + first).astype(value.dtype)
        return None

    def numbers(self, value: Value) -> list[list[float]] | None:
        if not self.varies(value):
            return super().numbers(value)
        if name_of(value) not in _NUMBERS:
            return None
        found = (each.get_defining_op().attrs()["value"] for each in self._twins[value_id(value)])
        return [each if isinstance(each, list) else [each] for each in found]

    def _whole(self, twins: Sequence[Value]) -> Value | None:
        """The tensor of which they are the rows, if one op has taken it apart."""
        parts = twins[0].get_defining_op().results()
        if name_of(twins[0]) != "split" or list(map(value_id, parts)) != list(map(value_id, twins)):
            return None
        op = first_operand(twins[0]).get_defining_op()
        is_by_rows = ops.short_name(op) in ("unbind", "unstack") and op.attrs()["axis"] == 0
        return op.operand_source(0) if is_by_rows else None


class Loop(Copies):
    """A `while` over the experts that have tokens: `for expert in paddle.nonzero(visited)`."""

    def __init__(self, op: Operation) -> None:
        (block,) = op.blocks()
        self._carried, body = ops.block_arguments(block), list(block.ops)
        go_on, *following = body[-1].operands_source()
        self._counter, self._hits = self._read_bounds(op, go_on, following)
        self.visited = first_operand(self._hits)
        super().__init__(self.visited.shape[0])
        self._varying = set(map(value_id, self._carried))
        for inner in (each for outer in body for each in ops.nested_ops(outer)):
            if ops.is_random(inner) or any(map(self.varies, ops.inputs(inner))):
                self._varying.update(map(value_id, inner.results()))
        self.others = [
            (result, op.operand_source(at + 1), self._carried[at], following[at])
            for at, result in enumerate(op.results())
            if not result.use_empty()
        ]
        """For each used result: itself, and its value before the loop, before a turn and after."""

    def _read_bounds(self, op: Operation, go_on: Value, nexts: list[Value]) -> tuple[Value, Value]:
        enters, go_on = before(op.operand_source(0), "assign"), before(go_on, "assign")
        if (name_of(enters), name_of(go_on)) == ("greater_than", "less_than"):
            length, zero = enters.get_defining_op().operands_source()
            after, limit = go_on.get_defining_op().operands_source()
            for at, counter in enumerate(self._carried):
                start = before(op.operand_source(at + 1), "assign")
                counts = before(nexts[at], "assign").is_same(after) and _is_next(after, counter)
                if counts and integers(start) == integers(zero) == [0] and limit.is_same(length):
                    hits = _measured(length)
                    if hits is not None and name_of(hits) == "nonzero" and hits.shape[1] == 1:
                        return counter, hits
        raise NotRouted("the `while` is not a loop over the experts that paddle.nonzero found")

    def varies(self, value: Value) -> bool:
        return value_id(value) in self._varying

    def stacked(self, value: Value) -> Value | None:
        return paddle.arange(self.count, dtype=value.dtype) if self.is_index(value) else None

    def numbers(self, value: Value) -> list[list[float]] | None:
        if not self.varies(value):
            return super().numbers(value)
        name, op = name_of(value), value.get_defining_op()
        if name == "slice" and op.operand_source(0).is_same(self._hits):
            start, stop = (_only_entry(op.operand_source(at)) for at in (1, 2))
            is_turn = start.is_same(self._counter) and _is_next(stop, start)
            return [[e] for e in range(self.count)] if is_turn else None
        if name in ("stack", "combine"):
            parts = [self.numbers(each) for each in op.operands_source()]
            known = [each for each in parts if each]
            return [[*chain(*row)] for row in zip(*known, strict=True)] if known == parts else None
        keeps_all = name in ("slice", "cast") and set(first_operand(value).shape) <= {1}
        is_next = name == "scale" and _is_next(value, first_operand(value))
        found = (
            self.numbers(first_operand(value)) if name in VIEWS or keeps_all or is_next else None
        )
        return found and [[number + is_next for number in each] for each in found]


def _only_entry(value: Value) -> Value:
    while name_of(value) in ("stack", "combine") and value.get_defining_op().num_operands() == 1:
        value = first_operand(value)
    return value


def _is_next(value: Value, earlier: Value) -> bool:
    op = value.get_defining_op()
    is_scaled = name_of(value) == "scale" and op.operand_source(0).is_same(earlier)
    return is_scaled and op.attrs()["bias"] == 1 and integers(op.operand_source(1)) == [1]


def _measured(length: Value) -> Value | None:
    """The tensor whose number of rows `length` is."""
    op = length.get_defining_op()
    if name_of(length) == "slice" and integers(op.operand_source(1)) == [0]:
        shape = op.operand_source(0)
        return first_operand(shape) if name_of(shape) == "shape64" else None
    return None


def _are_alike(twins: Sequence[Value]) -> bool:
    def form(value: Value) -> object:
        op = value.get_defining_op()
        kind = (type_of(value), value.stop_gradient) if is_tensor(value) else None
        return kind, op.name(), [each.initialized() for each in op.operands_source()]

    made = [each.get_defining_op() for each in twins]
    if any(op is None or op.num_regions() for op in made):
        return False
    is_taken_apart = all(op.id() == made[0].id() for op in made)
    places = {
        [*map(v.is_same, op.results())].index(True) for v, op in zip(twins, made, strict=True)
    }
    first = form(twins[0])
    return all(form(each) == first for each in twins[1:]) and (len(places) == 1 or is_taken_apart)


def _meaning(op: Operation) -> dict[str, object]:
    found = {name: each for name, each in ops.attributes(op).items() if name not in _NOT_MEANING}
    return found | {"place": None}  # Paddle's places are never equal.


def _where(value: Value) -> str:
    op = value.get_defining_op()
    return "a loop's variable" if op is None else ops.describe(op)
