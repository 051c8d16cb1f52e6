"""Which values of a GPU plan stay on the host, and where the host waits for the device."""

from dataclasses import replace

import paddle
import paddle.nn.functional as F
import pytest

from paddle_pp_passes.analysis.places import Places
from paddle_pp_passes.errors import VerificationError
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import type_of
from paddle_pp_passes.passes.plan.verify import verify
from paddle_pp_passes.targets.cuda.argument_places import placed
from tests.support.gpus import no_host_waits
from tests.support.plans import gpu_unit, ops_in
from tests.support.problems import MLP, SMALL_MLP, gpt_problem, vectors
from tests.support.reference import (
    Problem,
    assert_same_change,
    assert_trains_like_plain_paddle,
    weights_of,
)

DROPPING = gpt_problem(4, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1).fixed()
CUT = {"pp_degree": 2, "split_points": ("layers.4",), "schedule_mode": "1F1B"}


def drains(unit):
    return {
        name.partition(".")[2]: set(map(ops.short_name, found))
        for plan in unit.plans.values()
        for name, found in Places(plan).drains.items()
        if found
    }


@pytest.mark.parametrize(
    "options",
    [
        {"schedule_mode": "ZBV", "recompute": True, "mix_precision": {}},
        {"dp_degree": 2, "mp_degree": 2, "sharding_stage": 3},
    ],
    ids=str,
)
def test_the_host_never_waits_before_the_end_of_a_step_with_fixed_shapes(options):
    assert drains(gpu_unit(DROPPING, pp_degree=2, **options)).keys() <= {"OPTIMIZE"}


def test_the_verifier_sees_the_deadlock_of_seeds_on_the_device():
    unit = gpu_unit(DROPPING, pp_degree=2, schedule_mode="ZBV", accumulate_steps=6)
    for subprogram in (each for plan in unit.plans.values() for each in plan.programs.values()):
        for op in ops.ops_of(subprogram.program):
            if ops.feed_name(op) == state.DROPOUT_SEEDS:
                with builder.editing(subprogram.program), builder.inserting(Label(), before=op):
                    on_device = builder.feed(state.DROPOUT_SEEDS, type_of(op.result(0)))
                op.result(0).replace_all_uses_with(on_device)
    assert drains(unit)["F"] == {"dropout"}
    with pytest.raises(VerificationError, match="would deadlock"):
        verify([unit])


class _ClipsByATensor(MLP):
    def forward(self, x, y):
        return super().forward(paddle.clip(self.layers[0](x), max=y.max()), y)


def test_an_attribute_that_is_read_from_the_device_pairs_the_transfers():
    plain, unit = (
        gpu_unit(p.fixed(), **CUT) for p in (SMALL_MLP, Problem(_ClipsByATensor, vectors))
    )
    assert drains(unit)["F"] == {"clip"}
    assert list(map(str, unit.plans[1].jobs)) != list(map(str, plain.plans[1].jobs))


class _DividesByASize(MLP):
    def forward(self, x, y):
        x = self.layers[0](x)
        rows = paddle.shape(x)[0].astype("float32")
        x = x / rows
        for layer in self.layers[1:]:
            x = layer(x).tanh()
        return F.mse_loss(x, y, reduction="sum") / rows


@pytest.fixture
def dividing():
    return gpu_unit(Problem(_DividesByASize, vectors), **CUT)


def test_a_size_passes_from_job_to_job_in_host_memory(dividing):
    plan = dividing.plans[0]
    (name,) = Places(plan).host_variables
    backward = placed(plan, paddle.CPUPlace()).programs["stage0.B"].program
    (taken,) = (op for op in ops.ops_of(backward) if ops.feed_name(op) == name)
    assert builder.is_host_feed(taken) and name not in ops.arguments_of(backward)
    assert [ops.short_name(op) for op in taken.result(0).all_used_ops()] == ["divide_grad"]


def test_a_size_is_copied_to_the_device_before_it_is_sent(dividing):
    (upload,) = ops_in(dividing, "stage0.SEND_F", "add")
    upload.result(0).replace_all_uses_with(upload.operand_source(0))
    with pytest.raises(VerificationError, match=r"send_v2 in stage0.SEND_F gets a value in host"):
        verify([dividing])


@pytest.mark.parametrize("sharding_stage", [0, 1, 3])
def test_the_verifier_refuses_a_misaligned_view(sharding_stage):
    unit = gpu_unit(SMALL_MLP.fixed(), dp_degree=2, sharding_stage=sharding_stage)
    used = sorted(unit.plans[0].states)
    view = next(unit.states[name] for name in used if unit.states[name].view)
    unit.states[view.name] = replace(view, view=(view.view[0], view.view[1] + 2))
    with pytest.raises(VerificationError, match=r"bytes into its bucket.* a multiple of 256"):
        verify([unit])


@pytest.mark.gpus(2)
def test_a_size_that_crosses_jobs_and_ranks_trains_on_gpus():
    assert_trains_like_plain_paddle(Problem(_DividesByASize, vectors), device="gpu", **CUT)


@pytest.mark.gpus(2)
def test_recomputed_masks_are_the_same_and_make_no_host_wait():
    found, options = [], {"pp_degree": 2, "accumulate_steps": 4, "schedule_mode": "ZBV", "seed": 1}
    for recompute in (False, True):
        pipe = DROPPING.pipeline(device="gpu", recompute=recompute, **options)
        with no_host_waits():
            pipe.step(*DROPPING.batch(8))
        found.append(weights_of(pipe))
    assert_same_change(weights_of(DROPPING.model()), *found)
