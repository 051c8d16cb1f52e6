"""PaddleFormers' models as they are shipped, split over tensor-parallel ranks."""

import pytest

from paddle_pp_passes.passes.tensor_parallel.summary import TENSOR_PARALLEL
from tests.formers.test_models import FAMILIES, FLASHMASK, ROWS, check, with_lora
from tests.support.placements import held_share
from tests.support.threads import on_ranks

BOTH = pytest.mark.parametrize("sequence_parallel", [False, True])


def check_split(*arguments, **options):
    pipe, _ = check(*arguments, mp_degree=2, **options)
    return pipe._training.get(TENSOR_PARALLEL), held_share(pipe._training)


@BOTH
@pytest.mark.ranks(4)
def test_llama_on_processes(sequence_parallel):
    outcome, share = check_split("Llama", sequence_parallel=sequence_parallel)
    assert share < 0.51
    assert not outcome.gathers


@BOTH
@pytest.mark.gpus(4)
def test_llama_on_gpus(sequence_parallel):
    outcome, share = check_split("Llama", device="gpu", sequence_parallel=sequence_parallel)
    assert share < 0.51
    assert not outcome.gathers


CASES = {
    **{name: (name, {}, ["attention_mask"]) for name in FAMILIES},
    "flashmask": ("Llama", FLASHMASK, ROWS),
    "packed swiglu": ("Llama", {"fuse_swiglu": True, "fuse_attention_ffn": True}),
    "lora": ("Llama", {}, (), with_lora),
}


@pytest.mark.parametrize("name", CASES)
def test_other_models(name):
    options = {"pp_degree": 1, "sequence_parallel": True, "free_length": name in FAMILIES}
    outcome, share = on_ranks(2, check_split, *CASES[name], schedule_mode="1F1B", **options)[0]
    if name == "GptOss":  # A loop reads its experts.
        assert all(".mlp." in key for key in outcome.whole)
    else:
        assert share < 0.52, outcome.whole
        assert not outcome.gathers
