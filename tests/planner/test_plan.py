"""`paddle-pp plan`."""

import json
import re

import numpy as np
import pytest

from paddle_pp_passes.compiler.estimate import estimate_step
from paddle_pp_passes.errors import MemoryLimitError
from paddle_pp_passes.planner.forecaster import Forecaster
from paddle_pp_passes.planner.layout import Division, Layout, Space
from paddle_pp_passes.planner.profile import Deepening
from paddle_pp_passes.planner.profiler import Profiler
from paddle_pp_passes.planner.room import Room
from paddle_pp_passes.planner.sample import Sample
from paddle_pp_passes.planner.scatters import Scatters
from paddle_pp_passes.planner.screening import Forecast
from paddle_pp_passes.planner.search import rank_layouts
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.memory import estimate_config
from paddle_pp_passes.training.setup import compiler_for
from tests.support.commands import ROOT, run, tiny, train_here
from tests.support.hardware import gpu_with

GIB = 2**30
# Wide and long enough for a GPU, with few layers to compile.
ON_GPUS = (
    *("Global.device=gpu", "Global.local_batch_size=8", "Engine.mix_precision.enable=true"),
    *("Model.num_layers=4", "Model.hidden_size=1025", "Model.num_attention_heads=41"),
    "Model.max_position_embeddings=1024",
)


@pytest.fixture
def one_model(monkeypatch):
    """For searches that differ only in their memory, and so can share their samples."""
    compilers, samples, compiler_of = {}, {}, Profiler._compiler

    def compiler(profiler, *key):
        return compilers.get(key) or compilers.setdefault(key, compiler_of(profiler, *key))

    def sample(compiler):
        return samples.get(id(compiler)) or samples.setdefault(id(compiler), Sample(compiler))

    monkeypatch.setattr(Profiler, "_compiler", compiler)
    monkeypatch.setattr("paddle_pp_passes.planner.profiler.Sample", sample)


def test_the_winner_is_a_job_file_that_trains_on_the_same_curve(tmp_path):
    # Slow links, so that the pipeline wins and one process can run it.
    (tmp_path / "slow.yaml").write_text(
        "device: cpu\nflops_per_second: {float32: 1e6}\nbytes_per_second: 1e9\n"
        "link: {bytes_per_second: 1e4}\n"
    )
    job = tiny(f"Global.hardware={tmp_path / 'slow.yaml'}", "Model.num_attention_heads=1")
    file = tmp_path / "best.yaml"
    arguments = "plan", *job, "--devices", 2, "--memory-limit", "1GiB", "--output", file
    result = run(*arguments, "--json")
    layouts = json.loads(result.output)["layouts"]
    degrees = [(each["dp_degree"], each["pp_degree"], each["mp_degree"]) for each in layouts]
    assert degrees == [(1, 2, 1), (2, 1, 1)]
    assert layouts == sorted(layouts, key=lambda each: each["step_seconds"])
    assert 0 < layouts[0]["bubble"] < 1
    assert sum(layouts[0]["step_breakdown"].values()) == pytest.approx(layouts[0]["step_seconds"])
    assert "compiling dp 2" in result.errors
    assert estimate_config(load_config(file)).memory.peak_bytes == layouts[0]["peak_bytes"]
    planned = train_here(tmp_path / "planned", file)
    assert planned == pytest.approx(train_here(tmp_path / "given", *job), rel=1e-5)
    assert "--overwrite" in run(*arguments).errors


