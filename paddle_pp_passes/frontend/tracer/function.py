"""Tracing one function of tensors: Python runs it as it is, on traced values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend.tracer import journal, views
from paddle_pp_passes.frontend.tracer.calls import Calls
from paddle_pp_passes.frontend.tracer.failures import explain
from paddle_pp_passes.frontend.tracer.flow.conversion import StartAgain
from paddle_pp_passes.frontend.tracer.patches import StandIn, patched_tracer
from paddle_pp_passes.frontend.tracer.state import heap, steadiness
from paddle_pp_passes.frontend.tracer.state.guards import Guards
from paddle_pp_passes.frontend.tracer.state.history import History
from paddle_pp_passes.frontend.tracer.state.variables import FedNumbers
from paddle_pp_passes.frontend.tracer.state.watch import Watch
from paddle_pp_passes.garbage import without_collection
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.values import Program, Value
from paddle_pp_passes.paddle_internals.patching import Patch
from paddle_pp_passes.paddle_internals.private import framework, graph_tracing_guard, pir_core


@dataclass(frozen=True)
class Traced:
    program: Program
    output: Any
    tensors: list[tuple[paddle.Tensor, Value]]
    """The dynamic-mode tensors that it reads, in the order of their first use."""
    last_forward_op: int
    """Ops with a higher id were inserted after the function had returned."""


@dataclass
class Tracer:
    """For the functions of one model."""

    history: History
    guards: Guards
    """Gets what the traces read from Python."""
    patches: Sequence[Patch] = ()
    training: bool = True
    feeds_numbers: bool = True
    """Whether a number that the script changes may become a feed."""
    shares_feeds: bool = True
    """Whether all uses of such a number read one feed."""

    @without_collection()
    def trace(
        self,
        function: Callable[[list[Value]], Any],
        specs: Sequence[paddle.static.InputSpec],
        failure: str,
        roots: Sequence[object] = (),
    ) -> Traced:
        """`failure` begins the message of the `CompileError` that it may raise.

        `roots` are the user's objects that `function` calls, unless they are layers.
        """
        while True:
            attempt = _Try(self, function, specs, roots)
            try:
                return self._trace(attempt)
            except StartAgain:
                continue
            except Exception as error:  # The user's code may raise anything.
                if not attempt.variables.last_used:
                    raise CompileError(f"{failure}:\n{explain(error)}") from None
                self.history.fixed |= attempt.variables.last_used

    def _trace(self, first: _Try) -> Traced:
        with first.tracing():
            output, watch = first.call(completing=True)
            # Paddle names them by a count that differs from process to process.
            tensors = sorted(journal.current().states(), key=lambda p: p[1].get_defining_op().id())
        watches = [watch]
        if suspects := steadiness.changed_inputs(watch):
            left = watch.before.undo()
            watches += self._check_steady(first.again(), suspects)
            left.restore()
        self.history.settle(watch)
        for each in watches:
            self.guards.add(each.read_places, each.read_holders.values())
        first.variables.add_to(self.guards)
        return Traced(first.program, output, tensors, first.last_forward_op)

    def _check_steady(self, attempt: _Try, suspects: list[Any]) -> list[Watch]:
        locator = steadiness.Locator(suspects)
        with attempt.tracing(keeps_state=False):
            first, _ = attempt.call(locator.on_line)
            last_of_first = _last_op_id()
            journal.current().reset_states()
            try:
                second, watch = attempt.call()
            except Exception:  # The user's code may raise anything.
                raise locator.refusal([]) from None
            unsteady = steadiness.changed_inputs(watch, steadiness.look_alike)
            outputs = [first, second]
            if unsteady or not steadiness.do_the_same(attempt.program, last_of_first, outputs):
                raise locator.refusal(unsteady)
        return [watch]


class _Try:
    """One program, which is given up if the function turns out to need converting."""

    def __init__(
        self,
        tracer: Tracer,
        function: Callable[[list[Value]], Any],
        specs: Sequence[paddle.static.InputSpec],
        roots: Sequence[object],
    ) -> None:
        self._tracer, self._function, self._specs, self._roots = tracer, function, specs, roots
        history = tracer.history
        self.variables = FedNumbers(
            history.changing - history.fixed if tracer.feeds_numbers else set(), tracer.shares_feeds
        )
        self.program = builder.new_program()
        self.last_forward_op = 0
        self._watches: list[Watch] = []
        self._inputs: list[Value] = []
        self._stand_in: StandIn = lambda item: item

    def again(self) -> _Try:
        return _Try(self._tracer, self._function, self._specs, self._roots)

    @contextmanager
    def tracing(self, *, keeps_state: bool = True) -> Iterator[None]:
        """Python's state is put back if it fails."""
        tracer, failure = self._tracer, None
        patches = [*tracer.patches, *self.variables.patches()]
        with ExitStack() as stack:
            stack.enter_context(framework._dygraph_guard(None))
            stack.enter_context(pir_core.program_guard(self.program, builder.new_program()))
            stack.enter_context(graph_tracing_guard(self.program))
            stack.enter_context(builder.without_false_warnings())
            stack.enter_context(tracer.history.conversions.applied())
            stack.enter_context(paddle.enable_grad())
            self._stand_in = stack.enter_context(patched_tracer(patches, training=tracer.training))
            self._inputs = [paddle.static.data(s.name, s.shape, s.dtype) for s in self._specs]
            try:
                yield
            except BaseException as error:  # Paddle's guard cleans up only after a success.
                failure = error
            unchanged = [(w.before, _unchanged(w.before)) for w in self._watches]
        # A patch in a library of models is gone now, and the forward did not make that change.
        for snapshot, places in unchanged:
            snapshot.places |= {place: place.get() for place in places}
        if failure or not keeps_state:
            for watch in reversed(self._watches):
                watch.before.restore()
            builder.disconnect(self.program)
        if failure:
            raise failure

    def call(
        self, on_line: Callable[[Any], None] | None = None, *, completing: bool = False
    ) -> tuple[Any, Watch]:
        watch, calls = Watch(self._substitute), Calls(self._tracer.history.conversions, on_line)
        self._watches.append(watch)
        try:
            with watch.watching(self._roots), calls.following():
                output = self._function([value._clone() for value in self._inputs])
                self.last_forward_op = _last_op_id()
                if completing and calls.fatal is None and calls.if_caught is None:
                    _complete(output)
        except Exception:
            if calls.fatal is None:
                raise
        if failure := calls.fatal or calls.if_caught:
            raise failure
        return output, watch

    def _substitute(self, place: heap.Place, item: Any) -> Any:
        self._tracer.history.check_read(place, item)
        return self.variables.at(place, self._stand_in(item))


