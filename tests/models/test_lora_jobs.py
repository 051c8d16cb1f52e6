"""Jobs with `Model.lora` or `from_scratch`. tests/huggingface gives their exports to `peft`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_pp_passes.errors import CheckpointError, ConfigError
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.setup import build_setup
from tests.support.commands import losses, overriding, run, tiny, train_here
from tests.support.pretrained import write_config, write_llama

JOB = """\
Model: {pretrained: llama, lora: {rank: 2, target_modules: [q_proj, "*.mlp.down_proj"]}}
Optimizer: {lr: 0.05}
Engine: {max_steps: 3, save_load: {save_steps: 2}}
Data: {Train: {dataset: {input_dir: text, max_seq_len: 6}}}
Distributed: {pp_degree: 2}
"""
RESUME = "job.yaml", *overriding("Engine.save_load.ckpt_dir=out/step-000002")


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_llama(Path("llama"), dtype="float16")
        Path("text").write_text("one row")
        Path("job.yaml").write_text(JOB)
        train_here("out", "job.yaml")
    return folder


@pytest.fixture
def fine_tuned(finished_job, tmp_path):
    shutil.copytree(finished_job, tmp_path, dirs_exist_ok=True)


def change_base(change):
    save_file(change(load_file("llama/model.safetensors")), "llama/model.safetensors")


def model_of(*overrides):
    return build_setup(load_config(overrides=overrides, warn=lambda _: None)).model


def test_a_checkpoint_has_only_the_adapters_and_resumes_on_the_same_values(fine_tuned):
    parts = json.loads(Path("out/step-000002/checkpoint.json").read_text())["parts"]
    assert {part["part"][0].split(".", 3)[3] for part in parts} == {
        f"{layer}.lora_{factor}" for layer in ("q_proj", "down_proj") for factor in "AB"
    }
    change_base(lambda tensors: {name: t.astype("float32") for name, t in tensors.items()})
    assert train_here("again", *RESUME, "-o", "Distributed.pp_degree=1") == pytest.approx(
        losses("out")[2:], rel=1e-6
    )


def test_the_merged_model_has_the_adapted_ones_loss(fine_tuned):
    assert run("export", "out/step-000002", "merged", "--format", "hf")[::2] == (0, "")
    keys = overriding("Model={pretrained: merged, lora: false}", "Engine.max_steps=1")
    first, _, third = losses("out")
    assert first - 0.1 > third == pytest.approx(train_here("again", "job.yaml", *keys)[0], rel=1e-5)


@pytest.mark.parametrize("command", ["train", "hf", "peft"])
def test_another_base_is_refused(fine_tuned, command):
    change_base(lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2})
    if command == "train":
        status, _, errors = run("train", "--one-process", *RESUME)
    else:
        status, _, errors = run("export", "out", "exported", "--format", command)
    assert status == 2 and "another base: the digest of norm.weight" in errors
    assert not Path("exported").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "--one-process", *RESUME, "-o", "Model.lora.alpha=4"), "LoRA scale is 8.0"),
        (("train", "--one-process", *RESUME, "-o", "Model.from_scratch=true"), "only the digest"),
        (("export", "out", "llama", "--format", "hf", "--overwrite"), "llama is the base"),
        (("export", "out", "llama", "--format", "peft", "--overwrite"), "holds a whole model"),
    ],
)
def test_refusals(fine_tuned, arguments, message):
    base = Path("llama/model.safetensors").read_bytes()
    status, _, errors = run(*arguments)
    assert status == 2 and message in errors
    assert Path("llama/model.safetensors").read_bytes() == base


def test_a_plain_export_says_that_it_lacks_the_base(fine_tuned):
    status, _, errors = run("export", "out", "file")
    assert status == 0 and "only the adapters" in errors and len(load_file("file")) == 8


def test_targets():
    def adapted(*overrides):
        model = model_of("Model.num_layers=1", *overrides)
        return [name for name, each in model.named_sublayers() if hasattr(each, "lora_B")]

    assert len(adapted("Model={name: Llama, lora: true}")) == 7
    found = adapted("Model.lora.target_modules=[c_proj, '*.query']")
    assert found == [f"layers.0.{n}" for n in ("attention.query", "attention.output", "mlp.down")]
    with pytest.raises(
        ConfigError, match=r"'\*.c_atn' matches no linear layer; did you mean 'c_at"
    ):
        adapted("Model.lora.target_modules=[c_fc, '*.c_atn']")


def test_a_config_is_enough_to_estimate_and_to_train_from_scratch():
    write_llama(Path("llama"))
    write_config(Path("llama"), pad_token_id=3, initializer_range=0.5)
    Path("llama/model.safetensors").unlink()
    keys = "Model.pretrained=llama", "Data.Train.dataset.max_seq_len=8"
    job = overriding(*keys, "Data.Train.dataset.input_dir=absent")
    assert run("estimate", *job).status == run("compile", *job).status == 0

    keys += "Model.from_scratch=true", "Optimizer.lr.max_lr=0", "Engine.max_steps=1"
    train_here("out", *tiny(*keys))
    assert run("export", "out", "file").status == 0
    weights = load_file("file")
    assert not weights["embed_tokens.weight"][3].any() and weights["embed_tokens.weight"][4].all()
    assert weights["lm_head.weight"].std() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj.bias", "score.weight"])
def test_a_stored_tensor_that_would_be_ignored_is_refused(name):
    write_llama(Path("llama"))
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2, "float32")}
    change_base(lambda tensors: tensors | buffer | {name: np.ones(16, "float32")})
    with pytest.raises(CheckpointError, match=f"have {name}, which the Llama"):
        model_of("Model.pretrained=llama")
