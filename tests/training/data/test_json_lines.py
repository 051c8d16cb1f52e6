import json
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.paddle

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.registry import NAMES
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.setup import built_in_model
from tests.support.commands import metrics, run, tiny
from tests.support.corpora import conversation, open_data, write_json_lines

TEMPLATE_KEY = "Data.Train.dataset.chat_template=template"
PLAIN = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
# As Qwen 3 does, this one writes the last turn in a way of its own.
REASONING = PLAIN.replace(">{{", ">{% if loop.last and m.role == 'assistant' %}(){% endif %}{{")
# As Mistral does, this one puts a system message into the last question, and has no prompt.
MOVING = (
    "{% for m in messages %}{% if m.role == 'user' %}[{{ 'S' if loop.last }}{{ m.content }}]"
    "{% else %}{{ m.content }};{% endif %}{% endfor %}"
)
MARKED = (
    "{% for m in messages %}<{{ m.role[0] }}>{% if m.role == 'user' %}{{ m.content }}{% else %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% endif %};{% endfor %}"
)


@pytest.fixture(autouse=True)
def _template(_in_an_empty_folder):
    Path("template").write_text(PLAIN)


@pytest.mark.parametrize("name", ["lines.jsonl", "lines.JSONL", "lines.json"])
def test_each_line_with_text_is_a_document(name):
    Path("text").write_text("one\ntwo\u2028é\nthree\n")
    lines = (
        '\ufeff{"text": "one", "id": 1}\r\n\n{"text": ""}\n{"text": "two\u2028\\u00e9\\nthree\\n"}'
    )
    Path(name).write_bytes(lines.encode())
    np.testing.assert_array_equal(*(open_data(f).train.batch(0, 9) for f in (name, "text")))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.json", json.dumps([[1, 2]] * 9), ", record 1: a record must be an object"),
        ("a.json", '[{"text": "a"},\n{"text": "b"', ", record 2: bad JSON in line 2"),
        ("a.json", '[{"text": "a"}', ", record 1: .* the array does not end"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', ", record 1: .* more follows the array"),
        ("a.json", json.dumps({"data": [{"text": "a"}]}, indent=1), ", line 1: bad JSON"),
        ("a.json", '{"question": "a", "output": "b"}\n', ", line 1: .* keys \\['question'"),
        ("a.jsonl", '{"text": "a", "text": "b"}', ", line 1: the key 'text' has two values"),
        ("a.CSV", "words,label\n" + "some words,1\n" * 9, ", line 2: .* keys \\['words'"),
        ("a.csv", "text\nsome, words\n", ", line 2 has 2 cells"),
        ("a.csv", "text,Text\na,b\n", ", line 1: two columns have one name"),
        ("a.tsv", 'text\tlabel\n"some" words\t1\n', ", line 2: bad CSV"),
        ("a.parquet", "PAR1\0\0", " is damaged, or no Parquet table"),
        ("a.arrow", "ARROW1", " is a binary table"),
        ("a.tar.gz", "\x1f\0", " is an archive"),
    ],
)
def test_structured_data_that_is_not_read_is_refused_by_name(name, contents, message):
    Path("folder").mkdir()
    Path("folder/text").write_text("Enough text for a sample. " * 9)
    Path("folder", name).write_text(contents)
    with pytest.raises(DataError, match=f"folder/{name}{message}"):
        open_data("folder")


@pytest.mark.parametrize(
    ("template", "text", "learned"),
    [
        (PLAIN, "<u>hi;<a>yes;<u>no;<a>ok;", "         yes;         ok;"),
        (REASONING, "<u>hi;<a>yes;<u>no;<a>()ok;", "         yes;         ()ok;"),
        (MOVING, "[hi]yes;[no]ok;", "    yes;    ok;"),
        (MARKED, "<u>hi;<a>yes;<u>no;<a>ok;", "         yes          ok "),
    ],
    ids=["plain", "reasoning", "moving", "marked"],
)
def test_only_the_assistants_tokens_are_labels(template, text, learned):
    Path("template").write_text(template)
    write_json_lines("chats.jsonl", [conversation("hi", "yes", "no", "ok")])
    tokens, labels = open_data("chats.jsonl", TEMPLATE_KEY, length=30).sources[0].dataset[0]
    assert bytes(tokens.tolist()).decode() == text.ljust(30, "\0")
    assert "".join(" " if label == -100 else chr(label) for label in labels) == learned[1:].ljust(
        30
    )


