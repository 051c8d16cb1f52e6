"""Epochs with a short last batch, blends of sources, and evaluation of each sample once."""

from collections import Counter
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.paddle

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.data.datasets import load_data
from paddle_pp_passes.training.data.epochs import Steps
from paddle_pp_passes.training.setup import build_setup
from tests.support.commands import losses, metrics, overriding, run, train_here
from tests.support.corpora import conversation, write_json_lines

TEXT = (
    "Model={num_layers: 1, hidden_size: 16, initializer_range: 0.5, max_position_embeddings: 4}",
    "Data.Train.dataset={input_dir: text, max_seq_len: 4}",
)
FACTORY = (
    "Model={factory: 'points:Model', args: {in_features: 1, out_features: 1}}",
    "Data.Train.dataset.factory=points:data",
)
CHATS = (
    "Model={num_layers: 1, hidden_size: 16, initializer_range: 0.5, max_position_embeddings: 80}",
    "Data.Train.dataset={input_dir: chats.jsonl, chat_template: qwen3_nothink, max_seq_len: 80}",
)
POINTS = """import paddle
class Model(paddle.nn.Linear):
    def forward(self, x):
        return (super().forward(x) - x * x).square().mean()
def data():
    return [([n / 9],) for n in range(14)]
"""


def blend(sources, *overrides):
    for name, count in (("a", 10), ("b", 4), ("c", 6)):
        Path(name).write_text("".join(chr(ord(name) * 20 - 1900 + n) for n in range(count)))
    keys = f"Data.Train.dataset={{input_dir: {sources}, max_seq_len: 1, split: [1, 0]}}"
    return load_data(load_config(None, [keys, *overrides]))


def drawn(stream, position, count):
    """Each sample's source, and its number there."""
    tokens = stream.batch(position, count)[0][:, 0].tolist()
    return [("abc"[token // 20 - 2], token % 20) for token in tokens]


@pytest.mark.parametrize("source", [TEXT, FACTORY], ids=["text", "factory"])
def test_epochs_and_evaluation_take_each_sample_once(source):
    Path("text").write_text("Fourteen samples of four bytes, seven to train on, so on.")
    Path("points.py").write_text(POINTS)
    Path("job.yaml").write_text("Optimizer: {name: SGD, lr: 0.1}")
    keys = (
        *(*source, "Data.Train.dataset.split=[1, 1]"),
        "Global={local_batch_size: 4, micro_batch_size: 2}",
        "Engine={num_train_epochs: 2, eval_freq: 9, eval_iters: -1, save_load: {save_steps: 1}}",
    )
    train_here("out", "job.yaml", *overriding(*keys))
    config = load_config("job.yaml", keys)
    data, job = load_data(config), build_setup(config)
    for parameter in job.model.parameters():
        parameter.initialize()
    assert run("export", "out/step-000001", "weights").status == 0
    job.model.set_state_dict(safetensors.paddle.load_file("weights"))
    expected = []
    for position, count in ((4, 3), (7, 4), (11, 3)):
        loss = job.model(*map(paddle.to_tensor, data.train.batch(position, count)))
        loss.backward()
        job.optimizer.step()
        job.optimizer.clear_grad()
        expected.append(loss.item())
    np.testing.assert_allclose(losses("out")[1:], expected, rtol=1e-5)
    held_out = job.model(*map(paddle.to_tensor, data.held_out.batch(0, 7))).item()
    assert metrics("out")[-1]["eval_loss"] == pytest.approx(held_out, rel=1e-5)

    resume = "Engine.save_load.ckpt_dir=out/step-000002"
    assert train_here("again", "job.yaml", *overriding(*keys, resume)) == losses("out")[2:]


@pytest.mark.parametrize("source", [CHATS, FACTORY], ids=["chats", "factory"])
def test_the_held_out_loss_does_not_depend_on_the_batch(source):
    write_json_lines("chats.jsonl", [conversation("q", "abc"[n % 3] * n) for n in range(14)])
    Path("points.py").write_text(POINTS)
    keys = *source, "Data.Train.dataset.split=[1, 1]", "Distributed.pp_degree=1"
    found = []
    for batch, micro in ((7, 7), (4, 2)):
        sizes = f"Global={{local_batch_size: {batch}, micro_batch_size: {micro}}}"
        train_here(str(batch), *overriding(*keys, sizes, "Engine={max_steps: 1, eval_freq: 1}"))
        found.append(metrics(str(batch))[0]["eval_loss_before"])
    assert found[1] == pytest.approx(found[0], rel=1e-6)


@pytest.mark.parametrize(
    ("engine", "start", "last"),
    [
        ("num_train_epochs: 3", (0, 0), 9),
        ("num_train_epochs: 1.5", (0, 0), 5),
        ("num_train_epochs: 0.01", (0, 0), 1),
        ("num_train_epochs: 2", (7, 7), 11),
        ("num_train_epochs: 1", (6, 20), 6),
        ("num_train_epochs: 3, max_steps: 4", (0, 0), 4),
    ],
)
def test_the_last_step_for_10_samples_in_batches_of_4(engine, start, last):
    Path("job.yaml").write_text(f"Engine: {{{engine}}}\nGlobal: {{local_batch_size: 4}}")
    assert Steps(load_config("job.yaml", warn=str), 10).last(*start) == last


def test_a_blend_keeps_its_weights_and_goes_through_each_source_in_epochs():
    stream = blend("[{path: a, weight: 0.3}, {path: b, weight: 0.1}, {path: c, weight: 0.2}]").train
    samples = drawn(stream, 0, 120)
    for end in range(1, 121):
        counts = Counter(source for source, _ in samples[:end])
        assert all(abs(counts[s] - end * w / 6) <= 1 for s, w in zip("abc", (3, 1, 2), strict=True))
    for name, size in (("a", 10), ("b", 4), ("c", 6)):
        numbers = [number for source, number in samples if source == name]
        assert sorted(numbers[:size]) == sorted(numbers[size : 2 * size]) == list(range(size))
    assert drawn(stream, 77, 9) == samples[77:86]


@pytest.mark.parametrize(
    ("key", "length"), [("", 14), (5, 5), ("first_exhausted", 8), ("all_exhausted", 20)]
)
def test_the_length_of_a_blends_epoch(key, length):
    keys = f"Data.Train.dataset.samples_per_epoch={key}"
    sources = "[{path: a, weight: 1}, {path: b, weight: 1}, {path: gone, weight: 0}]"
    assert blend(sources, keys).train.epoch_length == length


def test_sources_without_weights_are_joined_and_each_holds_out_its_end():
    data = blend("[a, b]", "Engine.eval_freq=1", "Data.Train.dataset.split=[1, 1]")
    everything = [(name, n) for name, size in (("a", 10), ("b", 4)) for n in range(size)]
    assert sorted(drawn(data.train, 0, 7)) == everything[:5] + everything[10:12]
    assert sorted(drawn(data.held_out, 0, 7)) == everything[5:10] + everything[12:]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("[{path: a, weight: 0}]", "weight is above 0"),
        ("[{path: a, weight: -1}]", "greater than or equal to 0"),
        ("[{weight: 1}]", "path is required"),
        ("[{path: a, prob: 1}]", "unknown key .*prob"),
    ],
)
def test_a_bad_list_of_sources_is_refused(sources, message):
    with pytest.raises(ConfigError, match=message):
        blend(sources)