def _unchanged(snapshot: heap.Snapshot) -> list[heap.Place]:
    return [place for place, item in snapshot.places.items() if place.get() is item]


def _last_op_id() -> int:
    return max((op.id() for op in ops.ops_of(paddle.static.default_main_program())), default=0)


def _complete(output: object) -> None:
    program, log = paddle.static.default_main_program(), journal.current()
    if not log.writes and not log.at_end:
        views.propagate_writes(program, log)
        return
    # What is returned has a reader too, which gets the newest value like any other.
    handles = list(_handles_in(output, set()))
    readers = [builder.pack([handle]).get_defining_op() for handle in handles]
    for action in log.at_end:
        action()
    views.propagate_writes(program, log)
    for handle, reader in zip(handles, readers, strict=True):
        if log.state_of(handle) is None:
            handle.value_assign(reader.operand_source(0))
        reader.erase()


def _handles_in(item: Any, seen: set[int]) -> Iterable[Value]:
    if id(item) in seen or isinstance(item, (type, paddle.nn.Layer)):
        return
    seen.add(id(item))
    if isinstance(item, paddle.pir.Value):
        yield from [item] if item.is_dense_tensor_type() else []
        return
    parts = (
        item.values() if isinstance(item, dict) else item if isinstance(item, (list, tuple)) else ()
    )
    for part in (*parts, *getattr(item, "__dict__", {}).values()):
        yield from _handles_in(part, seen)
