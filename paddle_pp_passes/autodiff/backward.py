"""Appending the backward ops, with Paddle's own rules, one forward op at a time.

`paddle.static.gradients` takes time quadratic in the program, and does not say which forward op a
backward op came from. Here gradients are also summed as soon as they exist, so that one tensor
crosses a cut, and a weight's gradient is kept as one term per use, so that none has to.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from paddle_pp_passes.autodiff import empty
from paddle_pp_passes.autodiff.activity import mark_active_values
from paddle_pp_passes.autodiff.kernel_gradients import kernel_gradients
from paddle_pp_passes.autodiff.own_rules import own_gradients
from paddle_pp_passes.autodiff.reach import NEVER, Flow, Reach, either
from paddle_pp_passes.autodiff.region_gradients import region_gradients
from paddle_pp_passes.errors import CompileError
from paddle_pp_passes.frontend.mutation import copy_loop_operands
from paddle_pp_passes.ir import builder, grouped, ops, own_gradient
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.labels import Label, Role
from paddle_pp_passes.ir.split import tensor_inputs
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.values import (
    Operation,
    Program,
    Value,
    ValueId,
    dtype_name,
    is_float,
    is_tensor,
    value_id,
)
from paddle_pp_passes.paddle_internals.private import backward_utils, core, ir_backward, pir

_PACKING = (ops.COMBINE, "builtin.split")


def append_backward(
    program: Program, loss: Value, seed: Value, weights: Sequence[Value]
) -> dict[ValueId, tuple[list[Value], Reach]]:
    """Within `editing(program)`. By each weight's id: its gradient's terms, and when it has any."""
    forward = ops.ops_of(program)
    weight_ids = set(map(value_id, weights))
    mark_active_values(forward, weight_ids)
    tape = _Tape(seed, weight_ids, empty.products_that_may_be_empty(forward))
    tape.add(loss, seed)
    has_halves = any(_is_half(value) for op in forward for value in op.results())
    for op in tape.path_to_loss(forward):
        label = replace(Label.of(op), role=Role.BACKWARD)
        halves = _half_precision_values(op, tape) if has_halves else []
        with builder.seen_as_float32(halves), builder.inserting(label) as added:
            tape.differentiate(op)
        if halves:
            _narrow_gradients(op, tape, added, dtype_name(halves[0].dtype))
        for region in (new for new in added if new.num_regions()):
            copy_loop_operands(region, label)
            for feed in [inner for inner in ops.nested_ops(region) if ops.feed_name(inner)]:
                feed.move_before(region)  # A job takes feeds in its outermost block.
                label.apply(feed)
    return {value_id(weight): (tape.terms_of(weight), tape.reach_of(weight)) for weight in weights}


class _Tape:
    """The gradients found so far in the block that is being built."""

    def __init__(
        self, seed: Value, unsummed: Iterable[ValueId] = (), may_be_empty: Iterable[int] = ()
    ) -> None:
        self._seed = seed
        self._may_be_empty = set(may_be_empty)
        self._block = pir.get_current_insertion_point().block()
        self._state = backward_utils.State(self._block)
        self._terms = self._state.value_to_valuegrad
        self._unsummed = set(unsummed)
        self._reaches: dict[ValueId, Reach] = {}  # Empty until a region has been passed.
        self._scratch = builder.new_program()

    def terms_of(self, value: Value) -> list[Value]:
        terms = self._terms[value] if value in self._terms else []  # noqa: SIM401
        return [term for term, *_ in terms if term is not None and term.initialized()]

    def gradient_of(self, value: Value) -> Value | None:
        terms = self.terms_of(value)
        if len(terms) > 1:
            terms = [sum(terms[1:], terms[0])]
            self._terms[value] = [terms]
        return terms[0] if terms else None

    def add(self, value: Value, term: Value) -> None:
        self._terms[value] = [[each] for each in (*self.terms_of(value), term)]

    def reach_of(self, value: Value) -> Reach:
        return self._reaches.get(value_id(value)) if self.terms_of(value) else NEVER

    def flow_of(self, value: Value) -> Flow:
        return Flow(self.gradient_of(value), self.reach_of(value))

    def add_flow(self, value: Value, flow: Flow) -> None:
        if flow.gradient is not None and not value.stop_gradient:
            self._reaches[value_id(value)] = either([self.reach_of(value), flow.reach])
            self.add(value, flow.gradient)

    @contextmanager
    def _passing_on_reach(self, op: Operation) -> Iterator[None]:
        """An input that gets a term within this block is reached if a result of `op` is."""
        inputs = list(filter(is_tensor, tensor_inputs(op))) if self._reaches else []
        written = (*ops.tensor_results(op), *ops.mutated(op)) if inputs else ()
        reach = either(map(self.reach_of, written))
        before = [(self.reach_of(v), list(map(value_id, self.terms_of(v)))) for v in inputs]
        yield
        for value, (earlier, terms) in zip(inputs, before, strict=True):
            if terms != list(map(value_id, self.terms_of(value))):
                self._reaches[value_id(value)] = either([earlier, reach])

    def path_to_loss(self, forward: Sequence[Operation]) -> Iterator[Operation]:
        """Last op first, those that have a gradient by the time that they are reached."""
        for op in reversed(forward):
            if op.name() not in _PACKING and not ops.is_source(op):
                written = (*ops.tensor_results(op), *ops.mutated(op))
                if any(map(self.terms_of, written)):
                    yield op

    def differentiate(self, op: Operation) -> None:
        try:
            if op.num_regions() and not own_gradient.is_rule(op):
                self._apply_region_rule(op)
            else:
                with self._passing_on_reach(op):
                    self._apply_rule(op)
        except (ValueError, RuntimeError, NotImplementedError) as error:
            raise CompileError(f"cannot differentiate {ops.describe(op)}: {error}") from error
        for value in filter(is_tensor, tensor_inputs(op)):
            if value.stop_gradient:  # A custom op's rule gives every input a gradient.
                self._terms[value] = []
            elif value_id(value) not in self._unsummed:
                self.gradient_of(value)

    def _apply_rule(self, op: Operation) -> None:
        if rule := collectives.collective(op.name()).gradient:
            gradient, operand = self.gradient_of(op.result(0)), op.operand_source(0)
            if gradient is not None and not operand.stop_gradient:
                self.add(operand, rule(op, gradient))
        elif op.name() in (grouped.PRODUCT, grouped.TRANSPOSED):
            for value, term in grouped.gradients(op, *self.terms_of(op.result(0))):
                self.add(value, term)
        elif op.num_regions() or (op.id() in self._may_be_empty and empty.applies_to(op)):
            self._apply_own_rule(op)
        else:
            self._apply_paddle_rule(op)

    def _apply_region_rule(self, op: Operation) -> None:
        if not all(value.stop_gradient for value in ops.inputs(op)):
            flows = list(map(self.flow_of, op.results()))
            for value, flow in region_gradients(op, flows, partial(_pull_back, self._seed)):
                self.add_flow(value, flow)

    def _apply_own_rule(self, op: Operation) -> None:
        if all(value.stop_gradient for value in ops.inputs(op)):
            return
        gradients = list(map(self.gradient_of, op.results()))
        if own_gradient.is_rule(op):
            terms = own_gradients(op, gradients, self._seed)
        else:
            terms = list(empty.product_gradients(op, *self.terms_of(op.result(0))))
        for value, term in terms:
            if not value.stop_gradient:
                self.add(value, term)

    def _apply_paddle_rule(self, op: Operation) -> None:
        if not backward_utils.op_has_vjp(op) and core.is_forward_only(op):
            return
        if traits_of(op).is_gpu_only:
            for value, term in kernel_gradients(op, list(map(self.gradient_of, op.results()))):
                self.add(value, term)
            return
        if any(value.is_dense_tensor_array_type() for value in ops.inputs(op)):
            raise NotImplementedError("it uses a tensor array; write to one tensor instead")
        if op.name() == "pd_op.embedding":
            # Accumulators are dense, and a dense gradient adds up to the same.
            op.set_bool_attr("sparse", False)
        # Paddle lists the whole block for each op, so give it an empty one to write to.
        scratch = self._scratch.global_block()
        ir_backward.append_backward_ops(
            *(None, None, None, scratch, scratch, [op], backward_utils.ValueSet(), [], self._state),
            *(backward_utils.ValueDict(), backward_utils.ValueDict()),
        )
        for new in scratch.ops:
            self._block.move_op_to_block_end(new)


def _pull_back(
    seed: Value,
    body: list[Operation],
    results: Sequence[Value],
    flows: Sequence[Flow],
    inputs: Sequence[Value],
) -> list[Flow]:
    tape = _Tape(seed)
    for result, flow in zip(results, flows, strict=True):
        tape.add_flow(result, flow)
        tape.gradient_of(result)
    for op in tape.path_to_loss(body):
        tape.differentiate(op)
    return list(map(tape.flow_of, inputs))


def _half_precision_values(op: Operation, tape: _Tape) -> list[Value]:
    """Those around `op`. A CPU build refuses to make most half-precision grad ops."""
    own = [value for value in (*tensor_inputs(op), *ops.tensor_results(op)) if _is_half(value)]
    if not own or op.name() == "pd_op.cast":
        return []
    return own + [term for value in own for term in tape.terms_of(value)]


def _narrow_gradients(op: Operation, tape: _Tape, added: list[Operation], dtype: str) -> None:
    wide_operands = (value for value in tensor_inputs(op) if not _is_half(value))
    wide = {value_id(term) for value in wide_operands for term in tape.terms_of(value)}
    for new in (new for new in added if not ops.is_source(new)):
        for value in filter(is_float, ops.outputs(new)):
            if value_id(value) not in wide:
                builder.retype(value, dtype)
        if (
            new.name() in ops.UNPACKING
            and (half := next(filter(_is_half, new.results()), None)) is not None
        ):
            # The executor takes the parts' dtypes from their vector, whatever their own are.
            vector = new.operand_source(0)
            parts = vector.type().as_vec_type().as_list()
            types = [pir.create_shaped_type(half.type(), list(part.shape)) for part in parts]
            vector.set_type(pir.create_vec_type(types))


def _is_half(value: Value) -> bool:
    return is_tensor(value) and dtype_name(value.dtype) in ("float16", "bfloat16")
