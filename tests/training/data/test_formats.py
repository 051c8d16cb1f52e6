"""Data as people have it gives the tokens and labels of its clean twin, or is refused by name."""

import csv
import gzip
import io
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.data import texts
from tests.support.corpora import open_data

TURN = "<{{ m.role }}>{{ m.content }}|"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT
WITH_CALLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}"
    "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}|{% endfor %}" + PROMPT
)
TEXTS = ["Seven, times eight?", "54.", 'Check "again",\nplease.', "56 é"]
CHAT = [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, TEXTS, strict=True)]
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "tide", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def call(arguments, content=None):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
    return [CHAT[0], {"role": "assistant", "content": content, "tool_calls": calls}]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows, **dialect):
    table = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    table.writeheader()
    for row in rows:
        table.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue().encode()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


CONTAINERS = {
    "d.jsonl": as_lines,
    "d.json": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "d.csv": as_csv,
    "semicolons.csv": lambda rows: b"sep=;\r\n" + as_csv(rows, delimiter=";"),
    "d.tsv": lambda rows: as_csv(rows, delimiter="\t").decode().encode("utf-16"),
    "d.parquet": as_parquet,
}
FORMS = {
    "messages": {"messages": CHAT},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    },
    "sharegpt": sharegpt(*zip(["human", "gpt"] * 2, TEXTS, strict=True)),
    "erniekit": {"src": TEXTS[::2], "tgt": TEXTS[1::2]},
    "alpaca": {
        **{"history": [TEXTS[:2]], "Instruction": 'Check "again",'},
        **{" input": "please.", "output": TEXTS[3]},
    },
}


def source(rows, template=PLAIN, name="d.jsonl", keys="{}"):
    content = CONTAINERS[name.removesuffix(".gz")](rows)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    Path("template").write_text(template)
    given = "Data.Train.dataset.chat_template=template", f"Data.Train.dataset={keys}"
    return open_data(name, *given, length=240).sources[0]


def shown(*arguments, **options):
    """Each conversation's text, with what is learned in « »."""
    dataset, found = source(*arguments, **options).dataset, []
    for tokens, labels in map(dataset.unpadded, range(len(dataset))):
        # A last token that is not learned is in neither array, and shows as a space.
        text = bytes([*tokens.tolist(), labels[-1] if labels[-1] >= 0 else ord(" ")])
        edges = 1 + np.flatnonzero(np.diff(labels >= 0, prepend=False, append=False))
        parts = [text[a:b].decode() for a, b in itertools.pairwise([0, *edges, len(text)])]
        found.append("".join(f"«{part}»" if n % 2 else part for n, part in enumerate(parts)))
    return found


@pytest.mark.parametrize("packing", ["", ".gz"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_form_in_every_container(name, packing, monkeypatch):
    monkeypatch.setattr(texts, "PIECE_BYTES", 7)
    expected = "<user>{}|<assistant>«{}|»<user>{}|<assistant>«{}|»".format(*TEXTS)
    for form, record in FORMS.items():
        assert shown([record] * 2, name=name + packing) == [expected] * 2, form


@pytest.mark.parametrize("name", CONTAINERS)
def test_documents_in_every_container(name):
    rows = [
        {"id": "1", "text": "One, " * 38},
        {"id": "2", "text": ""},
        {"id": "3", "text": "2" * 60},
    ]
    tokens, _ = source(rows, name=name).dataset[0]
    assert bytes(tokens.tolist()).decode() == "One, " * 38 + "\n" + "2" * 49


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]},
        {
            "messages": [
                SYSTEM,
                CHAT[0],
                CHAT[1] | {"label": False},
                CHAT[2],
                CHAT[3] | {"label": 1},
            ]
        },
        {"messages": CHAT, "system": "Be brief.", "label": [0, 1]},
        FORMS["erniekit"] | {"system": "Be brief.", "label": [0, 1]},
        {
            "src": ["Be brief.", *TEXTS[::2]],
            "tgt": ["", *TEXTS[1::2]],
            "label": [0, 0, 1],
            "is_system": 1,
        },
    ],
)
@pytest.mark.parametrize("name", ["d.jsonl", "d.csv", "d.parquet"])
def test_a_turn_of_weight_0_is_seen_and_not_learned(record, name):
    if name == "d.parquet":  # a column has one type
        record = json.loads(json.dumps(record).replace("false", "0"))
    expected = "<system>Be brief.|<user>{}|<assistant>{}|<user>{}|<assistant>«{}|»".format(*TEXTS)
    blocks = "{% generation %}{{ m.content }}|{% endgeneration %}"
    marked = PLAIN.replace(
        "{{ m.content }}|",
        "{% if m.role == 'assistant' %}" + blocks + "{% else %}{{ m.content }}|{% endif %}",
    )
    assert shown([record], name=name) == shown([record], marked, name) == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"tools": TOOLS, "messages": call({"port": "Brest"})},
        {"tools": json.dumps(TOOLS), "messages": call('{"port":"Brest"}', "")},
        {"tools": [TOOL], "messages": call({"port": "Brest"})},
        {"tools": json.dumps([TOOL])}
        | sharegpt(
            ("human", TEXTS[0]),
            ("function_call", '{"name": "tide", "arguments": {"port": "Brest"}}'),
        ),
    ],
)
def test_tools_and_calls_in_their_forms(record):
    expected = f'[tide]<user>{TEXTS[0]}|<assistant>«tide{{"port": "Brest"}}|»'
    assert shown([record], WITH_CALLS) == [expected]
    joining = WITH_CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert shown([record], joining) == [expected]