def test_less_memory_costs_recomputation_and_the_nearest_layout_really_fits(one_model):
    config = load_config(overrides=ON_GPUS)
    (ample,) = rank_layouts(config, 2, 80 * GIB, top=1).candidates
    assert not ample.layout.recompute and not ample.layout.offload
    with pytest.raises(MemoryLimitError, match="nearest needs") as refusal:
        rank_layouts(config, 2, GIB // 8)
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    (lean,) = rank_layouts(config, 2, least, top=1).candidates
    assert lean.estimate.memory.peak_bytes <= least < ample.estimate.memory.peak_bytes / 2
    assert any(stage.saved_bytes for stage in lean.estimate.recomputation)
    assert lean.seconds > ample.seconds


def test_all_that_a_rank_reserves_fits_the_device(tmp_path, one_model):
    def planned(memory, *arguments):
        keys = [*ON_GPUS, f"Global.hardware={gpu_with(memory, tmp_path)}"]
        flags = [word for key in keys for word in ("-o", key)]
        return run("plan", *flags, "--devices", 2, "--top", 1, "--json", *arguments)

    # A limit above the device's memory is meant for another device.
    by_limit = planned("4.5GiB", "--memory-limit", "5GiB")
    (ample,) = json.loads(by_limit.output)["layouts"]
    assert ample["peak_bytes"] < 4.5 * GIB < ample["reserved_bytes"]
    assert ample["fits"] is False
    assert "does not fit" in by_limit.errors
    (within_both,) = json.loads(planned("4.5GiB", "--memory-limit", "4.5GiB").output)["layouts"]
    assert within_both["fits"]

    file = tmp_path / "best.yaml"
    (best,) = json.loads(planned("4.5GiB", "--output", file).output)["layouts"]
    assert best["reserved_bytes"] <= 0.95 * 4.5 * GIB
    assert estimate_config(load_config(file)).memory.reserved_bytes == best["reserved_bytes"]
    assert "95% of NVIDIA A100" in planned("2GiB").errors


def test_the_pick_is_as_fast_as_the_best_of_all_layouts():
    keys = "Global.local_batch_size=2", "Model.num_layers=2", "Model.hidden_size=64"
    config = load_config(overrides=[*keys, "Model.max_position_embeddings=32"])
    every = Space.of(config, 2).layouts(most_stages=2)
    best = min(estimate_step(compiler_for(e.applied_to(config, GIB))).step.seconds for e in every)
    assert rank_layouts(config, 2, GIB).candidates[0].seconds <= 1.02 * best


def test_stages_need_not_divide_the_layers_and_a_rank_may_have_many():
    # Five devices, and neither the batch nor the heads divide by five: only a pipeline is left.
    keys = "Model.num_layers=58", "Model.hidden_size=8192", "Model.num_attention_heads=64"
    config = load_config(overrides=[*ON_GPUS, *keys, "Model.max_position_embeddings=512"])
    profiler = Profiler(config, 5, compiler_for(config), lambda _: None)
    forecast = Forecaster(profiler, Space(5, 8, 1), Room(1000 * GIB)).best(lambda _: True)
    assert forecast.layout.pp_degree == 5
    assert forecast.layout.chunks > 4


def test_one_long_sample_is_split_along_its_sequence_as_forecast():
    keys = "Global.local_batch_size=1", "Global.micro_batch_size=1", "Model.num_layers=2"
    sizes = "hidden_size=128", "num_attention_heads=1", "max_position_embeddings=32768"
    config = load_config(overrides=[*ON_GPUS, *keys, *(f"Model.{each}" for each in sizes)])
    (best,) = rank_layouts(config, 2, 80 * GIB, top=1).candidates
    assert best.config.pipeline_options().cp_degree == 2
    assert best.forecast_seconds == pytest.approx(best.seconds, rel=0.05)


def test_one_sample_a_step_calls_for_tensor_parallelism():
    keys = "Global.local_batch_size=1", "Model.hidden_size=4096", "Model.num_attention_heads=32"
    config = load_config(
        overrides=[*ON_GPUS, *keys, "Model.num_layers=1", "Global.micro_batch_size=1"]
    )
    (best,) = rank_layouts(config, 2, 80 * GIB, top=1).candidates
    assert best.layout.mp_degree == 2
    assert best.config.pipeline_options().sequence_parallel


def test_experts_that_would_not_fit_are_spread():
    model = "name=Llama", "num_layers=1", "num_experts=64", "expert_hidden_size=4096"
    sizes = "Model.hidden_size=1024", "Model.num_attention_heads=1", "Global.local_batch_size=2"
    keys = [*ON_GPUS, *(f"Model.{key}" for key in model), *sizes, "Global.micro_batch_size=1"]
    (best,) = rank_layouts(load_config(overrides=keys), 2, 9 * GIB, top=1).candidates
    assert best.config.pipeline_options().ep_degree == 2


def test_a_users_model_is_planned_with_tensor_parallelism_too():
    job = ROOT / "examples" / "spirals" / "job.yaml"
    assert "mp 2" in run("plan", job, "--devices", 2, "--memory-limit", "1GiB").output


def test_a_model_that_cannot_be_split_is_planned_without_tensor_parallelism(tmp_path):
    (tmp_path / "norms.py").write_text(
        "from paddle import nn\n"
        "class Model(nn.LayerNorm):\n"
        "    def forward(self, x, y):\n"
        "        return super().forward(x.astype('float32')).mean()\n"
    )
    (tmp_path / "job.yaml").write_text(
        "Global: {local_batch_size: 4}\n"
        "Model: {factory: 'norms:Model', args: {normalized_shape: 8}}\n"
        "Data: {Train: {dataset: {max_seq_len: 8}}}\n"
    )
    result = run("plan", tmp_path / "job.yaml", "--devices", 2, "--memory-limit", "1GiB")
    assert result.status == 0, result.errors
    assert "dp 2 × pp 1" in result.output
    assert "mp 2" not in result.output


def test_the_global_batch_stays_and_so_does_a_size_that_the_model_depends_on(tmp_path):
    (tmp_path / "in_fours.py").write_text(
        "from paddle import nn\n"
        "class Model(nn.Linear):\n"
        "    def forward(self, x, y):\n"
        "        return super().forward(x.astype('float32').reshape([4, 8])).mean()\n"
    )
    (tmp_path / "job.yaml").write_text(
        "Global: {local_batch_size: 16, micro_batch_size: 4}\n"
        "Model: {factory: 'in_fours:Model', args: {in_features: 8, out_features: 2}}\n"
        "Data: {Train: {dataset: {max_seq_len: 8}}}\n"
    )
    result = run("plan", tmp_path / "job.yaml", "--devices", 4, "--memory-limit", "1GiB", "--json")
    sizes = json.loads(result.output)["layouts"][0]["config"]["Global"]
    assert (sizes["global_batch_size"], sizes["micro_batch_size"]) == (16, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--devices 2", "--memory-limit 70GiB"),
        ("--devices 2 --memory-limit lots", "'lots' is not a size"),
        ("--devices 0 --memory-limit 1GiB", "--devices"),
        ("--devices 2 --memory-limit 1GiB --output no/such/folder.yaml", "a folder that exists"),
        ("--devices 2 --memory-limit 1GiB -o Global.hardware=b100", "did you mean 'h100'"),
        ("--devices 997 --memory-limit 1GiB", "no layout uses all 997 devices"),
    ],
)
def test_bad_input(arguments, message):
    result = run("plan", *tiny(), *arguments.split())
    assert result.status == 2
    assert message in result.errors


