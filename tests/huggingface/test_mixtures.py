"""Tiny random mixtures of experts that `transformers` writes, trained here and read back there."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.huggingface.test_transformers import (
    HELD_OUT,
    JOB,
    MODELS,
    RATE,
    SHORT,
    TRAIN,
    _in_an_empty_folder,  # noqa: F401
    conversations,
    load,
    loss_on,
    torch,
    transformers,
    write_source,
)
from tests.support import gpus
from tests.support.commands import Started, metrics, overriding, run, train_here

BIAS_RATE = 0.001
THREE = {"num_hidden_layers": 3, "moe_intermediate_size": 12}
LOSS = {"router_aux_loss_coef": 0.3}
YARN = {"rope_type": "yarn", "factor": 2.0, "beta_fast": 2, "mscale": 0.7, "mscale_all_dim": 1.5}
LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6},
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "first_k_dense_replace": 1} | THREE,
}
FAMILIES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5} | LOSS),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "norm_topk_prob": True, "head_dim": 16}
        | {"mlp_only_layers": [1], **THREE, **LOSS},
    ),
    "ernie4_5": MODELS["ernie4_5"],
    "ernie4_5_moe": ("ernie4_5_moe", {"moe_num_experts": 6, "moe_k": 2} | THREE | LOSS),
    "deepseek_v3": (
        "deepseek_v3",
        {"q_lora_rank": 20, "v_head_dim": 10, "n_group": 4, "topk_group": 2}
        | {"rope_parameters": YARN | SHORT, **LATENT},
    ),
}
VARIANTS = {
    "qwen3_moe-raw-gates": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 1, "decoder_sparse_step": 2} | THREE | LOSS,
    ),
    "deepseek_v3-plain-queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "v_head_dim": 16, "n_group": 1, "topk_group": 1}
        | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
        | {"n_shared_experts": 2, **LATENT},
    ),
}


def step_of(model, microbatches):
    """The loss, with gradients, and each router's load. A micro-batch has its own aux loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("source")
    tokenizer.pad_token = tokenizer.eos_token
    loads, total, count = {}, 0, 0

    def note(name, chosen, experts):
        load = torch.bincount(chosen[is_real.flatten() == 1].flatten(), minlength=experts)
        loads[name] = loads.get(name, 0) + load

    for name, layer in model.named_modules():
        if name.endswith("mlp.gate"):
            layer.register_forward_hook(lambda m, _, out, n=name: note(n, out[2], m.num_experts))
    for turns in microbatches:
        batch = tokenizer.apply_chat_template(
            conversations(turns),
            padding=True,
            return_assistant_tokens_mask=True,
            return_tensors="pt",
        )
        tokens, is_real = batch["input_ids"], batch["attention_mask"][:, 1:]
        labels = tokens.where(batch["assistant_masks"] == 1, -100)[:, 1:].contiguous()
        balanced = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
        output = model(tokens[:, :-1], is_real, labels=labels, shift_labels=labels, **balanced)
        weight = (labels != -100).sum()
        total, count = total + output.loss * weight, count + weight
    (total / count).backward()
    return (total / count).item(), loads


def assert_agrees_with_transformers(microbatches=tuple([each] for each in TRAIN)):
    (line,) = metrics("out")
    assert run("export", "out", "exported", "--format", "hf")[::2] == (0, "")
    source, exported = load("source", dtype=torch.float32), load("exported")
    assert load_file("exported/model.safetensors").keys() == stored_names()
    held_out = loss_on(exported, "exported", HELD_OUT).item()
    assert line["eval_loss"] == pytest.approx(held_out, abs=1e-4)
    before = loss_on(source, "source", HELD_OUT).item()
    assert line["eval_loss_before"] == pytest.approx(before, abs=1e-4)

    loss, loads = step_of(source, microbatches)
    assert line["loss"] == pytest.approx(loss, abs=1e-4)
    assert not loads or line["load_imbalance"] > 1
    after = exported.state_dict()
    for key, before in source.state_dict(keep_vars=True).items():
        change = (after[key] - before).detach()
        if key.endswith("correction_bias"):
            load_ = loads[key.partition("mlp.gate")[0] + "mlp.gate"].float()
            expected = BIAS_RATE * (load_.mean() - load_).sign()
            np.testing.assert_allclose(change.flatten(), expected, atol=1e-7, err_msg=key)
        else:
            gradient = -change / RATE
            np.testing.assert_allclose(gradient, before.grad, rtol=1e-3, atol=2e-5, err_msg=key)


def stored_names():
    return load_file("source/model.safetensors").keys()


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_losses_gradients_and_biases(name):
    write_source((FAMILIES | VARIANTS)[name], torch.float32)
    train_here("out", "job.yaml", *overriding(*JOB))
    assert_agrees_with_transformers()


@pytest.mark.parametrize("name", ["qwen3_moe", "ernie4_5_moe"])
def test_one_microbatch_with_padding(name):
    write_source(FAMILIES[name], torch.float32)
    train_here("out", "job.yaml", *overriding(*JOB, "Global.micro_batch_size=4"))
    assert_agrees_with_transformers([TRAIN])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("device", "commands"), [("cpu", "train,check"), ("gpu", "train")])
