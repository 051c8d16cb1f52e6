"""A short batch gives the loss and the gradients of its own samples, whoever is left without."""

from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.data.datasets import load_data
from paddle_pp_passes.training.setup import build_setup
from paddle_pp_passes.training.trainer.feeding import feeder_for
from tests.support.corpora import conversation, write_json_lines
from tests.support.reference import assert_same_change, weights_of

WIDTH = 12
JOB = """
Global: {global_batch_size: 8, micro_batch_size: 2}
Engine: {num_train_epochs: 1, eval_freq: 1}
Optimizer: {name: SGD, lr: 0.5}
"""
LLAMA = "Model={name: Llama, num_layers: 1, hidden_size: 16, initializer_range: 0.3}"
OF_FILE = f"max_seq_len: {WIDTH}, split: [1, 1]"
TEXT = f"Data.Train.dataset={{input_dir: text, {OF_FILE}}}"
CHATS = f"Data.Train.dataset={{input_dir: chats.jsonl, chat_template: template, {OF_FILE}}}"
POINTS = f"Data.Train.dataset={{factory: '{__name__}:points', split: [1, 1]}}"
REPLICAS = "Distributed.dp_degree=2"


class Counting(nn.Linear):
    """Its loss is not finite on zeros, and its samples count unequally."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, count):
        return ((super().forward(x) - x.log()).square() * count).sum(), count.sum()


class OverAllPlaces(nn.Layer):
    """Paddle's `cross_entropy` divides by the ignored labels too."""

    def __init__(self, has_table=False):
        super().__init__()
        self.words, self.head = nn.Embedding(256, 8), nn.Linear(8, 256)
        self.table = self.create_parameter([WIDTH if has_table else 1, 8])

    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.words(tokens) + self.table), labels)


def points():
    return [([1 + n / 9], [1.0 + n % 4]) for n in range(22)]


def rows():
    return list(np.random.default_rng(0).integers(0, 256, (11, 2, WIDTH)).tolist())


def own(name, arguments=""):
    return f"Model={{factory: '{__name__}:{name}', args: {{{arguments}}}}}"


def assert_short_batches_are_plain_ones(*keys):
    Path("job.yaml").write_text(JOB)
    Path("text").write_text("".join(map(str, range(WIDTH * 22)))[: WIDTH * 22])
    write_json_lines("chats.jsonl", [conversation("q", "abcdefg"[: 1 + n % 7]) for n in range(22)])
    Path("template").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    config = load_config("job.yaml", keys)
    data, plain = load_data(config), build_setup(config)
    feeder = feeder_for(config, data, build_setup(config))
    before = weights_of(feeder.pipe)
    for parameter in plain.model.parameters():
        parameter.initialize()
    plain.model.set_state_dict(before)

    def plain_loss(samples, count):
        output = plain.model(*map(paddle.to_tensor, samples.batch(0, count)))
        return output[0] / output[1] if isinstance(output, tuple) else output

    for count in (1, 3):
        (loss := plain_loss(data.train, count)).backward()
        plain.optimizer.step()
        plain.optimizer.clear_grad()
        assert feeder.step(data.train, 0, count) == pytest.approx(loss.item(), 1e-5)
    assert_same_change(before, weights_of(feeder.pipe), weights_of(plain.model))
    parts = [feeder.evaluate(data.held_out, *part) for part in ((0, 8), (8, 3))]
    losses, weights = zip(*parts, strict=True)
    expected = plain_loss(data.held_out, 11).item()
    assert np.average(losses, weights=weights) == pytest.approx(expected, 1e-5)
    feeder.pipe.close()


@pytest.mark.parametrize(
    "keys",
    [
        (own("Counting"), POINTS),
        (own("OverAllPlaces"), CHATS),
        (own("OverAllPlaces", "has_table: true"), CHATS),
        (LLAMA, CHATS, f"Data.Eval.dataset.factory={__name__}:rows"),
    ],
    ids=["counts", "all places", "all places, of one length", "held out by a factory"],
)
def test_in_one_process(keys):
    assert_short_batches_are_plain_ones(*keys)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "keys", [(LLAMA, TEXT), (LLAMA, CHATS), (own("Counting"), POINTS)], ids=["text", "chats", "own"]
)
def test_on_replicas(keys):
    assert_short_batches_are_plain_ones(*keys, REPLICAS)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "keys",
    [
        (LLAMA, TEXT, REPLICAS, "Distributed.sharding={sharding_degree: 2, sharding_stage: 3}"),
        (LLAMA, CHATS, REPLICAS),
        (LLAMA, CHATS, "Model.num_layers=2", "Distributed.pp_degree=2"),
        (own("Counting"), POINTS, REPLICAS),
    ],
    ids=["text", "chats", "pipeline", "own"],
)
def test_on_gpus(keys):
    assert_short_batches_are_plain_ones(*keys, "Global.device=gpu")
