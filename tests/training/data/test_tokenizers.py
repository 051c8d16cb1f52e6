"""A model's tokenizer decides the tokens, the template, and where its export stops generating."""

import json
from pathlib import Path

import pytest
import tokenizers

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.data import exporting
from tests.support.commands import overriding, run, train_here
from tests.support.corpora import conversation, open_data, write_json_lines

WORDS = ["<s>", "</s>", "?", "user", "assistant", "tools", "one", "two"]
START, END, UNKNOWN, USER, ASSISTANT, TOOLS, ONE, TWO, END_OF_TURN = range(9)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)
FOR_TOOLS = "{% for t in tools %}tools {{ t.name }} {% endfor %}" + TEMPLATE
OWN = "Model={tokenizer: words, vocab_size: }"


@pytest.fixture(autouse=True)
def _words(_in_an_empty_folder):
    """`<end>` is a token by tokenizer_config.json alone."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    Path("words").mkdir()
    words.save("words/tokenizer.json")
    named = {"default": TEMPLATE, "tool_use": FOR_TOOLS}
    settings = {
        **{"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"},
        "added_tokens_decoder": {END_OF_TURN: {"content": "<end>", "special": True}},
        "chat_template": [{"name": name, "template": each} for name, each in named.items()],
    }
    Path("words/tokenizer_config.json").write_text(json.dumps(settings))


def test_named_templates_and_added_tokens_are_those_of_transformers():
    chat = conversation("one", "two")
    write_json_lines("chats.jsonl", [chat, chat | {"tools": [{"name": "two"}]}])
    dataset = open_data("chats.jsonl", OWN, length=16).sources[0].dataset
    turns = [START, USER, ONE, END_OF_TURN, ASSISTANT, TWO]
    for index, expected in enumerate([turns, [TOOLS, TWO, *turns]]):
        tokens, labels = dataset.unpadded(index)
        assert tokens.tolist() == expected
        assert labels.tolist() == [-100] * (len(expected) - 2) + [TWO, END_OF_TURN]


def test_a_document_gets_its_first_and_last_token_once():
    write_json_lines("texts.jsonl", [{"text": "<s> one </s>"}, {"text": "two"}])
    tokens, labels = open_data("texts.jsonl", OWN, length=5).sources[0].dataset[0]
    assert [*tokens, labels[-1]] == [START, ONE, END, START, TWO, END]


def test_a_token_beyond_the_model_is_refused():
    write_json_lines("chats.jsonl", [conversation("one", "two")])
    with pytest.raises(DataError, match="has 9 tokens, but the model has only 8"):
        open_data("chats.jsonl", "Model={tokenizer: words, vocab_size: 8}", length=16)


def test_an_export_has_the_tokenizer_and_stops_where_a_turn_ends():
    write_json_lines("chats.jsonl", [conversation("one", "two")])
    keys = (
        *(OWN, "Model={num_layers: 1, hidden_size: 8}", "Distributed.pp_degree=1"),
        *("Engine.max_steps=1", "Data.Train.dataset={input_dir: chats.jsonl, max_seq_len: 8}"),
    )
    train_here("out", *overriding(*keys))
    assert run("export", "out", "exported", "--format", "hf")[::2] == (0, "")
    assert json.loads(Path("exported/config.json").read_text())["vocab_size"] == 9
    generation = json.loads(Path("exported/generation_config.json").read_text())
    assert generation["eos_token_id"] == [END, END_OF_TURN]
    exported = Tokenizer("exported")
    assert exported.chat_templates == {"default": TEMPLATE, "tool_use": FOR_TOOLS}
    assert exported.encode("two<end>one").tolist() == [TWO, END_OF_TURN, ONE]


@pytest.mark.parametrize(
    ("closing", "expected"),
    [(";\n", {"eos_token_id": [ord(";")]}), ("END", {"stop_strings": ["END"]}), ("\n", None)],
)
def test_a_model_of_bytes_stops_there_too(closing, expected):
    turn = "<{{ m.role }}>{{ m.content }}" + closing
    Path("template").write_text("{% for m in messages %}" + turn + "{% endfor %}<assistant>")
    config, warnings = load_config(None, ["Data.Train.dataset.chat_template=template"]), []
    files = exporting.text_files(config, "chats", {}, warnings.append)
    assert json.loads(files.get("generation_config.json", "null")) == expected
    assert bool(warnings) != (closing == ";\n")


def test_a_factorys_pretrained_model_is_not_fed_bytes():
    Path("loaded.py").write_text(
        "import paddle\n"
        "class Model(paddle.nn.Embedding):\n"
        "    def forward(self, tokens, labels):\n"
        "        return (super().forward(tokens).sum(-1) - labels.astype('float32')).abs().mean()\n"
        "def model():\n"
        "    model = Model(1000, 1)\n"
        "    model.weight.set_value(paddle.zeros([1000, 1]))\n"
        "    return model\n"
    )
    Path("text").write_text("one two one")
    Path("job.yaml").write_text(
        "Model: {factory: 'loaded:model'}\nEngine: {max_steps: 1}\n"
        "Data: {Train: {dataset: {input_dir: text, max_seq_len: 2}}}"
    )
    status, _, errors = run("train", "--one-process", "job.yaml")
    assert status == 2 and "Model.tokenizer" in errors
    losses = train_here("out", "job.yaml", "-o", "Model.tokenizer=words")
    assert losses == [(TWO + ONE) / 2]