def test_with_spread_experts_in_a_pipeline(device, commands, monkeypatch, tmp_path):
    prefix = gpus.launch_prefix(4) if device == "gpu" else ()
    for name, model in FAMILIES.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        write_source(model, torch.float32)
        layout = f"Distributed={{dp_degree: 2, ep_degree: {1 if name == 'ernie4_5' else 2}}}"
        keys = *JOB, layout, "Global.local_batch_size=2", f"Global.device={device}"
        Path("keys.json").write_text(json.dumps(keys))
    launch = "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", 4
    script = Path(__file__).with_name("several_jobs.py")
    arguments = *launch, script, commands, *FAMILIES
    with Started(tmp_path, *arguments, prefix=prefix, GLOO_SOCKET_IFNAME="lo") as job:
        result = job.result(800)
    assert result.status == 0, [log.read_text()[-2000:] for log in tmp_path.glob("log/worker*")]
    for name in FAMILIES:
        monkeypatch.chdir(tmp_path / name)
        assert_agrees_with_transformers()
        assert Path("checked.txt").exists() == ("check" in commands)  # A mismatch raises.
        by_rank = [json.loads(Path(f"read-{rank}.json").read_text()) for rank in range(4)]
        read = [tensor for own in by_rank for tensor in own if ".experts." in tensor]
        assert sorted(read) == sorted(tensor for tensor in stored_names() if ".experts." in tensor)


@pytest.mark.parametrize("name", FAMILIES)
def test_estimate_and_plan_need_only_the_config(name):
    write_source(FAMILIES[name], torch.float32)
    Path("source/model.safetensors").unlink()
    keys = overriding(*JOB, "Global={device: gpu, local_batch_size: , global_batch_size: 4}")
    layout = f"Distributed={{dp_degree: 2, ep_degree: {1 if name == 'ernie4_5' else 2}}}"
    estimate = run("estimate", "job.yaml", *keys, "-o", layout)
    assert estimate.status == 0, estimate.errors
    plan = run("plan", "job.yaml", *keys, "--devices", 4, "--top", 1)
    assert plan.status == 0, plan.errors


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deepseek_v3", "model.layers.3.enorm.weight"),
        ("ernie4_5_moe", "model.mtp_emb_norm.0.weight"),
    ],
)
def test_multi_token_prediction_is_left_out_with_a_note(name, tensor):
    write_source(FAMILIES[name], torch.float32)
    stored, extra = load_file("source/model.safetensors"), np.ones(32, "f4")
    save_file(stored | {tensor: extra}, "source/model.safetensors")
    result = run("train", "--one-process", "job.yaml", *overriding(*JOB))
    assert result.status == 0 and "multi-token prediction are left out" in result.errors
    save_file(stored | {"model.layers.4.enorm.weight": extra}, "source/model.safetensors")
    result = run("train", "--one-process", "--overwrite", "job.yaml", *overriding(*JOB))
    assert re.search(r"layers\.4\.enorm\.weight, which the .* would ignore", result.errors)


def test_lora_leaves_the_routers_and_the_routed_experts_alone():
    from tests.huggingface import test_peft

    write_source(FAMILIES["deepseek_v3"], torch.float32)
    train_here("out", "job.yaml", *overriding(*JOB, test_peft.STEPS, "Model.lora={rank: 2}"))
    test_peft.assert_exports_have_the_last_loss()
    test_peft.assert_last_gradients_are_pefts()


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mixtral", "num_experts: 4, expert_hidden_size: 8"),
        ("qwen3_moe", "num_experts: 4, qk_norm: true, head_dim: 16, dense_layers: [1]"),
        (
            "ernie4_5_moe",
            "num_experts: 4, router_bias: true, rope_interleaved: true, num_shared_experts: 1",
        ),
        (
            "deepseek_v3",
            "num_experts: 4, router_bias: true, router_scoring: sigmoid, num_shared_experts: 1, "
            "kv_lora_rank: 8, qk_rope_head_dim: 4, dense_layers: [0]",
        ),
    ],
)
def test_a_built_in_mixture_is_exported_as_the_family_that_computes_it(model_type, keys):
    Path("text").write_text(text := "Where do these bytes go?")
    job = (
        f"Model={{name: Llama, hidden_size: 32, num_layers: 2, initializer_range: 0.2, {keys}}}",
        f"Data.Train.dataset={{input_dir: text, max_seq_len: {len(text) - 1}}}",
        "Engine={max_steps: 2, save_load: {save_steps: 1}}",
    )
    train_here("out", "job.yaml", *overriding(*job))
    assert run("export", "out/step-000001", "exported", "--format", "hf")[::2] == (0, "")
    model, ids = load("exported"), torch.tensor([list(text.encode())])
    assert model.config.model_type == model_type
    expected = model(ids, labels=ids).loss.item()
    assert metrics("out")[1]["cross_entropy"] == pytest.approx(expected, abs=1e-4)
