"""Streams, events and syncs, as Paddle's executor reads them from a program's ops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import paddle

from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.stencils import stencilled
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.traits.definitions import executor_takes_for_communication
from paddle_pp_passes.ir.values import Operation, Program, Value
from paddle_pp_passes.paddle_internals.private import _C_ops, core

SYNCS = frozenset({"pd_op.sync_calc_stream", "pd_op.sync_comm_stream"})
ALIAS = "pd_op.share_data"
DOWNLOAD = "pd_op.memcpy_d2h"
AT_MOST, LOADS = "pp_at_most", "pp_loads"

_ORDERING = "pp_ordering"
_STREAM, _PRIORITY = "execution_stream", "stream_priority"
_IS_RECORDED, _RECORD, _WAITS = "force_record_event", "event_to_record", "events_to_wait"
_COMPUTE_STREAM = "DefaultStream"


def stream(op: Operation) -> str | None:
    """The execution stream that was set for `op`; None is the compute stream."""
    name = op.str_attr(_STREAM) if op.has_attr(_STREAM) else _COMPUTE_STREAM
    return None if name == _COMPUTE_STREAM else str(name)


def set_stream(op: Operation, name: str | None, priority: int | None = None) -> None:
    """As in CUDA, a lower `priority` is more urgent, and the compute stream has 0."""
    if name is None:
        _erase_attributes(op, _STREAM, _PRIORITY)
        return
    op.set_execution_stream(name)
    if priority is not None:
        op.set_int_attr(_PRIORITY, priority)


def priority(op: Operation) -> int | None:
    """The first op on a stream fixes it for the process."""
    return int(op.int_attr(_PRIORITY)) if op.has_attr(_PRIORITY) else None


def is_postponed(op: Operation) -> bool:
    """Whether the executor launches `op` out of program order.

    Unless told otherwise, it holds back what it takes for communication until nothing else is
    ready.
    """
    if op.has_attr("scheduling_priority"):
        return bool(op.attrs()["scheduling_priority"])
    return executor_takes_for_communication(op.name()) or op.has_attr("ring_id")


def keep_in_place(op: Operation) -> None:
    op.set_scheduling_priority(0)


def recorded_event(op: Operation) -> str | None:
    is_recorded = op.has_attr(_IS_RECORDED) and op.attrs()[_IS_RECORDED]
    return str(op.str_attr(_RECORD)) if is_recorded else None


def record_event(op: Operation, event: str) -> None:
    """Record `event` on `op`'s stream, after `op`. An op records at most one."""
    op.set_bool_attr(_IS_RECORDED, True)
    op.set_str_attr(_RECORD, event)


def awaited_events(op: Operation) -> tuple[str, ...]:
    return tuple(op.attrs()[_WAITS]) if op.has_attr(_WAITS) else ()


def await_events(op: Operation, events: Iterable[str]) -> None:
    """Make `op`'s stream wait for exactly these before `op`."""
    if names := list(events):
        op.set_str_array_attr(_WAITS, names)
    else:
        _erase_attributes(op, _WAITS)


def affects_order(op: Operation) -> bool:
    """Whether `op` has a stream or an event, or makes the host wait."""
    has_event = op.has_attr(_IS_RECORDED) or op.has_attr(_WAITS)
    return bool(has_event or op.has_attr(_STREAM) or op.num_regions() or op.name() in SYNCS)


def marker() -> Operation:
    """Insert an op that does nothing, to carry an event.

    The model's own ops cannot: the executor ignores the events of those that run on the host.
    """
    return _for_ordering(_empty_tensor())


@stencilled
def _empty_tensor() -> Value:
    return _C_ops.full([0], 0.0, paddle.float32, core.Place())


def sync() -> list[Operation]:
    """Insert ops that make the host wait for the stream that the caller puts them on.

    Python cannot build `sync_comm_stream`, and this op's kernel does the same.
    """
    token = marker()
    wait = _for_ordering(_C_ops.sync_calc_stream(token.result(0)))
    keep_in_place(wait)
    return [token, wait]


