"""All-to-all, even and uneven. A row's result shows which replica has worked on it."""

import numpy as np
import pytest

from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.analysis.memory.device import library_bytes
from paddle_pp_passes.analysis.places import Places
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.errors import CompileError, VerificationError
from paddle_pp_passes.ir import builder
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.values import TensorType
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.plan.verify import verify
from paddle_pp_passes.runtime.launch.rank_process import launched_rank
from paddle_pp_passes.targets.cuda.environment import SETTINGS, all_to_all_settings
from tests.analysis.memory.probes import estimated_and_measured
from tests.support.exchanges import Routed, SendRowsHome, routed
from tests.support.gpus import no_host_waits
from tests.support.plans import ops_in
from tests.support.reference import assert_trains_like_plain_paddle as assert_trains
from tests.support.reference import cut, plain_step, sgd, weights_of
from tools.virtual_gpu import driver

ROWS = 4


def even(ranks):
    return routed(lambda _: np.arange(ROWS) // (ROWS // ranks), ROWS)


def uneven(ranks):
    """In some micro-batches a rank gets no row from a peer, or none at all."""
    return routed(lambda rng: rng.integers(0, rng.choice([1, 1, ranks]), ROWS), ROWS)


def train(problem, ranks, **options):
    passes = [SendRowsHome(even=problem is even)]
    sizes = {"samples": 3 * ROWS, "microbatch_size": ROWS, "dp_degree": ranks}
    pipe, _ = assert_trains(problem(ranks), steps=2, extra_passes=passes, **sizes, **options)
    pipe.close()


def gpu_units(problem, ranks=(0,)):
    model, options = Routed(), PipelineOptions(device="gpu", dp_degree=2, hardware="h100")
    passes = [SendRowsHome(even=problem is even)]
    compiler = Compiler(model, sgd(model), problem(2).input_spec(ROWS), options, passes)
    return [compiler.training(rank) for rank in ranks]


def test_the_uneven_batches_leave_a_rank_without_rows():
    batches = [uneven(2).batch(3 * ROWS, seed=[step, each]) for step in (0, 1) for each in (0, 1)]
    to_rank_1 = np.array([homes for *_, homes in batches]).reshape(2, 2, 3, ROWS).sum((1, 3))
    assert to_rank_1.min() == 0 < to_rank_1.max()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("problem", [even, uneven])
def test_gradients_on_cpu_ranks(problem):
    train(problem, 4)


@pytest.mark.ranks(4)
def test_uneven_rows_in_a_pipeline_with_a_split_backward():
    train(uneven, 2, pp_degree=2, schedule_mode="ZBH1")


@pytest.mark.gpus(2)
def test_the_even_form_never_makes_the_host_wait():
    with no_host_waits():
        train(even, 2, device="gpu")


@pytest.mark.gpus(4)
def test_the_uneven_form_waits_only_for_its_counts_while_sends_are_open():
    if driver.is_active():
        driver.take_host_waits()
    train(uneven, 2, pp_degree=2, device="gpu")
    if driver.is_active():
        waits = {wait.partition(" in job")[0] for wait in driver.take_host_waits() if "F" in wait}
        assert waits == {"a copy to the host", "a stream sync"}


def rounded_rows_travel(device):
    """The reference rounds where the rows are on the wire."""

    class Rounding(Routed):
        def forward(self, x, y, homes):
            x, factor = self.first(x), homes.astype(x.dtype).unsqueeze(1) + 0.75
            for layer in self.layers:
                here = x.astype("bfloat16").astype("float32") @ layer.weight * factor
                x = x + here.astype("bfloat16").astype("float32").tanh()
            return (x - y).square().mean()

    problem, reference = uneven(2), Rounding()
    passes = [SendRowsHome(even=False, wire="bfloat16")]
    options = {"dp_degree": 2, "accumulate_steps": 2, "device": device, "extra_passes": passes}
    pipe = problem.pipeline(microbatch_size=ROWS, **options)
    reference.set_state_dict(before := weights_of(pipe))
    batches = [problem.batch(2 * ROWS, seed=[1, replica]) for replica in (0, 1)]
    expected = plain_step(reference, sgd(reference), [m for b in batches for m in cut(b, 2)])
    np.testing.assert_allclose(pipe.step(*batches[pipe.dp_rank]), expected, rtol=1e-5)
    for key, weight in weights_of(pipe).items():
        change = before[key] - weights_of(reference)[key]
        np.testing.assert_allclose(before[key] - weight, change, atol=1e-5 * np.abs(change).max())
    pipe.close()


@pytest.mark.ranks(2)
def test_bfloat16_on_cpu_ranks():
    rounded_rows_travel("cpu")


@pytest.mark.gpus(2)
def test_bfloat16_on_gpus():
    rounded_rows_travel("gpu")


def test_the_uneven_form_drains_nothing_and_its_copy_is_ordered():
    (unit,) = gpu_units(uneven)
    assert not any(Places(unit.plans[0]).drains.values())
    streams.await_events(ops_in(unit, "stage0.F", "memcpy_d2h")[0], ())
    with pytest.raises(VerificationError, match=r"memcpy_d2h.* on download_stream .* no event"):
        verify([unit])


def test_the_verifier_refuses_ranks_that_exchange_different_tensors():
    units = gpu_units(even, ranks=(0, 1))
    verify(units)
    with builder.editing(units[1].plans[0].programs["stage0.B"].program):
        builder.retype(ops_in(units[1], "stage0.B", "all_to_all")[0].operand_source(0), "float64")
    with pytest.raises(
        VerificationError, match=r"all_to_all of float32.* meet all_to_all of float64"
    ):
        verify(units)


def test_its_time_is_that_of_the_slowest_link_with_its_share_of_the_bytes():
    model, nbytes = CostModel(*gpu_units(even)), 2**30
    near, far = (model.collective_seconds("all_to_all", nbytes, range(n)) for n in (8, 32))
    assert near == pytest.approx(nbytes * 7 / 8 / (450e9 * 0.82), rel=0.02)
    assert far == pytest.approx(nbytes * 24 / 32 / 50e9, rel=0.02)


def test_it_gets_more_channels_unless_the_user_has_chosen():
    assert all_to_all_settings(SETTINGS) == {"NCCL_MAX_P2P_NCHANNELS": "16"}
    assert all_to_all_settings({"NCCL_MAX_P2P_NCHANNELS": "4"}) == {}


def test_rows_that_do_not_divide_are_refused():
    with builder.editing(builder.new_program()), pytest.raises(CompileError, match="among 2 ranks"):
        collectives.all_to_all(builder.feed("x", TensorType((3, 8), "float32")), 1, 2)


def test_the_estimate_has_nccls_connections_to_the_peer():
    (unit,) = gpu_units(even)
    without = library_bytes(unit.hardware, unit.rings.all(), 0)["NCCL"]
    assert estimate_memory(unit).ranks[0].added["NCCL"] - without == 16 * 12 * 2**20


@pytest.mark.ranks(2)
def test_the_estimate_of_uneven_rows_is_the_peak_when_all_go_to_one_rank():
    problem, passes = routed(lambda _: [0] * ROWS, ROWS), [SendRowsHome(even=False)]
    options = {"dp_degree": 2, "accumulate_steps": 2, "microbatch_size": ROWS}
    options["expert_imbalance"] = 2
    (estimated, _), (measured, _) = estimated_and_measured(
        problem, sgd, problem.batch(2 * ROWS), extra_passes=passes, **options
    )
    assert estimated == measured if launched_rank() == 0 else estimated >= measured
