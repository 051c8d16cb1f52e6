"""The cost model against what was measured on an H100, and where a step's time goes."""

import itertools
import json
import statistics
from collections import Counter
from functools import cache, partial

import paddle
import pytest
from paddle import nn

from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.hardware import nccl, read_hardware
from paddle_pp_passes.ir import builder, kernel_ops, ops
from paddle_pp_passes.ir.distributed.topology import Mesh, Rings
from paddle_pp_passes.ir.unit import Unit
from paddle_pp_passes.ir.values import TensorType
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from tests.support import problems
from tests.support.commands import ROOT
from tests.support.reference import Problem

H100 = read_hardware("h100")
TABLES = json.loads((ROOT / "benchmarks" / "h100_rates.json").read_text())
# The width, the heads, the key heads and the MLP's width of the measured layers.
LAYERS = {
    "llama_8B": (4096, 32, 8, 14336),
    "llama_70B_mp4": (8192, 16, 2, 7168),
    "llama_70B_mp8": (8192, 8, 1, 3584),
    "llama_405B_mp8": (16384, 16, 1, 6656),
}


def microseconds(kernel, operands, results, dtype="bfloat16", **attributes):
    """Of one op, given its shapes."""
    program = builder.new_program()
    with builder.editing(program):
        given = [s and builder.state(f"x{i}", TensorType(s, dtype)) for i, s in enumerate(operands)]
        types = [shape and TensorType(shape, dtype) for shape in results]
        op = kernel_ops.insert(kernel, given, types, **attributes)
    return 1e6 * CostModel(Unit(program, device="gpu", hardware=H100)).seconds(op)


@cache
def product(rows, inputs, outputs):
    shapes = [(rows, inputs), (inputs, outputs)], [(rows, outputs)]
    return microseconds("matmul", *shapes, transpose_x=False, transpose_y=False)


def attention(kernel, batch, length, heads, key_heads, size, causal=True):
    """Forward and backward."""
    q, k = (batch, length, heads, size), (batch, length, key_heads, size)
    sums = batch, heads, length
    if kernel == "flash_attn_v3":
        run = partial(microseconds, is_causal=causal)
        forward = run(kernel, [q, k, k, *[None] * 4], [q, sums])
        return forward + run(f"{kernel}_grad", [q, k, k, q, sums, q], [q, k, k])
    run = partial(microseconds, causal=causal, return_softmax=False)
    forward = run(kernel, [q, k, k, None, None], [q, (0,), sums, (2,)])
    return forward + run(f"{kernel}_grad", [q, k, k, q, sums, (2,), None, q], [q, k, k])


def in_layers(back_end, column):
    table = TABLES["layer"]
    at = table["columns"].index(column)
    return {row[0]: row[at] for row in table["rows"] if row[1] == back_end}


def assert_near(predicted, measured, each):
    assert sum(predicted.values()) == pytest.approx(sum(measured.values()), rel=0.005)
    assert predicted == pytest.approx(measured, rel=each)


def test_the_products_of_whole_layers():
    def products(width, heads, keys, mlp):
        sides = [128 * heads] * 2 + [128 * keys] * 2 + [mlp] * 3
        turns = ((8192, width, n, 8192, width) for n in sides)
        return sum(product(*sizes[at : at + 3]) for sizes in turns for at in range(3))

    predicted = {name: products(*sizes) for name, sizes in LAYERS.items()}
    assert_near(predicted, in_layers("cudnn", "products"), 0.04)


@pytest.mark.parametrize(
    ("kernel", "back_end", "gain"), [("flash_attn", "flash2", 1), ("flash_attn_v3", "cudnn", 1.095)]
)
def test_the_attention_of_whole_layers(kernel, back_end, gain):
    predicted = {n: gain * attention(kernel, 1, 8192, *s[1:3], 128) for n, s in LAYERS.items()}
    assert_near(predicted, in_layers(back_end, "attention"), 0.09)


def test_products_of_all_shapes():
    rows = (row for row in TABLES["product_grid"]["rows"] if row[0] > 1)
    errors = [abs(product(*row[:3]) / row[3] - 1) for row in rows]
    assert statistics.median(errors) < 0.1


@pytest.mark.parametrize(
    "case", [(32, 512, 16, 16, 128), (1, 131072, 8, 1, 128), (16, 1024, 16, 16, 64)]
)
def test_attention_by_length_and_head_size(case):
    """Against one case, since a lone kernel runs at a higher clock than a layer."""
    measured = {tuple(row[:5]): sum(row[8:]) for row in TABLES["attention"]["rows"] if row[5]}
    usual, predict = (1, 8192, 32, 8, 128), partial(attention, "flash_attn_v3")
    ratio = measured[case] / measured[usual]
    assert predict(*case) / predict(*usual) == pytest.approx(ratio, rel=0.12)


@pytest.mark.parametrize(
    ("kernel", "operands", "dtype"), [("add", 2, "bfloat16"), ("softmax", 1, "bfloat16")]
)
def test_a_pass_over_memory(kernel, operands, dtype):
    measured = next(row[7] for row in TABLES["kernels"]["rows"] if row[0] == kernel)
    shape = 2**15, 2**12
    predicted = microseconds(kernel, [shape] * operands, [shape], dtype)
    assert predicted == pytest.approx(measured, rel=0.03)


