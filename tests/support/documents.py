"""Attention over rows that hold several documents, as models write it."""

import math
from itertools import pairwise

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.nn.functional.flash_attention import flashmask_attention

from tests.support.attention import HEADS, SIZE, WIDTH, mixed, scores_of
from tests.support.reference import Problem


def rows_and_columns(q):
    positions = paddle.arange(q.shape[1])
    return positions.unsqueeze(1), positions.unsqueeze(0)


def counted(q, k, v, positions, ends):
    rows, columns = rows_and_columns(q)
    documents = (positions == 0).astype("int32").cumsum(1) - 1
    sees = (documents[:, None, :, None] == documents[:, None, None, :]) & (rows >= columns)
    return F.scaled_dot_product_attention(q, k[:, :, :2], v[:, :, :2], attn_mask=sees)


def by_ends(q, k, v, positions, ends):
    rows, columns = rows_and_columns(q)
    hidden = (ends.unsqueeze([1, 2]) - 1 < rows) | (columns > rows)
    return mixed((scores_of(q, k) * 0.3).masked_fill(hidden, -math.inf), v)


def windowed(q, k, v, positions, ends):
    near = paddle.ones([q.shape[1], q.shape[1]]).tril().triu(-2)
    return mixed(scores_of(q, k) * 0.3 + (near - 1) * 1e9, v)


def own_call(q, k, v, positions, ends):
    """Its last document's queries see no key at all."""
    ends = paddle.where(ends == q.shape[1], paddle.zeros_like(ends), ends)
    if paddle.in_dynamic_mode():  # Paddle has no CPU kernel.
        rows, columns = rows_and_columns(q)
        hidden = (rows >= ends.unsqueeze([1, 2])) | (columns > rows)
        sees = (ends > 0).astype("float32").unsqueeze([2, 3])
        return mixed((scores_of(q, k) / SIZE**0.5).masked_fill(hidden, -1e9), v) * sees
    return flashmask_attention(q, k, v, ends.astype("int32").unsqueeze([1, 3]), causal=True)


def scattered_documents(q, k, v, positions, ends):
    rows, columns = rows_and_columns(q)
    documents = positions % 2
    hidden = (documents.unsqueeze([1, 3]) != documents.unsqueeze([1, 2])) | (columns > rows)
    return mixed((scores_of(q, k) * 0.3).masked_fill(hidden, -1e9), v)


def both_directions(q, k, v, positions, ends):
    documents = (positions == 0).astype("int64").cumsum(1)
    hidden = documents.unsqueeze([1, 3]) != documents.unsqueeze([1, 2])
    return mixed((scores_of(q, k) * 0.3).masked_fill(hidden, -1e9), v)


def only_other_documents(q, k, v, positions, ends):
    rows, columns = rows_and_columns(q)
    documents = (positions == 0).astype("int64").cumsum(1)
    hidden = (documents.unsqueeze([1, 3]) == documents.unsqueeze([1, 2])) | (columns > rows)
    return mixed((scores_of(q, k) * 0.3).masked_fill(hidden, -1e9), v)


def blind_beyond_ends(q, k, v, positions, ends):
    """A query without keys weighs all alike, where a kernel would give zeros."""
    rows, columns = rows_and_columns(q)
    hidden = (rows >= ends.unsqueeze([1, 2]) - 1) | (columns > rows)
    return mixed((scores_of(q, k) * 0.3).masked_fill(hidden, -1e9), v)


WITH_ENDS = (counted, by_ends, windowed, own_call)
LOOKALIKES = (scattered_documents, both_directions, only_other_documents, blind_beyond_ends)


class Attending(nn.Layer):
    """One layer for each form, side by side."""

    def __init__(self, forms):
        super().__init__()
        self.forms = forms
        self.layers = nn.LayerList(nn.Linear(WIDTH, 3 * WIDTH) for _ in forms)

    def forward(self, x, positions, ends, y):
        total = 0
        for layer, form in zip(self.layers, self.forms, strict=True):
            q, k, v = (part.reshape([0, 0, HEADS, SIZE]) for part in layer(x).chunk(3, -1))
            total += F.mse_loss(form(q, k, v, positions, ends).reshape([0, 0, WIDTH]), y)
        return total


def documents_problem(*forms, length=12):
    def batch(rng, samples):
        x, y = rng.standard_normal((2, samples, length, WIDTH), np.float32)
        positions, ends = np.zeros((2, samples, length), np.int64)
        for row in range(samples):
            cuts = np.unique([0, *rng.integers(1, length, 3), length])
            for start, end in pairwise(cuts):
                positions[row, start:end], ends[row, start:end] = np.arange(end - start), end
        return x, positions, ends, y

    return Problem(lambda: Attending(forms), batch, free_axes=(0, 1))
