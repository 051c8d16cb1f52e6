"""What a record says: documents, or a conversation in one of four forms. Its keys tell which."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.options import suggest
from paddle_pp_passes.training.data import formats
from paddle_pp_passes.training.data.messages import (
    TURN_KEYS,
    Conversation,
    Message,
    decoded,
    flag,
    from_turns,
    objects,
    wrapped,
)
from paddle_pp_passes.training.data.tables import Cells

Record = dict[str, Any]

# The key that tells each form. Of several, the first counts.
_FORMS = ("messages", "text", "conversations", "instruction", "src")
_ANSWERS = {"instruction": "output", "src": "tgt"}
_MEDIA = ("image", "images", "video", "videos", "audio", "audios", "image_info", "video_info")
_KEYS = frozenset(
    ("input", "output", "history", "tgt", "is_system", "system", "label", "tools", "functions")
).union(_FORMS, _MEDIA, ("chat_template_kwargs",))
_EXPECTED = (
    "a record must be an object with 'text', 'messages', 'conversations', 'instruction' and "
    "'output', or 'src' and 'tgt'"
)


class Records:
    """Reads files, with the user's `columns` in place of our keys. An empty name hides a key."""

    def __init__(self, encoding: str, columns: Mapping[str, str]) -> None:
        for key in columns.keys() - _KEYS - TURN_KEYS:
            raise DataError(f"columns: no format has the key {key!r}; {suggest(key, _KEYS)}")
        self._encoding, self._columns = encoding, columns
        self._names = functools.lru_cache(256)(self._find_names)
        self.columns_found: set[str] = set()
        self.hidden_form: str | None = None
        """The key of a conversation, in records that were read for their 'text'."""

    def read(self, file: Path) -> Iterator[tuple[str, list[str] | Conversation]]:
        """Each record's place, and its documents or its conversation."""
        asked = {_plain(name) for name in (*_KEYS, *self._columns.values())} - {""}
        for place, row in formats.read_rows(file, self._encoding, lambda n: _plain(n) in asked):
            try:
                yield place, self._meaning(row)
            except (ValueError, RecursionError) as error:
                raise DataError(f"{place}: {error}") from None

    def _renamed(self, row: Record, known: frozenset[str]) -> Record:
        names = self._names(tuple(row), known)
        return {ours: row[theirs] for ours, theirs in names.items() if row[theirs] is not None}

    def _find_names(self, given: tuple[str, ...], known: frozenset[str]) -> dict[str, str]:
        """The row's name for each key. Case and spaces do not count: people type headers."""
        spelled = {_plain(name): name for name in given} | {name: name for name in given}
        chosen = {}
        for key, name in self._columns.items():
            if key in known and name and (found := spelled.get(name) or spelled.get(_plain(name))):
                chosen[key] = found
                self.columns_found.add(name)
        names = {}
        for name in given:
            key = _plain(name) if _plain(name) in known and spelled[_plain(name)] == name else name
            if name not in chosen.values() and self._columns.get(key) != "":
                names[key] = name
        # To name a form's key chooses that form.
        if own := {key for key in _FORMS if chosen.keys() & {key, _ANSWERS.get(key)}}:
            names = {key: name for key, name in names.items() if key in own or key not in _FORMS}
        return names | chosen

    def _meaning(self, row: Any) -> list[str] | Conversation:
        if not isinstance(row, dict):
            raise ValueError(_EXPECTED)
        record = self._renamed(row, _KEYS)
        forms = [key for key in _FORMS if key in record]
        if "text" in record:  # a document may name its source in 'src'
            forms = [key for key in forms if _ANSWERS.get(key, key) in record]
        form = next((key for key in forms if record[key] not in ("", [])), forms and forms[0])
        if form == "text" or (not form and row.get("text", "") is None):
            self.hidden_form = self.hidden_form or next(iter(forms[1:]), None)
            return _documents(record.get("text"))
        if not form:
            raise ValueError(
                f"{_EXPECTED}; it has the keys {list(row)}. Give their meaning in the dataset's "
                "key 'columns', such as {instruction: question, output: answer}"
            )
        for key in _MEDIA:
            if record.get(key) not in (None, "", [], "[]"):
                raise ValueError(f"it has {key!r}, and only text is read")
        if form == "instruction":
            return _completed(from_turns(_alpaca(record)), record, None)
        if form == "src":
            turns, labels = _pairs(record, is_text=isinstance(row, Cells))
            return _completed(from_turns(turns), record, labels)
        turns = decoded(record[form], repr(form))
        if not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
            raise ValueError(f"{form!r} must be a list of objects with 'role' and 'content'")
        conversation = from_turns([self._renamed(turn, TURN_KEYS) for turn in turns])
        conversation = _completed(conversation, record, _labels(record))
        return conversation if form == "messages" else _in_openai_form(conversation)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lower()