def alias(value: Value) -> Value:
    """Insert a second variable over `value`'s memory."""
    shared = builder.in_any_dtype(_C_ops.share_data, value)
    _for_ordering(shared)
    return shared


def download(counts: Value, most: Sequence[int] = ()) -> Value:
    """Insert a copy to the host. It gets a stream of its own, and the host waits only for that.

    `most` has each count's bound, for the analysis of sizes.
    """
    on_host = _C_ops.memcpy_d2h(counts, 0)
    if most:
        on_host.get_defining_op().set_str_array_attr(AT_MOST, list(map(str, most)))
    return on_host


def is_downloaded(value: Value) -> bool:
    """Whether it is what `download` gave, or a slice of that."""
    op = value.get_defining_op()
    if op is not None and op.name() == "pd_op.slice":
        return is_downloaded(op.operand_source(0))
    return op is not None and op.name() == DOWNLOAD


def loads(counts: Value, own_rows: Value, degree: int) -> Value:
    """Tell the analysis of sizes what two counts on the host are, among so many members.

    The first is the most rows that one member sends to another, and the second is how many come
    here. The result has both, and then `own_rows`, which sets their scale.
    """
    result = paddle.concat([counts, own_rows])
    result.get_defining_op().set_int_attr(LOADS, degree)
    return result


def name_of_loads(op: Operation) -> str:
    """The same for an op that `loads` made and for its recomputation."""
    return state.loads_name(f"{labels.layer(op)}#{labels.origin(op)}")


def _for_ordering(result: Value) -> Operation:
    op = result.get_defining_op()
    op.set_bool_attr(_ORDERING, True)
    return op


def only_orders(op: Operation) -> bool:
    """True for markers, syncs and aliases, which compute nothing and hold no memory."""
    return bool(op.has_attr(_ORDERING))


def without_ordering(program: Program) -> Program:
    """A copy of `program` for a device that has no events. Its ops keep their streams."""
    copy = program.clone()
    for op in reversed(ops.ops_of(copy)):
        if only_orders(op):
            if op.name() == ALIAS:
                op.result(0).replace_all_uses_with(op.operand_source(0))
            op.erase()
        elif op.has_attr(_IS_RECORDED) or op.has_attr(_WAITS):
            _erase_attributes(op, _IS_RECORDED, _RECORD, _WAITS)
    return copy


def with_own_events(program: Program, suffix: str) -> Program:
    """`program`, or a copy of it in which the events that it records end in `suffix`."""
    recorded = {event for op in ops.ops_of(program) if (event := recorded_event(op))}
    if not recorded:
        return program
    copy = program.clone()
    for op in ops.ops_of(copy):
        if event := recorded_event(op):
            record_event(op, event + suffix)
        await_events(op, (e + suffix if e in recorded else e for e in awaited_events(op)))
    return copy


def stand_in_for_events(part: Program, recorders: Mapping[str, Operation], suffix: str) -> None:
    """Make a part of a program independent of the events that earlier parts record.

    An event belongs to one executor. The next best thing is all that its stream has been given.
    """
    all_ops = ops.ops_of(part)
    own = set(map(recorded_event, all_ops))
    foreign = dict.fromkeys(e for op in all_ops for e in awaited_events(op) if e not in own)
    for op in all_ops:
        await_events(op, (e + suffix if e in foreign else e for e in awaited_events(op)))
    with builder.editing(part):
        for event in foreign:
            with builder.inserting(Label.of(recorders[event]), before=all_ops[0]):
                stand_in = marker()
            set_stream(stand_in, stream(recorders[event]), priority(recorders[event]))
            record_event(stand_in, event + suffix)


def _erase_attributes(op: Operation, *names: str) -> None:
    for name in filter(op.has_attr, names):
        op.erase_attr(name)
