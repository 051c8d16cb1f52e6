"""Routed experts are found in any form, and what only looks like them trains as it is."""

from collections import Counter

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from paddle_pp_passes.ir import grouped, ops
from tests.support import mixtures
from tests.support.mixtures import INNER, WIDTH, problem
from tests.support.reference import assert_trains_like_plain_paddle, clipped_adamw
from tests.support.sampling import one_in


def trained(form, make_expert=None, free_axes=(), optimizer=clipped_adamw):
    """Why the experts were not recognised, or None."""
    task = problem(form, make_expert=make_expert, depth=1, free_axes=free_axes)
    pipe, _ = assert_trains_like_plain_paddle(task, optimizer, steps=2, accumulate_steps=2)
    (outcome,) = (each for each in outcomes_of(pipe._training) if "experts" in each.fusion)
    return outcome.obstacle


def forward_ops(form, count):
    found = []

    def observe(each, unit):
        if each.name == "pp_recognise_experts":
            every = (inner for op in ops.ops_of(unit.program) for inner in ops.nested_ops(op))
            found.extend(op.name() for op in every if not ops.state_name(op))

    problem(form, count=count, depth=1).compile(observer=observe)
    return Counter(found)


@one_in(2, form=mixtures.FORMS, free_axes=[(), (0, 1)])
def test_every_form_is_recognised_and_trains_like_plain_paddle(form, free_axes):
    assert trained(form, free_axes=free_axes) is None


@pytest.mark.parametrize("form", [mixtures.zero_token, mixtures.dense_loop, mixtures.stacked_loop])
def test_the_ops_do_not_grow_with_the_experts(form):
    few, many = forward_ops(form, 4), forward_ops(form, 9)
    assert few == many
    assert few[grouped.PRODUCT] == 2
    assert not few.keys() & {"pd_op.nonzero", "pd_op.if"}


def loop(select=lambda chosen: chosen, after=lambda out, e: out, runs=lambda token: True):
    def form(self, x, gates, chosen):
        y, chosen = paddle.zeros_like(x), select(chosen)
        for e, expert in enumerate(self.experts):
            token, slot = paddle.where(chosen == e)
            if runs(token):
                y = paddle.index_add(
                    y, token, 0, after(expert(x[token]), e) * gates[token, slot, None]
                )
            else:
                y = paddle.index_add(y, paddle.zeros([1], "int64"), 0, expert(x[:1]) * 0)
        return y

    return form


def has_rows(token):
    return token.shape[0] > 0


class Turned(nn.Layer):
    """With a matrix as PyTorch stores it, a learned slope and a path without a gradient."""

    def __init__(self):
        super().__init__()
        normal = nn.initializer.Normal(std=0.3)
        self.weight = self.create_parameter([WIDTH, WIDTH], default_initializer=normal)
        self.slope = self.create_parameter([1], default_initializer=normal)

    def forward(self, x):
        h = x @ self.weight.T
        return h * self.slope.exp() + F.softmax(h).detach() * h.flip(-1)


def normed():
    return nn.Sequential(nn.Linear(WIDTH, INNER), nn.LayerNorm(INNER), nn.Linear(INNER, WIDTH))


def rms(out, e):
    return out * (out.square().mean(-1, keepdim=True) + 1e-3).rsqrt()


def twice_the_same(self, x, gates, chosen):
    spread = (F.one_hot(chosen // 2, self.count) * gates.unsqueeze(-1)).sum(1)
    return sum(expert(x) * spread[:, e, None] for e, expert in enumerate(self.experts))


def gates_of_zero(self, x, gates, chosen):
    """The router learns from them all the same."""
    return mixtures.dense_loop(self, x, gates - gates.detach(), chosen)


def masked_scores(self, x, gates, chosen):
    scores = paddle.full([x.shape[0], self.count], -float("inf")).put_along_axis(chosen, gates, 1)
    results = paddle.stack([expert(x) for expert in self.experts], 1)
    return paddle.matmul(F.softmax(scores).unsqueeze(1), results).squeeze(1)


def beside_a_shared_expert(self, x, gates, chosen):
    y, spread = x.tanh() * x, self.spread(gates, chosen)
    for e, expert in enumerate(self.experts):
        y = y + expert(x) * spread[:, e : e + 1]
    return y


ROUTED = {
    "padding that goes nowhere": (
        loop(lambda c: paddle.where(c[:, :1] == 1, -1, c), runs=has_rows),
    ),
    "one expert twice": (loop(lambda chosen: chosen // 2, runs=has_rows),),
    "one expert twice, dense": (twice_the_same,),
    "only busy experts run": (loop(runs=lambda token: token.numel() > 5),),
    "a norm by hand": (loop(after=rms, runs=has_rows),),
    "a layer norm": (loop(runs=has_rows), normed),
    "a transposed matrix": (loop(runs=has_rows), Turned),
    "gates of zero": (gates_of_zero,),
    "masked scores": (masked_scores,),
    "a shared term": (beside_a_shared_expert,),
}


@pytest.mark.parametrize("case", ROUTED)
def test_unusual_experts_and_routers_are_recognised(case):
    assert trained(*ROUTED[case]) is None


def overwriting(self, x, gates, chosen):
    y = paddle.zeros_like(x)
    for e, expert in enumerate(self.experts[:-1]):
        mask = (chosen == e).any(-1)
        y[mask] = expert(x[mask])
    return y * gates[:, :1]


def with_a_penalty(self, x, gates, chosen):
    outputs = []
    y = loop(after=lambda out, e: outputs.append(out) or out)(self, x, gates, chosen)
    return y + outputs[1].square().sum()


def straight_through(self, x, gates, chosen):
    scores = F.softmax(self.router(x))
    spread = self.spread(gates, chosen) + scores - scores.detach()
    return sum(expert(x) * spread[:, e : e + 1] for e, expert in enumerate(self.experts))


def unequal(made=[]):  # noqa: B006
    made.append(None)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.1 + len(made) % 2 / 2))


def skipping_the_idle(self, x, gates, chosen):
    y = paddle.zeros_like(x)
    for e, expert in enumerate(self.experts):
        token, slot = paddle.where(chosen == e)
        if token.numel() > 1:
            y = paddle.index_add(y, token, 0, expert(x[token]) * gates[token, slot, None])
    return y


NOT_ROUTED = {
    "may skip an expert that has tokens": (skipping_the_idle,),
    "mixes its rows": (loop(after=lambda out, e: out - out.mean(0), runs=has_rows),),
    "each row by itself": (loop(after=lambda out, e: out.cumsum(0), runs=has_rows),),
    "a setting": (loop(after=lambda out, e: out * (e + 2), runs=has_rows),),
    "differ in the negative_slope": (loop(runs=has_rows), unequal),
    "two rows may be assigned": (overwriting,),
    "what single experts compute": (with_a_penalty,),
    "does not follow from a router": (straight_through,),
}


@pytest.mark.parametrize("reason", NOT_ROUTED)
def test_what_is_not_routed_says_why_and_trains_as_it_is(reason):
    assert reason in trained(*NOT_ROUTED[reason])
