"""Mixed precision leaves alone what the model guards. float32 is to these float64 models what
bfloat16 is to a float32 one: the guarded part fails grossly if an operand or a weight is rounded.
"""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp import amp_guard, auto_cast

import paddle_pp_passes as pp
from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.values import dtype_name
from tests.passes.graph.test_mixed_precision import FLOAT32, doubles, float64  # noqa: F401
from tests.support import attention
from tests.support.reference import Problem, assert_trains_like_plain_paddle

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:amp_guard can only be enabled"),
]
OFFSET = 2.0**22


def within(scope):
    def run(function):
        with scope():
            return function()

    return run


def call(function):
    return function()


@auto_cast(False)
def decorated(function):
    return function()


def after_an_inner_scope(function):
    with paddle.amp.auto_cast(False):
        with auto_cast(True):
            pass
        return function()


def inside_an_enabling_scope(function):
    with auto_cast(True):
        return within(lambda: auto_cast(False))(function)


GUARDS = {
    "by name": within(lambda: auto_cast(enable=False)),
    "amp_guard": within(lambda: amp_guard(False)),
    "level O0": within(lambda: auto_cast(level="O0")),
    "black list": within(lambda: auto_cast(custom_black_list=["matmul_v2"])),
    "autocast": within(lambda: paddle.autocast("cuda", enabled=False)),
    "cuda.amp": within(lambda: paddle.cuda.amp.autocast(enabled=False)),
    "decorator": decorated,
    **{f.__name__: f for f in (after_an_inner_scope, inside_an_enabling_scope)},
}


class Block(nn.Layer):
    """The router's weight is all in its last bits, and an unguarded product reads it too."""

    def __init__(self, guard, width):
        super().__init__()
        self.guard = guard
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        around = nn.initializer.Normal(OFFSET, 0.3)
        self.router = self.create_parameter([width, width], default_initializer=around)

    def scores(self, h):
        return paddle.matmul(h, self.router) - OFFSET * h.sum(-1, keepdim=True)

    def forward(self, h):
        gate = self.guard(lambda: self.scores(h)).tanh()
        return self.down(self.up(h).tanh()) * gate + paddle.matmul(h, self.router) / OFFSET / 8


class Branching(Block):
    def scores(self, h):
        if h.abs().sum() > 0:
            h = paddle.matmul(h, self.router) - OFFSET * h.sum(-1, keepdim=True)
        return h


class Routed(nn.Layer):
    def __init__(self, guard, depth, block):
        super().__init__()
        width = doubles(np.random.default_rng(0), 1)[0].shape[-1]
        self.blocks = nn.LayerList(block(guard, width) for _ in range(depth))

    def forward(self, x, _):
        h = x
        for block in self.blocks:
            h = block(h)
        return (h - x).square().mean()


def routed(guard=GUARDS["by name"], depth=2, block=Block):
    return Problem(lambda: Routed(guard, depth, block), doubles)


def products(unit):
    found = (op for op in ops.ops_of(unit.program) if op.name() in ("pd_op.matmul", "pd_op.fc"))
    forward = (op for op in found if labels.role(op) is labels.Role.FORWARD)
    return [dtype_name(op.result(0).dtype) for op in forward]


@pytest.mark.parametrize("guard", GUARDS)
def test_each_form_of_a_guard(guard):
    unit = routed(GUARDS[guard], 1).compile(mix_precision=FLOAT32)
    assert products(unit) == ["float64", "float32", "float32", "float32"]


def test_an_inner_scope_turns_it_on_again():
    def guard(function):
        with auto_cast(False):
            return within(auto_cast)(function)

    assert set(products(routed(guard, 1).compile(mix_precision=FLOAT32))) == {"float32"}


def test_without_its_guard_the_model_goes_wrong():
    with pytest.raises(AssertionError):
        assert_trains_like_plain_paddle(routed(call), mix_precision=FLOAT32)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (routed(), {"recompute": True, "schedule_mode": "ZBH1"}),
        (routed(depth=9), {}),
        (routed(block=Branching), {}),
    ],
    ids=["recomputed", "folded", "in a branch"],
)
def test_training(problem, options):
    assert_trains_like_plain_paddle(problem, steps=2, pp_degree=2, mix_precision=FLOAT32, **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "layout", [{"mp_degree": 2}, *({"dp_degree": 2, "sharding_stage": n} for n in (1, 3))], ids=str
)
def test_split_and_sharded_weights(layout):
    assert_trains_like_plain_paddle(routed(), steps=2, mix_precision=FLOAT32, **layout)


def test_auto_cast_in_a_model_does_nothing_on_the_cpu_as_in_dynamic_mode():
    pipe, _ = assert_trains_like_plain_paddle(routed(within(auto_cast)))
    assert set(products(pipe._training)) == {"float64"}


@pytest.mark.parametrize("precision", [None, {"dtype": "bfloat16"}], ids=str)
def test_on_a_gpu_it_must_agree_with_the_job(precision):
    with pytest.raises(pp.Error, match=r"(?s)guards\.py.*mix_precision={'dtype': 'float16'}"):
        routed(within(auto_cast)).compile(device="gpu", mix_precision=precision)


def test_fusions_keep_a_guard():
    paddle.set_default_dtype("float32")

    def softmax_alone(q, k, v, keep):
        scores = attention.scores_of(q, k)
        weights = decorated(lambda: nn.functional.softmax(scores))
        return attention.heads_first(paddle.matmul(weights, *attention.heads_first(v)))[0]

    def all_of_it(q, k, v, keep):
        return decorated(lambda: attention.sdpa_causal(q, k, v, keep))

    def norm(q, k, v, keep):
        return q * decorated(lambda: paddle.rsqrt(q.square().mean(-1, keepdim=True) + 1e-6))

    problem = attention.attention_problem(softmax_alone, all_of_it, norm)
    unit = problem.compile(device="gpu", mix_precision={"dtype": "bfloat16"})
    fused = [each.obstacle is None for each in outcomes_of(unit) if "flash" in each.fusion]
    assert fused == [True, False]
    dtypes = {
        ops.short_name(op): op.result(0).dtype
        for op in ops.ops_of(unit.program)
        if op.results() and op.result(0).is_dense_tensor_type()
    }
    assert (dtypes["flash_attn"], dtypes["rms_norm"]) == (paddle.bfloat16, paddle.float32)


def test_a_scope_leaves_an_attribute_that_is_none_alone():
    class Optional(paddle.nn.Linear):
        def forward(self, x):
            with paddle.amp.auto_cast(False):
                return super().forward(x).mean() * (1 if self.factor is None else 2)

    model, x = Optional(2, 2), paddle.ones([2, 2])
    model.factor = None
    expected, optimizer = float(model(x)), paddle.optimizer.SGD(parameters=model.parameters())
    pipe = pp.Pipeline(model, optimizer, [paddle.static.InputSpec([2, 2], "float64")])
    assert pipe.step(x) == pytest.approx(expected)
