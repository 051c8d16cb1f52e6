"""Moving communication off the compute stream, and ordering it against compute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from paddle_pp_passes.analysis.cost.replay import action_of
from paddle_pp_passes.analysis.verify.accesses import Buffer, Persistence, TrackedOp, tracked_ops_of
from paddle_pp_passes.ir import builder, labels, ops, views
from paddle_pp_passes.ir.distributed import collectives, host_copies, streams
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.split import SubProgram
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.ir.traits.definitions import executor_takes_for_communication
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.schedule import Action, Kind

# Another rank is idle until a transfer ends, so it goes before a reduction.
_TRANSFER_PRIORITY, _COLLECTIVE_PRIORITY = -2, -1
# These put a collective's result into a state, on its stream if an earlier pass has said so.
_STORING = frozenset({"pd_op.assign_out_", "pd_op.add_", "pd_op.fill_"})
_MAY_MOVE = _STORING | {views.BIND, streams.DOWNLOAD}


@register_pass
class AssignStreams(Pass):
    """Moves each ring's communication to its own stream, ordered against compute by events.

    A moved op waits for the compute before it. Compute waits for that op only where it next touches
    one of its buffers, in the same job or a later one; for a receive, when its job ends.
    """

    name: ClassVar[str] = "pp_assign_streams"
    requires = (Fact.JOBS,)
    optionally_requires = (Fact.GATHERS, Fact.SCHEDULE)
    provides = (Fact.STREAMS,)
    conflicts = (Fact.SKIP_GC,)

    stream_sync: Literal["events", "explicit"] = "events"
    """`explicit` has the host wait before and after each such op, so that nothing overlaps."""

    def run(self, unit: Unit) -> None:
        firsts = {pair.first for pair in unit.schedule.pairs} if unit.has(Fact.SCHEDULE) else set()
        for plan in unit.plans.values():
            moved = _choose_streams(plan)
            for name, own in moved.items():
                with builder.editing(plan.programs[name].program):
                    if self.stream_sync == "explicit":
                        _add_syncs(own)
                    else:
                        _send_through_aliases(plan.programs[name], own)
            if moved and self.stream_sync == "events":
                _add_events(plan, tracked_ops_of(plan, unit.buffer_of), firsts)


def _choose_streams(plan: RankPlan) -> dict[str, list[Operation]]:
    """Return each program's ops that are now off the compute stream."""
    moved: dict[str, list[Operation]] = defaultdict(list)
    ring_of: dict[str, int] = {}
    for name, subprogram in plan.programs.items():
        for op in ops.ops_of(subprogram.program):
            kind = op.name()
            if executor_takes_for_communication(kind) or kind in collectives.COMMUNICATION:
                streams.keep_in_place(op)
            may_move = kind in collectives.COMMUNICATION or kind in _MAY_MOVE
            if (may_move or host_copies.is_copy(op)) and (stream := _stream_for(op, ring_of)):
                _move(op, stream)
                moved[name].append(op)
            elif op.num_regions():
                for inner in ops.nested_ops(op):  # A region's executor has no named events.
                    streams.set_stream(inner, None)
                    if inner.name() in collectives.COMMUNICATION:
                        streams.keep_in_place(inner)
    return moved


def _stream_for(op: Operation, ring_of: dict[str, int]) -> str | None:
    if op.name() == views.BIND:
        return _stream_of_viewed_result(op)
    if op.name() == streams.DOWNLOAD:
        return "download_stream"
    if move := host_copies.move_of(op):
        return f"{move.value}_stream"
    if op.name() in _STORING:
        return streams.stream(op)
    ring, given = collectives.ring_id(op), streams.stream(op)
    if op.name() in collectives.TRANSFERS:
        return collectives.own_stream(op)
    if given:  # Paddle binds a stream to the first ring that it sees there.
        return given if ring_of.setdefault(given, ring) == ring else f"{given}_{ring}"
    can_overlap = collectives.collective(op.name()).overlaps or labels.job(op) is Kind.REDUCE_GRAD
    return collectives.own_stream(op) if can_overlap else None


def _stream_of_viewed_result(view: Operation) -> str | None:
    """A state that becomes a view of a gather's result need not be waited for until it is read."""
    target, producer = view.operand_source(0), view.operand_source(1).get_defining_op()
    return streams.stream(producer) if target.persistable and producer is not None else None


