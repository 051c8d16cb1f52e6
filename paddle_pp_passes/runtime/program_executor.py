"""One sub-program on Paddle's standalone executor, which all micro-batches take turns on."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.split import SubProgram
from paddle_pp_passes.ir.step.segments import Segment, skip_gc_sets
from paddle_pp_passes.ir.values import is_tensor
from paddle_pp_passes.paddle_internals.private import core

Values = dict[str, Any]
"""A micro-batch's `core.DenseTensor`s. One that was freed keeps its shape, which ops may read."""


class ProgramExecutor:
    """States resolve through `scope`. The variables in `kept` outlive a run.

    Its segments are the jobs of one `core.Plan`, so they share their variables and their events.
    """

    def __init__(
        self,
        name: str,
        subprogram: SubProgram,
        kept: Collection[str],
        scope: Any,
        place: Any,
        segments: Sequence[Segment] = (),
    ) -> None:
        _check_takes_only_tensors(name, subprogram)
        all_ops = ops.ops_of(subprogram.program)
        self._has_regions = any(op.num_regions() for op in all_ops)
        self.feeds = {
            feed: core.CPUPlace() if builder.is_host_feed(op) else place
            for op in all_ops
            if (feed := ops.feed_name(op))
        }
        """Where each of its feeds belongs."""
        self._place = place

        plan = _core_plan(name, segments or [Segment.of(subprogram)], kept)
        self._parent = scope.new_scope()
        for each in subprogram.inputs | subprogram.shape_inputs:
            self._parent.var(each)  # The executor looks for its arguments when it is made.
        self._executor = core.StandaloneExecutor(builder.as_any_place(place), plan, self._parent)
        (self._scope,) = _child_scopes(self._parent)

        def tensors(names: Collection[str]) -> list[tuple[str, Any]]:
            return [(each, self._scope.find_var(each).get_tensor()) for each in names]

        self._inputs, self._shapes = tensors(subprogram.inputs), tensors(subprogram.shape_inputs)
        outputs = tensors(subprogram.outputs - subprogram.states)
        self._leaving = outputs + [pair for pair in self._inputs if pair[0] in kept]
        self._cleared = [tensor for _, tensor in self._inputs + self._shapes + outputs]
        self._strays: dict[str, Any] = {}
        self._has_run = False

    def run(self, values: Values, spares: list[Any]) -> None:
        """Move in what the program reads from `values`, and move out what it keeps or makes.

        Moving copies no data, and leaves no reference that would keep the memory allocated. The
        form of sharing that checks its source would refuse a tensor that is only a shape.
        `spares` are empty tensors to use again, which is faster than making them.
        """
        if not self._has_run:
            self._strays = self._find_strays(values)
        for name, place in self._strays.items():
            values[name] = values[name]._copy(place)
        for name, tensor in self._inputs:
            tensor._share_data_nocheck_with(values[name])
            values[name]._clear()
        for name, tensor in self._shapes:
            tensor._share_data_nocheck_with(values[name])
        self._executor.run([], False)
        for name, tensor in self._leaving:
            if name not in values:
                values[name] = spares.pop() if spares else core.DenseTensor()
            values[name]._share_data_nocheck_with(tensor)
        for tensor in self._cleared:
            tensor._clear()
        if not self._has_run:
            self._has_run, leftovers = True, self._find_leftovers()
            self._cleared += leftovers
            for tensor in leftovers:
                tensor._clear()

    def _find_strays(self, values: Values) -> dict[str, Any]:
        """The inputs that are not where the program expects them, and where that is.

        Paddle runs an op on the host if the device has no kernel for it, which no plan shows.
        """
        expected = {name: self.feeds.get(name, self._place) for name, _ in self._inputs}
        return {
            name: place
            for name, place in expected.items()
            if values[name]._is_initialized() and not values[name]._place()._equals(place)
        }

    def _find_leftovers(self) -> list[Any]:
        """Tensors that the executor does not free.

        One may share memory with an output, which the next micro-batch would then overwrite.
        """
        tensors = [tensor for _, tensor in _tensors(self._scope) if tensor._is_initialized()]
        regions = _descendants(self._scope) if self._has_regions else ()
        return tensors + [tensor for scope in regions for _, tensor in _tensors(scope)]

    def close(self) -> None:
        self._executor = None
        self._inputs = self._shapes = self._leaving = self._cleared = []
        for scope in (self._scope, self._parent):
            scope.erase(scope.local_var_names())


def _core_plan(name: str, segments: Sequence[Segment], kept: Collection[str]) -> Any:
    programs = {f"{name}/{number}": each.program for number, each in enumerate(segments)}
    jobs = list(map(core.Job, programs))
    for job, skip_gc in zip(jobs, skip_gc_sets(segments, kept), strict=True):
        job.set_micro_batch_id(0)
        job.set_skip_gc_vars(skip_gc)
    return core.Plan(jobs, programs)


def _check_takes_only_tensors(name: str, subprogram: SubProgram) -> None:
    for value in ops.arguments_of(subprogram.program).values():
        if not value.persistable and not is_tensor(value):
            raise CompileError(
                f"{ops.describe(value.all_used_ops()[0])} in {name} needs a {value.type()} from "
                "another job, and only dense tensors can pass between jobs"
            )


def _child_scopes(scope: Any) -> list[Any]:
    """Python takes these over although their parent owns them, so they must never be dropped."""
    children = list(scope._kids())
    for child in children:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(child))
    return children


def _descendants(scope: Any) -> Iterator[Any]:
    for child in _child_scopes(scope):
        yield child
        yield from _descendants(child)


def _tensors(scope: Any) -> Iterator[tuple[str, Any]]:
    for name in scope.local_var_names():
        try:
            yield name, scope.find_var(name).get_tensor()
        except ValueError:  # A vector of tensors, an array or a stack.
            continue
