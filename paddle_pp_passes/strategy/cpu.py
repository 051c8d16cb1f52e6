"""The patches that let the engine train on CPU processes. Elsewhere Paddle's code runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.paddle_internals.engine import Converter
from paddle_pp_passes.paddle_internals.patching import applied, around
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.transport.gloo_groups import join_group
from paddle_pp_passes.runtime.transport.peers import Peers
from paddle_pp_passes.strategy.compilation import ENGINE, on_cpu
from paddle_pp_passes.strategy.engine import sessions_of
from paddle_pp_passes.strategy.gathering import dist_attr_of, gather
from paddle_pp_passes.strategy.session import TIMEOUT


def _init_comm(original: Callable[..., None], engine: Any) -> None:
    """Paddle makes NCCL communicators, or raises "No CUDA device found"."""
    if not (on_cpu() and sessions_of(engine)):
        original(engine)


def _new_group(
    original: Callable[..., Any],
    backend: str,
    store: Any,
    rank: int,
    size: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`DistModel` calls `fleet.init`, whose gloo groups mix up their addresses in one store."""
    if backend != "gloo" or not on_cpu():
        return original(backend, store, rank, size, *args, **kwargs)
    return join_group(rank, size, kwargs.get("group_id", 0))


def _init_pir(original: Callable[..., None], helper: Any, program: Any, place: Any) -> None:
    """Paddle moves the weights with ops that crash on CPU."""
    if not on_cpu():
        original(helper, program, place)
        return
    own = {value.name for value in program.global_block().all_parameters()}
    for tensor, value in zip(*helper.concrete_program.parameters, strict=True):
        if found := helper._all_params_dist_attr.get(value.name):
            part = _own_part(tensor, dist_attr_of(*found))
        else:  # It meets no distributed tensor itself.
            part = tensor.get_tensor() if tensor.is_dense() and tensor._is_initialized() else None
        if part is not None and value.name in own:
            paddle.static.global_scope().var(value.name).get_tensor()._share_data_with(part)


def _own_part(tensor: Any, wanted: dict[str, list[int]]) -> Any:
    """This rank's part of `tensor`, as a dense tensor; None if it has none, or none yet."""
    is_here = paddle.distributed.get_rank() in wanted["process_group"]
    if tensor.is_dist():
        cuts = {p.get_dim(): axis for axis, p in enumerate(tensor.placements) if p.is_shard()}
        held = dist_attr_of(tensor.process_mesh, [cuts.get(dim, -1) for dim in range(tensor.ndim)])
        if held == wanted:
            return tensor._local_value().get_tensor() if tensor._is_initialized() else None
        # Paddle has given it to another mesh. Under `LazyGuard`, the startup program makes it.
        own = np.array(tensor._local_value().get_tensor()) if tensor._is_initialized() else None
        whole = gather(Peers(TIMEOUT), own, held)
    else:
        whole = tensor.numpy() if tensor._is_initialized() else None
    if whole is None or not is_here:
        return None
    part = core.DenseTensor()
    part.set(np.array(Converter.slice_with_dist_attr(whole, wanted)), paddle.CPUPlace())
    return part


def _shard_parameter(original: Callable[..., None], stage: Any, parameter: Any) -> None:
    """Paddle's reshard crashes on a tensor that this rank has no part of."""
    if not on_cpu() or parameter._is_initialized():
        original(stage, parameter)
        return
    if not parameter.is_dist() or dist.get_rank() in parameter.process_mesh.process_ids:
        raise ConfigError(
            f"sharding at level 3 cuts {parameter.name}, which is lazy and has no values yet; call "
            "each parameter's initialize() before dist.shard_optimizer, or use level 2"
        )

    def stand_in(_: object, tensor: Any, mesh: Any, placements: Any) -> Any:
        return dist.shard_tensor(paddle.empty(tensor.shape, tensor.dtype), mesh, placements)

    with applied([around("paddle.distributed:reshard", stand_in)]):
        original(stage, parameter)


def _load_state_dict(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Paddle moves each tensor that another rank needs to a GPU before it sends it."""
    stay = around("paddle:Tensor.cuda", lambda _, tensor: tensor)
    with applied([stay] if on_cpu() else []):
        original(*args, **kwargs)


PATCHES = (
    around("paddle.distributed:ShardingStage3._shard_parameter", _shard_parameter),
    around(
        "paddle.distributed.flex_checkpoint.dcp.load_state_dict:_load_state_dict", _load_state_dict
    ),
    around(f"{ENGINE}:Engine._init_comm", _init_comm),
    around("paddle.distributed.auto_parallel.static.helper:ProgramHelper.init_pir", _init_pir),
    around("paddle.distributed.collective:_new_process_group_impl", _new_group),
    around("paddle.distributed.parallel:_new_process_group_impl", _new_group),
)
