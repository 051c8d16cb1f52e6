"""A conversation as `transformers` renders it, and which parts of that are learned."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.pretrained.tokenizer import import_transformers
from paddle_pp_passes.training.data import turns
from paddle_pp_passes.training.data.messages import (
    REASONING_KEYS,
    Conversation,
    Message,
    function,
    with_function,
    wrapped,
)
from paddle_pp_passes.training.data.turns import MARK, TextSpan

# A lone surrogate, which no checked record holds.
_EDGE = "\udfff"
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_STAND_IN = re.compile(r"zqxj(\d+)said")
_PART = re.compile(r"zqxj(\d+)part")
_THOUGHT_END = "</think>"


class Rendered(NamedTuple):
    text: str
    learned: list[TextSpan]


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has the Jinja of `default`, of `tool_use`, or of both."""
        import_transformers()
        from transformers.utils.chat_template_utils import render_jinja_template

        self._jinja = render_jinja_template
        self._sources = {name: _GENERATION.sub(_with_edge, each) for name, each in sources.items()}
        self._special_tokens = special_tokens
        self._pattern = functools.lru_cache(1024)(self._find_pattern)
        self._habits: dict[str, turns.Habits] = {}

    def render(self, conversation: Conversation) -> Rendered:
        """Raises if the template does not write all of it."""
        return self._by_pattern(conversation) or self._render_whole(conversation)

    def closing(self) -> str:
        """What the template writes after an answer, to end the turn."""
        said = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
        none: list[dict[str, Any]] = []
        for tools in (None, none):  # a template for tools may insist on a list
            conversation = Conversation(said, (False, True), tools)
            with contextlib.suppress(DataError):
                if MARK in (text := self._text(conversation, said, False)):
                    habits = self._habits_in(conversation)
                    closing = text.rpartition(MARK)[2].removesuffix(habits.trailer)
                    return closing + habits.late_closing
        return ""

    def _by_pattern(self, conversation: Conversation) -> Rendered | None:
        """Most conversations are written as any other with the same roles, which saves the search.

        That is so if putting their words into the text of such a one gives their own text.
        """
        messages = conversation.messages
        said = [each.get("content", "") for each in messages]
        is_plain = all(len(each) == 2 for each in messages) and all(map(str.strip, said))
        if not is_plain or conversation.tools or conversation.options or "<think>" in "".join(said):
            return None
        roles = tuple(each["role"] for each in messages)
        if not (pattern := self._pattern(roles, conversation.learned)):
            return None
        text = self._text(conversation._replace(has_parts=False), messages, False)
        fixed, order, edges = pattern
        for words in (said, [each.strip() for each in said]):
            parts = [fixed[0]]
            for number, after in zip(order, fixed[1:], strict=True):
                parts += words[number], after
            if "".join(parts) == text:
                starts = list(itertools.accumulate(map(len, parts), initial=0))
                found = [starts[2 * part] + offset for part, offset in edges]
                return Rendered(text, list(zip(found[::2], found[1::2], strict=True)))
        return None

    def _find_pattern(
        self, roles: tuple[str, ...], learned: tuple[bool, ...]
    ) -> tuple[list[str], list[int], list[tuple[int, int]]] | None:
        """The template's own parts, the messages between them, and where in those parts each
        learned stretch starts and ends."""
        said = [{"role": role, "content": f"zqxj{n}said"} for n, role in enumerate(roles)]
        try:
            text, spans = self._render_form(Conversation(said, learned))
        except DataError:
            return None
        ends = [0, *(found.end() for found in _STAND_IN.finditer(text))]
        places = [(sum(end <= at for end in ends) - 1, at) for span in spans for at in span]
        parts = _STAND_IN.split(text)
        return parts[::2], list(map(int, parts[1::2])), [(n, at - ends[n]) for n, at in places]

    def _render_whole(self, conversation: Conversation) -> Rendered:
        errors = []
        for form in _forms(conversation):
            try:
                return self._render_form(form)
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def _render_form(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        parts = self._write(conversation, messages, False).split(_EDGE)
        text = "".join(parts)
        self._check_nothing_is_dropped(conversation, text)
        answers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        turn = functools.partial(self._turn, conversation, text)
        if len(parts) == 1:
            return Rendered(text, [turn(n) for n in answers if conversation.learned[n]])
        edges = list(itertools.accumulate(map(len, parts[:-1])))
        muted = [turn(n) for n in answers if not conversation.learned[n]]
        blocks = zip(edges[::2], edges[1::2], strict=False)
        return Rendered(
            text, [b for b in blocks if all(b[1] <= m[0] or m[1] <= b[0] for m in muted)]
        )

    def _turn(self, conversation: Conversation, text: str, index: int) -> TextSpan:
        render = functools.partial(self._text, conversation)
        habits = self._habits_in(conversation)
        return turns.find_turn(render, conversation.messages, text, index, habits)

    def _habits_in(self, conversation: Conversation) -> turns.Habits:
        key = repr((conversation.tools is None, conversation.has_parts, conversation.options))
        if key not in self._habits:
            bos, eos = (self._special_tokens.get(name, "") for name in ("bos_token", "eos_token"))
            render = functools.partial(self._text, conversation)
            self._habits[key] = turns.find_habits(render, bos, eos)
        return self._habits[key]

    def _text(self, conversation: Conversation, messages: list[Message], prompt: bool) -> str:
        return self._write(conversation, messages, prompt).replace(_EDGE, "")

    def _check_nothing_is_dropped(self, conversation: Conversation, text: str) -> None:
        """Each part gets a mark of its own, since its words may also stand elsewhere."""
        parts: list[tuple[str, str]] = []

        def mark(words: str, what: str) -> str:
            parts.append((words.strip(), what))
            return turns.with_mark(words, f"zqxj{len(parts)}part") if words.strip() else words

        marked = _with_marks(conversation, mark)
        found = None
        with contextlib.suppress(DataError):  # a template may insist on the names of its tools
            found = set(_PART.findall(self._write(marked, marked.messages, False)))
        for number, (words, what) in enumerate(parts, 1):
            if words and (words not in text if found is None else str(number) not in found):
                raise DataError(
                    f"the chat template drops {what}, so the model would not see what the data "
                    "says; remove that from the data, or give another chat_template"
                )
        if conversation.has_text_arguments:
            for call in (c for each in conversation.messages for c in each.get("tool_calls", ())):
                if (arguments := function(call)["arguments"]) and repr(arguments) in text:
                    raise DataError("the chat template writes a call's arguments as Python")

    def _write(self, conversation: Conversation, messages: list[Message], prompt: bool) -> str:
        from jinja2 import TemplateSyntaxError

        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise DataError("the tokenizer's only chat template is for conversations with tools")
        if conversation.has_parts:
            messages = list(map(_in_parts, messages))
        try:
            return self._jinja(
                [messages],
                tools=conversation.tools,
                chat_template=self._sources[name],
                add_generation_prompt=prompt,
                **{**self._special_tokens, **(conversation.options or {})},
            )[0][0]
        except TemplateSyntaxError as error:
            raise DataError(f"the chat template is not valid Jinja: {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise DataError(f"the chat template refuses it: {error}") from None


def _with_edge(tag: re.Match[str]) -> str:
    """Marks the inside of a generation block. The tag's control of white space stays as it is.

    `transformers` finds the blocks too, but not those in a macro.
    """
    before, is_end, after = tag.groups()
    if is_end:
        return f"{{%{before} if 1 %}}{{% endif %}}{_EDGE}{{% endgeneration {after}%}}"
    return f"{{%{before} generation %}}{_EDGE}{{% if 1 %}}{{% endif {after}%}}"


def _with_marks(conversation: Conversation, mark: Callable[[str, str], str]) -> Conversation:
    """Templates drop earlier turns' reasoning on purpose, so only the last one's is marked."""

    def named(entry: dict[str, Any], what: str) -> dict[str, Any]:
        name, arguments = function(entry)["name"], function(entry).get("arguments")
        entry = with_function(entry, name=mark(name, f"{what} {name!r}"))
        if not arguments or arguments == "{}":
            return entry
        key = next(iter(json.loads(arguments) if isinstance(arguments, str) else arguments))
        key = mark(key, f"the arguments of {what} {name!r}")
        return with_function(
            entry, arguments=json.dumps({key: ""}) if isinstance(arguments, str) else {key: ""}
        )

    last = max(n for n, each in enumerate(conversation.messages) if each["role"] == "assistant")
    messages = []
    for index, message in enumerate(conversation.messages):
        message, where = dict(message), f"message {index + 1}"
        if content := message.get("content"):
            thought, end, words = "", "", content
            if message["role"] == "assistant":
                thought, end, words = content.rpartition(_THOUGHT_END)
            if index == last and thought.replace("<think>", "").strip():
                thought = mark(thought, f"the reasoning of {where}")
            what = "the system prompt" if message["role"] == "system" else "the content"
            message["content"] = thought + end + mark(words, f"{what} in {where}")
        keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str)]
        if index == last and (keys := [key for key in keys if message[key]]):
            message |= dict.fromkeys(keys, mark(message[keys[0]], f"the reasoning of {where}"))
        if "tool_calls" in message:
            message["tool_calls"] = [named(each, "the call of") for each in message["tool_calls"]]
        messages.append(message)
    tools = conversation.tools and [named(each, "the tool") for each in conversation.tools]
    return conversation._replace(messages=messages, tools=tools)


