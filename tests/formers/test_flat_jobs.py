"""Flat job files, against PaddleFormers' own arguments and `Trainer`."""

import dataclasses
import inspect
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import paddle
import pytest

from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.formers import other_keys
from paddle_pp_passes.training.formers.arguments import TrainerArguments, spellings
from paddle_pp_passes.training.optimizers import build_schedule
from paddle_pp_passes.training.setup import build_setup
from tests.formers.test_models import build
from tests.support.pretrained import write_config

parser = pytest.importorskip("paddleformers.cli.hparams.parser")
trainer = pytest.importorskip("paddleformers.trainer")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trainer_class(monkeypatch):
    """It imports `datasets`, whose pyarrow may not load beside the NumPy that it pins."""
    monkeypatch.setitem(sys.modules, "datasets", mock.MagicMock(__spec__=pytest.__spec__))
    return trainer.Trainer


def ours(keys, **keywords):
    Path("job.yaml").write_text("model_name_or_path: .")
    overrides = [f"{key}={value}" for key, value in keys.items()]
    return load_config("job.yaml", overrides, warn=lambda _: None, **keywords)


def theirs(keys):
    return parser.get_train_args({"output_dir": "out", "device": "cpu", **keys})


def their_defaults():
    fields = itertools.chain.from_iterable(map(dataclasses.fields, parser._TRAIN_ARGS))
    values = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in fields
    }
    return {name: getattr(value, "value", value) for name, value in values.items()}


def test_each_of_their_keys_is_known_and_no_default_is_refused():
    read = {spelling for name in TrainerArguments.model_fields for spelling in spellings(name)}
    defaults = their_defaults()
    assert [key for key in defaults if key not in read and not other_keys.is_listed(key)] == []
    refused = {k for k, v in defaults.items() if v is not None and other_keys.refusal(k, v)}
    assert refused == {"do_train", "ernie_model_config"}


def test_the_defaults_are_theirs():
    defaults = their_defaults()
    given = {k: defaults[k] for k in TrainerArguments.model_fields.keys() & defaults.keys()}
    del given["output_dir"]
    stated = TrainerArguments.model_validate({k: v for k, v in given.items() if v is not None})
    differing = {k for k, value in TrainerArguments() if value not in (None, getattr(stated, k))}
    # They evaluate on a file of their repository.
    assert differing == {"eval_dataset_path", "eval_dataset_prob", "eval_dataset_type"}

    model, *_, training = theirs({})
    config = ours({})
    assert model.lora and config.Model.lora.rank == model.lora_rank
    precision = config.pipeline_options().mix_precision
    assert training.bf16 and precision.dtype == "bfloat16"
    scaler = inspect.signature(paddle.amp.GradScaler).parameters
    for name in ("incr_every_n_steps", "incr_ratio", "decr_ratio"):
        assert getattr(precision, name) == scaler[name].default


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"lr_scheduler_type": "constant"},
        {"lr_scheduler_type": "constant_with_warmup"},
        {"lr_scheduler_type": "cosine"},
        {"lr_scheduler_type": "cosine", "min_lr": 1e-5, "num_cycles": 1.5},
        {"lr_scheduler_type": "polynomial"},
        {"lr_scheduler_type": "polynomial", "power": 2.5, "lr_end": 1e-5},
    ],
    ids=str,
)
def test_the_learning_rate_is_theirs_at_every_step(schedule, trainer_class):
    warmups = {}, {"warmup_steps": 1}, {"warmup_ratio": 0.25}, {"warmup_steps": 40}
    for warmup, decay in itertools.product(warmups, ({}, {"decay_steps": 20})):
        keys = {"max_steps": 30, **schedule, **warmup, **decay}
        owner = SimpleNamespace(args=theirs(keys)[-1], lr_scheduler=None)
        expected, found = trainer_class.create_scheduler(owner, 30), build_schedule(ours(keys))
        for step in range(30):
            assert found() == pytest.approx(expected(), rel=1e-9, abs=1e-18), (keys, step)
            expected.step(), found.step()


def test_the_optimizer_is_theirs_and_decays_the_same_weights(trainer_class):
    keys = {"fine_tuning": "full", "weight_decay": 0.1, "max_seq_len": 8}
    model = build("Llama", attention_bias=True)
    owner = SimpleNamespace(
        args=theirs(keys)[-1], model=model, optimizer=None, optimizer_grouped_parameters=None
    )
    expected = trainer_class.create_optimizer(owner, 1e-3)
    write_config(Path(), attention_bias=True)
    job = build_setup(ours(keys), weights=False)

    def facts(optimizer, model):
        spared = {
            name.rpartition(".")[2] if name.endswith("bias") else name.split(".")[-2]
            for name, weight in model.named_parameters()
            if not optimizer._apply_decay_param_fun(weight.name)
        }
        settings = [getattr(optimizer, f"_{k}") for k in ("beta1", "beta2", "epsilon")]
        return (
            type(optimizer),
            settings,
            optimizer._weight_decay,
            optimizer._grad_clip.clip_norm,
            spared,
        )

    assert facts(job.optimizer, job.model) == facts(expected, model)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 4},
        {"tensor_model_parallel_size": 2, "sharding_parallel_size": 2, "sharding": "stage2"},
        {"pipeline_model_parallel_size": 2, "sharding": ""},
    ],
    ids=str,
)
def test_the_replicas_follow_from_the_devices_as_theirs_do(keys):
    args = SimpleNamespace(**their_defaults() | keys)
    with mock.patch("paddle.distributed.get_world_size", return_value=16):
        trainer.TrainingArguments._post_init_parallel_degree(args)
        replicas = trainer.TrainingArguments.dataset_world_size.fget(args)
    options = ours(keys, world_size=16).pipeline_options()
    assert options.dp_degree == replicas
    assert (options.sharding_degree or 1) == args.sharding_parallel_size
