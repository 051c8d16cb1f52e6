"""Whole jobs against dynamic mode, with their measured and predicted figures for the report."""

import gc

import numpy as np
import pytest
from paddle.static import InputSpec

import paddle_pp_passes as pp
from paddle_pp_passes.models.gpt import GPT, GPTConfig
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from paddle_pp_passes.runtime.device import device_for
from tests.support import gpu_report
from tests.support.reference import clipped_adamw
from tools.virtual_gpu import driver

# Vocabulary, width, layers, heads and length. On a real GPU, kernels must outlast their launches.
REAL, VIRTUAL = (32_000, 2048, 4, 16, 2048), (64, 32, 2, 4, 32)
MODELS = {"Llama": lambda *s: Llama(LlamaConfig(*s)), "GPT": lambda *s: GPT(GPTConfig(*s))}


def on(gpus, model, name, **options):
    return pytest.param(model, name, options, id=f"{model}, {name}", marks=pytest.mark.gpus(gpus))


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        on(1, "Llama", "fused"),
        on(1, "Llama", "no flash attention", flash_attention=False),
        on(1, "Llama", "nothing fused", fused_kernels=False),
        on(1, "GPT", "fused"),
        on(2, "Llama", "pp 2", pp_degree=2, schedule_mode="1F1B"),
        on(2, "Llama", "mp 2", mp_degree=2),
        on(2, "Llama", "dp 2, sharding level 2", dp_degree=2, sharding_stage=2),
    ],
)
def test_a_job(model, name, options):
    gc.collect()
    left = device_for("gpu").allocated_bytes()  # By earlier tests.
    sizes = VIRTUAL if driver.is_active() else REAL
    layer, spec = MODELS[model](*sizes), [InputSpec([1, sizes[-1]], "int64")] * 2
    options = {
        "device": "gpu",
        "accumulate_steps": 4,
        "mix_precision": {"dtype": "bfloat16"},
    } | options
    pipe = pp.Pipeline(layer, clipped_adamw(layer), spec, **options)
    report = pipe.check(
        *np.random.default_rng(pipe.dp_rank).integers(0, sizes[0], (2, 4, sizes[-1]))
    )
    assert max(report.gradient_errors.values()) <= report.tolerance
    left_by_rank = pipe._peers.gather(left)
    if pipe.rank == 0:
        gpu_report.record(f"{model}, {name}", report, left_by_rank)
    pipe.close()
