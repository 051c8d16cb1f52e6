"""Turns a job file and its overrides into a checked `JobConfig`. Needs no Paddle."""

from __future__ import annotations

import difflib
import os
import reprlib
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.options import suggest
from paddle_pp_passes.training.schema import DistributedSection, EngineSection, JobConfig
from paddle_pp_passes.training.sections import Section
from paddle_pp_passes.training.unused_keys import (
    FOREIGN_KEYS,
    describe_unused_keys,
    take_foreign_keys,
)
from paddle_pp_passes.yaml_files import Document, read_document

__all__ = ["OWN_KEYS", "SMALL_JOB", "JobConfig", "load_config", "update_config"]

SMALL_JOB = Path(__file__).with_name("small_job.yaml")

# PaddleFleetX's modules, and whether their files count sharding on top of dp_degree.
_SHARDING_MULTIPLIES = {"GPTModule": True, "GPTModuleAuto": False}
# The files of PaddleFleetX's examples/ have the engine's keys under Global.
_ENGINE_KEYS = (*EngineSection.model_fields, "test_iters")
_ALIASES = {f"Global.{name}": f"Engine.{name}" for name in _ENGINE_KEYS}

_Section = TypeVar("_Section", bound=Section)


def load_config(
    path: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    *,
    world_size: int | None = None,
    warn: Callable[[str], object] = warnings.warn,
) -> JobConfig:
    """Read a job file, or the built-in small job, with `Section.key=value` overrides.

    An empty `dp_degree` is chosen to fill `world_size` ranks, or is the least that sharding allows.
    `warn` is called at most once, with the keys that have no effect.
    """
    file = SMALL_JOB if path is None else Path(path)
    document = read_document(file, overrides, _ALIASES)
    foreign = take_foreign_keys(document)
    _count_replicas(document, world_size)
    config = _checked(document)

    datasets = (config.Data.Train.dataset, config.Data.Eval.dataset)
    has_factory = config.Model.factory or any(dataset.factory for dataset in datasets)
    if path is not None and has_factory and not config.Global.python_path:
        config = update_config(config, {"Global.python_path": [str(file.absolute().parent)]})
    if warning := describe_unused_keys(foreign, config):
        warn(warning)
    return config


def update_config(config: JobConfig, changes: Mapping[str, Any]) -> JobConfig:
    """A checked copy of `config` with other values for some dotted keys. None empties a key."""
    document = Document(config.to_dict())
    for key, value in changes.items():
        document.set(key, value)
    return _checked(document)


def _checked(document: Document) -> JobConfig:
    config = _validate(JobConfig, document.values, document)
    config.pipeline_options()  # they have checks of their own
    return config


def _count_replicas(document: Document, world_size: int | None) -> None:
    """Rewrite `dp_degree` as the number of all replicas, whichever way the file counts them."""
    module = document.pop("Model.module")
    if module and str(module) not in _SHARDING_MULTIPLIES:
        raise ConfigError(
            f"{document.origin('Model.module')}: Model.module {module!r} is not supported; "
            f"{suggest(str(module), _SHARDING_MULTIPLIES)} (Model.factory takes your own model)"
        )
    values = document.values.get("Distributed") or {}
    layout = _validate(DistributedSection, values, document, "Distributed")
    shards = layout.sharding.sharding_degree
    if "dp_degree" in layout.model_fields_set:
        multiplies = _SHARDING_MULTIPLIES[module] if module else document.uses_aliases
        replicas = layout.dp_degree * (shards if multiplies else 1)
    else:
        replicas = max(shards, (world_size or 0) // layout.ranks_per_replica)
    document.set("Distributed.dp_degree", replicas)


def _validate(section: type[_Section], values: Any, document: Document, *prefix: str) -> _Section:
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
    while parts and not unknown and ".".join(parts) not in OWN_KEYS:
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


OWN_KEYS = tuple(_dotted_keys(JobConfig))
