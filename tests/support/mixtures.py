"""Mixtures of experts, in the forms in which people write them."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.support.reference import Problem

WIDTH, INNER, TOP_K = 8, 12, 2


class Gated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 2 * INNER, bias_attr=False)
        self.down = nn.Linear(INNER, WIDTH, bias_attr=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, axis=-1)
        return self.down(F.silu(gate) * up)


def biased():
    bias = paddle.ParamAttr(initializer=nn.initializer.Normal(std=0.3))
    return nn.Sequential(
        nn.Linear(WIDTH, INNER, bias_attr=bias), nn.GELU(), nn.Linear(INNER, WIDTH)
    )


class Mixture(nn.Layer):
    """`form(self, x, gates, chosen)` mixes. The last expert is never chosen."""

    def __init__(self, form, count=4, make_expert=None):
        super().__init__()
        self.form, self.count = form, count
        self.router = nn.Linear(WIDTH, count, bias_attr=False)
        self.register_buffer("shunned", -100 * F.one_hot(paddle.to_tensor(count - 1), count))
        if form in STACKED:
            normal = nn.initializer.Normal(std=0.3)
            self.up = self.create_parameter([count, WIDTH, INNER], default_initializer=normal)
            self.bias = self.create_parameter([count, INNER], default_initializer=normal)
            self.down = self.create_parameter([count, INNER, WIDTH], default_initializer=normal)
        else:
            make = make_expert or (Gated if form is zero_token else biased)
            self.experts = nn.LayerList(make() for _ in range(count))

    def forward(self, hidden):
        x = hidden.reshape([-1, WIDTH])
        gates, chosen = F.softmax(self.router(x) + self.shunned).topk(TOP_K)
        return hidden + self.form(self, x, gates, chosen).reshape(hidden.shape)

    def spread(self, gates, chosen):
        """Each token's gate for every expert."""
        return paddle.zeros([gates.shape[0], self.count]).put_along_axis(chosen, gates, 1)


def zero_token(self, x, gates, chosen):
    y, mask = paddle.zeros_like(x), F.one_hot(chosen, self.count).transpose([2, 1, 0])
    loads = mask.reshape([self.count, -1]).sum(-1)
    for e, expert in enumerate(self.experts):
        slot, token = paddle.where(mask[e])
        if loads[e] <= 0.1:
            first = paddle.zeros([1], "int64")
            y.index_add_(first, 0, expert(x[first, None].reshape([-1, WIDTH]) * 0))
        else:
            out = expert(x[token, None].reshape([-1, WIDTH]))
            y.index_add_(token.reshape([-1]), 0, out * gates[token, slot].unsqueeze(-1))
    return y


def zeroed_result(self, x, gates, chosen):
    y, mask = paddle.zeros_like(x), F.one_hot(chosen, self.count).transpose([2, 0, 1])
    for e, expert in enumerate(self.experts):
        token, slot = paddle.where(mask[e])
        if token.numel() > 0:
            y.index_add_(token, 0, expert(x[token]) * gates[token, slot].unsqueeze(-1))
        else:
            y.index_add_(paddle.zeros([1], "int64"), 0, expert(paddle.zeros([1, WIDTH])) * 0.0)
    return y


def skipping(self, x, gates, chosen):
    y = paddle.zeros_like(x)
    for e, expert in enumerate(self.experts):
        token, slot = paddle.nonzero(chosen == e, as_tuple=True)
        if token.shape[0] == 0:
            continue
        y[token] += expert(x[token]) * gates[token, slot, None]
    return y


def boolean_masks(self, x, gates, chosen):
    y, spread = paddle.zeros_like(x), self.spread(gates, chosen)
    for e, expert in enumerate(self.experts):
        mask = (chosen == e).any(-1)
        if mask.any():
            y[mask] = y[mask] + expert(x[mask]) * spread[mask][:, e : e + 1]
    return y


def repeated_tokens(self, x, gates, chosen):
    x, flat = x.repeat_interleave(TOP_K, 0), chosen.flatten()
    y = paddle.zeros_like(x)
    for e, expert in enumerate(self.experts):
        if (flat == e).sum() > 0:
            y[flat == e] = expert(x[flat == e])
    return (y.reshape([-1, TOP_K, WIDTH]) * gates.unsqueeze(-1)).sum(1)