def _forms(conversation: Conversation) -> Iterator[Conversation]:
    """Templates differ in the form that they take. The most usual comes first."""
    yield (usual := conversation._replace(has_parts=False))
    changes: list[Callable[[Conversation], Conversation]] = []
    if conversation.tools or any("tool_calls" in each for each in conversation.messages):
        changes += [
            lambda c: _each_call(c, lambda m: m | {"content": m.get("content") or ""}),
            lambda c: _each_call(c, lambda m: m | {"content": m.get("content") or None}),
            lambda c: _each_call(c, _with_text_arguments)._replace(has_text_arguments=False),
            lambda c: _each_call(c, _wrapped)._replace(tools=c.tools and [*map(wrapped, c.tools)]),
        ]
    if conversation.has_parts:
        changes.append(lambda c: c._replace(has_parts=True))
    for count in range(1, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            yield functools.reduce(lambda form, change: change(form), chosen, usual)


def _each_call(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    messages = [change(each) if "tool_calls" in each else each for each in conversation.messages]
    return conversation._replace(messages=messages)


def _with_text_arguments(message: Message) -> Message:
    calls = [
        with_function(each, arguments=json.dumps(function(each)["arguments"], ensure_ascii=False))
        for each in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _wrapped(message: Message) -> Message:
    return message | {"tool_calls": list(map(wrapped, message["tool_calls"]))}


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if content else message