def _move(op: Operation, stream: str) -> None:
    is_transfer = stream.startswith(("send_", "recv_"))
    streams.set_stream(op, stream, _TRANSFER_PRIORITY if is_transfer else _COLLECTIVE_PRIORITY)


def _add_syncs(moved: Sequence[Operation]) -> None:
    for op in moved:
        with builder.inserting(Label.of(op), before=op):
            streams.sync()
        with builder.inserting(Label.of(op), after=op):
            for added in streams.sync():
                _move(added, str(streams.stream(op)))


def _send_through_aliases(subprogram: SubProgram, moved: Sequence[Operation]) -> None:
    """Let a later job free what was sent, without waiting for the receiver.

    The executor tells the allocator only of the streams that use a variable last. The alias dies
    with the send, so the allocator holds the memory back until the send is done.
    """
    sends = [op for op in moved if op.name() == collectives.SEND]
    named = set(map(value_id, subprogram.named_values().values())) if sends else set()
    for op in sends:
        if value_id(op.operand_source(0)) in named:
            with builder.inserting(Label.of(op), before=op):
                op.operand(0).set_source(streams.alias(op.operand_source(0)))


class _Join(NamedTuple):
    """Before an op of `program`, or at its end, the compute stream must wait for `source`."""

    program: str
    position: int
    source: TrackedOp
    is_in_job: bool = True
    """Whether an event of `source` is within reach: events belong to one job."""
    is_direct: bool = False
    """Whether only that op's own stream waits."""


def _add_events(
    plan: RankPlan, tracked_ops: Mapping[str, Sequence[TrackedOp]], firsts: Collection[Action]
) -> None:
    """`firsts` are the first jobs of pairs. The second cannot count on their waits."""
    joins: list[_Join] = []
    unfinished = {}
    for name, own in tracked_ops.items():
        inner, unfinished[name] = _joins_within(own, len(ops.ops_of(plan.programs[name].program)))
        joins += inner
    joins += _joins_across_jobs(plan, tracked_ops, unfinished, firsts)

    gates: dict[str, dict[int, list[_Join]]] = defaultdict(lambda: defaultdict(list))
    for join in joins:
        gates[join.program][join.position].append(join)
    for name, subprogram in plan.programs.items():
        moved = {tracked.position: tracked for tracked in tracked_ops[name] if tracked.stream}
        if moved or name in gates:
            all_ops = ops.ops_of(subprogram.program)
            with builder.editing(subprogram.program):
                for position in sorted({*moved, *gates[name]}):
                    is_fork = position in moved and _needs_fork(all_ops, position)
                    op = all_ops[position] if position < len(all_ops) else None
                    _insert_gate(f"{name}:{position}", op, gates[name][position], is_fork)


def _needs_fork(all_ops: Sequence[Operation], position: int) -> bool:
    """Whether this op must wait for compute. Receives need not, nor a stream's next op."""
    op, earlier = all_ops[position], (all_ops[at] for at in reversed(range(position)))
    previous = next((each for each in earlier if each.name() != views.SAME_VARIABLE), None)
    follows = previous is not None and streams.stream(previous) == streams.stream(op)
    return op.name() != collectives.RECEIVE and not follows


def _insert_gate(name: str, op: Operation | None, joins: Sequence[_Join], is_fork: bool) -> None:
    """Insert a marker before `op` that waits for `joins`. An op on another stream waits for it."""
    if not joins and not is_fork:
        return
    with builder.inserting(Label() if op is None else Label.of(op), before=op):
        events = [_event_after(join, name) for join in joins if not join.is_direct]
        gate = streams.marker()
    streams.await_events(gate, dict.fromkeys(events))
    if op is not None and streams.stream(op):
        direct = [_event_after(join, name) for join in joins if join.is_direct]
        streams.record_event(gate, f"{name}.ready")
        streams.await_events(op, [*streams.awaited_events(op), *direct, f"{name}.ready"])


def _event_after(join: _Join, gate_name: str) -> str:
    source = join.source
    if join.is_in_job:
        recorder, event = source.op, f"{source.program}:{source.position}.done"
    else:  # The next best thing is all that its stream has been given so far.
        recorder, event = streams.marker(), f"{gate_name}.after.{source.program}:{source.position}"
        _move(recorder, str(source.stream))
    event = streams.recorded_event(recorder) or event
    streams.record_event(recorder, event)
    return event