def gather_and_scatter(self, x, gates, chosen):
    y, spread = paddle.zeros_like(x), self.spread(gates, chosen)
    for e, expert in enumerate(self.experts):
        token = paddle.nonzero(spread[:, e] > 0)
        if token.shape[0]:
            gate = paddle.gather(spread[:, e], token.squeeze(1))[:, None]
            y = paddle.scatter_nd_add(y, token, expert(paddle.gather_nd(x, token)) * gate)
    return y


def first_come(self, x, gates, chosen):
    y = paddle.zeros_like(x)
    for e, expert in enumerate(self.experts):
        pairs = paddle.nonzero(chosen == e)[:3]
        token = pairs[:, 0]
        out = expert(paddle.index_select(x, token)) * paddle.gather_nd(gates, pairs)[:, None]
        y = y + paddle.scatter(paddle.zeros_like(x), token, out)
    return y


def dense_loop(self, x, gates, chosen):
    spread = self.spread(gates, chosen)
    return sum(expert(x) * spread[:, e : e + 1] for e, expert in enumerate(self.experts))


def masked_loop(self, x, gates, chosen):
    y = paddle.zeros_like(x)
    for e, expert in enumerate(self.experts):
        y += ((chosen == e).astype(x.dtype) * gates).sum(-1, keepdim=True) * expert(x)
    return y


def stacked_results(self, x, gates, chosen):
    spread = (F.one_hot(chosen, self.count) * gates.unsqueeze(-1)).sum(1)
    results = paddle.stack([expert(x) for expert in self.experts], -1)
    return (results * spread.unsqueeze(1)).sum(-1)


def stacked_loop(self, x, gates, chosen):
    y = paddle.zeros_like(x)
    for e in range(self.count):
        token, slot = paddle.where(chosen == e)
        out = F.relu(x[token] @ self.up[e] + self.bias[e]) @ self.down[e]
        y = paddle.index_add(y, token, 0, out * gates[token, slot, None])
    return y


def experts_that_were_hit(self, x, gates, chosen):
    y, spread = paddle.zeros_like(x), self.spread(gates, chosen)
    mask = F.one_hot(chosen, self.count).transpose([2, 1, 0])
    for e in paddle.nonzero(mask.sum((-1, -2)) > 0)[:]:
        _, token = paddle.where(mask[e[0]])
        out = (x[token] @ self.up[e] + self.bias[e]).tanh() @ self.down[e]
        y = paddle.index_add(y, token, 0, out[0] * spread[token, e, None])
    return y


def dense_einsum(self, x, gates, chosen):
    inner = F.gelu(paddle.einsum("th,ehf->tef", x, self.up) + self.bias)
    results = paddle.einsum("tef,efh->teh", inner, self.down)
    return paddle.einsum("teh,te->th", results, self.spread(gates, chosen))


def dense_bmm(self, x, gates, chosen):
    copies = x.tile([self.count, 1]).reshape([self.count, -1, WIDTH])
    inner = paddle.bmm(copies, self.up) + self.bias[:, None, :]
    results = paddle.bmm(F.silu(paddle.concat([inner[..., ::2], inner[..., 1::2]], -1)), self.down)
    return (results * self.spread(gates, chosen).T[..., None]).sum(0)


def fixed_capacity(self, x, gates, chosen):
    mask, capacity = F.one_hot(chosen, self.count).sum(1), 3
    place = (mask.cumsum(0) - 1).astype("int64")
    kept = mask * (place < capacity).astype(x.dtype)
    dispatch = F.one_hot(place.clip(0, capacity - 1), capacity) * kept[..., None]
    rows = paddle.einsum("tec,th->ech", dispatch, x)
    results = paddle.bmm(F.relu(paddle.bmm(rows, self.up) + self.bias[:, None]), self.down)
    return paddle.einsum("tec,ech->th", dispatch * self.spread(gates, chosen)[..., None], results)


STACKED = (stacked_loop, experts_that_were_hit, dense_einsum, dense_bmm, fixed_capacity)
FORMS = (
    *(zero_token, zeroed_result, skipping, boolean_masks, repeated_tokens, gather_and_scatter),
    *(first_come, dense_loop, masked_loop, stacked_results, *STACKED),
)


class Mixtures(nn.Layer):
    def __init__(self, form, count=4, depth=2, make_expert=None):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.LayerList(Mixture(form, count, make_expert) for _ in range(depth))

    def forward(self, x, target):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return (x - target).square().mean()


def problem(form, *, free_axes=(), **sizes):
    def batch(rng, samples):
        return tuple(rng.standard_normal((samples, 5, WIDTH), np.float32) for _ in range(2))

    return Problem(lambda: Mixtures(form, **sizes), batch, free_axes)
