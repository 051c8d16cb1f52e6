"""One walk over the ops, which gives each axis its size, and each shape tensor its contents.

Paddle declares an axis free as soon as a free size had any part in it. After
`x.reshape([batch, length, -1, 64])`, its types no longer say how many heads there are.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.sizes import formulas, rebuilding, rules
from paddle_pp_passes.ir.sizes.formulas import FeedAxis, Size, Symbol, Unknown, of
from paddle_pp_passes.ir.sizes.rules import Partial, Shape
from paddle_pp_passes.ir.traits import Family, axes, traits_of
from paddle_pp_passes.ir.traits.call import ShapeOf
from paddle_pp_passes.ir.values import (
    FREE,
    Operation,
    Value,
    ValueId,
    is_float,
    is_tensor,
    value_id,
)


class Sizes:
    """Call it for a value's shape. It reads the ops when it is first asked for a free one."""

    def __init__(self, all_ops: Iterable[Operation] = (), *, trusting: bool = False) -> None:
        """`trusting` takes the feeds' axes that an op aligns for equal, and a slice's ends to lie
        within its axis. It reads all ops at once, and so still answers after they have changed.
        """
        self._feeds: dict[str, Value] = {}
        self.bounded: list[str] = []
        """The ops whose results' sizes depend on the data."""
        self._unread, self.trusting, self._rebuilds = all_ops, trusting, True
        self._shapes: dict[ValueId, Shape] = {}
        self._contents: dict[ValueId, Partial | None] = {}
        self._sources: dict[ValueId, Value] = {}
        self._forward_ops: dict[tuple[int | None, str], Operation] = {}
        self._equal: dict[Symbol, Symbol] = {}
        if trusting:
            self._read_all()

    def __call__(self, value: Value) -> Shape:
        if (key := value_id(value)) not in self._shapes:
            if not _is_free(value):
                return tuple(value.shape) if is_tensor(value) else ()
            self._read_all()
            if key not in self._shapes:
                self._bind(value, ())
        return self._renamed(self._shapes[key])

    def declared(self, value: Value) -> tuple[int, ...]:
        """The most that a type can say of `value`'s shape."""
        return tuple(size if isinstance(size, int) else FREE for size in self(value))

    def given(
        self,
        feeds: Mapping[str, Sequence[int]],
        otherwise: int | None = None,
        imbalance: float = math.inf,
    ) -> ShapeOf:
        """The shapes for one micro-batch, with those that depend on the data at their largest.

        `otherwise` stands for the feeds' axes that are not given, and for sizes that are not known.
        Where experts are spread, a rank gets `imbalance` times the mean of the rows.
        """
        evaluate, unknown = formulas.evaluation(feeds, otherwise, imbalance), otherwise or FREE

        def shape_of(value: Value) -> Sequence[int]:
            if min(shape := value.shape, default=0) >= 0 and not self.trusting:
                return shape
            return [unknown if size is None else size for size in map(evaluate, self(value))]

        return shape_of

    def contents(self, value: Value) -> Partial | None:
        """The elements of a number, or of a list of them such as a shape, as far as known."""
        value = self._sources.get(value_id(value), value)
        if (key := value_id(value)) not in self._contents:
            self._contents[key] = rules.contents(self, value)
        return (found := self._contents[key]) and self._renamed(found)

    def number(self, value: Value) -> Size | None:
        contents = self.contents(value)
        return contents[0] if contents and len(contents) == 1 else None

    bounds = rules.bounds

    def count(self, op: Operation, most: Size) -> Size:
        """A new size, which depends on the data that `op` reads."""
        self.bounded.append(ops.describe(op))
        return of(Unknown(most))

    def feed_axis(self, size: Size) -> tuple[Value, int] | None:
        """An axis of the batch that has this free size. Every stage can read that."""
        symbol = formulas.symbol_of(size)
        return (self._feeds[symbol.feed], symbol.axis) if isinstance(symbol, FeedAxis) else None

    def feed(self, value: Value, name: str) -> None:
        self._feeds.setdefault(name, value)
        shape = [of(FeedAxis(name, axis)) if n < 0 else n for axis, n in enumerate(value.shape)]
        self._bind(value, shape)

    def equate(self, value: Value, source: Value) -> None:
        """`value` is `source`, under another name or in another program."""
        self._sources[value_id(value)] = self._sources.get(value_id(source), source)
        self._bind(value, self(source))

    def follow(self, value: Value, depth: int) -> None:
        """Read only the last ops before `value`, and build none: for a program being traced."""
        self._rebuilds, op = False, value.get_defining_op()
        if depth and op is not None and _is_free(value) and value_id(value) not in self._shapes:
            for operand in axes.operand_slots(op):
                self.follow(operand, depth - 1)
            self._read(op)

    def _renamed(self, sizes: Any) -> Any:
        def root(symbol: Symbol) -> Symbol:
            return root(self._equal[symbol]) if symbol in self._equal else symbol

        return tuple(n and formulas.rename(n, root) for n in sizes) if self._equal else sizes

    def _bind(self, value: Value, found: Partial) -> None:
        """A declared 0 or 1 may be what Paddle has made of a -1, as `rfft` does by halving it."""
        shape: list[Any] = list(value.shape) if is_tensor(value) else []
        for axis, size in enumerate(found[: len(shape)]):
            if size is not None and shape[axis] <= 1:
                shape[axis] = size
        self._shapes[value_id(value)] = tuple(
            of(Unknown()) if isinstance(size, int) and size < 0 else size for size in shape
        )

    def _read_all(self) -> None:
        unread, self._unread = self._unread, ()
        for op in unread:
            self._read(op)

    def _read(self, op: Operation) -> None:
        name, results = op.name(), axes.result_slots(op)
        if feed := ops.feed_name(op):
            self.feed(results[0], feed)
        elif op.num_regions():
            self._read_regions(op)
        elif name in ops.UNPACKING:
            vector = self._sources.get(value_id(op.operand_source(0)), op.operand_source(0))
            parts = ops.inputs(vector.get_defining_op()) if ops.is_packed(vector) else []
            for result, part in zip(results, parts[ops.first_unpacked(op) :], strict=False):
                self.equate(result, part)
        elif name == "pd_op.array_write_":  # An array has the shape of its elements.
            new, key = self(op.operand_source(1)), value_id(op.operand_source(0))
            self._shapes[key] = tuple(map(formulas.agreed, self._shapes.get(key, new), new))
        elif name == "pd_op.array_read":
            self._bind(results[0], self._shapes.get(value_id(op.operand_source(0)), ()))
        elif any(map(_is_free, results)):
            self._infer(op, results)
        for value in filter(is_tensor, results if self.trusting else ()):
            self._shapes[value_id(value)] = self(value)
            if not is_float(value):
                self.contents(value)

    def _read_regions(self, op: Operation) -> None:
        """Only the sizes on which both arms, or all turns, agree are known."""
        ways = [list(map(self, op.operands_source()[1:]))] if op.name() == ops.WHILE else []
        for block in op.blocks():
            for _ in range(2 if op.name() == ops.WHILE else 1):
                carried = _agreed(ways)
                for argument, shape in zip(ops.block_arguments(block), carried, strict=False):
                    self._bind(argument, shape)
                for inner in block.ops:
                    self._contents.pop(inner.num_results() and value_id(inner.result(0)), None)
                    self._read(inner)
                yielded = [] if block.empty() else block.back().operands_source()
                ways.append(list(map(self, yielded[len(yielded) - op.num_results() :])))
                if _agreed(ways) == carried:
                    break
        for result, shape in zip(op.results(), _agreed(ways), strict=False):
            self._bind(result, shape)

    def _infer(self, op: Operation, results: list[Value]) -> None:
        traits, copied = traits_of(op), set()
        if not traits.is_grad:
            self._forward_ops[labels.origin(op), traits.stem] = op
        for result, like in self._likes(op):
            copied.add(value_id(result))
            if isinstance(like, Sequence):
                self._bind(result, [n if isinstance(n, int) else self(n[0])[n[1]] for n in like])
            elif is_tensor(result):
                self._bind(result, self(like))
            else:
                self.equate(result, like)
        left = {at: v for at, v in enumerate(results) if _is_free(v) and value_id(v) not in copied}
        by_label = self._by_labels(op) if left else {}
        for slot, value in left.items():
            nothing = [None] * len(value.shape)
            known = by_label.get(slot) or nothing
            # The rules are for forward ops. An imported grad op has no link to its own.
            found = known if traits.is_grad else rules.result_shape(self, op, slot, known)
            found = list(found if len(found) == len(nothing) else nothing)
            for axis, declared in enumerate(value.shape if self._rebuilds else ()):
                if declared < (0 if by_label else 2) and found[axis] is None:
                    found[axis] = rebuilding.size_of(self, op, slot, axis)
            self._bind(value, found)

    def _likes(self, op: Operation) -> list[tuple[Value, Any]]:
        """Results whose shapes the op table gives, and those that have another value's."""
        traits = traits_of(op)
        if traits.result_shapes:
            pairs = [(op.result(index), like) for index, like in traits.result_shapes(op).items()]
        elif traits.is_grad:
            origin = labels.origin(op)
            forward = op if origin is None else self._forward_ops.get((origin, traits.stem), op)
            known = ops.named_operands(forward) | ops.named_operands(op)
            likes = (known.get(name.removesuffix("_grad")) for name in op.get_output_names())
            pairs = list(zip(op.results(), likes, strict=True))  # type: ignore[arg-type]
        else:
            pairs = [] if traits.family is Family.RESHAPE else list(ops.aliases(op))
        return [
            (result, like) for result, like in pairs if result.initialized() and like is not None
        ]

    def _by_labels(self, op: Operation) -> dict[int, list[Size | None]]:
        if (labelled := axes.axes_of(op)) is None:
            return {}
        known: dict[Hashable, Size] = {}
        for value, own in zip(axes.operand_slots(op), labelled.operands, strict=False):
            for label, size in zip(own, self(value), strict=False):
                if label is not None:
                    stretches = label in known and (labelled.broadcasts or self.trusting)
                    known[label] = self._broadcast(known[label], size) if stretches else size
        return {slot: list(map(known.get, own)) for slot, own in enumerate(labelled.results)}

    def _broadcast(self, first: Size, second: Size) -> Size:
        if not self.trusting or 1 in (first, second) or first == second:
            return formulas.broadcast(first, second)
        a, b = map(formulas.shifted_axis, self._renamed((first, second)))
        if a and b and a[1] == b[1] and a != b:
            self._equal[max(a, b)[0]] = min(a, b)[0]
        return min(first, second, key=_doubt)


def _is_free(value: Value) -> bool:
    # Some ops multiply a free size by a fixed one, and declare the product.
    return is_tensor(value) and min(value.shape, default=0) < 0


def _doubt(size: Size) -> int:
    """A size that is neither fixed nor a feed's is the likeliest to turn out to be 1."""
    return max((1 + (type(each) is not FeedAxis) for each in formulas.symbols_in(size)), default=0)


def _agreed(ways: Sequence[Sequence[Shape]]) -> list[Shape]:
    return [tuple(map(formulas.agreed, *shapes)) for shapes in zip(*ways, strict=False)]