def _documents(text: Any) -> list[str]:
    """PaddleFormers also gives a document as a list, or as the assistant's only message."""
    listed = text if isinstance(text, list) else [text]
    if len(listed) == 1 and isinstance(listed[0], dict):
        listed = [listed[0].get("content")]
    if not all(isinstance(each, str) for each in listed):
        raise ValueError("'text' must be a string, or a list of strings")
    return listed


def _string(record: Record, key: str, default: str | None = None) -> str:
    if not isinstance(value := record.get(key, default), str):
        has = f"not {value!r}" if key in record else f"and it has only {list(record)}"
        raise ValueError(f"{key!r} must be a string, {has}")
    return value


def _turns(pairs: Any) -> list[Message]:
    """An empty cell is a missing answer, not one to learn."""
    turns: list[Message] = []
    for question, answer in pairs:
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": answer, "weight": bool(str(answer).strip())})
    return turns


def _alpaca(record: Record) -> list[Message]:
    history = decoded(record.get("history"), "'history'") or []
    if not (
        isinstance(history, list) and all(isinstance(e, list) and len(e) == 2 for e in history)
    ):
        raise ValueError("'history' must be a list of pairs, each a question and its answer")
    asked = _string(record, "instruction"), _string(record, "input", "")
    question = "\n".join(part for part in asked if part.strip())
    return _turns([*history, (question, _string(record, "output"))])


def _pairs(record: Record, *, is_text: bool) -> tuple[list[Message], list[Any] | None]:
    sides = [record.get(key) for key in ("src", "tgt")]
    if is_text and all(re.match(r"\s*\[\s*['\"]", side or "") for side in sides):
        sides = [decoded(side, "'src' and 'tgt'") for side in sides]
    asked, answers = (side if isinstance(side, list) else [side] for side in sides)
    if len(asked) != len(answers) or None in answers:
        raise ValueError("'src' and 'tgt' must have as many turns, one answer to each question")
    turns, labels = _turns(zip(asked, answers, strict=True)), _labels(record)
    if flag(record.get("is_system") or 0, "'is_system'"):  # the first question is the system's
        turns[:2] = [{"role": "system", "content": each} for each in asked[:1]]
        labels = labels[1:] if labels and len(labels) == len(asked) else labels
    return turns, labels


def _labels(record: Record) -> list[Any] | None:
    """Other values of 'label' name a class."""
    value = record.get("label")
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decoded(value, "'label'")
    if isinstance(value, list):
        return value or None
    return [value] if str(value).strip().lower() in ("0", "0.0", "false") else None


def _completed(found: Conversation, record: Record, labels: list[Any] | None) -> Conversation:
    """With the keys that stand beside the turns."""
    messages, learned = found.messages, found.learned
    if labels is not None:
        places = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if len(labels) != len(places):
            raise ValueError(
                f"'label' must have a 0 or 1 for each of the {len(places)} answers; "
                "if it means something else, hide it with columns: {label: ''}"
            )
        muted = {n for n, each in zip(places, labels, strict=True) if not flag(each, "a 'label'")}
        learned = tuple(each and n not in muted for n, each in enumerate(learned))
    if (system := _string(record, "system", "")).strip():
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
            learned = (False, *learned)
        elif messages[0]["content"] != system:
            raise ValueError("'system' differs from the system's message; keep one of the two")
    tools = objects(record.get("tools"), "'tools'")
    tools = tools or list(map(wrapped, objects(record.get("functions"), "'functions'")))
    options = decoded(record.get("chat_template_kwargs"), "'chat_template_kwargs'") or None
    if not isinstance(options, dict | None):
        raise ValueError("'chat_template_kwargs' must be an object")
    return found._replace(messages=messages, learned=learned, tools=tools or None, options=options)


def _in_openai_form(conversation: Conversation) -> Conversation:
    """ShareGPT gives a tool or a call without the wrapper that templates expect."""
    for message in conversation.messages:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(wrapped, message["tool_calls"]))
    return conversation._replace(
        tools=conversation.tools and list(map(wrapped, conversation.tools))
    )
