"""A collective in a forward means the replicas."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_pp_passes as pp
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.options import PipelineOptions
from tests.support.reference import assert_same_change, sgd, weights_of

X = np.random.default_rng(0).standard_normal((7, 4), np.float32)
SPEC = [InputSpec([None, 4])]


class Balanced(nn.Layer):
    """Steers its features by a bias that follows their load on all replicas, as routers do."""

    def __init__(self, tell=None):
        super().__init__()
        paddle.seed(0)
        self.layers, self.tell = nn.LayerList(nn.Linear(4, 4) for _ in range(2)), tell
        self.register_buffer("bias", paddle.zeros([4]))
        self.register_buffer("largest", paddle.zeros([]))

    def scores(self, x):
        return self.layers[0](x) + self.bias

    def loss(self, scores):
        return self.layers[1](scores.tanh()).square().mean()

    def forward(self, x):
        scores = self.scores(x)
        load, largest, parts = (scores > 0).astype("float32").sum(0), -x.abs().max(), []
        if self.tell:
            self.tell(load, x)
        elif dist.is_initialized():
            dist.all_gather(parts, load)
            dist.all_reduce(load)
            dist.all_reduce(largest, op=dist.ReduceOp.MAX)
            dist.all_reduce(is_seen := x.sum() > -1e9, op=dist.ReduceOp.MIN)
            largest = paddle.where(is_seen, largest, largest + 1)
            load = (load + parts[0]) / dist.get_world_size()
        self.bias.add_(0.3 * (load.mean() - load))
        self.largest.add_(largest)
        return self.loss(scores)


def plain_step(model, slots):
    """Each slot has the micro-batches that the replicas run side by side."""
    total = 0
    for slot in slots:
        scores = [model.scores(paddle.to_tensor(x)) for x in slot]
        total += sum(model.loss(each) * len(each) for each in scores)
        loads = [(each > 0).astype("float32").sum(0) for each in scores]
        load = (sum(loads) + loads[0]) / 2
        model.bias = model.bias + 0.3 * (load.mean() - load)
        model.largest = model.largest + max(-float(np.abs(x).max()) for x in slot)
    (total / len(X)).backward()
    sgd(model).step()


def trains_with_a_replica_that_runs_out_of_samples(**options):
    model, plain = Balanced(), Balanced()
    before = weights_of(plain)
    pipe = pp.Pipeline(model, sgd(model), SPEC, dp_degree=2, accumulate_steps=3, **options)
    batch = (X[:5], X[5:])[pipe.dp_rank]
    pipe.check(batch)
    pipe.step(batch)
    plain_step(plain, [(X[:2], X[5:6]), (X[2:4], X[6:]), (X[4:5],)])
    assert_same_change(before, weights_of(pipe), weights_of(plain))
    np.testing.assert_allclose(model.bias.numpy(), plain.bias.numpy(), atol=1e-6)
    assert np.isfinite(pipe.evaluate(batch))


@pytest.mark.ranks(2)
def test_on_processes():
    trains_with_a_replica_that_runs_out_of_samples(recompute=True)


@pytest.mark.gpus(2)
def test_on_gpus():
    trains_with_a_replica_that_runs_out_of_samples(device="gpu")


def test_one_replica_needs_no_peer():
    model = Balanced(lambda load, x: dist.all_reduce(load))
    pp.Pipeline(model, sgd(model), SPEC, pp_degree=2).step(X)
    assert model.bias.numpy().any()


def under_a_test(load, x):
    if x.sum() > 0:
        dist.all_reduce(load)


REFUSED = {
    "broadcast cannot be compiled": lambda load, x: dist.broadcast(load, 0),
    "leave out its group": lambda load, x: dist.all_reduce(
        load, group=dist.communication.group.Group(0, 5, [0, 1])
    ),
    "different shapes": lambda load, x: dist.all_reduce(x * 2),
    "might never come": under_a_test,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_any_other_use_is_refused_with_its_line(reason):
    model = Balanced(REFUSED[reason])
    with pytest.raises(CompileError, match=f"(?s)test_replicas.py.*{reason}"):
        Compiler(model, sgd(model), SPEC, PipelineOptions(dp_degree=2)).training()
