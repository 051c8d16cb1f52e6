"""A checkpoint resumes on the same curve, and is whole or absent."""

import json
import os
import resource
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

import paddle_pp_passes as pp
from paddle_pp_passes.runtime.checkpoint.format import MANIFEST, Checkpoint
from paddle_pp_passes.runtime.device import device_for
from paddle_pp_passes.targets.registry import HOST
from tests.support.problems import SMALL_CONVNET, SMALL_GPT, SMALL_MLP, gpt_problem
from tests.support.reference import assert_same_weights, clipped_adamw, sgd, weights_of

DROPPING_GPT = gpt_problem(hidden_dropout_prob=0.2)
RANK = int(os.environ.get("PADDLE_TRAINER_ID", 0))


class Run:
    """Four micro-batches a step, however many replicas share them."""

    def __init__(self, problem, model_seed=0, **options):
        self.problem, model = problem, problem.model(model_seed)
        self.replicas = options.get("dp_degree", 1)
        self.schedule = paddle.optimizer.lr.ExponentialDecay(0.02, 0.7)
        optimizer = paddle.optimizer.AdamW(self.schedule, 0.9, 0.99, 1e-3, model.parameters())
        options["accumulate_steps"] = 4 // self.replicas
        self.pipe = pp.Pipeline(model, optimizer, problem.input_spec(), **options)

    def train(self, steps):
        losses = []
        for step in steps:
            batch = self.problem.batch(8, step)
            own = [np.split(array, self.replicas)[self.pipe.dp_rank] for array in batch]
            losses.append(self.pipe.step(*own))
            self.schedule.step()
        return losses


def assert_resumes(problem, folder, first_layout, second_layout):
    first = Run(problem, **first_layout)
    first.train(range(2))
    first.pipe.save(folder, extra={"position": 16})
    second = Run(problem, model_seed=1, **second_layout)
    assert second.pipe.load(str(folder)) == {"position": 16}
    np.testing.assert_allclose(second.train(range(2, 5)), first.train(range(2, 5)), rtol=1e-5)
    assert_same_weights(weights_of(second.pipe), weights_of(first.pipe))


@pytest.mark.parametrize("problem", [DROPPING_GPT, SMALL_CONVNET], ids=["GPT", "ConvNet"])
def test_resumes_with_another_degree_and_schedule(problem, tmp_path):
    second_layout = {"pp_degree": 2, "schedule_mode": "ZBV", "recompute": True}
    assert_resumes(problem, tmp_path / "new" / "földer", {"pp_degree": 3}, second_layout)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("first", "second"),
    [("pp_degree", "dp_degree"), ("dp_degree", "mp_degree"), ("mp_degree", "pp_degree")],
)
def test_resumes_on_processes_in_another_layout(first, second, shared_folder):
    assert_resumes(DROPPING_GPT, shared_folder, {first: 2}, {second: 2})


def test_the_first_format_version_still_opens(request):
    folder = request.path.parent / "checkpoint_v1"
    run = Run(SMALL_MLP, pp_degree=2)
    expected = run.pipe.load(folder)["next_losses"]
    np.testing.assert_allclose(run.train(range(2, 4)), expected, rtol=1e-5)


@pytest.fixture
def saved(tmp_path):
    run = Run(SMALL_MLP, pp_degree=2)
    run.train(range(1))
    run.pipe.save(tmp_path)
    return run


def test_the_export_loads_into_the_plain_model(tmp_path):
    run = Run(SMALL_GPT, pp_degree=2)
    run.train(range(1))
    run.pipe.save(tmp_path)
    Checkpoint(tmp_path).export(tmp_path / "model.safetensors")
    model = SMALL_GPT.model(seed=5)
    assert model.set_state_dict(load_file(tmp_path / "model.safetensors")) == ([], [])
    np.testing.assert_equal(weights_of(model), weights_of(run.pipe))


def test_saving_again_replaces_the_files(saved, tmp_path):
    (tmp_path / "notes.txt").write_text("the user's")
    saved.train(range(1))
    saved.pipe.save(tmp_path)
    assert Checkpoint(tmp_path).manifest.steps_done == 2
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