@pytest.mark.parametrize("keys", [(), ("name=Llama", "num_experts=2", "dense_layers=[0, 1]")])
def test_a_few_layers_stand_for_a_deep_model(keys, monkeypatch):
    def profile():
        return Profiler(config, 1, compiler_for(config), lambda _: None).profiles[Division()]

    keys = [f"Model.{key}" for key in ("hidden_size=32", "num_layers=6", *keys)]
    sizes = "Global.local_batch_size=1", "Global.micro_batch_size=1"
    config = load_config(overrides=["Global.device=gpu", *sizes, *keys])
    deepened = profile()
    monkeypatch.setattr("paddle_pp_passes.planner.profiler._repeat_of", lambda _: Deepening())
    deep = profile()
    np.testing.assert_allclose(deepened.figures, deep.figures, 0.02)
    np.testing.assert_allclose(deepened.chain, deep.chain, 0.02)
    every = np.ones(len(deep.figures))
    np.testing.assert_allclose(deepened.weights_of(every), deep.weights_of(every))


def test_a_bucket_hides_behind_the_work_until_the_next_large_one_is_whole():
    matrices = Scatters.of([(1.0, 100), (1.0, 100), (1.0, 0)])
    with_biases = Scatters.of([(1.0, 99), (0.0, 1), (1.0, 99), (0.0, 1), (1.0, 0)])
    for scatters in (matrices, with_biases):
        assert scatters.waits(2.0, 3.0) == pytest.approx(0.0)
        assert scatters.waits(3.0, 3.0) == pytest.approx(0.5)
    assert Scatters.of([(3.0, 100), (0.0, 0)]).waits(2.0, 3.0) == pytest.approx(2.0)


@pytest.mark.parametrize(("microbatches", "chunks"), [(16, 8), (64, 4)])
def test_many_stages_are_avoided_only_where_they_are_slow_to_compile(microbatches, chunks):
    forecasts = [
        Forecast(Layout(pp_degree=8, chunks=n, recompute=True), seconds, 0, 0, 8, microbatches)
        for n, seconds in ((4, 10.0), (8, 9.6))
    ]
    assert min(forecasts, key=lambda each: each.score).layout.chunks == chunks