def test_a_parquet_column_does_not_lend_one_call_the_arguments_of_another():
    rows = [{"messages": call(arguments)} for arguments in ({"port": "Brest"}, {"day": 3})]
    assert shown(rows, WITH_CALLS, "d.parquet") == shown(rows, WITH_CALLS)


@pytest.mark.parametrize(
    ("turn", "header"),
    [(TURN, "<assistant>"), ("<s>{{ m.role }} {{ m.content }}<e>", "<s>assistant ")],
)
def test_a_header_that_a_template_always_adds_is_not_learned(turn, header):
    always = "{% for m in messages %}" + turn + "{% endfor %}" + header
    usual = always.removesuffix(header) + PROMPT.replace("<assistant>", header)
    (found,), (expected,) = (shown([{"messages": CHAT}], each) for each in (always, usual))
    assert found[:-1] == expected + header[:-1]


def test_a_header_is_not_learned_where_the_prompt_is_indented_otherwise():
    indented = "{% for m in messages %}  " + TURN + "{% endfor %}" + PROMPT
    (found,) = shown([{"messages": CHAT[:2]}], indented)
    assert found == f"  <user>{TEXTS[0]}|  <assistant>«{TEXTS[1]}|»"


def test_a_template_that_moves_the_tools_and_insists_on_its_order():
    """As Mistral's does."""
    template = (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if m == asked[-1] %}[{{ tools[0].function.name }}]{% endif %}[I]{{ m.content }}[/I]"
        "{% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function | tojson }}</s>"
        "{% elif m.role == 'tool' %}"
        "{% if not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
        "[RESULT]{{ m.content }}[/RESULT]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = [*call({}), {"role": "tool", "content": "high"}, *CHAT[1:]]
    assert shown([{"tools": TOOLS, "messages": messages}], template) == [
        f'[I]{TEXTS[0]}[/I]«[CALL]{{"name": "tide", "arguments": {{}}}}</s>»[RESULT]high[/RESULT]'
        f"«54.</s>»[tide][I]{TEXTS[2]}[/I]«{TEXTS[3]}</s>»"
    ]


NO_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")
NO_THOUGHT = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
THINKING = {"role": "assistant", "content": "<think>user</think>Yes."}