@contextmanager
def files_limited_to(size):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_a_full_disk_leaves_the_last_checkpoint(saved, tmp_path):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    saved.train(range(1))
    part_size = next(tmp_path.glob("*.safetensors")).stat().st_size
    for room in (100, part_size):  # Too little for the tensors, and for the manifest.
        with pytest.raises(pp.Error, match="cannot write"), files_limited_to(room):
            saved.pipe.save(tmp_path, extra={"padding": "x" * part_size})
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
import numpy as np
from paddle_pp_passes.runtime.checkpoint import format as files
folder = pathlib.Path(sys.argv[1])
old = files.Checkpoint(folder)
arrays = {p.name: (p.part, np.zeros(1)) for p in old.manifest.parts}
parts = files.write_parts(folder, "next", 0, arrays)
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
files.publish(folder, old.manifest.model_copy(update={"parts": parts}))
"""


def test_a_kill_at_the_last_moment_leaves_the_last_checkpoint(saved, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    other = Run(SMALL_MLP, model_seed=1)
    other.pipe.load(tmp_path)
    np.testing.assert_equal(weights_of(other.pipe), weights_of(saved.pipe))


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edit_manifest(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", flip_last_byte, r"part-.*safetensors is damaged: the checksum"),
        ("*.safetensors", lambda f: f.write_bytes(f.read_bytes()[:-9]), "missing or damaged"),
        ("*.safetensors", lambda f: f.unlink(), r"part-.*safetensors is missing"),
        (MANIFEST, lambda f: f.unlink(), "is not a checkpoint"),
        (MANIFEST, lambda f: f.write_text("[]"), "checkpoint.json is damaged"),
        (MANIFEST, lambda f: f.write_bytes(f.read_bytes()[:99]), "checkpoint.json is damaged"),
        (MANIFEST, edit_manifest(steps_done=9), "checkpoint.json is damaged: its checksum"),
        (MANIFEST, edit_manifest(format_version=4), "format version 4.*upgrade"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(
    saved, tmp_path, pattern, damage, message
):
    damage(next(tmp_path.glob(pattern)))
    saved.train(range(1))
    before = weights_of(saved.pipe)
    with pytest.raises(pp.Error, match=message):
        saved.pipe.load(tmp_path)
    np.testing.assert_equal(weights_of(saved.pipe), before)


def test_another_models_or_optimizers_checkpoint_is_refused_by_name(saved, tmp_path):
    with pytest.raises(pp.Error, match=r"another model's: word_embeddings\.weight is absent there"):
        SMALL_GPT.pipeline(clipped_adamw).load(tmp_path)
    pipe = SMALL_MLP.pipeline(sgd)
    with pytest.raises(pp.Error, match=r"another optimizer: it has the beta1.* of layers\.0"):
        pipe.load(tmp_path)
    pipe.load(tmp_path, weights_only=True)
    np.testing.assert_equal(weights_of(pipe), weights_of(saved.pipe))


def test_adams_checkpoint_is_not_adamws(saved, tmp_path):
    pipe = SMALL_MLP.pipeline(lambda model: paddle.optimizer.Adam(parameters=model.parameters()))
    with pytest.raises(pp.Error, match="another optimizer: AdamW, not Adam"):
        pipe.load(tmp_path)


def test_files_follow_the_umask(saved, tmp_path):
    previous = os.umask(0o002)
    try:
        saved.pipe.save(tmp_path)
        Checkpoint(tmp_path).export(tmp_path / "model.safetensors")
    finally:
        os.umask(previous)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o664}


def test_one_tensor_at_a_time_is_in_memory(tmp_path):
    width, count, host = 512, 4, device_for(HOST)
    model = paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(count)))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    spec = [paddle.static.InputSpec([1, width])]
    pipe = pp.Pipeline(model, optimizer, spec, loss=paddle.nn.MSELoss(), label_spec=spec)
    pipe.save(tmp_path)
    for work in (pipe.save, pipe.load, lambda folder: Checkpoint(folder).export(folder / "all")):
        host.take_peak_bytes()
        tracemalloc.start()
        work(tmp_path)
        peak = tracemalloc.get_traced_memory()[1] + host.take_peak_bytes() - host.allocated_bytes()
        tracemalloc.stop()
        assert 1 <= peak / (4 * width**2) < 1.5


@pytest.mark.ranks(2)
def test_one_ranks_failure_is_raised_on_all(shared_folder):
    pipe = Run(SMALL_MLP, pp_degree=2).pipe
    with pytest.raises(pp.Error, match="cannot write"), files_limited_to([-1, 100][RANK]):
        pipe.save(shared_folder)
    with pytest.raises(pp.Error, match="is not a checkpoint"):
        pipe.load(shared_folder)
