"""Reads and writes job files and hardware descriptions, with `_base_` and `-o` overrides.

Scalars stay text, and the schema gives them their types. So `1e-4` and `"8"` are numbers where a
number is due, while `007` and `2024-01-01` stay as written where a folder's name is due.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from paddle_pp_passes.decoding import decode_text
from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.units import format_bytes

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 32

_TAG_PREFIX = "tag:yaml.org,2002:"
_DATA_TAGS = {"map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value"}
_INTEGER = re.compile(r"[-+]?\d{1,30}")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Unquoted(str):
    """A scalar that was written without quotes."""


def infer_types(value: Any) -> Any:
    """Type the unquoted scalars of a value that has no schema, by the rules of YAML 1.2."""
    if isinstance(value, dict):
        return {key: infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer_types(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _INTEGER.fullmatch(value):
        return int(value)
    return float(value) if _FLOAT.fullmatch(value) else str(value)


@dataclass
class Document:
    """Nested values, and where each dotted key was last set."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    uses_aliases: bool = False
    """Whether a file wrote a key by its alias."""

    def set(self, key: str, value: Any) -> None:
        """Set a dotted key. A mapping is merged into the one that is there."""
        for name in reversed(key.split(".")):
            value = {name: value}
        self.values = _merge(self.values, value)

    def pop(self, key: str) -> Any:
        """Remove a dotted key and return its value, or None."""
        *sections, name = key.split(".")
        mapping: Any = self.values
        for section in sections:
            mapping = mapping.get(section) if isinstance(mapping, dict) else None
        return mapping.pop(name, None) if isinstance(mapping, dict) else None

    def resolve(self, aliases: Mapping[str, str]) -> None:
        """Move each value that stands under an alias to the key that it means."""
        for alias, key in aliases.items():
            section, _, name = alias.partition(".")
            if not isinstance(self.values.get(section), dict) or name not in self.values[section]:
                continue
            if alias in self.origins and key in self.origins:
                raise ConfigError(
                    f"{self.origins[alias]}: {alias} means {key}, which is set at "
                    f"{self.origins[key]}; keep only one"
                )
            self.set(key, self.pop(alias))
            self.origins = {
                key + old.removeprefix(alias) if f"{old}.".startswith(f"{alias}.") else old: origin
                for old, origin in self.origins.items()
            }
            self.uses_aliases = True

    def origin(self, key: str) -> str | None:
        """The file and line, or the override, that set `key` or the nearest section above it."""
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key)


def read_document(
    path: Path, overrides: Iterable[str] = (), aliases: Mapping[str, str] | None = None
) -> Document:
    """Read a file on top of its chain of bases, then apply `Section.key=value` overrides.

    `aliases` maps other spellings of a `Section.key` to it. The last value wins in either.
    """
    aliases = aliases or {}
    document = _read_with_bases(path, (), aliases)
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip()
        if not equals or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
            raise ConfigError(f"-o {override}: write an override as Section.key=value")
        value = _override_value(key, text.strip())
        section_and_name = ".".join(key.split(".")[:2])
        key = aliases.get(section_and_name, section_and_name) + key[len(section_and_name) :]
        document.set(key, value)
        document.origins = {
            name: origin
            for name, origin in document.origins.items()
            if not name.startswith(f"{key}.")
        } | {key: "-o"}
    return document


