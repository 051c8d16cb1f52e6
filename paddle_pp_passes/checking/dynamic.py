"""One step's loss and gradients in plain dynamic mode, in one process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.checking.agreed import AgreedReplicas
from paddle_pp_passes.checking.determinism import without_randomness
from paddle_pp_passes.checking.probes import Probed
from paddle_pp_passes.checking.unsplit import Unsplit
from paddle_pp_passes.frontend import nll_loss, parameter_hooks
from paddle_pp_passes.frontend.model import Model
from paddle_pp_passes.frontend.returned import Objective, weighted
from paddle_pp_passes.frontend.signature import Signature
from paddle_pp_passes.frontend.tracer import gpu_kernels
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.paddle_internals.patching import applied, around
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime import randomness
from paddle_pp_passes.runtime.device import Device
from paddle_pp_passes.runtime.step_inputs import Feeds

MOST_UNSPLIT_BYTES = 4 * 2**30


def _layer_norm(kernel: Callable[..., Any], x: Any, scale: Any, *rest: Any) -> Any:
    """Paddle's CPU kernel leaves a frozen scale out of the input's gradient."""
    if scale is not None and scale.stop_gradient and not x.stop_gradient:
        scale = scale.detach()
        scale.stop_gradient = False
    return kernel(x, scale, *rest)


_LAYER_NORM = around("paddle._C_ops:layer_norm", _layer_norm)


@dataclass(frozen=True)
class Reference:
    loss: float
    count: float
    probes: dict[str, float]
    gradients: dict[str, np.ndarray]
    """By key, for the weights that got one."""
    joined: list[tuple[int, int]] | None = None
    """If it ran on an unsplit batch: the replica and the number of each micro-batch in that."""


def dynamic_step(
    model: Model, weights: Mapping[str, np.ndarray], replicas: Sequence[Feeds], device: Device
) -> Reference:
    """Runs the user's own layers on `weights`, and leaves them as they were."""
    with (
        # Plain ops stand for fused kernels, which not every device has, and which are on trial too.
        applied(gpu_kernels.definitions() + nll_loss.patches() + [_LAYER_NORM]),
        without_randomness(),
        randomness.seeded(0),
        _holding(model, weights, device.place()),
        _own_gradients(model),
        paddle.enable_grad(),
    ):
        step = _Step(model, weights, replicas, device)
        with applied(step.replicas.patches()):
            return step.reference()


