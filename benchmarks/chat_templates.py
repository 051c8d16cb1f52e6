"""Holds our tokens and labels against `transformers`, for every chat template in a folder.

    python benchmarks/chat_templates.py FOLDER [--tokenizer NAME] [--show]

The tags in each template become special tokens of the tokenizer, as in the template's own model.
A conversation that `transformers` renders whole must be accepted, with the same tokens. One from
which it drops a part must be refused, or be whole in another form. What is learned must hold each
answer, no word of another role and no header, and must end as the template ends a turn.
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.data.chat import ChatTemplate
from paddle_pp_passes.training.data.records import Records
from paddle_pp_passes.training.data.tokenizing import encode_chats

TAG = re.compile(r"<[|｜][^<>\s'\"{}]+>|<[^<>\s'\"{}]+\|>|</?[a-z_]+>|\[/?[A-Z_]+\]")
# Each word that starts with Q is given to the model, and each with A is its own.
WORD = re.compile(r"[QA][a-z]+\d")
HEADER = re.compile(r"(?i)\b(user|assistant|human|system|model)\b|_(USER|SYSTEM)_|\[/?INST\]")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOL = {"name": "Atide1", "description": "Tides", "parameters": PARAMETERS | {"required": ["port"]}}


def said(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def calling(*ports: str) -> dict[str, Any]:
    calls = [
        {
            "id": f"call{n:05}",
            "type": "function",
            "function": {"name": "Atide1", "arguments": {"port": port}},
        }
        for n, port in enumerate(ports)
    ]
    return said("assistant", "", tool_calls=calls)


def result(number: int) -> dict[str, Any]:
    return said("tool", f"Qhigh{number}", name="Atide1", tool_call_id=f"call{number:05}")


ONE = [said("user", "Qfirst1 of two?"), said("assistant", "Afirst1, so.")]
TWO = [said("user", "Qsecond2?"), said("assistant", "Asecond2 é 你好")]
TOOLS = {"tools": [{"type": "function", "function": TOOL}]}
CASES: dict[str, dict[str, Any]] = {
    "one turn": {"messages": ONE},
    "three turns": {"messages": [*ONE, *TWO, said("user", "Qmore3"), said("assistant", "Amore3")]},
    "system": {"messages": [said("system", "Qbrief0."), *ONE, *TWO]},
    "white space": {"messages": [said(m["role"], f"\n {m['content']}\n") for m in ONE + TWO]},
    "weight 0": {"messages": [ONE[0], said("assistant", "Qwrong1", weight=0), *TWO]},
    "a last question": {"messages": [*ONE, TWO[0]]},
    "reasoning": {"messages": [*ONE, TWO[0], TWO[1] | {"reasoning_content": "Athought2"}]},
    "think tags": {
        "messages": [*ONE, TWO[0], said("assistant", "<think>\nAthought2\n</think>\n\nAsecond2")]
    },
    "parts": {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in ONE]},
    "no content": TOOLS | {"messages": [ONE[0], calling("Abrest1") | {"content": None}]},
    "a call": TOOLS | {"messages": [ONE[0], calling("Abrest1")]},
    "its result": TOOLS | {"messages": [ONE[0], calling("Abrest1"), result(0), ONE[1], *TWO]},
    "two calls": TOOLS
    | {"messages": [ONE[0], calling("Abrest1", "Acork1"), result(0), result(1), ONE[1]]},
}
CASES["text arguments"] = json.loads(
    json.dumps(CASES["a call"]).replace('{"port": "Abrest1"}', json.dumps('{"port": "Abrest1"}'))
)
# Other forms of one conversation. Where `transformers` renders the plain one, they equal it.
TWINS = {"parts": "one turn", "no content": "a call", "text arguments": "a call"}


def is_prompted(tokenizer: Tokenizer, record: dict[str, Any]) -> bool:
    """False if the model must write its own header after a tool's result, as in one of Gemma's."""
    roles = [each["role"] for each in record["messages"]]
    if "tool" not in roles:
        return True
    before = record["messages"][: roles.index("tool") + 1], record["tools"]
    render = functools.partial(tokenizer.loaded.apply_chat_template, *before, tokenize=False)
    return bool(render(add_generation_prompt=True) != render())


def whole_tokens(tokenizer: Tokenizer, record: dict[str, Any]) -> list[int] | None:
    """Those of `transformers`, if it renders all of the conversation."""
    try:
        ids = tokenizer.loaded.apply_chat_template(record["messages"], record.get("tools"))[
            "input_ids"
        ]
    except Exception:
        return None
    text = tokenizer.loaded.decode(ids)
    has_all = set(WORD.findall(json.dumps(record))) <= set(WORD.findall(text))
    prints_parts = re.search(r"type.: .text", text)
    return (
        ids if has_all and not prints_parts and ("tools" not in record or "Tides" in text) else None
    )


def judge(tokenizer: Tokenizer, template: ChatTemplate, case: str, show: bool) -> str:
    record = CASES[case]
    words = set(WORD.findall(json.dumps(record)))
    twin = whole_tokens(tokenizer, CASES[TWINS[case]]) if case in TWINS else None
    if case == "text arguments" and twin and "{'port': 'A" in tokenizer.loaded.decode(twin):
        twin = None  # this template takes text, and prints an object as Python does
    own = whole_tokens(tokenizer, record)
    theirs = (own if case == "no content" else None) or twin or own
    is_whole = theirs is not None
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(json.dumps(record), file=file, flush=True)
        ((_, conversation),) = Records("utf-8", {}).read(Path(file.name))
    try:
        rendered = template.render(conversation)
    except DataError as error:
        if show:
            print("    refused:", error)
        return f"WRONG: refused: {error}" if is_whole else "refused, and not whole in transformers"
    (stored,) = encode_chats([rendered], tokenizer)
    if is_whole and np.where(stored < 0, ~stored, stored).tolist() != theirs:
        return "WRONG: other tokens"
    if not words <= set(WORD.findall(rendered.text)):
        return "WRONG: a part is dropped"
    runs = np.split(stored, np.flatnonzero(np.diff(stored < 0)) + 1)
    learned = [tokenizer.loaded.decode(run) for run in runs if run[0] >= 0]
    if show:
        print("   ", learned)
    if set(WORD.findall(" ".join(learned))) != {word for word in words if word[0] == "A"}:
        return f"WRONG: other words are learned: {learned}"
    if "generation %}" not in re.sub(r"-%", "%", tokenizer.chat_template or ""):
        edges = [WORD.split(each) for each in learned]
        if (
            is_whole
            and is_prompted(tokenizer, record)
            and any(HEADER.search(e[0] + e[-1]) for e in edges)
        ):
            return f"WRONG: a header is learned: {learned}"
        end = TAG.search(template.closing())
        for start, stop in rendered.learned if end else ():
            own, rest = WORD.split(rendered.text[start:stop])[-1], rendered.text[stop:]
            if end and not TAG.search(own) and end[0] in HEADER.split(WORD.split(rest)[0])[0]:
                return f"WRONG: a turn's end is not learned: {learned}"
    return "the same tokens" if is_whole else "whole in another form"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--show", action="store_true", help="print what is learned")
    arguments = parser.parse_args()
    sources = {file.read_text(): file.stem for file in sorted(arguments.folder.glob("*.jinja"))}
    tokenizer = Tokenizer(arguments.tokenizer)
    tokenizer.loaded.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.loaded.add_tokens(sorted(set(TAG.findall("".join(sources)))), special_tokens=True)
    counts: collections.Counter[str] = collections.Counter()
    for source, name in sources.items():
        tokenizer.loaded.chat_template = source
        template = ChatTemplate({"default": source}, tokenizer.special_tokens)
        if arguments.show:
            print(name)
        for case in CASES:
            verdict = judge(tokenizer, template, case, arguments.show)
            counts[verdict.partition(":")[0]] += 1
            if verdict.startswith("WRONG"):
                print(f"{name}, {case}: {verdict}")
    print(f"{len(sources)} templates, {len(CASES)} conversations each: {dict(counts)}")
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