def _joins_within(
    tracked_ops: Sequence[TrackedOp], end: int
) -> tuple[list[_Join], list[TrackedOp]]:
    """The waits within one program, and other streams' ops that still run at its end."""
    joins = []
    running: dict[Buffer, list[TrackedOp]] = defaultdict(list)
    joined_up_to: dict[str | None, int] = defaultdict(lambda: -1)
    for tracked in tracked_ops:
        # Compute frees no state, so it need not wait where two other streams hand one on.
        on_states = all(buffer.lifetime is Persistence.STATE for buffer in tracked.accesses)
        is_direct = bool(tracked.stream) and on_states
        joined = joined_up_to.copy() if is_direct else joined_up_to
        for source in sorted(_conflicts(tracked, running), key=lambda source: -source.position):
            if source.position > joined[source.stream]:
                joined[source.stream] = source.position
                joins.append(_Join(tracked.program, tracked.position, source, is_direct=is_direct))
        for buffer in tracked.accesses if tracked.stream else ():
            running[buffer].append(tracked)
    # A receive ends with its job, as on the CPU, so a trace or a time-out shows the wait there.
    for source in reversed(tracked_ops):
        is_open = source.position > joined_up_to[source.stream]
        if is_open and source.op.name() == collectives.RECEIVE:
            joined_up_to[source.stream] = source.position
            joins.append(_Join(source.program, end, source))
    return joins, [s for s in tracked_ops if s.stream and s.position > joined_up_to[s.stream]]


def _conflicts(
    tracked: TrackedOp, users: Mapping[Buffer, Sequence[TrackedOp]]
) -> Iterator[TrackedOp]:
    for buffer, mode in tracked.accesses.items():
        for other in users.get(buffer, ()):
            if other.stream != tracked.stream and mode.conflicts_with(other.accesses[buffer]):
                yield other


def _joins_across_jobs(
    plan: RankPlan,
    tracked_ops: Mapping[str, Sequence[TrackedOp]],
    unfinished: Mapping[str, Sequence[TrackedOp]],
    firsts: Collection[Action],
) -> Iterator[_Join]:
    for lifetime in (Persistence.MICROBATCH, Persistence.STATE):
        needs = _needs(plan, tracked_ops, unfinished, firsts, lifetime)
        for (program, _, _), pairs in needs.items():
            position = min(position for position, _ in pairs)
            source = max((source for _, source in pairs), key=lambda source: source.position)
            yield _Join(program, position, source, is_in_job=False)


def _needs(
    plan: RankPlan,
    tracked_ops: Mapping[str, Sequence[TrackedOp]],
    unfinished: Mapping[str, Sequence[TrackedOp]],
    firsts: Collection[Action],
    lifetime: Persistence,
) -> dict[tuple[str, str, str | None], set[tuple[int, TrackedOp]]]:
    """The ops that must wait for an earlier job's op on another stream.

    The keys are the waiting program, and the program and stream of the op that it waits for.
    """
    users: dict[Buffer, list[TrackedOp]] = defaultdict(list)
    leaves: dict[str, set[TrackedOp]] = {name: set() for name in tracked_ops}
    for tracked in (tracked for own in unfinished.values() for tracked in own):
        for buffer in (buffer for buffer in tracked.accesses if buffer.lifetime is lifetime):
            users[buffer].append(tracked)
            leaves[tracked.program].add(tracked)
    meets = {
        name: {
            source: tracked.position
            for tracked in reversed(own)
            for source in _conflicts(tracked, users)
        }
        for name, own in tracked_ops.items()
    }

    is_state = lifetime is Persistence.STATE
    running: dict[int, set[TrackedOp]] = defaultdict(set)
    met: dict[str, set[TrackedOp]] = defaultdict(set)
    for job in plan.jobs if users else ():
        here = running[0 if is_state else job.scope]
        if here and (found := here & meets[job.program].keys()):
            met[job.program] |= found
            here -= set() if is_state and action_of(job) in firsts else found
        here |= leaves[job.program]

    waits = [(name, meets[name][source], source) for name in tracked_ops for source in met[name]]
    if is_state:  # The next step, or the caller, will use them.
        last = plan.jobs[-1].program
        end = len(ops.ops_of(plan.programs[last].program))
        waits += [(last, end, source) for source in running[0]]
    needs = defaultdict(set)
    for name, position, source in sorted(waits, key=lambda w: (w[2].program, w[2].position)):
        needs[name, source.program, source.stream].add((position, source))
    return needs
