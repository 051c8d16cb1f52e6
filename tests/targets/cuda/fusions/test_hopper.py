"""FlashAttention-3: where a plan takes it, and that its gradients are plain Paddle's."""

from types import SimpleNamespace

import paddle
import pytest
from paddle.nn.functional.flash_attention import flashmask_attention

from paddle_pp_passes.analysis.memory.report import MemoryUse
from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from paddle_pp_passes.errors import VerificationError
from paddle_pp_passes.passes.plan.verify import Verify
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.targets.cuda import flash_version
from paddle_pp_passes.targets.cuda.target import CUDAMachine, cuda_machine
from tests.support import attention, documents
from tests.support.attention import SIZE, mixed, scores_of
from tests.support.fusions import (
    HALF,
    assert_close,
    gradients_after_a_step,
    kernels_in,
    plain_gradients,
)
from tests.support.llama import llama_problem

HOPPER = {"hardware": "h100", "mix_precision": {"dtype": "bfloat16"}}
LLAMA = llama_problem(1, head_dim=8).fixed()
SECOND, THIRD = "flash_attn", "flash_attn_v3"


def attention_ops(problem, **options):
    unit = problem.compile(**HOPPER | {"device": "gpu", "pp_degree": 1} | options)
    return {name.removesuffix("_grad") for name in kernels_in(unit) if name.startswith("flash")}


def with_dropout(q, k, v, keep):
    return paddle._C_ops.flash_attn(q, k, v, None, None, 0.5, True, False, False, "")[0]


def with_more_keys(q, k, v, keep):
    keys = (paddle.concat([each, each], 1) for each in (k, v))
    return paddle._C_ops.flash_attn(q, *keys, None, None, 0.0, True, False, False, "")[0]


def with_its_sums(q, k, v, keep):
    out, _, sums, _ = paddle._C_ops.flash_attn(q, k, v, None, None, 0.0, True, False, False, "")
    return out + sums.detach().mean().astype(out.dtype)


def test_what_the_kernel_would_get_wrong_keeps_version_2():
    forms = with_dropout, with_more_keys, with_its_sums, attention.strictly_earlier
    assert attention_ops(attention.attention_problem(*forms)) == {SECOND}


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"recompute": True}, THIRD),
        ({"hardware": "a100"}, SECOND),
        ({"fused_kernels": {"flash_attention_3": False}}, SECOND),
    ],
)
def test_only_a_hopper_gets_it(options, kernel):
    assert attention_ops(LLAMA, **options) == {kernel}


def test_its_kernel_for_masks_has_no_float16():
    problem = documents.documents_problem(documents.counted)
    assert attention_ops(problem, mix_precision=HALF) == {"flashmask_attention"}


def test_the_verifier_refuses_it_on_another_gpu():
    unit = LLAMA.compile(**HOPPER, device="gpu", pp_degree=1)
    unit.present_capability = 8.0
    with pytest.raises(VerificationError, match=r"needs compute capability 9\.0"):
        Verify().run(unit)


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    ("capability", "library", "kernel"),
    [
        (9.0, "libflashattnv3.so", THIRD),
        (9.0, "libflashattn.so", SECOND),
        (8.0, "libflashattnv3.so", SECOND),
    ],
)
def test_a_run_goes_by_the_gpu_and_the_build(monkeypatch, tmp_path, capability, library, kernel):
    if paddle.is_compiled_with_cuda():
        pytest.skip("it stands in for the GPU's answers")
    (tmp_path / library).touch()
    monkeypatch.setattr(flash_version, "_LIBRARY_FOLDER", tmp_path)
    monkeypatch.setattr(type(cuda_machine()), "compute_capability", lambda _: capability)
    assert kernel in kernels_in(LLAMA.pipeline(**HOPPER, device="gpu")._training)


def between_bounds(q, k, v, positions, ends):
    """The bounds of some keys cross, so that no query sees them. All see the first key."""
    last = paddle.where(paddle.arange(q.shape[1]) == 0, q.shape[1], ends)
    first = 4 * positions
    if paddle.in_dynamic_mode():  # Paddle has no CPU kernel.
        rows, _ = documents.rows_and_columns(q)
        hidden = (rows >= last.unsqueeze([1, 2])) | (rows < first.unsqueeze([1, 2]))
        return mixed((scores_of(q, k) / SIZE**0.5).masked_fill(hidden, -1e9), v)
    return flashmask_attention(
        q, k, v, paddle.stack([last, first], -1).astype("int32").unsqueeze(1)
    )


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    ("problem", "swapped"),
    [
        (
            attention.attention_problem(
                attention.sdpa_causal, attention.sdpa_grouped, attention.sdpa_padded
            ),
            3,
        ),
        (documents.documents_problem(*documents.WITH_ENDS, between_bounds), 5),
    ],
)
def test_gradients(problem, swapped):
    pipe, gradients = gradients_after_a_step(problem, **HOPPER)
    assert_close(gradients, plain_gradients(problem), "bfloat16")
    if cuda_machine().compute_capability() in (None, 9.0):
        found = [each for each in outcomes_of(pipe._training) if each.fusion == "FlashAttention-3"]
        assert [each.obstacle for each in found] == [None] * swapped


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"pp_degree": 2, "recompute": True, "schedule_mode": "ZBH1"}, THIRD),
        ({"pp_degree": 1, "cp_degree": 2, "cp_exchange": "keys"}, "flashmask_attention_v2"),
    ],
)
def test_a_llama_on_two_ranks(options, kernel):
    problem = llama_problem(2, head_dim=8).fixed()
    pipe, gradients = gradients_after_a_step(problem, **HOPPER, **options)
    assert_close(gradients, plain_gradients(problem), "bfloat16")
    assert kernel in kernels_in(pipe._training) or cuda_machine().compute_capability()


@pytest.mark.gpus(1)
@pytest.mark.parametrize("hardware", ["a100", "h100"])
def test_the_backwards_workspace_is_in_the_estimate(hardware):
    """It is padded to whole blocks, and so sets the peak of a tiny model."""
    pipe, batch = LLAMA.pipeline(**HOPPER | {"hardware": hardware}, device="gpu"), LLAMA.batch(2)
    (own,), device = pipe.estimate_memory(*batch).ranks, device_for("gpu")
    pipe.step(*batch)
    resident, _ = device.allocated_bytes(), device.take_peak_bytes()
    pipe.step(*batch)
    expected = own.peak_bytes - own.resident_bytes
    assert own.breakdown[MemoryUse.SCRATCH] > expected / 2
    assert device.take_peak_bytes() - resident == pytest.approx(expected, rel=0.1)


def test_the_name_and_the_capability_are_those_of_the_gpu_which_the_launcher_chose(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.distributed, "ParallelEnv", lambda: SimpleNamespace(device_id=1))
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", [(9, 0), (8, 0)].__getitem__)
    monkeypatch.setattr(CUDAMachine, "device_count", lambda _: 2)
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", ["H100", "A100"].__getitem__)
    assert CUDAMachine().compute_capability() == 8.0
    assert CUDAMachine().identity().endswith("A100")