@pytest.mark.parametrize(
    ("record", "template", "dropped"),
    [
        ({"messages": call({"port": "Brest"}, "")}, PLAIN, "the call of 'tide'"),
        ({"messages": call({"port": "Brest"})}, PLAIN, "the call of 'tide'"),
        ({"messages": call({"a": 1})}, WITH_CALLS.replace(".arguments", ".name"), "the arguments"),
        ({"messages": CHAT, "tools": TOOLS}, PLAIN, "the tool 'tide'"),
        ({"messages": CHAT, "system": "user"}, NO_SYSTEM, "the system prompt"),
        ({"messages": [CHAT[0], THINKING]}, NO_THOUGHT, "the reasoning of message 2"),
        ({"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "54"}]}, PLAIN, "the reasoning"),
    ],
)
def test_what_a_template_drops_is_refused(record, template, dropped):
    with pytest.raises(DataError, match=f"line 1: the chat template drops {dropped}"):
        source([record], template)


def test_a_template_may_drop_the_reasoning_of_earlier_turns():
    (found,) = shown([{"messages": [CHAT[0], THINKING, *CHAT[2:]]}], NO_THOUGHT)
    assert "<assistant>«Yes.|»<user>" in found


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "'weight' of message 2 is 0.5"),
        ({"messages": CHAT, "label": [1]}, "for each of the 2 answers"),
        ({"messages": CHAT, "images": ["a.png"]}, "it has 'images'"),
        ({"messages": [CHAT[0] | {"content": [{"type": "image"}]}]}, "a part of the type 'image'"),
        ({"messages": call("{'port': 1}")}, "arguments of a call in message 2 must be"),
        ({"messages": [SYSTEM, *CHAT], "system": "Other."}, "'system' differs"),
        ({"src": ["a", "b"], "tgt": ["c"], "response": ["d", "e"]}, "as many turns"),
        ({"instruction": "a", "response": "b"}, "'output' must be a string, and it has only"),
        ({"prompt": "a", "completion": "b"}, "'columns'"),
    ],
)
def test_a_record_that_is_not_understood_is_refused(record, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        source([record])


def test_columns_give_other_names_and_choose_the_form():
    row = {"question": "Why?", "answer": "So.", "text": "Something else. " * 20}
    expected = ["<user>Why?|<assistant>«So.|»"]
    for name in CONTAINERS:
        assert shown([row], name=name, keys="{columns: {src: question, tgt: answer}}") == expected
    both = {"instruction": "Why?", "output": "So.", "text": row["text"]}
    assert "has both 'text' and 'instruction'" in source([both]).warnings[0]
    assert shown([both], keys="{columns: {text: ''}}") == expected
    with pytest.raises(DataError, match="columns names 'context', and no record"):
        source([row], keys="{columns: {instruction: question, input: context, output: answer}}")
    with pytest.raises(DataError, match="did you mean 'instruction'"):
        source([row], keys="{columns: {instructions: question}}")


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_a_table_without_a_known_column_is_refused(name):
    with pytest.raises(DataError, match=r"it has the keys \['q', 'a'\]"):
        source([{"q": "Why?", "a": "So."}], name=name)


def test_a_documents_other_keys_are_ignored():
    found = source([{"text": text, "src": "a wiki", "label": 0} for text in ("", "word " * 60)])
    assert (found.kind, len(found.dataset), list(found.warnings)) == ("documents", 1, [])


def test_an_empty_cell_is_no_answer_to_learn():
    found = source([{"instruction": "Why?", "output": each} for each in ("So.", "")], name="d.csv")
    assert len(found.dataset) == 1 and "1 more are left out" in found.warnings[0]


def test_conversations_that_are_too_long_may_be_dropped():
    rows = [{"src": "a", "tgt": "b" * size} for size in (1, 300)]
    assert len(source(rows).dataset) == 2
    dropped = source(rows, keys="{too_long: drop}")
    assert len(dropped.dataset) == 1 and "1 are dropped" in dropped.warnings[0]


def test_a_gzipped_file_that_is_cut_short_is_refused():
    Path("d.jsonl.gz").write_bytes(gzip.compress(as_lines([{"text": "Some words."}] * 99))[:-9])
    with pytest.raises(DataError, match="is damaged, or cut short"):
        open_data("d.jsonl.gz")


def test_paddleformers_qwen3_template_gives_every_answer_a_thought():
    (found,) = shown([{"messages": [*CHAT[:3], THINKING]}], keys="{chat_template: qwen3}")
    assert found == (
        f"<|im_start|>user\n{TEXTS[0]}<|im_end|>\n<|im_start|>assistant\n"
        "«<think>\n\n</think>\n\n54.<|im_end|>\n»"
        f"<|im_start|>user\n{TEXTS[2]}<|im_end|>\n<|im_start|>assistant\n"
        "«<think>user</think>Yes.<|im_end|>\n»"
    )
