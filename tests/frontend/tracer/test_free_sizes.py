"""Those of Paddle's functions that read sizes, with a free batch and a free length."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import distribution as D
from paddle import linalg

import paddle_pp_passes as pp
from tests.support.traced import run_traced


def labels(y):
    return y.argmax(-1)


def square(x):
    """Positive definite, of a free size."""
    return x[0] @ x[0].T + paddle.eye(x.shape[1], dtype=x.dtype)


def image(x):
    return x.transpose([0, 2, 1]).unsqueeze(3) * x.transpose([0, 2, 1]).unsqueeze(2)


def one(x, axis=0):
    """Its size there is free, and turns out to be 1."""
    return paddle.slice(x, [axis], [x.shape[axis] - 1], [x.shape[axis]])


def over_its_size(x):
    return x / math.prod(x.shape)


def assigned(x, index, value):
    x = x * 1
    x[index] = value
    return x


# Both have the shape [batch, length, 4].
CASES = {
    "kl_div": lambda x, y: F.kl_div(x, y, "batchmean"),
    "cov": lambda x, y: linalg.cov(x[0].T),
    "cov of rows": lambda x, y: linalg.cov(x[0], rowvar=False),
    "corrcoef": lambda x, y: linalg.corrcoef(x[0].T),
    "trapezoid": lambda x, y: paddle.trapezoid(x, axis=1),
    "trapezoid at points": lambda x, y: paddle.trapezoid(x, y[0, :, 0], axis=1),
    "cumulative_trapezoid": lambda x, y: paddle.cumulative_trapezoid(x, y, axis=1),
    "npair_loss": lambda x, y: F.npair_loss(
        *(each[0].astype("float32") for each in (x, y, labels(y)))
    ),
    "pdist": lambda x, y: paddle.pdist(x[0]),
    "cdist": lambda x, y: paddle.cdist(x, y),
    "unflatten": lambda x, y: x.unflatten(2, [2, 2]),
    "quantile": lambda x, y: paddle.quantile(x, 0.3, axis=1),
    "quantile of all": lambda x, y: paddle.quantile(x, 0.3),
    "quantile, keepdim": lambda x, y: paddle.quantile(x, [0.3, 0.6], axis=2, keepdim=True),
    "nanquantile": lambda x, y: paddle.nanquantile(x, 0.3, axis=1),
    "median": lambda x, y: paddle.median(x, axis=1),
    "var": lambda x, y: x.var(1) + x.std(),
    "var of features": lambda x, y: x.var(2, keepdim=True),
    "take": lambda x, y: paddle.take(x, labels(y) - 2),
    "take, wrap": lambda x, y: paddle.take(x, labels(y)[0] * 50, "wrap"),
    "take, clip": lambda x, y: paddle.take(x, labels(y)[0] * 50, "clip"),
    "diff": lambda x, y: paddle.diff(x, n=2, axis=1),
    "vander": lambda x, y: paddle.vander(x[0, :, 0], 3),
    "inner": lambda x, y: paddle.inner(x, y[0]),
    "outer": lambda x, y: paddle.outer(x[0, :, 0], y[:, 0, 0]),
    "tensordot": lambda x, y: paddle.tensordot(x, y, [[1], [1]]),
    "tensordot of two": lambda x, y: paddle.tensordot(x, y, [[0, 1], [0, 1]]),
    "tensordot, broadcast": lambda x, y: paddle.tensordot(x, one(y, 1), [[0, 1], [0, 1]]),
    "einsum": lambda x, y: paddle.einsum("bik,bjk,bjl->bil", x, y, x),
    "einsum, ellipsis": lambda x, y: paddle.einsum("...k,...k->...", x, y),
    "addmm": lambda x, y: paddle.addmm(square(x), x[0], y[0].T),
    "baddbmm": lambda x, y: paddle.baddbmm(x, x @ y.mT, y),
    "atan2": lambda x, y: paddle.atan2(x, y),
    "copysign": lambda x, y: paddle.copysign(x, y - 0.5),
    "signbit": lambda x, y: paddle.signbit(x - 0.5) | paddle.isneginf(y),
    "isin": lambda x, y: paddle.isin(labels(x), labels(y)[0, :2]),
    "isin, free set": lambda x, y: paddle.isin(paddle.arange(6), labels(y)),
    "lcm": lambda x, y: paddle.lcm(labels(x)[0], labels(y)[0]),
    "combinations": lambda x, y: paddle.combinations(x[0, :, 0]),
    "unique": lambda x, y: paddle.unique(labels(x)),
    "block_diag": lambda x, y: paddle.block_diag([x[0], y[0]]),
    "diag_embed": lambda x, y: paddle.diag_embed(x[:, :, 0]),
    "chunk": lambda x, y: paddle.chunk(x, 2, 1)[1],
    "crop": lambda x, y: paddle.crop(x),
    "tile": lambda x, y: x.tile([1, 2, 1]),
    "expand_as": lambda x, y: x[:1].expand_as(y),
    "broadcast_tensors": lambda x, y: paddle.broadcast_tensors([x[:1], y])[0],
    "where": lambda x, y: paddle.where(x > y, x, 0.0) + paddle.where(y[0] > 0.5, x, y),
    "masked_fill": lambda x, y: x.masked_fill(one(y) > 0.5, 2.0),
    "masked_scatter": lambda x, y: x.masked_scatter(y > 0.5, y),
    "index_fill": lambda x, y: x.index_fill(paddle.to_tensor([1]), 1, 2.0),
    "select_scatter": lambda x, y: x.select_scatter(y[:, 0], 1, 2),
    "take_along_axis": lambda x, y: x.take_along_axis(labels(y)[..., None], 2),
    "take_along_axis, 1": lambda x, y: x.take_along_axis(one(labels(y))[..., None], 2),
    "take_along_axis, fixed": lambda x, y: x.take_along_axis(paddle.ones([1, 1, 1], "int64"), 2),
    "take_along_axis, free": lambda x, y: x.take_along_axis(labels(y)[..., None], 1),
    "take_along_axis, exact": lambda x, y: x.take_along_axis(labels(y)[..., None], 2, False),
    "put_along_axis": lambda x, y: x.put_along_axis(labels(y)[..., None], y[..., :1], 2),
    "put_along_axis, 1": lambda x, y: x.put_along_axis(one(labels(y))[..., None], y[0, 0, 0], 2),
    "put_along_axis, exact": lambda x, y: x.put_along_axis(
        labels(y)[..., None], y, 2, broadcast=False
    ),
    "set rows": lambda x, y: assigned(x, labels(y)[0, :1], y[:1]),
    "set columns": lambda x, y: assigned(x, (..., paddle.to_tensor([0, 2])), y[0, 0, :2]),
    "set columns, 1": lambda x, y: assigned(x, (..., paddle.to_tensor([0, 2])), one(y)[..., :2]),
    "set masked": lambda x, y: assigned(x, y[..., 0] > 0.5, y[0, 0]),
    "get masked": lambda x, y: x[y[..., 0] > 0.5],
    "reversed slice": lambda x, y: x[:, 9:1:-1] + x[:, 2:9],
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y, axis=2),
    "cosine_similarity, free": lambda x, y: F.cosine_similarity(x, y, axis=1),
    "cosine_similarity, 1": lambda x, y: F.cosine_similarity(x, one(y, 1), axis=1),
    "cross_entropy": lambda x, y: F.cross_entropy(x, labels(y), label_smoothing=0.1),
    "cross_entropy, weights": lambda x, y: F.cross_entropy(x, labels(y), y[0, 0].detach()),
    "cross_entropy, soft": lambda x, y: F.cross_entropy(
        x, F.softmax(y).detach(), y[0, 0].detach(), soft_label=True
    ),
    "cross_entropy, free": lambda x, y: F.cross_entropy(
        x[..., 0], labels(y)[:, 0], label_smoothing=0.1
    ),
    "nll_loss": lambda x, y: F.nll_loss(x.mT, labels(y)),
    "dice_loss": lambda x, y: F.dice_loss(x, labels(y)[..., None]),
    "multi_margin_loss": lambda x, y: F.multi_margin_loss(x[0], labels(y)[0]),
    "multi_label_margin_loss": lambda x, y: F.multi_label_margin_loss(x[0], y[0].argsort() - 1),
    "gaussian_nll_loss": lambda x, y: F.gaussian_nll_loss(x, y, y[..., 0]),
    "triplet_margin_loss": lambda x, y: F.triplet_margin_loss(x, y, x * y),
    "layer_norm": lambda x, y: F.layer_norm(x, 4),
    "local_response_norm": lambda x, y: F.local_response_norm(x.mT.astype("float32"), 3),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        *[x[:, :, None]] * 3, (y @ y.mT)[:1, None]
    ),
    "attention, causal": lambda x, y: F.scaled_dot_product_attention(
        *[x[:, :, None]] * 3, is_causal=True
    ),
    "attention, free width": lambda x, y: F.scaled_dot_product_attention(*[x.mT[:, :, None]] * 3),
    "interpolate": lambda x, y: F.interpolate(image(x), scale_factor=1.5, mode="bilinear"),
    "interpolate to": lambda x, y: F.interpolate(image(x), [3, 5]),
    "adaptive_avg_pool2d": lambda x, y: F.adaptive_avg_pool2d(image(x), 2),
    "max_unpool2d": lambda x, y: F.max_unpool2d(*F.max_pool2d(image(x), 2, return_mask=True), 2),
    "conv1d": lambda x, y: F.conv1d(x.mT, paddle.ones([2, 4, 3], x.dtype), y[0, 0, :2]),
    "channel_shuffle": lambda x, y: paddle.vision.models.shufflenetv2.channel_shuffle(image(x), 2),
    "rfft": lambda x, y: paddle.fft.rfft(x, axis=1).abs(),
    "rfft, cut": lambda x, y: paddle.fft.rfft(x, 4, axis=1).abs(),
    "rfft, padded": lambda x, y: paddle.fft.rfft(x, 8, axis=1).abs(),
    "irfft": lambda x, y: paddle.fft.irfft(paddle.complex(x, y), axis=1),
    "fftshift": lambda x, y: paddle.fft.fftshift(x),
    "frame": lambda x, y: paddle.signal.frame(x[..., 0], 4, 2),
    "stft": lambda x, y: paddle.signal.stft(x[..., 0], 4, 2).abs(),
    "det": lambda x, y: linalg.det(square(x)),
    "pinv": lambda x, y: linalg.pinv(x[0].detach()),
    "cond": lambda x, y: linalg.cond(square(x).detach()),
    "lstsq": lambda x, y: linalg.lstsq(x[0].detach(), y[0].detach())[0],
    "matrix_exp": lambda x, y: linalg.matrix_exp((x.mT @ x).detach() / 9),
    "householder_product": lambda x, y: linalg.householder_product(x[:, :4] * 1, y[:, 0]),
    "Normal": lambda x, y: (
        D.Normal(x, y).log_prob(x * y) + D.Normal(x, y).kl_divergence(D.Normal(y, x))
    ),
    "Normal's entropy": lambda x, y: D.Normal(x[0], y[0]).entropy(),
    "Normal's sample": lambda x, y: D.Normal(x[0], y[0] * 0).sample([2]),
    "Normal's rsample": lambda x, y: D.Normal(x, y * 0).rsample(),
    "Uniform": lambda x, y: D.Uniform(x, x + y).entropy(),
    "Categorical": lambda x, y: D.Categorical(x[0]).log_prob(labels(y)[0, :, None]),
    "Categorical's entropy": lambda x, y: D.Categorical(x).entropy(),
    "Bernoulli": lambda x, y: D.Bernoulli(x).entropy(),
    "Cauchy": lambda x, y: D.Cauchy(x, y).entropy(),
    "Dirichlet": lambda x, y: D.Dirichlet(x).entropy(),
    "Dirichlet, free": lambda x, y: D.Dirichlet(x.mT).entropy(),
    "Laplace": lambda x, y: D.Laplace(x, y).log_prob(x * y),
    "Independent": lambda x, y: D.Independent(D.Normal(x, y), 1).log_prob(x * y),
    "batch_shape": lambda x, y: x / D.Normal(x, y).batch_shape[1],
    "StickBreaking": lambda x, y: D.StickBreakingTransform().forward(x[..., 0]),
    "Categorical's sample": lambda x, y: D.Categorical(x[0]).sample([2]) * 0,
    "set columns of a square": lambda x, y: assigned(
        x[0, :2], (..., paddle.arange(2)), y[0, 0, :2]
    ),
    # Here it is the op that has computed with -1.
    "matmul's size": lambda x, y: over_its_size(y[0, :4].reshape([1, 4, 4]) @ x.mT),
    "matmul's size, by name": lambda x, y: over_its_size(
        paddle.matmul(x, y[0, :4].reshape([1, 4, 4]))
    ),
    "rfft's size": lambda x, y: over_its_size(paddle.fft.rfft(x, axis=1).abs()),
    "diag's size": lambda x, y: over_its_size(paddle.diag(x[0, :, 0], 2)),
    "cumsum's size": lambda x, y: over_its_size(x.cumsum()) + over_its_size(x.logcumsumexp()),
    "overlap_add's size": lambda x, y: over_its_size(
        paddle.signal.overlap_add(x.astype("float32"), 2)
    ),
}
REFUSED = {
    "Paddle's `_tensor_split_indices`": lambda x, y: paddle.tensor_split(x, [1, -2], axis=1)[2],
    "pool2d.*FreeSize": lambda x, y: F.adaptive_avg_pool2d(image(x), [None, 2]),
}
ARRAYS = list(np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 6, 4)))


@pytest.mark.parametrize("first", range(0, len(CASES), 10))
def test_they_give_dynamic_modes_results(first):
    names = list(CASES)[first : first + 10]

    def run_all(x, y):
        return [CASES[name](x, y) for name in names]

    found = run_traced(run_all, ARRAYS, free=2)
    wanted = map(np.asarray, run_all(*map(paddle.to_tensor, ARRAYS)))
    wrong = [
        name
        for name, got, want in zip(names, found, wanted, strict=True)
        if got.shape != want.shape or not np.allclose(got, want, 1e-6)
    ]
    assert wrong == []


@pytest.mark.parametrize("cause", REFUSED)
def test_one_that_needs_an_int_is_refused(cause):
    with pytest.raises(pp.Error, match=cause):
        run_traced(lambda x, y: [REFUSED[cause](x, y)], ARRAYS, free=2)
