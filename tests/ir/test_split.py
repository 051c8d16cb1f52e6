"""The general tools for cutting any PIR program."""

import numpy as np
import paddle
import pytest
from paddle.base import core

import paddle_pp_passes as pp
from paddle_pp_passes.frontend.tracer.patches import patched_tracer
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.step.plan import Job, RankPlan
from paddle_pp_passes.ir.values import TensorType
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.runtime.executor import Executor, in_program_order
from paddle_pp_passes.schedule import Kind
from tests.support.plans import Alone

RESULT = state.result_name(0)
X = np.arange(6, dtype="float32").reshape(2, 3) / 6


@pytest.fixture
def program():
    """Begins with data, exp, sin and shape."""
    program = builder.new_program()
    with builder.editing(program):
        grown = paddle.static.data("x", [None, 3]).exp()
        total = grown.sin() + paddle.shape(grown)[0].astype("float32")
        builder.output(paddle.concat([total, total]), RESULT)
    return program


def run(subprograms):
    programs = {f"subprogram{index}": subprogram for index, subprogram in enumerate(subprograms)}
    kept = frozenset().union(*(subprogram.outputs for subprogram in subprograms))
    jobs = tuple(Job(0, Kind.F, 0, name, kept | {"x"}) for name in programs)
    scope = core.Scope()
    executor = Executor(Alone(RankPlan(0, programs, jobs)), scope, device_for("cpu"))
    with in_program_order():
        (result,) = executor.run_to_totals([{"x": X}])[RESULT]
    return result


def test_pieces_compute_what_the_program_does_wherever_it_is_cut(program):
    text = str(program)
    expected = np.tile(np.sin(np.exp(X)) + 2, (2, 1))
    for index in range(1, len(ops.ops_of(program))):
        np.testing.assert_allclose(run(pp.split_program(program, [index])), expected, rtol=1e-6)
    assert str(program) == text


def test_each_piece_states_its_inputs_and_outputs(program):
    first, second = pp.split_program(program, [3])
    assert (first.inputs, first.outputs) == ({"x"}, {"exp#0", "sin#0"})
    assert (second.inputs, second.shape_inputs, second.outputs) == (
        {"sin#0"},
        {"exp#0"},
        {RESULT},
    )


def test_pruning_keeps_a_range(program):
    subprogram = pp.prune_program(program, 2, 3)
    assert [ops.short_name(op) for op in ops.ops_of(subprogram.program)] == ["sin", "shadow_output"]
    assert (subprogram.inputs, subprogram.outputs) == ({"exp#0"}, {"sin#0"})


def test_shape_only_values(program):
    all_ops = ops.ops_of(program)
    assert [v.get_defining_op().name() for v in pp.shape_only_values(all_ops[3:])] == ["pd_op.exp"]
    assert pp.shape_only_values(all_ops) == []


@pytest.mark.parametrize(("indices", "message"), [([99], "outside"), ([3, 2], "must rise")])
def test_bad_indices_are_refused(program, indices, message):
    with pytest.raises(pp.Error, match=message):
        pp.split_program(program, indices)


def test_handles_to_arguments_own_their_memory():
    """Paddle's own are one object per address, which crashed the tracing of nested loops."""
    program = builder.new_program()
    with builder.editing(program):
        kind = builder.feed("x", TensorType((2,), "float32")).type()
    block = program.global_block()
    block.add_kwarg("named", kind), block.add_arg(kind)
    with patched_tracer():
        pairs = [(block.args()[0], block.args()[0])]
    pairs.append((ops.arguments_of(program)["named"], ops.arguments_of(program)["named"]))
    assert all(first is not second and first.is_same(second) for first, second in pairs)
