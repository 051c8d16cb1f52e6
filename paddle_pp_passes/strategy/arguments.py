"""Bringing a layer's arguments to the stage that `dist.parallelize` gave it.

Paddle moves only the output of a stage's last layer. Rotary tables, masks and whatever else every
layer reads would stay on the first stage's mesh.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
import paddle.distributed as dist


@contextmanager
def moving_arguments(model: paddle.nn.Layer) -> Iterator[None]:
    """While the engine traces `model`."""
    with ExitStack() as hooks:
        for layer, mesh in _layers_within_a_stage(model):
            move = functools.partial(_move_arguments, mesh)
            hooks.callback(layer.register_forward_pre_hook(move, with_kwargs=True).remove)
        yield


def _layers_within_a_stage(parent: paddle.nn.Layer) -> Iterator[tuple[paddle.nn.Layer, Any]]:
    """With their meshes. A layer without weights runs wherever its arguments are."""
    for layer in parent.children():
        # Not the weights' meshes: a tied head's weight lies on the first stage's.
        owners = [each for each in layer.sublayers(include_self=True) if each._parameters]
        stages = {getattr(each, "pipeline_stage_index", None) for each in owners}
        is_called = type(layer).forward is not paddle.nn.Layer.forward  # A LayerList is not.
        if is_called and len(stages) == 1 and None not in stages:
            yield layer, dist.get_mesh().get_mesh_with_dim("pp", *stages)
        else:
            yield from _layers_within_a_stage(layer)


def _move_arguments(mesh: Any, _layer: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return _moved(args, mesh), _moved(kwargs, mesh)


def _moved(item: Any, mesh: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)(_moved(each, mesh) for each in item)
    if type(item) is dict:
        return {key: _moved(each, mesh) for key, each in item.items()}
    if not (isinstance(item, paddle.pir.Value) and item.is_dist()):
        return item
    source = item.dist_attr().process_mesh
    if set(source.process_ids) <= set(mesh.process_ids):
        return item
    is_alike = list(source.shape) == list(mesh.shape)
    return dist.reshard(item, mesh, item.placements if is_alike else [dist.Replicate()] * mesh.ndim)
