"""A LoRA job's two exports, in `transformers` and in `peft`."""

from pathlib import Path

import numpy as np
import pytest

from tests.huggingface.test_transformers import (
    HELD_OUT,
    JOB,
    RATE,
    TRAIN,
    _in_an_empty_folder,  # noqa: F401
    load,
    loss_on,
    torch,
    write_source,
)
from tests.support.commands import Started, metrics, overriding, run, train_here

peft = pytest.importorskip("peft")

STEPS = "Engine={max_steps: 3, save_load: {save_steps: 1}}"


def adapter(checkpoint, folder):
    assert run("export", checkpoint, folder, "--format", "peft")[::2] == (0, "")
    return peft.AutoPeftModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, is_trainable=True
    ).eval()


def assert_exports_have_the_last_loss():
    first, *_, last = metrics("out")
    assert abs(last["eval_loss"] - first["eval_loss_before"]) > 1e-2
    assert run("export", "out", "merged", "--format", "hf")[::2] == (0, "")
    for model, folder in ((load("merged"), "merged"), (adapter("out", "adapter"), "adapter")):
        assert loss_on(model, folder, HELD_OUT).item() == pytest.approx(last["eval_loss"], abs=1e-4)


def assert_last_gradients_are_pefts():
    before, after = adapter("out/step-000002", "before"), adapter("out", "after")
    loss = loss_on(before, "before", TRAIN)
    assert loss.item() == pytest.approx(metrics("out")[-1]["loss"], abs=1e-4)
    loss.backward()
    for (key, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        if old.requires_grad:
            gradient = ((old - new) / RATE).detach()
            np.testing.assert_allclose(gradient, old.grad, rtol=1e-3, atol=2e-5, err_msg=key)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("gpt2", "{rank: 4}"),
        ("qwen3", "{rank: 2, alpha: 12, rslora: true, target_modules: [q_proj, '*.down_proj']}"),
        ("llama-biases", "{target_modules: [lm_head, layers.1.self_attn.o_proj]}"),
    ],
)
def test_losses_and_gradients(name, lora):
    write_source(name, torch.bfloat16)
    train_here("out", "job.yaml", *overriding(*JOB, STEPS, f"Model.lora={lora}"))
    assert_exports_have_the_last_loss()
    assert_last_gradients_are_pefts()


def test_a_part_of_a_packed_layer_on_a_base_from_scratch():
    write_source("gpt2", torch.float32)
    model = "Model={from_scratch: true, lora: {target_modules: [value, c_fc], dropout: 0.1}}"
    train_here("out", "job.yaml", *overriding(*JOB, STEPS, model, "Optimizer.lr=3"))
    assert_exports_have_the_last_loss()


def test_with_tensor_and_sequence_parallelism():
    write_source("gpt2", torch.float32)
    layout = "Distributed={pp_degree: 1, mp_degree: 2}", "Model={sequence_parallel: true, lora: {}}"
    keys = overriding(*JOB, STEPS, *layout)
    with Started(Path.cwd(), "-m", "paddle_pp_passes", "train", "job.yaml", *keys) as job:
        result = job.result()
    assert result.status == 0, result.errors
    assert_exports_have_the_last_loss()
    assert_last_gradients_are_pefts()
