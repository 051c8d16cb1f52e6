"""The hook into Paddle's pass registry and `dist.Strategy`."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator

import paddle

from paddle_pp_passes.errors import SetupError
from paddle_pp_passes.paddle_internals import patching
from paddle_pp_passes.runtime.paddle_version import require_working_paddle
from paddle_pp_passes.targets.registry import machine_for

__all__ = ["register", "unregister"]


def register() -> None:
    """Make every schedule a valid `schedule_mode`, and every pass known to Paddle's `new_pass`."""
    require_working_paddle()
    try:
        patching.hold(register, _patches)
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"pp.register() works with PaddlePaddle 3.3.x; this is {paddle.__version__}, which "
            f"lacks something that we use ({error}). Nothing was changed"
        ) from error
    if (gpu := machine_for("gpu")).identity():
        gpu.prepare_process(1)  # NCCL reads its settings at the first communicator.


def unregister() -> None:
    """Take back what `register` changed in Paddle, and nothing else."""
    patching.release(register)


def _patches() -> Iterator[patching.Patch]:
    from paddle_pp_passes.strategy import (
        compilation,
        cpu,
        engine,
        gradient_hooks,
        optimizer,
        registry,
    )

    for target in (*compilation.NEEDED, engine.TRACING):
        pkgutil.resolve_name(target)
    yield registry.patch()
    for module in (engine, optimizer, gradient_hooks, cpu):
        yield from module.PATCHES
