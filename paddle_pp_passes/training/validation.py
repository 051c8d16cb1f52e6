"""Checks the values of a job file, and says where each mistake is in the user's own terms."""

from __future__ import annotations

import difflib
import reprlib
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import pydantic

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.options import suggest
from paddle_pp_passes.training.schema import TrainingConfig
from paddle_pp_passes.training.sections import Section
from paddle_pp_passes.training.unused_keys import FOREIGN_KEYS
from paddle_pp_passes.yaml_files import Document

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


def validate(section: type[_Model], values: Any, document: Document, *prefix: str) -> _Model:
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        problems: dict[str, str] = {}
        for item in error.errors():
            key = _key_at((*prefix, *item["loc"]), unknown=item["type"] == "extra_forbidden")
            origin = document.origin(key)
            problems.setdefault(key, (f"{origin}: " if origin else "") + _explain(key, item))
        raise ConfigError("\n".join(problems.values())) from None


def _key_at(location: tuple[str | int, ...], *, unknown: bool) -> str:
    """The dotted key of an error, without the names that pydantic gives to a union's members."""
    parts = [str(part) for part in location]
    while parts[1:] and not unknown and ".".join(parts) not in OWN_KEYS:
        parts.pop()
    return ".".join(parts)


def _explain(key: str, item: Mapping[str, Any]) -> str:
    kind, reason = item["type"], item["msg"].removeprefix("Value error, ")
    if kind == "extra_forbidden":
        return f"unknown key {key}; {_suggest_key(key)}"
    if kind == "missing":
        return f"{key}: {item['loc'][-1]} is required"
    if kind == "value_error":
        return f"{key}: {reason}" if key else reason
    expected = {
        "model_type": "it should be a section, with keys under it",
        "tuple_type": "it should be a list, like [a, b]",
        "string_pattern_mismatch": "it should look like package.module:function",
    }.get(kind, reason.replace("Input should", "it should").split(", unable")[0])
    value = item["input"]
    return f"{key} is {reprlib.repr(str(value) if isinstance(value, str) else value)}; {expected}"


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    known = [known_key.rpartition(".") for known_key in (*OWN_KEYS, *FOREIGN_KEYS)]
    siblings = {known_name for parent, _, known_name in known if parent == section}
    siblings |= {"_base_", "Profiler", "FusedPasses"} if not section else set()
    elsewhere = ["".join(parts) for parts in known if parts[2] == name]
    if elsewhere and not difflib.get_close_matches(name, siblings, cutoff=0.85):
        return f"did you mean {' or '.join(elsewhere[:3])}?"
    return suggest(name, siblings) if siblings else "remove it"


def _dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type(Section)):
                yield from _dotted_keys(kind, f"{prefix}{name}.")


OWN_KEYS = tuple(_dotted_keys(TrainingConfig))
