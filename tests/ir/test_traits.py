"""The op table, against Paddle's definitions and against what ops really do."""

import re
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import _C_ops, nn
from paddle.base import framework

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.traits import Precision, host, traits_named, traits_of
from paddle_pp_passes.ir.traits.definitions import defined_names, definition
from paddle_pp_passes.ir.traits.table import ENTRIES
from paddle_pp_passes.ir.values import TensorType
from tests.support.reference import Problem, assert_same_change, weights_of

DEFINED = set(defined_names())


@pytest.fixture
def program():
    with builder.editing(program := builder.new_program()):
        yield program


def tensor(*shape, dtype="float32"):
    return builder.feed("x", TensorType(shape, dtype))


def ops_that_draw():
    """By four kinds of evidence, since Paddle marks no op as random."""
    forward = {name for name in DEFINED if "_grad" not in name}
    found = {name for name in forward if definition(name).mentions_seed}
    found |= {name for name in forward if re.search("rand|dropout|gumbel|rrelu", name)}
    for proto in framework.get_all_op_protos():
        found |= {proto.type for attribute in proto.attrs if "seed" in attribute.name}
    called = set(re.findall(r"_C_ops\.(\w+)\(", Path(paddle.tensor.random.__file__).read_text()))
    return (found | called) & forward


def test_no_random_op_of_paddles_would_be_repeated():
    drawing = ops_that_draw()
    assert {"bernoulli", "poisson", "fractional_max_pool2d", "flash_attn", "nce"} <= drawing
    found = {name: traits_named(f"pd_op.{name}") for name in drawing}
    assert [name for name, traits in found.items() if traits.is_repeatable > traits.is_random] == []


def test_no_op_with_a_side_effect_would_be_repeated():
    found = {name: traits_named(f"pd_op.{name}") for name in DEFINED}
    assert found["print"].has_side_effect
    assert [name for name, t in found.items() if t.has_side_effect and t.is_repeatable] == []


@pytest.mark.parametrize("name", ["pd_op.beam_search", "custom_op.mine"])
def test_an_unlisted_op_gets_the_safe_answer(name):
    traits = traits_named(name)
    assert not traits.is_repeatable
    assert (traits.precision, traits.in_place) == (Precision.WIDE, None)
    assert traits.has_side_effect == traits.drains == (name == "custom_op.mine")


def test_paddle_has_every_op_operand_and_in_place_form_that_is_listed():
    for name, entry in ENTRIES.items():
        if "." not in name:
            defined = definition(name) or definition(f"{name}_")
            assert entry.host_operands <= defined.operands, name
            assert entry.in_place is None or f"{name}_" in DEFINED, name
            assert entry.grad_in_place is None or f"{name}_grad_" in DEFINED, name


def test_the_hosts_part_in_an_op(program):
    x, factor = tensor(-1, 4), tensor(1)
    scale = _C_ops.scale(x, factor, 0.0, True).get_defining_op()
    assert [value.is_same(factor) for value in host.host_operands(scale)] == [True]
    assert (host.host_results(scale), traits_of(scale).drains) == ([], False)
    assert host.host_operands((x * factor).get_defining_op()) == []

    seed = tensor(1, dtype="int32")
    dropout = _C_ops.dropout(x, seed, 0.5, False, "upscale_in_train", 0, False).get_defining_op()
    assert len(host.host_operands(dropout)) == 2  # The rate, too.
    assert host.host_operands(dropout)[0].is_same(seed)

    for on_host in (paddle.shape(x), paddle.numel(x)):
        assert host.host_results(on_host.get_defining_op())[0].is_same(on_host)
    assert traits_of(paddle.nonzero(x).get_defining_op()).drains


def test_a_random_op_is_repeatable_once_its_draw_is_given(program):
    x = tensor(1, 1, 8, 8)
    assert not ops.is_repeatable(F.fractional_max_pool2d(x, 3).get_defining_op())
    assert ops.is_repeatable(F.fractional_max_pool2d(x, 3, random_u=0.3).get_defining_op())


def test_dead_ops_go_unless_they_have_an_effect(program):
    x = tensor(4)
    F.dropout(x.exp())
    paddle.static.Print(x)
    ops.remove_dead_ops(program)
    assert [ops.short_name(op) for op in ops.ops_of(program)] == ["data", "print"]


class RandomPooling(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2D(2, 2, 1), nn.Conv2D(2, 2, 1)

    def forward(self, x):
        return self.second(F.fractional_max_pool2d(self.first(x), 7))


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(17, 4), nn.Linear(4, 4)

    def forward(self, x):
        sequence, (state, _) = self.lstm(x[:, 0])
        return self.out(sequence) + state.tanh().mean()


class OneLayer(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.LayerList([layer])

    def forward(self, x):
        return (self.layers[0](x) ** 2).mean()


@pytest.mark.parametrize("layer", [RandomPooling, Recurrent])
def test_recomputation_keeps_what_it_cannot_make_again(layer):
    problem = Problem(
        lambda: OneLayer(layer()), lambda rng, n: (rng.standard_normal((n, 2, 17, 17), np.float32),)
    ).fixed()
    after = []
    for recompute in (True, False):
        pipe = problem.pipeline(recompute=recompute, seed=1)
        pipe.step(*problem.batch(2))
        after.append(weights_of(pipe))
    assert_same_change(weights_of(problem.model()), *after)
