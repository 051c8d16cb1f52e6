"""Plain dynamic-graph training, which every pipeline is held against."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import paddle

import paddle_pp_passes as pp
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.options import PipelineOptions

TOLERANCE = 1e-5


def sgd(model):
    """At rate 1 with no clipping, a weight changes by exactly its gradient."""
    return paddle.optimizer.SGD(1.0, parameters=model.parameters())


def slow_sgd(model):
    return paddle.optimizer.SGD(0.05, parameters=model.parameters())


def clipped_adamw(model):
    # A large epsilon keeps Adam from blowing up the rounding noise in gradients near zero.
    clip = paddle.nn.ClipGradByGlobalNorm(0.1)
    return paddle.optimizer.AdamW(1e-2, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)


@dataclass(frozen=True)
class Problem:
    """A model, and batches for it."""

    make_model: Callable
    make_batch: Callable
    """(rng, samples) -> a tuple of arrays."""
    free_axes: tuple = (0,)

    def model(self, seed=0):
        paddle.seed(seed)
        return self.make_model()

    def batch(self, samples, seed=0):
        return self.make_batch(np.random.default_rng(seed), samples)

    def input_spec(self, microbatch_size=2):
        return [
            paddle.static.InputSpec(
                [None if axis in self.free_axes else n for axis, n in enumerate(array.shape)],
                array.dtype.name,
            )
            for array in self.batch(microbatch_size)
        ]

    def fixed(self):
        return replace(self, free_axes=())

    def pipeline(self, make_optimizer=sgd, *, microbatch_size=2, **options):
        model = self.model()
        return pp.Pipeline(
            model, make_optimizer(model), self.input_spec(microbatch_size), **options
        )

    def compile(self, make_optimizer=sgd, *, microbatch_size=2, rank=0, observer=None, **options):
        """The training unit, for any layout, with no weights made and no peers."""
        with paddle.LazyGuard():
            model = self.model()
        arguments = model, make_optimizer(model), self.input_spec(microbatch_size)
        return Compiler(*arguments, PipelineOptions(**options)).training(rank, observer)


def weights_of(source):
    """Of a model or a pipeline."""
    return {key: tensor.numpy().copy() for key, tensor in source.state_dict().items()}


def cut(batch, count):
    return list(zip(*(np.array_split(array, count) for array in batch), strict=True))


def plain_loss(model, microbatches):
    total = count = 0
    for arrays in microbatches:
        if len(arrays[0]):
            output = model(*map(paddle.to_tensor, arrays))
            if isinstance(output, dict):
                output = output["loss"], output["count"]
            if not isinstance(output, tuple):
                output = output * len(arrays[0]), len(arrays[0])
            total, count = total + output[0], count + float(output[1])
    return total / count


def plain_step(model, optimizer, microbatches):
    loss = plain_loss(model, microbatches)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
    return float(loss)


def assert_same_weights(actual, expected, tolerance=TOLERANCE):
    assert list(actual) == list(expected)
    for key in expected:
        np.testing.assert_allclose(
            actual[key], expected[key], rtol=tolerance, atol=tolerance, err_msg=key, equal_nan=False
        )


def assert_same_change(before, actual, expected):
    """Compares the changes themselves, to 1e-5 of the largest: small gradients cannot hide."""
    changes = {key: before[key] - expected[key] for key in before if before[key].dtype.kind == "f"}
    largest = max(np.abs(change).max() for change in changes.values())
    assert largest > 0
    for key, change in changes.items():
        rounding = 2 * np.finfo(change.dtype).eps * np.abs(before[key]).max()
        np.testing.assert_allclose(
            before[key] - actual[key],
            change,
            rtol=0,
            atol=TOLERANCE * largest + rounding,
            err_msg=key,
        )


def assert_trains_like_plain_paddle(
    problem, make_optimizer=sgd, *, steps=1, samples=None, accumulate_steps=3, **options
):
    """Works alone and as one rank of a launch. `samples` is the size of each replica's batch."""
    samples = samples or 2 * accumulate_steps
    pipe = problem.pipeline(make_optimizer, accumulate_steps=accumulate_steps, **options)
    model = problem.model()
    optimizer = make_optimizer(model)
    before = weights_of(model)
    for step in range(steps):
        replicas = range(options.get("dp_degree", 1))
        batches = [problem.batch(samples, seed=[step, replica]) for replica in replicas]
        microbatches = [each for batch in batches for each in cut(batch, accumulate_steps)]
        expected = plain_step(model, optimizer, microbatches)
        np.testing.assert_allclose(pipe.step(*batches[pipe.dp_rank]), expected, rtol=TOLERANCE)
        if step == 0:
            assert_same_change(before, weights_of(pipe), weights_of(model))
    assert_same_weights(weights_of(pipe), weights_of(model))
    return pipe, model
