"""Refusing gradient hooks on parameters, which Paddle's engine would drop without a word."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend import parameter_hooks
from paddle_pp_passes.paddle_internals.patching import around
from paddle_pp_passes.paddle_internals.private import EagerParamBase

_WAY_ROUND = (
    "dist.to_static never runs a parameter's hooks. Use pp.Pipeline, which does; or use "
    "grad_clip, a parameter group or stop_gradient in the hook's place"
)
# Attributes of a parameter: how many hooks we saw it get, and the ids of the user's.
_SEEN, _LIVE = "_pp_seen_hooks", "_pp_live_hooks"
_MADE = "_pp_seen_made"


def refuse_late_registration(layers: Sequence[Any], optimizer: Any) -> None:
    """`dist.parallelize` keeps nothing of the optimizer's groups, or of the parameters' hooks.

    It shows in the layers' stages; without those, in a sharded optimizer on a single mesh.
    """
    owned = (each for layer in layers for each in layer._parameters.values() if each is not None)
    unseen = [each for each in owned if each.is_dist() and _MADE not in vars(each)]
    meshes = {tuple(each.process_mesh.process_ids) for each in unseen}
    has_stages = any(hasattr(layer, "pipeline_stage_index") for layer in layers)
    if unseen and (has_stages or (len(meshes) == 1 and hasattr(optimizer, "_inner_opt"))):
        raise ConfigError(
            "pp.register() came after dist.parallelize or dist.shard_optimizer, so the optimizer's "
            "groups and the parameters' hooks may be lost; call it before the model is distributed"
        )


def refuse_hooks(parameters: Iterable[Any]) -> None:
    """Those that were registered after `pp.register()`. Cheap enough for every step."""
    for parameter in parameters:
        if vars(parameter).get(_LIVE):
            raise ConfigError(f"{parameter.name} has a gradient hook, and {_WAY_ROUND}")


def refuse_earlier_hooks(parameters: Iterable[Any], expected: int) -> None:
    """Paddle does not list a tensor's hooks, but it numbers them. `expected` are Paddle's own."""
    for parameter in parameters:
        if parameter_hooks.version(parameter) - vars(parameter).get(_SEEN, 0) > expected:
            raise ConfigError(
                f"{parameter.name} was given a gradient hook, and {_WAY_ROUND}. If the hook is "
                "gone or is Paddle's own, call pp.register() before it is made"
            )


def _register_hook(original: Callable[..., Any], tensor: Any, hook: Any) -> Any:
    handle = original(tensor, hook)
    if isinstance(tensor, EagerParamBase):
        vars(tensor)[_SEEN] = vars(tensor).get(_SEEN, 0) + 1
        if not str(getattr(hook, "__module__", "")).startswith("paddle.distributed."):
            vars(tensor).setdefault(_LIVE, set()).add(handle._hook_id)
    return handle


def _remove(original: Callable[..., bool], handle: Any) -> bool:
    if isinstance(tensor := handle._tensor, EagerParamBase):
        vars(tensor).get(_LIVE, set()).discard(handle._hook_id)
    return original(handle)


def _from_tensor(original: Callable[..., Any], tensor: Any, **kwargs: Any) -> Any:
    """`dist.shard_tensor` makes a new parameter, and leaves the hooks behind on the old one."""
    parameter = original(tensor, **kwargs)
    vars(parameter)[_MADE] = True
    if ids := getattr(tensor, _LIVE, None):
        vars(parameter)[_LIVE] = ids
    return parameter


PATCHES = (
    around("paddle.base.framework:EagerParamBase.from_tensor", _from_tensor),
    around("paddle:Tensor.register_hook", _register_hook),
    around("paddle.base.dygraph.tensor_patch_methods:TensorHookRemoveHelper.remove", _remove),
)
