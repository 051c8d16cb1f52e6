"""Data and curves against the libraries that define their formats. See `make test-transformers`."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.data import texts
from tests.support.commands import metrics, run, tiny, train_here
from tests.support.corpora import conversation, open_data, write_json_lines

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("multimodal", [False, True])
def test_megatrons_own_writer_is_read(dtype, multimodal):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random = np.random.default_rng(0)
    sentences = [random.integers(0, 50_000, length) for length in random.integers(1, 30, 40)]
    builder = IndexedDatasetBuilder("corpus.bin", dtype, multimodal)
    for number, sentence in enumerate(sentences):
        builder.add_item(torch.tensor(sentence))
        if number % 3 == 0:
            builder.end_document()
    builder.finalize("corpus.idx")

    windows = open_data("corpus", "Model.vocab_size=50000", length=7).sources[0].dataset
    tokens = np.concatenate(sentences)
    assert len(windows) == (len(tokens) - 1) // 7
    for index in range(len(windows)):
        expected = tokens[7 * index : 7 * index + 8]
        np.testing.assert_array_equal(windows[index], [expected[:-1], expected[1:]])


def test_conversations_have_the_tokens_that_transformers_renders():
    records = [
        conversation("What is 2 + 2?", "Four."),
        conversation("Grüß dich 👋", "Hallo!\n\n", "  def f():\n", "pass <|endoftext|>"),
        {
            "messages": [
                {"role": "system", "content": "Be brief."},
                *conversation("a", "")["messages"],
            ]
        },
    ]
    write_json_lines("chats.jsonl", records)
    dataset = (
        open_data("chats.jsonl", f"Model.pretrained={CHAT_MODEL}", length=96).sources[0].dataset
    )
    theirs = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    for index, record in enumerate(records):
        tokens, labels = dataset[index]
        expected = theirs.apply_chat_template(record["messages"])["input_ids"]
        assert tokens.tolist() == expected + [0] * (96 - len(expected))
        answers = [each["content"] for each in record["messages"] if each["role"] == "assistant"]
        assert theirs.decode(labels[labels != -100]) == "".join(f"{a}<|im_end|>\n" for a in answers)


def test_generation_blocks_mark_what_they_do_for_transformers():
    template = (
        "{% for m in messages %}\n  {{ bos_token }}{{ m.role | tojson }}\n"
        "  {% if m.role == 'assistant' %}\n    {% generation %}\n{{ m.content + eos_token }}"
        "{% endgeneration %}\n  {% else %}\n{{ m.content }}\n  {% endif %}\n{% endfor %}"
    )
    Path("template").write_text(template)
    record = conversation("One?", "Één.", "Two?", "Twee.")
    write_json_lines("chats.jsonl", [record])
    keys = f"Model.pretrained={CHAT_MODEL}", "Data.Train.dataset.chat_template=template"
    expected = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).apply_chat_template(
        record["messages"], chat_template=template, return_assistant_tokens_mask=True
    )
    length = len(expected["input_ids"]) - 1
    _, labels = open_data("chats.jsonl", *keys, length=length).sources[0].dataset[0]
    masked = np.where(expected["assistant_masks"], expected["input_ids"], -100)
    np.testing.assert_array_equal(labels, masked[1:])


@pytest.mark.parametrize("name", [CHAT_MODEL, "distilbert/distilgpt2"])
def test_text_in_pieces_has_the_tokens_of_the_whole(name):
    text = texts.builtin_text()[:200_000] + "第二行。12345678<|endoftext|>it's\n\n" * 999
    pieces = (text[start : start + 1501] for start in range(0, len(text), 1501))
    encode = Tokenizer(name).encode
    found = list(texts.encode_pieces(pieces, encode))
    assert len(found) > 100
    np.testing.assert_array_equal(np.concatenate(found), encode(text))


def test_an_export_stops_generating_where_its_template_ends_a_turn():
    Path("template").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    write_json_lines("chats.jsonl", [conversation("q", "ab")])
    keys = (
        "Data.Train.dataset={input_dir: chats.jsonl, chat_template: template, max_seq_len: 8}",
        *("Engine.max_steps=40", "Optimizer.lr.max_lr=0.05", "Distributed.pp_degree=1"),
    )
    train_here("out", *tiny(*keys))
    assert run("export", "out", "exported", "--format", "hf").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    asked = tokenizer.apply_chat_template(conversation("q")["messages"], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert tokenizer.decode(model.generate(**asked, max_new_tokens=6)[0]) == "q;ab;"


def visualdl_curves(folder):
    from visualdl import LogReader

    (file,) = Path(folder, "visualdl").iterdir()
    reader = LogReader(file_path=str(file))
    tags = (tag.rpartition("/")[2] for tag in reader.get_tags()["scalar"])
    return {tag: [(p.id, p.value) for p in reader.get_data("scalar", tag)] for tag in tags}


def tensorboard_curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(folder, "tensorboard"))).Reload()
    return {
        tag: [(p.step, p.value) for p in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def assert_curves_are_the_metrics(curves, folder):
    expected = {"eval_loss": [(0, metrics(folder)[0]["eval_loss_before"])]}
    for line in metrics(folder):
        for name in line.keys() - {"step", "eval_loss_before"}:
            expected.setdefault(name, []).append((line["step"], line[name]))
    assert curves.keys() == expected.keys()
    for name, points in expected.items():
        np.testing.assert_allclose(curves[name], points, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("within_a_second", [False, True])
def test_each_dashboards_reader_finds_the_curves_of_a_resumed_run(within_a_second, monkeypatch):
    if within_a_second:  # tensorboardX names a file after the second in which it is opened
        now = time.time()
        monkeypatch.setattr(
            "tensorboardX.event_file_writer.time", SimpleNamespace(time=lambda: now)
        )
    keys = "Engine={log_to: [visualdl, tensorboard], eval_freq: 2, eval_iters: 1}"
    resume = "Engine.save_load.ckpt_dir=out"
    train_here("out", *tiny(keys, "Engine.max_steps=3"))
    train_here("out", *tiny(keys, "Engine.max_steps=2"), "--overwrite")
    train_here("out", *tiny(keys, resume))
    for read in (visualdl_curves, tensorboard_curves):
        assert {"loss", "grad_norm", "lr", "tokens_per_second", "mfu"} < read("out").keys()
        assert_curves_are_the_metrics(read("out"), "out")

    shutil.rmtree("out/step-000004")
    train_here("out", *tiny(keys, resume))
    assert_curves_are_the_metrics(tensorboard_curves("out"), "out")
