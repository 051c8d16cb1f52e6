"""One way to spread a job over devices. Needs no Paddle."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from paddle_pp_passes.ir.distributed.topology import Mesh
from paddle_pp_passes.training.config import TrainingConfig, update_config

Granularity = Literal["full", "core_attn"]

_CHUNKS = (1, 2, 4)
_mesh = functools.cache(Mesh)


@dataclass(frozen=True)
class Layout:
    dp_degree: int = 1
    pp_degree: int = 1
    mp_degree: int = 1
    micro_batch_size: int = 1
    chunks: int = 1
    sharding_stage: int = 0
    sharding_degree: int = 1
    granularity: Granularity | None = None
    """None: nothing is recomputed."""
    spared_layers: tuple[int, ...] = ()
    """The layers that are not recomputed, by position."""
    sequence_parallel: bool = False
    ep_degree: int = 1

    @property
    def mesh(self) -> Mesh:
        return _mesh(self.dp_degree, self.pp_degree, self.mp_degree, self.ep_degree)

    @property
    def splits(self) -> tuple[int, int]:
        """The degrees that change a layer's ops, and so need a profile of their own."""
        return self.mp_degree, self.ep_degree

    @property
    def degrees(self) -> str:
        experts = f", ep {self.ep_degree}" if self.ep_degree > 1 else ""
        return f"dp {self.dp_degree} × pp {self.pp_degree} × mp {self.mp_degree}{experts}"

    def microbatches(self, global_batch_size: int) -> int:
        return global_batch_size // self.dp_degree // self.micro_batch_size

    def applied_to(self, config: TrainingConfig, memory_limit: int | None) -> TrainingConfig:
        """`config` with this layout. Its global batch stays, and so does the step that it takes."""
        recompute = (config.Model.use_recompute or True) if self.granularity else None
        changes = {
            "Global.global_batch_size": config.global_batch_size,
            "Global.local_batch_size": None,
            "Global.micro_batch_size": self.micro_batch_size,
            "Engine.accumulate_steps": None,
            "Model.sequence_parallel": self.sequence_parallel,
            "Model.virtual_pp_degree": self.chunks if self.pp_degree > 1 else None,
            "Model.use_recompute": recompute,
            "Model.recompute_granularity": self.granularity,
            "Model.no_recompute_layers": list(self.spared_layers) or None,
            "Distributed.dp_degree": self.dp_degree,
            "Distributed.pp_degree": self.pp_degree,
            "Distributed.mp_degree": self.mp_degree,
            "Distributed.ep_degree": self.ep_degree if self.ep_degree > 1 else None,
            "Distributed.pipeline.schedule_mode": "auto",
            "Distributed.pipeline.split_points": None,
            "Distributed.pipeline.memory_limit": memory_limit,
            "Distributed.sharding": {
                "sharding_degree": self.sharding_degree,
                "sharding_stage": self.sharding_stage,
            }
            if self.sharding_stage
            else None,
        }
        return update_config(config, changes)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def meshes(devices: int, global_batch_size: int) -> list[Layout]:
    """The degrees that use every device and give each replica the same number of samples."""
    return [
        Layout(dp_degree=devices // (mp * pp), pp_degree=pp, mp_degree=mp)
        for mp in divisors(devices)
        for pp in divisors(devices // mp)
        if global_batch_size % (devices // (mp * pp)) == 0
    ]


def variants(mesh: Layout, global_batch_size: int) -> Iterator[Layout]:
    """Each micro-batch size, number of chunks and sharding on one mesh, without recomputation."""
    dp, pp = mesh.dp_degree, mesh.pp_degree
    shardings = [(0, 1), *((level, degree) for level in (1, 2, 3) for degree in divisors(dp)[1:])]
    for size in divisors(global_batch_size // dp):
        for chunks in _CHUNKS if pp > 1 else (1,):
            for level, degree in shardings:
                yield replace(
                    mesh,
                    micro_batch_size=size,
                    chunks=chunks,
                    sharding_stage=level,
                    sharding_degree=degree,
                )