def test_collectives_take_the_best_algorithm():
    def bus_rate(rounds, nbytes, members, in_node):
        moved = rounds * nbytes * (members - 1) / members
        return moved / nccl.ring_seconds(H100, rounds, nbytes, members, in_node)

    # As nccl-tests report for one node: a ring, and sums in the switch.
    assert bus_rate(1, 2**33, 8, 8) == pytest.approx(370e9, rel=0.02)
    assert bus_rate(2, 2**33, 8, 8) == pytest.approx(480e9, rel=0.03)
    assert bus_rate(1, 2**33, 16, 2) == pytest.approx(2 * 50e9, rel=0.02)
    # A tree's latency grows with the logarithm of the nodes, and a ring's with the members.
    assert nccl.ring_seconds(H100, 2, 4, 16384, 8) < 3e-4
    assert nccl.ring_seconds(H100, 1, 4, 16384, 8) > 3e-2


@pytest.mark.parametrize("ep_degree", [1, 2])
def test_a_collective_takes_as_long_as_its_slowest_group(ep_degree):
    for dp, pp, cp, mp in itertools.product(
        (2, 4, 6, 12), (1, 2, 3), (1, 2, 3), (1, 2, 3, 4, 6, 8)
    ):
        mesh = Mesh(dp, pp, mp, ep_degree, cp)
        for axis in (mesh.tensor, mesh.context, mesh.sharers, mesh.experts):
            groups = Rings(mesh).over(axis).groups
            fewest = min(min(Counter(rank // 8 for rank in each).values()) for each in groups)
            found = nccl.fewest_in_node(H100, groups[0], mesh.size)
            assert (found == axis.size) == (fewest == axis.size), (dp, pp, cp, mp, axis)
            assert found <= fewest if cp * mp % 3 == 0 else found == fewest, (dp, pp, cp, mp, axis)


def test_groups_that_do_not_line_up_with_the_nodes_use_the_network():
    def rates(mesh, group):
        model = CostModel(Unit(builder.new_program(), device="gpu", hardware=H100, mesh=mesh))
        seconds = model.collective_seconds("all_gather", 2**33, group)
        return 2**33 * (1 - 1 / len(group)) / seconds, model.pipeline_link.bytes_per_second

    near = pytest.approx((370e9, 2 * 36.7e9), rel=0.02)
    assert rates(Mesh(1, 3, 2), range(6)) == near
    assert rates(Mesh(3, 4, 2), (0, 6)) == near  # The ranks of a tied weight.
    # Ranks 6 and 7 are in one node, and 8 to 11 in the next.
    assert rates(Mesh(4, 3, 2), range(6)) == pytest.approx((2 * 50e9, 50e9), rel=0.02)


def test_a_gpus_cores_change_no_rate():
    models = (
        CostModel(Unit(builder.new_program(), device="gpu", hardware=hardware, mesh=Mesh(8)))
        for hardware in (H100, H100.model_copy(update={"cores": 2}))
    )
    assert [model.bytes_per_second for model in models] == [3350e9 * 0.916] * 2


def llama(**options):
    task = Problem(
        partial(Llama, LlamaConfig(512, 2048, 2, 16, 2048)),
        partial(problems.tokens, length=2048),
        (),
    )
    usual = {"device": "gpu", "hardware": "h100", "mix_precision": {"dtype": "bfloat16"}}
    return task.compile(**usual | {"pp_degree": 1, "accumulate_steps": 4} | options)


def test_each_change_of_the_layout_shows_in_its_own_part_of_the_step():
    steps = [
        estimate_step_time(llama(**options))
        for options in ({}, {"recompute": True, "dp_degree": 2}, {"pp_degree": 2})
    ]
    for step in steps:
        assert sum(step.breakdown) == pytest.approx(step.seconds)
        assert min(step.breakdown) >= 0
    plain, replicated, staged = (step.breakdown for step in steps)
    assert plain.recomputation == plain.communication == plain.bubble == replicated.bubble == 0
    assert replicated[:2] == pytest.approx(plain[:2])
    assert 0.2 < replicated.recomputation / (plain.products + plain.attention) < 0.45
    assert replicated.communication > 0
    # An open receive holds 2 of the 132 multiprocessors.
    assert staged.products == pytest.approx(plain.products / 2 * 132 / 130, rel=0.005)
    assert staged.bubble > 0


def test_a_reshape_copies_only_what_something_else_reads():
    class Reshaping(nn.Linear):
        def forward(self, x, y):
            own, shared = (paddle.matmul(x, self.weight) for _ in range(2))
            return (own.reshape([-1]) * shared.reshape([-1])).sum() + shared.sin().sum()

    unit = Problem(partial(Reshaping, 8, 8), problems.vectors, ()).compile(
        device="gpu", pp_degree=1
    )
    reshapes = [op for op in ops.ops_of(unit.program) if op.name() == "pd_op.reshape"]
    assert [CostModel(unit).seconds(op) > 0 for op in reshapes[:2]] == [False, True]
