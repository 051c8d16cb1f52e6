"""The backward of an `if` or a `while`: a region that runs the body again, and pulls back.

Paddle's own rule saves inner values on stacks, which cannot pass from one job to another, and it
gives wrong gradients for a region inside a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import paddle

from paddle_pp_passes.autodiff.reach import (
    NEVER,
    NO_FLOW,
    Flow,
    Reach,
    as_flag,
    by_flag,
    either,
    key_of,
    shared,
)
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.values import Operation, Value, ValueId, dtype_name, is_float, value_id
from paddle_pp_passes.paddle_internals.private import pir

PullBack = Callable[[list[Operation], Sequence[Value], Sequence[Flow], Sequence[Value]], list[Flow]]
"""Given ops, their results and those results' gradients, inserts the gradients of their inputs."""


def region_gradients(
    op: Operation, result_flows: Sequence[Flow], pull_back: PullBack
) -> list[tuple[Value, Flow]]:
    """Insert the backward of `op`, and return each input with a term of its gradient."""
    _check_replayable(op)
    rule = _loop_gradients if op.name() == ops.WHILE else _branch_gradients
    return rule(op, result_flows, pull_back)


def _check_replayable(op: Operation) -> None:
    for inner in ops.nested_ops(op):
        if inner.num_regions() and inner.name() not in (ops.IF, ops.WHILE):
            raise NotImplementedError(f"there is no rule for {inner.name()}; use a PyLayer")
        if not inner.num_regions() and ops.is_random(inner):
            raise NotImplementedError(f"{ops.describe(inner)} draws random numbers inside it")
        if any(value.is_dense_tensor_array_type() for value in ops.inputs(inner)):
            raise NotImplementedError("it uses a list of tensors; write to one tensor instead")
    if any(op.name() == ops.WHILE or not value.stop_gradient for value in ops.mutated(op)):
        raise NotImplementedError("it overwrites, in place, a value from outside")


def _branch_gradients(
    op: Operation, result_flows: Sequence[Flow], pull_back: PullBack
) -> list[tuple[Value, Flow]]:
    inputs = _active(ops.inputs(op))
    # What it overwrites are private copies of buffers; see `mutation`.
    fresh = {value_id(v): builder.clone(v.get_defining_op()).result(0) for v in ops.mutated(op)}
    backward = pir.build_if_op(op.operand_source(0))
    blocks = backward.true_block(), backward.false_block()
    sides = []
    for body, block in zip(op.blocks(), blocks, strict=True):
        with block:
            body_ops, results = _inline(body, fresh)
            sides.append(pull_back(body_ops, results, result_flows, inputs))
    # Inputs that the branches reach alike share a flag, and need none if the branches agree.
    kinds = [(key_of(a.reach), key_of(b.reach)) for a, b in zip(*sides, strict=True)]
    flagged = {kind: index for index, kind in enumerate(kinds) if kind[0] != kind[1]}
    for flows, block in zip(sides, blocks, strict=True):
        with block:
            gradients = map(_own_tensor, (flow.gradient for flow in flows), inputs)
            pir.cf_yield([*gradients, *(as_flag(flows[i].reach) for i in flagged.values())])
    backward.update_output()
    made = list(backward.results())
    flags = dict(zip(flagged, map(by_flag, made[len(inputs) :]), strict=True))
    outer = {key for flow in result_flows for key in flow.reach or ()}

    def in_both(a: Reach, b: Reach) -> Reach:
        """A flag that is made in a branch cannot be read after it."""
        both = shared(a, b)
        return both and {key: flag for key, flag in both.items() if key in outer}

    return [
        (value, Flow(gradient, either([in_both(a.reach, b.reach), flags.get(kind, {})])))
        for value, gradient, kind, a, b in zip(inputs, made, kinds, *sides, strict=False)
    ]


