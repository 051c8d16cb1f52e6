"""`export --format hf`. tests/huggingface loads such folders with `transformers`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_pp_passes.models.pretrained import writing
from paddle_pp_passes.runtime.checkpoint import format as files
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.setup import compiler_for
from paddle_pp_passes.training.trainer.resume import rounded_weights
from tests.support.commands import overriding, run, tiny, train_here
from tests.support.pretrained import write_llama

pytest.importorskip("tokenizers")


def export(*arguments, checkpoint="out"):
    return run("export", checkpoint, "exported", "--format", "hf", *arguments)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    """One step at a rate of 0, from a pretrained model."""
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_llama(Path("llama"), dtype="float16", shards=2)
        Path("llama/generation_config.json").write_text('{"top_k": 3}')
        Path("text").write_bytes(bytes(range(14, 28)))
        Path("job.yaml").write_text(
            "Model: {pretrained: llama}\nOptimizer: {name: SGD, lr: 0}\nEngine: {max_steps: 1}\n"
            "Data: {Train: {dataset: {input_dir: text, max_seq_len: 6}}}"
        )
        train_here("out", "job.yaml")
    return folder


@pytest.fixture
def fine_tuned(finished_job, tmp_path):
    shutil.copytree(finished_job, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "layout",
    ["pp_degree: 2", "dp_degree: 2, sharding: {sharding_degree: 2, sharding_stage: 3}"],
    ids=["pipeline", "sharded"],
)
def test_after_half_precision_the_weights_are_those_that_were_evaluated(fine_tuned, layout):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    half = "Global.device=gpu", "Engine.mix_precision={enable: true, dtype: bfloat16}"
    unit = compiler_for(load_config("job.yaml", [*half, f"Distributed={{{layout}}}"])).training(0)
    assert export().status == 0
    masters = load_file("exported/model.safetensors")
    stored = files.Checkpoint(Path("out/step-000001"))
    extra = stored.manifest.extra | {"rounded": rounded_weights(unit)}
    files.publish(stored.folder, stored.manifest.model_copy(update={"extra": extra}))
    assert export("--overwrite").status == 0
    for name, array in load_file("exported/model.safetensors").items():
        expected = masters[name].astype(bfloat16).astype("float32")
        assert not np.array_equal(expected, masters[name])
        np.testing.assert_array_equal(array, expected, name)
    assert run("export", "out", "file").status == 0
    np.testing.assert_array_equal(load_file("file")["lm_head.weight"].T, masters["lm_head.weight"])


@pytest.mark.parametrize("name", ["GPT", "Llama"])
def test_a_job_on_the_export_goes_on_where_the_first_left_off(name):
    Path("text").write_text("one text\n")
    data = "Data.Train.dataset={input_dir: text, max_seq_len: 8}"
    keys = f"Model.name={name}", "Engine={max_steps: 2, save_load: {save_steps: 1}}", data
    first, second = train_here("out", *tiny(*keys, "Optimizer.lr.max_lr=0.1"))
    assert export(checkpoint="out/step-000001")[::2] == (0, "")
    again = train_here(
        "again", *overriding("Model.pretrained=exported", "Engine.max_steps=1", data)
    )
    assert first != second == pytest.approx(again[0], rel=1e-6)


def test_a_pretrained_model_keeps_its_names_config_and_tokenizer(fine_tuned):
    previous = os.umask(0o027)
    try:
        assert export()[::2] == (0, "")
    finally:
        os.umask(previous)
    assert {file.stat().st_mode & 0o777 for file in Path("exported").iterdir()} == {0o640}
    assert Path("exported").stat().st_mode & 0o777 == 0o750

    found, source = contents("exported"), contents("llama")
    config = json.loads(found.pop("config.json"))
    assert config == json.loads(source["config.json"]) | dict.fromkeys(
        ("dtype", "torch_dtype"), "float32"
    )
    del found["model.safetensors"]
    assert found == {name: source[name] for name in ("tokenizer.json", "generation_config.json")}
    tensors = load_file("exported/model.safetensors")
    expected = load_file("llama/model-0.safetensors") | load_file("llama/model-1.safetensors")
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(tensors[name], array.astype("float32"), strict=True)


def test_overwrite_replaces_the_model_and_keeps_other_files(fine_tuned, monkeypatch):
    Path("exported").mkdir()
    old = ("model.safetensors.index.json", "model-00001-of-00002.safetensors", "vocab.json")
    for name in ("notes.txt", "config.json", *old):
        Path("exported", name).write_text("old")
    before = contents("exported")
    assert "--overwrite" in export().errors

    def full_disk(file, *_):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writing, "write_tensors", full_disk)
        assert "cannot write exported: No space left" in export("--overwrite").errors
    assert contents("exported") == before
    assert export("--overwrite").status == 0
    assert [name for name, text in contents("exported").items() if text == b"old"] == ["notes.txt"]


def test_a_source_that_has_moved_is_named_with_job(fine_tuned):
    Path("llama").rename("moved")
    Path("llama").touch()
    assert "If it has moved" in export().errors
    Path("moved.yaml").write_text("Model: {pretrained: moved}")
    assert export("--job", "moved.yaml").status == 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{name: Llama}", "embed_tokens.weight is [256, 16] there, and [256, 256] in the job"),
        ("{factory: 'own:model'}", "export it without --format"),
    ],
)
def test_a_job_that_does_not_describe_the_weights_is_refused(fine_tuned, model, message):
    Path("other.yaml").write_text(f"Model: {model}")
    status, _, errors = export("--job", "other.yaml")
    assert status == 2 and message in " ".join(errors.split())
    assert not Path("exported").exists()
