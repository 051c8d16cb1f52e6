"""Where the assistant's turns lie in what a chat template writes.

A turn runs from where the model would be asked to go on, to the end of what closes it. Templates
do not say that, so it is found by rendering parts of the conversation, and parts with a mark.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.data.messages import Message, function, with_function

Render = Callable[[list[Message], bool], str]
"""Takes the messages, and whether to add the generation prompt."""
TextSpan = tuple[int, int]

# Plain letters, which no filter of a template escapes.
MARK = "zqxjmark"
_TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
_WORDS = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
# Templates trim white space and test for tags, so a mark goes before those.
_LAST_TAG = re.compile(r"</?\w+>$")
_LONGEST_TAG = 64


def with_mark(text: str, mark: str) -> str:
    end = len(text.rstrip())
    if tag := _LAST_TAG.search(text, max(0, end - _LONGEST_TAG), end):
        end = end if tag[0] == "</think>" else len(text[: tag.start()].rstrip())
    return text[:end] + mark + text[end:]


class Habits(NamedTuple):
    """What a template writes around any answer."""

    prompt: str = ""
    """The generation prompt."""
    trailer: str = ""
    """What it adds after the last turn, such as the header of a next answer."""
    late_closing: str = ""
    """What closes a turn, if it writes that only once another follows."""


def find_habits(render: Render, bos: str, eos: str) -> Habits:
    said = [{"role": role, "content": MARK} for role in ("user", "assistant", "user")]
    try:
        last = render(said[:2], False).rpartition(MARK)[2]
        opening, _, between, asked = render(said, False).split(MARK)
        prompted = render(said, True).rpartition(MARK)[2]
    except (DataError, ValueError):
        return Habits()
    habits = Habits(prompted[_shared(asked, prompted) :])
    if not last.strip():
        tag = re.match(rf"\s*({_TAG})", between[len(last) :])
        return habits._replace(late_closing=tag[0]) if tag and tag[1] not in opening else habits
    shared = _shared(last, between)
    if last[shared:].strip() in ("", eos) or not asked.endswith(last[shared:]):
        return habits
    if eos and eos in last[:shared]:
        return habits._replace(trailer=last.partition(eos)[2].lstrip())
    # What all headers start with, such as <|im_start|>, also starts the text.
    starts = [word.start() for word in _WORDS.finditer(last, 0, shared) if word[0].strip()]
    opening = opening.removeprefix(bos).lstrip()
    start = next((n for n in starts[1:] if opening.startswith(last[n:shared])), shared)
    return habits._replace(trailer=last[start:])


def find_turn(
    render: Render, messages: list[Message], text: str, index: int, habits: Habits
) -> TextSpan:
    """`text` is the whole conversation."""

    def parted(part: list[Message], at: int, prompt: bool) -> tuple[str, str]:
        """What is written before and after the last words of a message."""
        marked = [*part[:at], _marked(part[at]), *part[at + 1 :]]
        before, found, after = render(marked, prompt).partition(MARK)
        if not found:
            raise DataError("the message is not written")
        return before, after

    def position(at: int) -> int:
        before, after = parted(messages, at, False)
        if text.startswith(before):
            return len(before)
        if not text.endswith(after):
            raise DataError("other messages are written otherwise with it")
        return len(text) - len(after)

    def start() -> int:
        with contextlib.suppress(DataError):
            if index and text.startswith(prompt := render(messages[:index], True)):
                return len(prompt)
        # Some templates write a turn otherwise once more follow: Qwen 3 drops its reasoning, and
        # Mistral moves the tools. So compare only what follows the message before.
        own = position(index)
        with contextlib.suppress(DataError):
            if index and (at := position(index - 1)) <= own:
                prompt, gap = parted(messages[:index], index - 1, True)[1], text[at:own]
                shared = max(_shared(prompt, gap), _spelt_out(prompt, gap))
                if shared < len(prompt) - len(habits.prompt):  # that message ends otherwise too
                    later = (word.start() for word in _WORDS.finditer(gap))
                    size, place = max((_shared(habits.prompt, gap[n:]), -n) for n in later)
                    shared = max(shared, size - place)
                return at + shared
        content = with_mark(messages[index].get("content") or "", MARK)
        return own - len(content.partition(MARK)[0].lstrip())

    def end() -> int:
        if index == len(messages) - 1:
            return len(text.removesuffix(habits.trailer))
        through = render(messages[: index + 1], False).removesuffix(habits.trailer)
        if text.startswith(through + habits.late_closing):
            return len(through + habits.late_closing)
        if text.startswith(through):
            return len(through)
        at = position(index)
        closing = parted(messages[: index + 1], index, False)[1].removesuffix(habits.trailer)
        shared = _shared(closing, text[at:])
        if not (tags := list(re.finditer(_TAG, closing[shared:]))):
            return at + shared
        gap = text[at + shared : position(index + 1)]
        for tag in tags:  # a call may get its id only once it is answered
            if (rest := closing[shared + tag.start() :]) in gap:
                return at + shared + gap.index(rest) + len(rest)
        # gpt-oss ends its last turn with another token than those before.
        other = None if re.search(_TAG, closing[:shared]) else re.match(_TAG, gap)
        return at + shared + (other.end() if other else 0)

    try:
        return start(), end()
    except DataError as error:
        raise DataError(
            f"cannot tell where the chat template puts message {index + 1} ({error}); mark the "
            "assistant's part of it with {% generation %} and {% endgeneration %}"
        ) from None


def _marked(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        last = with_function(calls[-1], name=function(calls[-1])["name"] + MARK)
        return message | {"tool_calls": [*calls[:-1], last]}
    return message | {"content": with_mark(message["content"], MARK)}


def _spelt_out(prompt: str, text: str) -> int:
    """Where `prompt` ends, if `text` starts with it but for a template's own indentation."""
    words = [word for word in _WORDS.findall(prompt) if word.strip()]
    found = re.match("".join(rf"\s*{re.escape(word)}" for word in words) + r"(?<!\w(?=\w))", text)
    return (
        found.end() + _shared(prompt[len(prompt.rstrip()) :], text[found.end() :]) if found else 0
    )


def _shared(one: str, other: str) -> int:
    """The length of their common start, in whole words and tags."""
    for ours, theirs in zip(_WORDS.finditer(one), _WORDS.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            return ours.start()
    return min(len(one), len(other))
