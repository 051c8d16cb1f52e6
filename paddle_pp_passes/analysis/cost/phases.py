"""A job's ops as phases: where its all-to-alls start, and where compute needs what they bring."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, ValueId, value_id
from paddle_pp_passes.schedule.interleaving import Phase


def hides_exchanges(unit: Unit) -> bool:
    """Whether the unit has all-to-alls that compute can run beside.

    A CPU's cores also do its communication. The ranks of an imported program may differ.
    """
    if not (unit.target.has_streams and unit.training and unit.has(Fact.MODEL)):
        return False
    return any(map(is_exchange, ops.ops_of(unit.program)))


def is_exchange(op: Operation) -> bool:
    return bool(op.name() == collectives.ALL_TO_ALL)


def seconds_of(piece: Iterable[Operation], model: CostModel) -> float:
    return sum(model.seconds(op) for op in piece if _runs(op))


def _runs(op: Operation) -> bool:
    return not (op.name() in ops.NAMING or is_copied_to_users(op) or streams.only_orders(op))


def phases_of(pieces: Iterable[Sequence[Operation]], model: CostModel) -> dict[int, Phase]:
    """By the number of the piece that each begins with. A piece is never divided."""
    phases: dict[int, Phase] = {}
    under_way: set[ValueId] = set()
    first = 0
    for number, piece in enumerate(pieces):
        running = list(filter(_runs, piece))
        reads = (value_id(value) for op in running for value in tensor_inputs(op))
        if awaits := bool(under_way) and not under_way.isdisjoint(reads):
            under_way.clear()
        if not phases or awaits or (running and phases[first].exchange_seconds):
            phases[first := number] = Phase(0.0, awaits=awaits)
        exchanges = list(filter(is_exchange, running))
        under_way.update(value_id(op.result(0)) for op in exchanges)
        downloads = any(op.name() == streams.DOWNLOAD for op in running)
        computing = seconds_of((op for op in running if not is_exchange(op)), model)
        phase = phases[first]
        phases[first] = phase._replace(
            seconds=phase.seconds + computing,
            exchange_seconds=phase.exchange_seconds + seconds_of(exchanges, model),
            follows_at_once=phase.follows_at_once or (downloads and first > 0),
        )
    return phases
