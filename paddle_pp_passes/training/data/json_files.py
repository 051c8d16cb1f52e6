"""The values of JSON Lines or of a JSON array, one at a time, each after its place."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.data.texts import read_pieces, split_lines

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# An error this near to the end of what has been read may be a number or a word cut in two.
_LONGEST_WORD = 16


def read_json(file: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    pieces, start = read_pieces(file, encoding), ""
    while not start.strip() and (piece := next(pieces, None)) is not None:
        start += piece
    pieces = itertools.chain([start], pieces)
    return _array(file, pieces) if start.lstrip().startswith("[") else _lines(file, pieces)


def parse(text: str) -> Any:
    """Raises `ValueError` or `RecursionError`."""
    return _whole(_DECODER.decode(text), text)


def _whole(value: Any, text: str) -> Any:
    if _SURROGATE.search(text):
        json.dumps(value, ensure_ascii=False).encode()  # fails on half of a surrogate pair
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise ValueError(f"the key {key!r} has two values; remove one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _lines(file: Path, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(split_lines(pieces), 1):
        # Files that were joined keep their byte-order marks.
        if line := line.removeprefix("\ufeff").rstrip():
            place = f"{file}, line {number}"
            try:
                yield place, parse(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{place}: bad JSON at column {error.colno}: {error.msg}; each line must be "
                    "one whole JSON object, or the file one array of them"
                ) from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{place}: {error}") from None


def _array(file: Path, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """An array may be one line of any size, so its items are decoded from a moving window."""
    text, at, line = "", 0, 1

    def read_on() -> bool:
        nonlocal text, at, line
        wanted, parts = len(text) - at, [text[at:]]  # doubling keeps a long item linear
        while wanted >= 0 and (piece := next(pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        line += text.count("\n", 0, at)
        text, at = "".join(parts), 0
        return len(parts) > 1

    def peek() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and read_on():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    def bad(problem: str, position: int) -> DataError:
        number = line + text.count("\n", 0, position)
        return DataError(f"{place}: bad JSON in line {number}: {problem}")

    place = str(file)
    peek()
    at += 1
    for number in itertools.count(1):
        if peek() == "]":
            break
        place = f"{file}, record {number}"
        while True:
            try:
                value, end = _DECODER.raw_decode(text, at)
                _whole(value, text[at:end])
                break
            except json.JSONDecodeError as error:
                may_go_on = error.pos + _LONGEST_WORD > len(text) or "Unterminated" in error.msg
                failure = bad(error.msg, error.pos)
                if not (may_go_on and read_on()):
                    raise failure from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{place}: {error}") from None
        at = end
        yield place, value
        if (mark := peek()) not in (",", "]"):
            raise bad("',' or ']' should follow" if mark else "the array does not end", at)
        at += mark == ","
    at += 1
    if peek():
        raise bad("more follows the array", at)
