"""Where the copies are placed, what they cost, and what becomes of a plan that lacks a wait."""

import contextlib
from functools import partial

import numpy as np
import pytest

from paddle_pp_passes.analysis.cost.offload import HostQueues, Trip
from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.memory import estimate_memory, judgement
from paddle_pp_passes.analysis.plan_sizes import PlanSizes
from paddle_pp_passes.errors import RunError, VerificationError
from paddle_pp_passes.hardware import read_hardware
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.distributed.host_copies import Move, move_of
from paddle_pp_passes.ir.step.segments import begin_segment
from paddle_pp_passes.ir.step.slots import Slots
from paddle_pp_passes.passes.plan.verify import verify
from paddle_pp_passes.schedule import Kind
from paddle_pp_passes.yaml_files import dump_yaml
from tests.support.plans import gpu_unit, ops_in
from tests.support.problems import MLP, SMALL_MLP, vectors
from tests.support.reference import Problem, clipped_adamw, plain_step, sgd, weights_of
from tools.virtual_gpu import driver

LARGE = Problem(partial(MLP, 12, 4096), partial(vectors, width=4096), free_axes=())


def large_unit(**options):
    options = {"hardware": "h100", "schedule_mode": "1F1B", "accumulate_steps": 4, **options}
    return LARGE.compile(clipped_adamw, microbatch_size=4096, device="gpu", **options)


def with_host(folder, **host):
    values = read_hardware("h100").model_dump(exclude_none=True) | {"host": host}
    (file := folder / "host.yaml").write_text(dump_yaml(values))
    return str(file)


def test_activations_leave_only_as_far_as_the_link_hides_them(tmp_path):
    kept = large_unit(pp_degree=2)
    seconds, moved = estimate_step_time(kept).seconds, []
    for rate in (1e6, 15e9, 1e12):
        hardware = with_host(tmp_path, bytes_per_second=rate)
        unit = large_unit(pp_degree=2, offload=["activations"], hardware=hardware)
        assert estimate_step_time(unit).seconds == pytest.approx(seconds, rel=2e-3)
        moved.append(estimate_memory(unit).ranks[0])
    none, some, most = moved
    assert none.host_bytes == 0 < some.host_bytes < most.host_bytes
    assert estimate_memory(kept).peak_bytes == none.peak_bytes > some.peak_bytes > most.peak_bytes
    assert Slots(unit.plans[0]).counts == {0: 2}


def test_a_forward_in_parts_waits_for_no_copy_while_a_later_one_is_under_way():
    unit = large_unit(pp_degree=2)
    model = CostModel(unit, PlanSizes(unit))
    queues = HostQueues(model, {Kind.F: ops_in(unit, "stage0.F")})
    work = list(map(model.seconds, queues.ops_of(Kind.F)))
    trips = [Trip({}, 1, 1, sum(work) / 5, leaves, {}) for leaves in (0, 0, len(work) - 1)]
    first, second, last = (at for _, at in queues.waits(trips))
    assert first < second < last
    assert [at for _, at in queues.waits(trips, in_parts=True)] == [second, second, last]


def test_the_optimizers_state_crosses_the_link_both_ways_at_once():
    kept, moved = large_unit(), large_unit(offload=["optimizer"])
    (before,), (after,) = estimate_memory(kept).ranks, estimate_memory(moved).ranks
    assert after.host_bytes == 2 * 4 * 12 * 4097 * 4096
    update = next(job for job in after.jobs if job.name == "0OPTIMIZE")
    assert update.peak_bytes - update.entry_bytes < after.host_bytes / 4
    assert after.resident_bytes == pytest.approx(
        before.resident_bytes - after.host_bytes, abs=2**16
    )
    added = estimate_step_time(moved).seconds - estimate_step_time(kept).seconds
    crossing = after.host_bytes / read_hardware("h100").host_rate(1, both_ways=True)
    assert 0.9 * crossing < added < 1.15 * crossing


def test_a_nodes_ranks_share_its_memory_and_its_links(tmp_path):
    a100 = read_hardware("a100")
    assert [a100.host_rate(ranks) for ranks in (1, 8, 64)] == [25e9, 12.5e9, 12.5e9]
    hardware = with_host(tmp_path, memory_bytes="8GiB")
    few, many = (
        estimate_memory(large_unit(dp_degree=degree, offload=["optimizer"], hardware=hardware))
        for degree in (4, 16)
    )
    assert few.fits and many.fits is False
    assert many.node_host_bytes == 8 * many.ranks[0].host_bytes
    assert "of host memory" in judgement(many)


def drop_waits(unit, program, move):
    """Those of compute for each copy of that kind."""
    all_ops = ops_in(unit, program)
    events = {streams.recorded_event(op) for op in all_ops if move_of(op) is move}
    for op in all_ops:
        streams.await_events(
            op, (each for each in streams.awaited_events(op) if each not in events)
        )


@pytest.mark.parametrize(
    ("program", "move", "message"),
    [
        ("stage0.F", Move.OFFLOAD, "share_data.* may free .* offload_stream"),
        ("stage0.B", Move.RELOAD, "reads a temporary.* reload_stream"),
        ("stage0.OPTIMIZE", Move.RELOAD, "overwrites a temporary.* reload_stream"),
        ("stage0.OPTIMIZE", Move.OFFLOAD, "may free a temporary.* offload_stream"),
    ],
)
def test_the_verifier_refuses_a_missing_wait(program, move, message):
    unit = gpu_unit(SMALL_MLP.fixed(), offload=["activations", "optimizer"])
    drop_waits(unit, program, move)
    with pytest.raises(VerificationError, match=message):
        verify([unit])


def test_the_verifier_refuses_a_reload_of_a_buffer_that_is_still_being_written():
    unit = gpu_unit(SMALL_MLP.fixed(), offload=["activations"])
    drop_waits(unit, "stage0.F", Move.OFFLOAD)
    for op in ops_in(unit, "stage0.F", "share_data"):  # The allocator then guards the source.
        op.erase()
    with pytest.raises(VerificationError, match=r"reload_stream reads @host:0:.* offload_stream"):
        verify([unit])


@pytest.mark.gpus(2)
def test_without_its_wait_a_reload_is_a_race_on_the_virtual_gpu():
    if not driver.is_active():
        pytest.skip("a real GPU reports no faults")
    problem = SMALL_MLP.fixed()
    pipe = problem.pipeline(device="gpu", dp_degree=2, offload=["activations"])
    drop_waits(pipe._training, "stage0.B", Move.RELOAD)
    # Within a segment, Paddle would add a wait of its own.
    all_ops = ops_in(pipe._training, "stage0.B")
    for at in (at for at, op in enumerate(all_ops) if move_of(op) is Move.RELOAD):
        begin_segment(next(op for op in all_ops[at + 1 :] if op.name() not in ops.NAMING))
    model, batch = problem.model(), problem.batch(2)
    plain_step(model, sgd(model), [batch])
    with contextlib.suppress(RunError):  # What it reads may be NaN.
        pipe.step(*batch)
    assert any("that a reload in job 0B0 writes" in fault for fault in driver.take_faults())
    found, expected = (weights_of(each)["layers.0.weight"] for each in (pipe, model))
    assert not np.allclose(found, expected)