def _loop_gradients(
    op: Operation, result_flows: Sequence[Flow], pull_back: PullBack
) -> list[tuple[Value, Flow]]:
    (body,) = op.blocks()
    outer = _active(pir.get_used_external_value(body))
    floats = [
        index for index, argument in enumerate(ops.block_arguments(body)) if is_float(argument)
    ]
    # The loop may overwrite its first values, which are private copies for that reason.
    condition, *starts = (
        builder.clone(value.get_defining_op()).result(0) for value in op.operands_source()
    )
    histories = [paddle.tensor.create_array(dtype_name(value.dtype)) for value in starts]

    def record(turn: Value, *carried: Value) -> list[Value]:
        for value, history in zip(carried, histories, strict=True):
            paddle.tensor.array_write(value, turn, history)
        _, (again, *following) = _inline(
            body, dict(zip(map(value_id, ops.block_arguments(body)), carried, strict=True))
        )
        return [again, turn + 1, *following]

    turns, *ends = _loop(condition, [paddle.zeros([1], "int64"), *starts], record)

    own, count = len(floats), len(floats) + len(outer)
    passes_through: list[bool] = []

    def step_back(turns_left: Value, *carried: Value) -> list[Value]:
        """It carries the inputs' gradients, and then their flags."""
        gradients, flags = carried[:count], carried[count:]
        turn = turns_left - 1
        values = [paddle.tensor.array_read(history, turn) for history in histories]
        for value, argument in zip(values, ops.block_arguments(body), strict=True):
            value.set_type(argument.type())
            value.stop_gradient = not is_float(value)
        body_ops, (_, *results) = _inline(
            body, dict(zip(map(value_id, ops.block_arguments(body)), values, strict=True))
        )
        inputs = [values[index] for index in floats] + outer
        given = [Flow(gradients[index], by_flag(flags[index])) for index in range(own)]
        found = pull_back(body_ops, [results[i] for i in floats], given, inputs)
        pairs = zip(flags[:own], found, strict=False)
        passes_through.extend(value_id(flag) in (flow.reach or {}) for flag, flow in pairs)
        passed_on = list(map(_own_tensor, (flow.gradient for flow in found[:own]), inputs))
        terms = zip(gradients[own:], (flow.gradient for flow in found[own:]), strict=True)
        sums = [a if b is None else a + b for a, b in terms]
        reaches = [flow.reach for flow in found[:own]]
        reaches += [either([by_flag(flags[i]), found[i].reach]) for i in range(own, count)]
        return [turn > 0, turn, *passed_on, *sums, *map(as_flag, reaches)]

    incoming = [*(result_flows[index] for index in floats), *[NO_FLOW] * len(outer)]
    likes = [ends[index] for index in floats] + outer
    seeds = list(map(_own_tensor, (flow.gradient for flow in incoming), likes))
    seeds += [as_flag(flow.reach) for flow in incoming]
    _, *made = _loop(turns > 0, [turns, *seeds], step_back)
    flows = []
    for index, value in enumerate([op.operand_source(1 + i) for i in floats] + outer):
        # What every turn hands on is reached however many turns there are.
        anyway = incoming[index].reach if index < own and passes_through[index] else NEVER
        flows.append((value, Flow(made[index], either([anyway, by_flag(made[count + index])]))))
    return [pair for pair in flows if not pair[0].stop_gradient]


def _loop(condition: Value, starts: list[Value], turn: Callable[..., list[Value]]) -> list[Value]:
    """`turn` maps the carried values to the next condition and the next values."""
    loop = pir.build_while_op(condition, starts)
    with loop.body() as block:
        following = turn(*ops.block_arguments(block))
        pir.cf_yield(list(map(_own_tensor, following, [condition, *starts])))
    return list(loop.as_operation().results())


def _inline(body: object, known: Mapping[ValueId, Value]) -> tuple[list[Operation], list[Value]]:
    """Insert a copy of a block's ops; return them, and what the block yields."""
    copies = dict(known)
    *body_ops, final = body.ops  # type: ignore[attr-defined]
    inlined = []
    for op in body_ops:
        inlined.append(builder.clone(op, lambda value: copies.get(value_id(value), value)))
        copies.update(zip(map(value_id, op.results()), inlined[-1].results(), strict=True))
    return inlined, [copies.get(value_id(value), value) for value in final.operands_source()]


def _active(values: Sequence[Value]) -> list[Value]:
    return list({value_id(v): v for v in values if is_float(v) and not v.stop_gradient}.values())


def _own_tensor(value: Value | None, like: Value) -> Value:
    """A copy of `value`, or zeros, with exactly the type of `like`."""
    result = paddle.zeros_like(like) if value is None else builder.copy(value)
    result.set_type(like.type())
    return result