class _Step:
    def __init__(
        self,
        model: Model,
        weights: Mapping[str, np.ndarray],
        replicas: Sequence[Feeds],
        device: Device,
    ) -> None:
        self._model, self._weights, self._device = model, weights, device
        self._tensors = {key: weight.tensor for key, weight in model.weights.items()}
        self.replicas = AgreedReplicas(len(replicas))
        self._microbatches = {
            (replica, number): arrays
            for replica, feeds in enumerate(replicas)
            for number, arrays in enumerate(feeds)
            if arrays[state.SAMPLE_WEIGHT]
        }

    def reference(self) -> Reference:
        if self.replicas.count > 1:
            run = functools.partial(self._own_term, self._model.signature)
            self.replicas.settle(self._model.layer, list(self._microbatches), run)
        # What replicas tell each other about a micro-batch has no meaning for an unsplit batch.
        return (not self.replicas.results and self.unsplit()) or self.by_microbatch()

    def by_microbatch(self) -> Reference:
        every, signature = list(self._microbatches), self._model.signature
        probes = self._probes(every)
        pairs = [(float(t.loss), float(t.count)) for t in self._terms(signature, every)]
        loss, count = sum(loss for loss, _ in pairs), sum(count for _, count in pairs)
        # Another pass, so that hooks and custom backwards get the gradients of the mean.
        mean = 1 / count if count else 0.0
        losses: Iterable[Any] = (term.loss * mean for term in self._terms(signature, every))
        if any(map(parameter_hooks.version, self._tensors.values())):
            losses = [sum(losses)]  # Their hooks must see the whole step's gradient, once.
        for each in losses:
            each.backward()
        return Reference(loss * mean, count, probes, self._gradients())

    def unsplit(self) -> Reference | None:
        """With `ignore_index`, so that the weighting of the micro-batches is on trial too."""
        signature = self._model.signature
        if signature.ignore_index is None or not self._microbatches:
            return None
        batch = Unsplit(signature.input_types)
        chosen = [key for key in self._that_fit() if batch.add(self._microbatches[key])]
        probes = self._probes(chosen)
        self._reset_buffers()
        try:
            with applied(batch.patches()):
                term = self._term(signature, batch.arrays(), 1.0)
        except (ValueError, RuntimeError):  # The model takes only a micro-batch's size.
            return None
        count = float(term.count)
        loss = term.loss / (count or 1.0)
        loss.backward()
        return Reference(float(loss), count, probes, self._gradients(), chosen)

    def _that_fit(self) -> list[tuple[int, int]]:
        """The micro-batches whose activations may be held at once, those with labels first."""
        signature, every = self._model.signature, list(self._microbatches)
        name = state.input_name(signature.labels or 0)
        every.sort(key=lambda key: (self._microbatches[key][name] == signature.ignore_index).all())
        before = self._device.allocated_bytes()
        _held = next(self._terms(signature, every))
        fitting = MOST_UNSPLIT_BYTES // max(1, self._device.allocated_bytes() - before)
        return sorted(every[: max(2, fitting)])

    def _probes(self, chosen: Sequence[tuple[int, int]]) -> dict[str, float]:
        probed, count, sums = Probed(self._model.signature), 0.0, dict[str, float]()
        with probed.attached(self._model.layer):
            for term in self._terms(probed, chosen):
                count += float(term.count)
                sums |= {k: sums.get(k, 0) + float(v) for k, v in term.metrics.items()}
        return {name: total / (count or 1.0) for name, total in sums.items()}

    def _terms(
        self, signature: Signature, chosen: Sequence[tuple[int, int]]
    ) -> Iterator[Objective]:
        for _, own in groupby(chosen, lambda key: key[0]):
            self._reset_buffers()  # Each replica starts from the same.
            for replica, number in own:
                yield self._own_term(signature, replica, number)

    def _own_term(self, signature: Signature, replica: int, number: int) -> Objective:
        arrays = self._microbatches[replica, number]
        self.replicas.begin(replica, number)
        return self._term(signature, arrays, float(arrays[state.SAMPLE_WEIGHT]))

    def _term(self, signature: Signature, arrays: Mapping[str, Any], weight: float) -> Objective:
        names = map(state.input_name, range(len(signature.input_types)))
        inputs = [paddle.to_tensor(arrays[name], place=self._device.place()) for name in names]
        return weighted(signature.call(self._model.layer, inputs), weight, "The model")

    def _reset_buffers(self) -> None:
        for key, array in self._weights.items():
            if self._tensors[key].stop_gradient:
                self._tensors[key].get_tensor().set(array, self._device.place())

    def _gradients(self) -> dict[str, np.ndarray]:
        return {key: _dense(t) for key, t in self._tensors.items() if t._grad_ivar() is not None}


def _dense(tensor: paddle.Tensor) -> np.ndarray:
    gradient = tensor._grad_ivar()
    if not gradient.is_selected_rows():
        return np.array(gradient.numpy())
    rows = gradient.value().get_selected_rows()
    values = np.array(rows.get_tensor())
    dense = np.zeros((rows.height(), *values.shape[1:]), values.dtype)
    np.add.at(dense, rows.rows(), values)
    return dense


@contextmanager
def _holding(model: Model, weights: Mapping[str, np.ndarray], place: Any) -> Iterator[None]:
    """Give each of the model's tensors memory of its own, with these contents."""
    with ExitStack() as restore:
        for layer in model.layer.sublayers(include_self=True):  # A forward may assign buffers.
            restore.callback(layer._buffers.update, dict(layer._buffers))
        for key, array in weights.items():
            tensor = model.weights[key].tensor
            dense = tensor.get_tensor()
            if tensor._is_initialized():
                earlier = core.DenseTensor()
                earlier._share_data_with(dense)
                restore.callback(dense._share_data_with, earlier)
            else:
                restore.callback(dense._clear)
            dense._clear()
            dense.set(array, place)
        yield


@contextmanager
def _own_gradients(model: Model) -> Iterator[None]:
    tensors = [weight.tensor for weight in model.weights.values()]
    earlier = [(t, t._grad_ivar().clone()) for t in tensors if t._grad_ivar() is not None]

    def clear() -> None:
        for tensor in (each for each in tensors if each._grad_ivar() is not None):
            tensor.clear_gradient(False)

    clear()
    try:
        yield
    finally:
        clear()
        for tensor, gradient in earlier:
            tensor.grad = gradient
