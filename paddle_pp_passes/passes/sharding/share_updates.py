"""ZeRO levels 1 and 2: giving every replica the shards that the others have updated."""

from __future__ import annotations

from typing import ClassVar

from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.distributed.collectives import all_gather
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.gradients.reduce_gradients import Owners
from paddle_pp_passes.schedule import Kind


@register_pass
class ShareUpdates(Pass):
    """All-gathers each bucket after its update.

    Only what the forward reads travels: with mixed precision, the masters stay sharded.
    """

    name: ClassVar[str] = "pp_share_updates"
    requires = (Fact.SCHEDULE, Fact.SHARDS, Fact.SCATTERS, Fact.UPDATES)

    def run(self, unit: Unit) -> None:
        owners = Owners(unit)
        for bucket in unit.sharding.buckets:
            ring = unit.rings.gather(bucket.group).id
            for stage in owners.of(bucket.stages).values():
                with builder.inserting(Label(Role.OPTIMIZE, stage, Kind.OPTIMIZE)):
                    for flat in filter(unit.sharding.is_whole, bucket.read):
                        whole = all_gather(unit.refer(flat.shard_name), ring, bucket.degree)
                        builder.overwrite(unit.refer(flat.name), whole)
