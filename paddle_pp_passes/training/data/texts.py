"""Plain text, read and tokenized in pieces that give the tokens of the whole."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from paddle_pp_passes.decoding import decode_pieces
from paddle_pp_passes.errors import DataError

PIECE_BYTES = 2**17
# How far a tokenizer is taken to look on either side of the end of a word, in characters.
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=\w)\W")
_CUTS_TRIED = 16

Encode = Callable[[str], np.ndarray]


def builtin_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[io.BufferedIOBase]:
    """Unpacked, if it is gzipped. Endings mislead: pandas names plain Parquet files .gzip."""
    with file.open("rb") as stream:
        try:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{file} is damaged, or cut short: {error}") from None


def read_pieces(file: Path, encoding: str) -> Iterator[str]:
    with open_bytes(file) as stream:
        try:
            yield from decode_pieces(iter(lambda: stream.read(PIECE_BYTES), b""), encoding)
        except ValueError as error:
            raise DataError(
                f"{file} {error}; remove it from the data, save it as UTF-8, "
                "or name its encoding in the dataset's key 'encoding'"
            ) from None


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*begun, end])
            begun = []
        begun.append(rest)
    yield "".join(begun)


def as_document(pieces: Iterable[str]) -> Iterator[str]:
    """The text with one newline at its end, so that files neither run together nor differ by their
    ending. Nothing, if it is blank."""
    held, has_begun = "", False
    for piece in pieces:
        held += piece
        has_begun = has_begun or bool(piece.strip())
        if has_begun:
            yield (body := held.rstrip("\n"))
            held = held[len(body) :]
    if has_begun:
        yield "\n"


def encode_pieces(pieces: Iterable[str], encode: Encode) -> Iterator[np.ndarray]:
    """What `encode` gives for the whole text, for which it would need a hundred times its size.

    A piece is encoded after the end of the one before, since a tokenizer may treat the start of
    its input in a way of its own.
    """
    before = text = ""
    for piece in pieces:
        text += piece
        if len(text) > 4 * _CONTEXT and (cut := _safe_cut(text, encode)):
            yield encode(before + text[:cut])[len(encode(before)) :]
            before, text = text[cut - _CONTEXT : cut], text[cut:]
    if text:
        yield encode(before + text)[len(encode(before)) :]


def _safe_cut(text: str, encode: Encode) -> int | None:
    """The end of a word, late in `text`, up to which the tokens do not depend on what follows."""
    ends = _WORD_END.finditer(text, max(_CONTEXT, len(text) - 16 * _CONTEXT), len(text) - _CONTEXT)
    for cut in (end.start() for end in itertools.islice(ends, _CUTS_TRIED)):
        left = encode(text[cut - _CONTEXT : cut])
        if np.array_equal(left, encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(left)]):
            return cut
    return None
