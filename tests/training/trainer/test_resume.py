"""Stopping a job and continuing it, with all ranks in this process."""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.pipeline import Pipeline
from paddle_pp_passes.runtime.checkpoint import format as files
from paddle_pp_passes.runtime.launch.signals import deferring_sigterm
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.data.datasets import load_data
from paddle_pp_passes.training.setup import build_setup
from paddle_pp_passes.training.trainer import resume
from tests.support.commands import losses, metrics, run, tiny, train_here
from tests.support.pretrained import write_llama

ONE_RANK = "Distributed.pp_degree=1", "Model.num_layers=1"
RESUME = "Engine.save_load.ckpt_dir=out"


def train(*overrides):
    return run("train", "--one-process", *tiny(*ONE_RANK, *overrides))


def checkpoints():
    return sorted(folder.name for folder in Path("out").glob("step-*"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train_here(folder, *tiny(*ONE_RANK, "Engine.save_load.save_steps=1"))
    return folder


@pytest.fixture(params=["with the job", "with the job beside it"])
def _resumable(request, finished):
    shutil.copytree(finished, "out")
    if request.param.endswith("beside it"):  # as the first release saved them
        checkpoint = files.Checkpoint(Path("out/step-000004"))
        changes = {"extra": {"step": 4, "samples": 16}, "optimizer": None}
        files.publish(checkpoint.folder, checkpoint.manifest.model_copy(update=changes))


@pytest.mark.usefixtures("_resumable")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("Model.num_attention_heads=2", "another model's: its num_attention_heads is 4, not 2"),
        ("Optimizer.name=Adam", "another optimizer: AdamW, not Adam"),
    ],
)
def test_another_model_or_optimizer_is_refused(change, message):
    status, _, errors = train(RESUME, change)
    assert status == 2 and message in errors


@pytest.mark.usefixtures("_resumable")
def test_another_seed_or_corpus_gets_a_warning_and_the_earlier_settings_stay():
    Path("text").write_text("other words " * 20)
    status, _, errors = train(
        *(RESUME, "Engine.max_steps=5", "Optimizer.name=FusedAdamW"),
        *("Global.seed=1", "Data.Train.dataset.input_dir=text"),
    )
    assert status == 0 and "Global.seed 1024, not 1" in errors and "other training data" in errors
    assert load_config("out/resolved-job.yaml").Global.seed == 1024
    assert load_config("out/resolved-job-from-step-000005.yaml").Global.seed == 1


@pytest.mark.parametrize(
    ("name", "advice", "onward"),
    [
        ("a.txt", "TokenizersBackend", "Model.tokenizer=llama"),
        ("a.csv", "rename them to .txt", "Data.Train.dataset.input_dir=./a.csv"),
    ],
)
def test_samples_that_an_upgrade_has_changed_are_refused(name, advice, onward):
    write_llama(Path("llama"))
    Path(name).write_text("text\nsome more words")
    keys = "Model.pretrained=llama", f"Data.Train.dataset={{input_dir: {name}, max_seq_len: 4}}"
    config = load_config(None, keys, warn=str)
    now = resume.describe_setup(config, build_setup(config).model, load_data(config))

    def checkpoint(**data):
        extra = now | {"data": {"kind": "text", "identity": "other tokens"} | data}
        return SimpleNamespace(folder=Path("out"), manifest=SimpleNamespace(extra=extra))

    with pytest.raises(CheckpointError, match=advice):
        resume.check_resume(checkpoint(), config, now)
    assert not resume.check_resume(checkpoint(identity=now["data"]["identity"]), config, now)
    edited = checkpoint(transformers=now["data"]["transformers"])
    for stored, job in (
        (edited, config),
        (checkpoint(), load_config(None, [*keys, onward], warn=str)),
    ):
        assert "other training data" in resume.check_resume(stored, job, now)[0]


def test_only_the_last_checkpoints_are_kept(finished):
    shutil.copytree(finished, "out")
    Path("out/step-000002/checkpoint.json").unlink()
    Path("out/step-000004/checkpoint.json").unlink()
    keys = "Engine.save_load={keep_last: 2, save_steps: -1}", "Engine.max_steps=5"
    assert train(RESUME, *keys)[::2] == (0, "")
    assert checkpoints() == ["step-000003", "step-000005"]


def send_sigterm_during(monkeypatch, method, call):
    original, calls, events = getattr(Pipeline, method), [], []

    @contextmanager
    def deferring(seconds):
        with deferring_sigterm(seconds) as event:
            events.append(event)
            yield event

    def signalling(*arguments):
        calls.append(checkpoints())
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
            assert events[-1].wait(30)  # A thread notices it, which can outlast so tiny a step.
        return original(*arguments)

    monkeypatch.setattr("paddle_pp_passes.training.trainer.loop.deferring_sigterm", deferring)
    monkeypatch.setattr(Pipeline, method, signalling)
    return calls


def test_a_sigterm_in_an_evaluation_saves_at_once(finished, monkeypatch):
    evaluating = "Engine={eval_freq: 2, eval_iters: 3}"
    seen = send_sigterm_during(monkeypatch, "evaluate", 4)
    status, _, errors = train(evaluating, "Engine.save_load.output_dir=out")
    assert status == 143 and f"from out/step-000002, add -o {RESUME}" in errors
    assert seen[-1] == ["step-000002"] and "eval_loss" in metrics("out")[-1]
    assert train(evaluating, RESUME)[::2] == (0, "")
    assert losses("out") == losses(finished)


def test_with_saving_off_a_sigterm_saves_nothing_and_no_advice_leads_nowhere(monkeypatch):
    send_sigterm_during(monkeypatch, "step", 2)
    keys = "Engine.save_load={output_dir: out, save_steps: 0}"
    assert train(keys)[::2] == (143, "Stopped. Nothing was saved.\n")
    assert len(losses("out")) == 2 and not checkpoints()
    status, _, errors = train(keys)
    assert status == 2 and "no checkpoint" in errors and "ckpt_dir" not in errors


def test_a_gradient_that_is_not_finite_ends_the_job_and_is_in_no_checkpoint():
    Path("roots.py").write_text(
        "import paddle\n"
        "class Model(paddle.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x) * x\n"
        "        return dict(loss=(y * y).sqrt().sum(), lr=y.sum(), ratio=(0 * y).sum().log())\n"
        "class Data(list):\n"
        "    def __len__(self): return 9\n"
        "    def __getitem__(self, index):\n"
        "        import os\n"
        "        return ([0.0 if os.path.exists('out/step-000001') else 1.0],)\n"
    )
    Path("job.yaml").write_text(
        "Model: {factory: 'roots:Model', args: {in_features: 1, out_features: 1}}\n"
        "Data: {Train: {dataset: {factory: 'roots:Data'}}}\n"
        "Engine: {save_load: {output_dir: out, save_steps: 1}}\n"
    )
    status, _, errors = run("train", "--one-process", "job.yaml")
    assert status == 1 and "gradients are not finite at step 2, with a loss of 0" in errors
    assert checkpoints() == ["step-000001"]
    line = json.loads(Path("out/metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert line["lr"] == 1e-3 and abs(line["model_lr"]) == pytest.approx(line["loss"])
    assert line["ratio"] is None
