"""Giving each all-to-all some of its own job's work to run beside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import ClassVar

from paddle_pp_passes.analysis.cost.phases import hides_exchanges, is_exchange
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.split import is_copied_to_users, tensor_inputs
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Value, value_id
from paddle_pp_passes.passes.base import Pass, register_pass


@register_pass
class OverlapAllToAll(Pass):
    """Starts each all-to-all before the ops that it does not need, and uses its result after them.

    So shared experts and the weights' gradients run beside one, and two that do not depend on each
    other start together. An op moves past one at most, so that little more memory is held.
    """

    name: ClassVar[str] = "pp_overlap_all_to_all"
    requires = (Fact.ROLES, Fact.STAGES, Fact.ACCUMULATORS)
    optionally_requires = (Fact.MODEL, Fact.SPLIT_BACKWARD)
    conflicts = (Fact.SCHEDULE,)

    def run(self, unit: Unit) -> None:
        if not hides_exchanges(unit):
            return
        block = unit.program.global_block()
        for run in list(_runs_of_one_job(ops.ops_of(unit.program))):
            for at in _order(run, _needs(run)):
                block.move_op_to_block_end(run[at])


def _runs_of_one_job(all_ops: Sequence[Operation]) -> Iterator[Sequence[Operation]]:
    homes = [
        (at, (labels.stage(op), labels.role(op)))
        for at, op in enumerate(all_ops)
        if not is_copied_to_users(op)
    ]
    cuts = [at for (_, before), (at, home) in pairwise(homes) if home != before]
    return (all_ops[start:stop] for start, stop in pairwise([0, *cuts, len(all_ops)]))


def _needs(run: Sequence[Operation]) -> list[set[int]]:
    """For each op, the earlier ones that it must follow."""
    roots = ops.alias_roots(run)

    def buffer(value: Value) -> Hashable:
        root = roots.get(value_id(value), value)
        return ops.state_of(root) or value_id(root)

    makers: dict[Hashable, int] = {}
    writers: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    needs, last_effect = [], list[int]()
    for at, op in enumerate(run):
        own = {makers[key] for key in map(value_id, ops.inputs(op)) if key in makers}
        for key in map(buffer, tensor_inputs(op)):
            own.update([writers[key]] if key in writers else [])
            readers[key].append(at)
        for key in map(buffer, ops.mutated(op)):
            own.update(readers.pop(key, ()))
            writers[key] = at
        if _keeps_its_turn(op):
            own.update(last_effect)
            last_effect = [at]
        makers |= dict.fromkeys(map(value_id, ops.outputs(op)), at)
        needs.append(own - {at})
    return needs


def _keeps_its_turn(op: Operation) -> bool:
    if op.name() in ops.NAMING or op.name() in ops.UNPACKING or is_copied_to_users(op):
        return False
    is_call = op.name() in collectives.COMMUNICATION or op.name() == streams.DOWNLOAD
    return bool(is_call or op.num_regions() or ops.is_random(op) or traits_of(op).has_side_effect)


def _order(run: Sequence[Operation], needs: Sequence[set[int]]) -> Iterator[int]:
    """Stretch by stretch, each of which ends in an all-to-all or with the run."""
    put_off: list[int] = []
    under_way: set[int] = set()
    start = 0
    for last in [*_worth_hiding(run), len(run)]:
        stretch = [*put_off, *range(start, min(last + 1, len(run)))]
        # The order of calls is kept, but one need not wait for another's result.
        waiting: set[int] = set()
        for at in stretch:
            if not waiting.isdisjoint(needs[at]) or _reads(run, at, needs[at] & under_way):
                waiting.add(at)
        due = set(stretch) if last == len(run) else {last}
        due.update(at for at in put_off if last in waiting or at not in waiting)
        for at in reversed(stretch):
            due.update(needs[at] if at in due else ())
        yield from sorted((at for at in stretch if at in due), key=waiting.__contains__)
        put_off, start = [at for at in stretch if at not in due], last + 1
        under_way = {last} if last in waiting else {*under_way, last}


def _reads(run: Sequence[Operation], at: int, exchanges: set[int]) -> bool:
    results = {value_id(run[each].result(0)) for each in exchanges}
    return bool(results) and not results.isdisjoint(map(value_id, ops.inputs(run[at])))


def _worth_hiding(run: Sequence[Operation]) -> list[int]:
    """The all-to-alls, but for those of counts, which the host waits for at once."""
    calls = [at for at, op in enumerate(run) if is_exchange(op) or op.name() == streams.DOWNLOAD]
    return [
        at
        for at, then in zip(calls, [*calls[1:], None], strict=False)
        if is_exchange(run[at]) and (then is None or is_exchange(run[then]))
    ]
