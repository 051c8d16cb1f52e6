"""A conversation, and its turns as OpenAI, ShareGPT and PaddleFormers write them.

What is wrong with a turn raises `ValueError`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from paddle_pp_passes.options import suggest
from paddle_pp_passes.training.data import json_files

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "label", "loss", "train")
TURN_KEYS = frozenset(
    ("role", "content", "from", "value", "tool_calls", "function_call", "name", "tool_call_id")
).union(REASONING_KEYS, _WEIGHT_KEYS)
_CALL = "function_call"
_ROLES = {
    **{name: name for name in ("system", "developer", "user", "assistant")},
    **{name: name for name in ("tool", "function", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "tool_response", "function_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Conversation(NamedTuple):
    """In the form that chat templates take. No key of a message has the value None."""

    messages: list[Message]
    learned: tuple[bool, ...]
    """For each message, whether it is the assistant's and has weight."""
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None
    """More variables for the template."""
    has_parts: bool = False
    """Whether the file gave content in parts, which are joined here."""
    has_text_arguments: bool = False
    """Whether the file gave a call's arguments as JSON text, which is decoded here."""


def from_turns(turns: list[Message]) -> Conversation:
    messages: list[Message] = []
    learned, has_parts, has_text_arguments = [], False, False
    for number, turn in enumerate(turns, 1):
        message = {key: value for key, value in turn.items() if value is not None}
        name = message.pop("role", None) or message.pop("from", None)
        if not isinstance(name, str) or not (role := _ROLES.get(name)):
            raise ValueError(
                f"message {number} has the role {name!r}; {suggest(str(name), _ROLES)}"
            )
        if "content" not in message and "value" in message:
            message["content"] = message.pop("value")
        # For OpenAI, "function" is a named result. For PaddleFormers, it is a call.
        is_result = "name" in message or (messages and messages[-1]["role"] == "assistant")
        if role == _CALL or (role == "function" and not is_result):
            role, message["tool_calls"] = "assistant", message.pop("content", None)
        if calls := message.pop("tool_calls", None) or message.pop(_CALL, None):
            calls = objects(calls, f"the calls of message {number}")
            has_text_arguments |= any(isinstance(function(c).get("arguments"), str) for c in calls)
            if calls:
                message["tool_calls"] = [_call(each, number) for each in calls]
        if isinstance(content := message.get("content"), list):
            has_parts = True
            message |= _joined(content, number)
        elif not isinstance(content, str) and not (content is None and "tool_calls" in message):
            raise ValueError(
                f"the 'content' of message {number} must be a string, or a list of parts"
            )
        weights = {key: message.pop(key) for key in _WEIGHT_KEYS if key in message}
        flags = (flag(value, f"the {key!r} of message {number}") for key, value in weights.items())
        learned.append(role == "assistant" and all(flags))
        messages.append({"role": role, **message})
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("no message has the role 'assistant', so there is nothing to learn")
    return Conversation(messages, tuple(learned), None, None, has_parts, has_text_arguments)


def function(entry: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool or a call that has its name. OpenAI's form wraps it."""
    return inner if isinstance(inner := entry.get("function"), dict) else entry


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    inner = function(entry)
    return entry | (changes if inner is entry else {"function": inner | changes})


def wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in OpenAI's form."""
    if function(entry) is not entry:
        return {"type": "function", **entry}
    outer = {key: entry[key] for key in ("id",) if key in entry}
    inner = {key: value for key, value in entry.items() if key not in ("id", "type")}
    return outer | {"type": "function", "function": inner}


def decoded(value: Any, what: str) -> Any:
    """Tables, and many files of JSON too, hold a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json_files.parse(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be a list or an object, or JSON text: {error}") from None


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Tools or calls."""
    value = decoded(value, what) or []
    found = [decoded(each, what) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(e, dict) and isinstance(function(e).get("name"), str) for e in found):
        raise ValueError(f"{what} must be objects, each with a 'name' or a 'function' that has one")
    return found


def flag(value: Any, what: str) -> bool:
    if (found := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{what} is {value!r}; it must be 1, to learn the turn, or 0")
    return found


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    what = f"the arguments of a call in message {number}"
    if "parameters" in function(call) and "arguments" not in function(call):
        raise ValueError(f"{what} must be under the key 'arguments', not 'parameters'")
    arguments = decoded(function(call).get("arguments"), what)
    if not isinstance(arguments, dict | None):
        raise ValueError(f"{what} must be an object, not {arguments!r}")
    return with_function(call, arguments=arguments or {})


def _joined(parts: list[Any], number: int) -> Message:
    found = {"content": ""}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text")
        key = "reasoning_content" if kind in ("thinking", "reasoning") else "content"
        text = part.get("text", part.get(str(kind), part.get("value")))
        is_known = key != "content" or kind in ("text", "input_text", "output_text")
        if not (is_known and isinstance(text, str)):
            raise ValueError(
                f"message {number} has a part of the type {kind!r} with the keys {list(part)}; "
                "only text is read"
            )
        if not flag(part.get("weight", part.get("train", 1)), f"a part of message {number}"):
            raise ValueError(f"a part of message {number} has a weight; only a whole turn may")
        found[key] = found.get(key, "") + text
    return found