def test_cut_conversations_are_counted():
    chats = [("a", "fit"), ("a", "long"), ("a", "longer"), ("a long question", "b")]
    write_json_lines("chats.jsonl", [conversation(*chat) for chat in chats])
    (source,) = open_data("chats.jsonl", TEMPLATE_KEY, length=11).sources
    assert len(source.dataset) == 3 and bytes(source.dataset[2][1][-4:].tolist()) == b"long"
    assert (
        "4 conversations in chats.jsonl, 2 are cut to max_seq_len 11, and 1" in source.warnings[0]
    )
    with pytest.raises(DataError, match=r"4 more are left out.*raise max_seq_len"):
        open_data("chats.jsonl", TEMPLATE_KEY)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "bad JSON at column 15"),
        ("[1]", "must be an object"),
        ('{"prompt": "a"}', r"it has the keys \['prompt'\]"),
        ('{"text": null}', "'text' must be a string"),
        ('{"text": "\\ud83d"}', "surrogates"),
        ('{"text": "a"}', "has 'text', unlike other data"),
        ('{"messages": "a"}', "must be a list"),
        ('{"messages": [{"role": "Assistant", "content": ""}]}', "did you mean 'assistant'"),
        ('{"messages": [{"role": "assistant", "content": 1}]}', "message 1 must be a string"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, message):
    Path("chats.jsonl").write_text(f"{json.dumps(conversation('a', 'b'))}\n\n{line}\n")
    with pytest.raises(DataError, match=f"chats.jsonl, line 3.*{message}"):
        open_data("chats.jsonl", TEMPLATE_KEY)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "need a chat template"),
        ("{% for %}", "not valid Jinja"),
        ("{{ raise_exception('no system') }}", "line 1: the chat template refuses it: no system"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(template, message):
    write_json_lines("chats.jsonl", [conversation("a", "b")])
    Path("template").write_text(template or "")
    with pytest.raises(DataError, match=message):
        open_data("chats.jsonl", *([TEMPLATE_KEY] if template else []))


@pytest.mark.parametrize("model_name", NAMES)
def test_losses_are_the_mean_over_all_of_the_assistants_tokens(model_name):
    write_json_lines("chats.jsonl", [conversation("q", "ab"[n % 2] * n * 3) for n in range(8)])
    keys = (
        *(TEMPLATE_KEY, "Data.Train.dataset={input_dir: chats.jsonl, split: [1, 1]}"),
        *("Model.max_position_embeddings=24", "Model.initializer_range=0.5", "Optimizer.lr=0"),
        *("Engine={max_steps: 1, eval_freq: 1, eval_iters: 2}", "Global.local_batch_size=2"),
        *("Global.micro_batch_size=1", f"Model.name={model_name}"),
    )
    result = run("train", "--one-process", *tiny(*keys))
    assert result.status == 0 and "warning: of the 8 conversations" in result.errors
    assert run("export", "output", "weights").status == 0
    model = built_in_model(load_config("output/resolved-job.yaml"), None)
    model.set_state_dict(safetensors.paddle.load_file("weights"))
    data = open_data("chats.jsonl", *keys, length=24)
    (line,) = metrics("output")
    batches = {"loss": data.train.batch(0, 2), "eval_loss": data.held_out.batch(0, 4)}
    for name, batch in batches.items():
        assert line[name] == pytest.approx(model(*map(paddle.to_tensor, batch)).item(), rel=1e-5)
