"""An exponential moving average of the weights, of which each rank keeps its own part:

    python -m paddle.distributed.launch --nproc_per_node 2 examples/ema.py --pp 2

No weight is gathered. To store the average, call `pipe.save` while it is in use.
"""

import argparse
import contextlib

import numpy as np
import paddle
from paddle import nn

import paddle_pp_passes as pp

DECAY = 0.9


class Average:
    def __init__(self, pipe):
        self.pipe, self.weights = pipe, dict(pipe.local_weights())

    def update(self):
        for name, weight in self.pipe.local_weights():
            self.weights[name].lerp_(weight, 1 - DECAY)

    @contextlib.contextmanager
    def in_use(self):
        trained = dict(self.pipe.local_weights())
        self.pipe.set_local_weights(self.weights)
        try:
            yield
        finally:
            self.pipe.set_local_weights(trained)


def batch(seed, samples=16, noise=0.5):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(samples, 8))
    y = np.tanh(x.sum(1, keepdims=True)) + noise * rng.normal(size=(samples, 1))
    return x.astype("float32"), y.astype("float32")


def build():
    paddle.seed(0)
    hidden = (layer for width in (8, 32, 32) for layer in (nn.Linear(width, 32), nn.Tanh()))
    model = nn.Sequential(*hidden, nn.Linear(32, 1))
    return model, paddle.optimizer.Momentum(0.02, parameters=model.parameters())


def train(steps, **options):
    x, y = (paddle.static.InputSpec([None, width], "float32") for width in (8, 1))
    pipe = pp.Pipeline(
        *build(), [x], loss=nn.MSELoss(), label_spec=[y], accumulate_steps=2, **options
    )
    average = Average(pipe)
    for step in range(steps):
        pipe.step(*batch([step, pipe.dp_rank]))
        average.update()
    return pipe, average


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in {"--pp": 2, "--dp": 1, "--mp": 1, "--steps": 200}.items():
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    pipe, average = train(given.steps, pp_degree=given.pp, dp_degree=given.dp, mp_degree=given.mp)
    held_out = batch(given.steps, 512, noise=0)
    last = pipe.evaluate(*held_out)
    with average.in_use():
        averaged = pipe.evaluate(*held_out)
    if pipe.rank == 0:
        print(f"held-out loss: {last:.4f} with the last weights, {averaged:.4f} with their average")
