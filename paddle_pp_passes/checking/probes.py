"""A number for what enters and leaves each sublayer, to find where two forwards part."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from paddle_pp_passes.frontend import nested
from paddle_pp_passes.frontend.returned import Returned, is_any_tensor, objective
from paddle_pp_passes.frontend.signature import Signature
from paddle_pp_passes.ir.values import dtype_name
from paddle_pp_passes.paddle_internals.private import pir

INPUT, OUTPUT = "the input of ", "the output of "


class Probed(Signature):
    """The same call, with the probes as its only metrics, in the order in which they were met."""

    def __init__(self, plain: Signature) -> None:
        # Without `ignore_index`, so that both modes weight the micro-batches alike.
        super().__init__(plain.arguments, plain.loss)
        self._probes: dict[str, Any] = {}

    @contextmanager
    def attached(self, model: paddle.nn.Layer) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, layer in model.named_sublayers():
                on_entry = functools.partial(self._measure, INPUT + name)
                on_exit = functools.partial(self._measure, OUTPUT + name)
                hooks.callback(layer.register_forward_pre_hook(on_entry).remove)
                hooks.callback(layer.register_forward_post_hook(on_exit).remove)
            yield

    def call(self, layer: paddle.nn.Layer, inputs: Sequence[Any]) -> Returned:
        self._probes = {}  # A trace may have been given up halfway.
        returned = super().call(layer, inputs)
        if found := objective(returned.output):
            returned.output = {"loss": found.loss, "count": found.count} | self._probes
        return returned

    def _measure(self, name: str, *hook_arguments: Any) -> None:
        tensors = (leaf for _, leaf in nested.leaves(hook_arguments[-1]) if is_any_tensor(leaf))
        first = next((each for each in tensors if "float" in dtype_name(each.dtype)), None)
        if first is not None and name not in self._probes and not _is_in_region():
            wide = first.detach().astype("float32")
            # A mean is the same over a tensor and over equal parts of it. This one sees signs too.
            self._probes[name] = (wide.abs() + wide * 0.5).mean()


def _is_in_region() -> bool:
    """A value that is made in an `if` or a `while` cannot leave it."""
    if paddle.in_dynamic_mode():
        return False
    return bool(pir.get_current_insertion_point().block().parent_op.name() != "builtin.module")