def dotted_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from dotted_values(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def dump_yaml(values: dict[str, Any]) -> str:
    """YAML text that `read_document` and `infer_types` read back as `values`."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _override_value(key: str, text: str) -> Any:
    if text in ("", "~", "null", "None"):
        return None
    # Anything but a list, a mapping or a quoted string is literal: a path may hold "#" or ": ".
    return _Parser(f"-o {key}").parse(text) if text[0] in "[{\"'" else Unquoted(text)


def _read_with_bases(
    path: Path, children: tuple[Path, ...], aliases: Mapping[str, str]
) -> Document:
    parser = _Parser(str(path))
    values = parser.parse(_read_text(path, children))
    if any(path.samefile(child) for child in children):
        chain = " -> ".join(map(str, (*children, path)))
        raise ConfigError(f"_base_ goes round in a cycle: {chain}; remove one of these links")
    if len(children) > MAX_DEPTH:
        raise ConfigError(f"{children[0]}: more than {MAX_DEPTH} files in its _base_ chain")
    if not isinstance(values, dict):
        problem = "is empty" if values is None else "holds no keys"
        raise ConfigError(
            f"{path} {problem}; write lines like 'key: value', indented under their sections"
        )

    base = values.pop("_base_", None)
    if base is None:
        inherited = Document()
    elif isinstance(base, str):
        inherited = _read_with_bases(path.parent / base, (*children, path), aliases)
    else:
        raise ConfigError(f"{parser.origins['_base_']}: _base_ must be the path of one file")
    # A heading whose keys are all commented out does not erase the base's section.
    own = Document(
        {name: each for name, each in values.items() if each is not None}, parser.origins
    )
    own.resolve(aliases)
    return Document(
        _merge(inherited.values, own.values),
        inherited.origins | own.origins,
        inherited.uses_aliases or own.uses_aliases,
    )


def _read_text(path: Path, children: tuple[Path, ...]) -> str:
    name = f"{path} (the _base_ of {children[-1]})" if children else str(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read {name}: {reason}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{name} is too large: over {format_bytes(MAX_FILE_BYTES)}")
    try:
        return decode_text(raw)
    except ValueError as error:
        raise ConfigError(f"{name} {error}; save it as UTF-8") from None


def _merge(base: Any, update: Any) -> Any:
    if not isinstance(update, dict):
        return update
    update = dict(update)
    inherits = infer_types(update.pop("_inherited_", True))
    merged = dict(base) if inherits and isinstance(base, dict) else {}
    for key, value in update.items():
        merged[key] = _merge(merged.get(key), value)
    return merged


def _no_break_space_hint(text: str) -> str:
    """Text copied from a web page may have them, and they look like spaces."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    line = before.count("\n") + 1
    return f"; line {line} has a no-break space, so retype it" if found else ""


class _Parser:
    """Builds values from PyYAML's node graph, so that no tag ever constructs an object."""

    def __init__(self, source: str) -> None:
        self.origins: dict[str, str] = {}
        self._source = source
        self._values_left = MAX_VALUES

    def parse(self, text: str) -> Any:
        try:
            root = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            problem = ", ".join(filter(None, (error.context, error.problem)))
            hint = "; use spaces, not tabs" if "'\\t'" in problem else _no_break_space_hint(text)
            raise ConfigError(f"{self._source}:{line + 1}: bad YAML: {problem}{hint}") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{self._source}: bad YAML: {error}") from None
        except RecursionError:
            raise ConfigError(f"{self._source}: nested deeper than {MAX_DEPTH} levels") from None
        return None if root is None else self._value(root, "", depth=0)

    def _where(self, node: yaml.Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"

    def _value(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise ConfigError(
                f"{self._source}: more than {MAX_VALUES} values once its aliases are expanded"
            )
        if depth > MAX_DEPTH:
            raise ConfigError(
                f"{self._where(node)}: nested deeper than {MAX_DEPTH} levels, "
                "or an alias contains itself"
            )
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if tag not in _DATA_TAGS:
            raise ConfigError(
                f"{self._where(node)}: remove the tag {tag}; the file must be plain data"
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, f"{key}.{i}", depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and node.style:
            return node.value
        return None if tag == "null" or node.value == "None" else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, prefix: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            where = self._where(name_node)
            if not isinstance(name_node, yaml.ScalarNode):
                raise ConfigError(f"{where}: a key must be a name, not a list or a mapping")
            name = name_node.value
            if name == "<<":
                many = isinstance(value_node, yaml.SequenceNode)
                for source_node in value_node.value if many else [value_node]:
                    source = self._value(source_node, prefix, depth + 1)
                    if not isinstance(source, dict):
                        raise ConfigError(f"{where}: '<<' takes a mapping or a list of mappings")
                    merged = source | merged
                continue
            key = f"{prefix}.{name}" if prefix else name
            if name in own:
                raise ConfigError(
                    f"{where}: duplicate key {key}, first set at {self.origins[key]}; keep only one"
                )
            self.origins[key] = where
            own[name] = self._value(value_node, key, depth + 1)
        return merged | own


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that would read back as something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        ambiguous = data == "None" or not isinstance(infer_types(Unquoted(data)), str)
        return self.represent_scalar(f"{_TAG_PREFIX}str", data, style="'" if ambiguous else None)

    def represent_unquoted(self, data: str) -> yaml.ScalarNode:
        """As the user wrote it."""
        return self.represent_scalar(self.resolve(yaml.ScalarNode, data, (True, False)), str(data))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(Unquoted, _Dumper.represent_unquoted)
