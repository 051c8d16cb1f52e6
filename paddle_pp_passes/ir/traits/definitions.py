"""Paddle's own definitions of its ops, read from the C++ headers in its wheel.

Python sees neither an op's C++ traits nor which of its operands are really attributes.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

_HEADERS = Path(paddle.__file__).parent / "include/paddle/fluid/pir/dialect/operator/ir"
_NAME = re.compile(r'name\(\) \{\s*return "pd_op\.(\w+)"')
_BUILD = re.compile(r"void Build\(([^;]*)\);")
_OPERAND = re.compile(r"pir::Value (\w+?)_?\b")
_PARAMETER = re.compile(r"[ &](\w+?)_?\s*(?:=[^,]*)?(?:,|$)")
_LIST = re.compile(r"std::vector<\w+>& (\w+)")
_RESULT = re.compile(r"(\w+)\(\) \{ return result\(")
_ATTRIBUTE_TYPES: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "float": np.float32,
    "double": float,
    "std::string&": str,
    "std::vector<int64_t>&": tuple,
}
_ATTRIBUTE = re.compile(rf" ({'|'.join(_ATTRIBUTE_TYPES)}) (\w+)")
_SEEDS = re.compile(r"seed|rng|random")


@dataclass(frozen=True)
class Definition:
    operands: frozenset[str]
    attributes: frozenset[str]
    has_side_effect: bool
    parameters: tuple[str, ...]
    """Of its builder, in order."""
    lists: frozenset[str]

    @property
    def tensor_attributes(self) -> frozenset[str]:
        """Scalars and integer lists that are passed as operands. The host reads their values."""
        return self.operands & self.attributes

    @property
    def mentions_seed(self) -> bool:
        return any(map(_SEEDS.search, self.operands | self.attributes))


def defined_names() -> list[str]:
    """Every op of the `pd_op` dialect, without that prefix."""
    return list(_declarations())


@cache
def definition(name: str) -> Definition | None:
    if name not in _declarations():
        return None
    text = _declarations()[name]
    operands: set[str] = set()
    attributes: set[str] = set()
    # A tensor attribute is a number in one overload of `Build`, and a value in another.
    signatures = _BUILD.findall(re.sub(r"//.*", "", text))
    for signature in signatures:
        values = set(_OPERAND.findall(signature))
        operands |= values
        attributes |= set(_PARAMETER.findall(signature)) - values
    first = next(iter(signatures), "")
    return Definition(
        *(frozenset(operands), frozenset(attributes), "SideEffectTrait" in text),
        tuple(_PARAMETER.findall(re.sub(r"\{.*?\}", "", first))[2:]),
        frozenset(_LIST.findall(first)),
    )


class OpSignature(NamedTuple):
    operands: list[str]
    attributes: dict[str, Callable[[Any], Any]]
    """Each with the Python type that stands for its C++ type."""
    results: list[str]


@cache
def signature(name: str) -> OpSignature:
    """In order, for an op that has no tensor attributes."""
    text = _declarations()[name]
    parameters = _BUILD.findall(text)[0]
    attributes = {key: _ATTRIBUTE_TYPES[kind] for kind, key in _ATTRIBUTE.findall(parameters)}
    return OpSignature(_OPERAND.findall(parameters), attributes, _RESULT.findall(text))


def executor_takes_for_communication(name: str) -> bool:
    """Paddle's executor goes by this substring, and so includes the likes of `sync_calc_stream`."""
    return "c_" in name


@cache
def _declarations() -> dict[str, str]:
    headers = ("pd_op.h", "manual_op.h", "control_flow_op.h", "manual_pylayer_op.h")
    classes = (text for name in headers for text in (_HEADERS / name).read_text().split("\nclass "))
    return {match[1]: text for text in classes if (match := _NAME.search(text))}
