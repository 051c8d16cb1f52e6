"""The analysis of sizes, against the shapes that dynamic mode gives."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.sizes import FeedAxis, Sizes, formulas, quotient
from paddle_pp_passes.ir.values import FREE, TensorType

BATCH, LENGTH = (formulas.of(FeedAxis("x", axis)) for axis in range(2))


class Traced:
    """`function` of an `x` of [batch, length, 8], and of further feeds."""

    def __init__(self, function, *others, trusting=False):
        self.program = builder.new_program()
        with builder.editing(self.program):
            x = builder.feed("x", TensorType((FREE, FREE, 8), "float32"))
            self.result = function(x, *(builder.feed(f"y{i}", t) for i, t in enumerate(others)))
        self.sizes = Sizes(ops.ops_of(self.program), trusting=trusting)

    def shape(self, *sizes, **others):
        return self.sizes.given({"x": (*sizes, 8), **others})(self.result)


def length(x):
    return paddle.shape(x)[1]


def image(x):
    return x.unsqueeze(1)


FUNCTIONS = {
    "heads": lambda x: x.reshape([paddle.shape(x)[0], length(x), -1, 2]),
    "shifted rows": lambda x: x[:, 1:].flatten(0, 1).reshape([paddle.shape(x)[0], -1, 4]),
    "a remainder of rows": lambda x: x.reshape([-1, 16]),
    "first few": lambda x: x[:, :5],
    "last few": lambda x: x[:, -5:],
    "none left": lambda x: x[:, 4:-4],
    "every other": lambda x: x[:, 1::2],
    "a table that is too short": lambda x: paddle.ones([6, 3])[: length(x)],
    "from the end": lambda x: paddle.ones([6, 3])[-length(x) :],
    "joined": lambda x: paddle.concat([x, x[:, :1], x], 1),
    "the rest of a split": lambda x: x.split([1, -1], 1)[1],
    "tiled": lambda x: x.tile([2, 1, 3, 1]).repeat_interleave(2, 1),
    "expanded": lambda x: x[:1].expand([length(x), -1, -1]),
    "counted": lambda x: (
        paddle.arange(1, length(x)) + paddle.linspace(0, 1, length(x) - 1).astype("int64")
    ),
    "in steps": lambda x: paddle.arange(0, x.numel(), 3),
    "rounded up": lambda x: paddle.zeros([(length(x) + 3) // 4 * 4, length(x) % 4]),
    "in floats": lambda x: paddle.zeros([(length(x).astype("float32") * 0.75).astype("int64")]),
    "the greater": lambda x: paddle.zeros([paddle.maximum(length(x), paddle.shape(x)[0])]),
    "convolved": lambda x: F.conv2d(image(x), paddle.ones([3, 1, 3, 3]), stride=2, padding=1),
    "pooled": lambda x: F.max_pool2d(F.pad(image(x), [1, 1, 2, 2]), 2, ceil_mode=True),
    "resized": lambda x: F.interpolate(image(x), [length(x) * 2, 5]),
    "spectrum": lambda x: paddle.fft.rfft(x, axis=1),
    "diagonal": lambda x: x.diagonal(0, 0, 1),
    "gathered": lambda x: x[x[..., 0].astype("int64")],
    "the top half": lambda x: x.topk(length(x) // 2, 1)[1],
    "half precision": lambda x: x.astype("float16").astype("float32").cumsum(1).sort(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_shapes_are_those_of_dynamic_mode(name):
    traced = Traced(FUNCTIONS[name])
    for sizes in (2, 3), (4, 11), (12, 6):
        assert traced.shape(*sizes) == list(FUNCTIONS[name](paddle.zeros([*sizes, 8])).shape)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("heads", (BATCH, LENGTH, 4, 2)),
        ("shifted rows", (BATCH, 2 * LENGTH - 2, 4)),
        ("joined", (BATCH, 2 * LENGTH + 1, 8)),
        ("gathered", (BATCH, LENGTH, LENGTH, 8)),
        ("half precision", (BATCH, LENGTH, 8)),
    ],
)
def test_formulas(name, expected):
    traced = Traced(FUNCTIONS[name])
    assert traced.sizes(traced.result) == expected


def test_a_feed_may_be_broadcast_unless_it_is_trusted():
    other = TensorType((FREE, FREE, 8), "float32")
    careful, trusting = (Traced(lambda x, y: y + x, other, trusting=t) for t in (False, True))
    assert careful.sizes(careful.result)[1] != LENGTH
    assert careful.shape(1, 5, y0=(3, 1, 8)) == [3, 5, 8]
    assert trusting.sizes(trusting.result) == (BATCH, LENGTH, 8)


def test_a_selection_is_bounded_by_what_it_selects_from():
    traced = Traced(lambda x: x.flatten(0, 1)[x[..., 0].flatten().nonzero()[:, 0]])
    assert traced.shape(2, 5) == [10, 8]
    assert [line.split()[0] for line in traced.sizes.bounded] == ["pd_op.nonzero"]


def test_the_experts_rows_add_up_to_tokens_times_k():
    def routed(x, counts):
        rows = x.flatten(0, 1).repeat_interleave(2, 0)
        return [part @ paddle.ones([8, 4]) for part in rows.split(counts.unbind())]

    traced = Traced(routed, TensorType((3,), "int64"))
    rows = [traced.sizes(part)[0] for part in traced.result]
    assert len(set(rows)) == 3
    assert sum(rows) == BATCH * LENGTH * 2
    # Any expert may get them all.
    assert list(map(traced.sizes.given({"x": (2, 5, 8)}), traced.result)) == [[20, 4]] * 3


def test_control_flow_keeps_only_the_sizes_on_which_its_ways_agree():
    def branch(x):
        return paddle.static.nn.cond(x.sum() > 0, lambda: x * 2, lambda: x[:, :4])

    def loop(x):
        grow = lambda y: [paddle.concat([y, x], 1)]  # noqa: E731
        return paddle.static.nn.while_loop(lambda y: y.sum() < 9, grow, [x + 1])[0]

    assert Traced(branch).shape(2, 3) == [2, 3, 8]
    assert Traced(branch).shape(2, 5) == Traced(loop).shape(2, 5) == [2, FREE, 8]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3).filter(any), min_size=2, max_size=4))
def test_a_product_of_sizes_divides_by_each_of_them(factors):
    first, *others = [a * BATCH + b * LENGTH + c for a, b, c in factors]
    whole = first * math.prod(others)
    assert quotient(whole, first) == math.prod(others)
    assert first == 1 or quotient(whole + 1, first) is None
    assert formulas.evaluation({"x": (5, 7)}, None)(whole) == np.prod(np.dot(factors, [5, 7, 1]))


@pytest.mark.parametrize("cut", [lambda x, n: paddle.arange(n), lambda x, n: x[:n:2]])
def test_two_sizes_that_follow_from_other_data_are_not_equal(cut):
    traced = Traced(lambda x: [cut(x, (x > bound).astype("int64").sum()) for bound in (0, 1)])
    first, second = (traced.sizes(each)[0] for each in traced.result)
    assert first != second


def test_a_quotient_is_largest_for_the_least_divisor():
    divisor = formulas.of(formulas.Unknown(most=5)) + 1
    assert formulas.evaluation({}, None)(formulas.floor_divide(60, divisor)) == 60


def test_an_imported_backward_has_the_sizes_of_its_forward():
    with builder.editing(program := builder.new_program()):
        x = paddle.static.data("x", [None, 4, 6])
        x.stop_gradient = False
        h = paddle.nn.functional.dropout(x.exp().transpose([1, 0, 2]).tanh())
        paddle.static.gradients(paddle.nn.functional.softmax(h).tril().sum(), x)
    shape_of = Sizes(ops.ops_of(program)).given({"x": (5, 4, 6)})
    made = [op.result(0) for op in ops.ops_of(program) if op.name().endswith("_grad")]
    assert {tuple(shape_of(each)) for each in made} == {(5, 4, 6), (4, 5, 6)}
