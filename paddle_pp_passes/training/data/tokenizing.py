"""Turns text and records into files of tokens, and maps those."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.data import formats, templates, texts
from paddle_pp_passes.training.data.cache import cached
from paddle_pp_passes.training.data.chat import ChatTemplate, Rendered
from paddle_pp_passes.training.data.messages import Conversation
from paddle_pp_passes.training.data.records import Records

# So much text goes to the tokenizer at once, which spreads it over the cores.
_BATCH_CHARACTERS = 2**18

_Item = TypeVar("_Item")


@dataclasses.dataclass
class Summary:
    checksum: int = 0
    largest_token: int = 0
    vocab_size: int = 256
    has_records: bool = False
    columns_found: list[str] = dataclasses.field(default_factory=list)
    hidden_form: str | None = None
    conversations: int = 0
    too_long: int = 0
    """The conversations that are longer than a sample, and are cut or dropped."""
    left_out: int = 0
    """Those that have no token to learn within a sample."""


class Tokens(NamedTuple):
    """Text end to end, or conversations with their `ends`, where `~token` is one not to learn."""

    tokens: np.ndarray
    ends: np.ndarray
    summary: Summary


@dataclasses.dataclass(frozen=True)
class Tokenizing:
    """The settings that decide a source's tokens."""

    encoding: str
    columns: Mapping[str, str]
    tokenizer: Tokenizer | None
    """None for UTF-8 bytes."""
    chat_template: str | None
    """Jinja, in place of the tokenizer's."""
    sample_length: int
    drops_long: bool

    def open(self, path: Path | None, files: Sequence[Path], tell: Callable[[str], None]) -> Tokens:
        """The tokens of the `files` under `path`, or without a path of the built-in text."""
        records = Records(self.encoding, self.columns)
        tables = [file for file in files if formats.has_records(file)]
        first = next((item for file in tables for _, item in records.read(file)), None)
        has_chats = isinstance(first, Conversation)
        dtype = np.dtype("<i4" if self.tokenizer or has_chats else "u1")

        def write(folder: Path) -> None:
            summary = Summary(has_records=bool(tables))
            if has_chats:
                pieces = self._chats(files, records, summary)
            else:
                pieces = self._texts(files if path else None, records)
            with (folder / "tokens").open("wb") as tokens, (folder / "ends").open("wb") as ends:
                for batch in _batches(pieces, len):
                    if has_chats:
                        lengths = np.cumsum(list(map(len, batch)), dtype="<i8")
                        ends.write((lengths + tokens.tell() // dtype.itemsize).tobytes())
                    tokens.write((joined := np.concatenate(batch).astype(dtype)).data)
                    summary.checksum = zlib.crc32(joined.data, summary.checksum)
                    largest = max(joined.max(initial=0), ~joined.min() if has_chats else 0)
                    summary.largest_token = max(summary.largest_token, int(largest))
                for file in (tokens, ends):
                    file.flush()
                    os.fsync(file.fileno())
            summary.columns_found = sorted(records.columns_found)
            summary.hidden_form = records.hidden_form
            summary.vocab_size = len(self.tokenizer.loaded) if self.tokenizer else 256
            (folder / "summary.json").write_text(json.dumps(dataclasses.asdict(summary)))

        source = (
            str(path.resolve()) if path else zlib.crc32(texts.builtin_text().encode()),
            (self.encoding, sorted(self.columns.items())),
            self.tokenizer and self.tokenizer.fingerprint,
            has_chats and (self.chat_template, self.sample_length, self.drops_long),
        )
        # Importing `transformers` takes seconds, which the ranks are spared.
        with cached(source, files, write, tell, always=dtype.itemsize > 1) as folder:
            summary = Summary(**json.loads((folder / "summary.json").read_text()))
            return Tokens(_map(folder / "tokens", dtype), _map(folder / "ends", "<i8"), summary)

    def _texts(self, files: Sequence[Path] | None, records: Records) -> Iterator[np.ndarray]:
        if files is None:
            yield from self._plain([texts.builtin_text()])
        for file in files or ():
            if not formats.has_records(file):
                yield from self._plain(texts.read_pieces(file, self.encoding))
                continue
            documents = (text for _, each in _only(list, records.read(file)) for text in each)
            for batch in _batches(filter(str.strip, documents), len):
                yield from self._documents(batch)

    def _plain(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        document = texts.as_document(pieces)
        if self.tokenizer:
            return texts.encode_pieces(document, self.tokenizer.encode)
        return map(_bytes, document)

    def _documents(self, documents: list[str]) -> Iterator[np.ndarray]:
        """Each with the tokenizer's marks of a start and an end; or else as a file of its own."""
        if not self.tokenizer or (eos := self.tokenizer.eos_id) is None:
            for text in documents:
                yield from self._plain([text])
            return
        bos = self.tokenizer.loaded.bos_token_id
        for encoding in self.tokenizer.encode_all(documents, add_special_tokens=True):
            ids, added = encoding.ids, encoding.special_tokens_mask
            # A text may have those marks already.
            if ids[:2] == [bos, bos] and added[0]:
                del ids[0]
            if ids[-2:] == [eos, eos] and added[-1]:
                del ids[-1]
            yield np.array(ids if ids[-1:] == [eos] else [*ids, eos], np.int32)

    def _chats(
        self, files: Sequence[Path], records: Records, summary: Summary
    ) -> Iterator[np.ndarray]:
        kept = self.sample_length + 1
        for batch in _batches(self._rendered(files, records), lambda each: len(each.text)):
            for stored in encode_chats(batch, self.tokenizer):
                summary.conversations += 1
                if self.drops_long and len(stored) > kept:
                    summary.too_long += 1
                elif stored[1:kept].max(initial=-1) < 0:
                    summary.left_out += 1
                else:
                    summary.too_long += len(stored) > kept
                    yield stored[:kept]

    def _rendered(self, files: Sequence[Path], records: Records) -> Iterator[Rendered]:
        for file in files:
            if not formats.has_records(file):
                raise _mixture(f"{file} is plain text")
            for place, conversation in _only(Conversation, records.read(file)):
                template = self._template
                try:
                    self._check_control_tokens(conversation)
                    yield template.render(conversation)
                except DataError as error:
                    raise DataError(f"{place}: {error}") from None

    def _check_control_tokens(self, conversation: Conversation) -> None:
        """Some tokenizers split such a token where a message has it. A rendered text hides that."""
        loaded = self.tokenizer.loaded if self.tokenizer else None
        if loaded is not None and vars(loaded).get("sanitize_control_tokens"):
            said = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False)
            for token in loaded.added_tokens_decoder.values():
                if token.special and token.content in said:
                    raise DataError(f"it holds the control token {token.content}; remove that")

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not (sources := templates.chat_templates(self.chat_template, self.tokenizer)):
            raise DataError(
                "conversations need a chat template, and the model has none; take an "
                "instruction-tuned Model.pretrained, or give a Jinja file in the dataset's key "
                "'chat_template'"
            )
        return ChatTemplate(sources, self.tokenizer.special_tokens if self.tokenizer else {})


def encode_chats(chats: Sequence[Rendered], tokenizer: Tokenizer | None) -> Iterator[np.ndarray]:
    """The tokens of each, with `~token` for one that has no character to learn."""
    encodings: Any = tokenizer.encode_all([each.text for each in chats]) if tokenizer else chats
    for (text, spans), encoding in zip(chats, encodings, strict=True):
        if tokenizer:
            tokens, offsets = np.array(encoding.ids, np.int32), encoding.offsets
            spans = [
                (
                    bisect.bisect_right(offsets, start, key=lambda each: each[1]),
                    bisect.bisect_left(offsets, end, key=lambda each: each[0]),
                )
                for start, end in spans
                if start < end
            ]
        else:
            tokens = _bytes(text).astype(np.int32)
            if not text.isascii():
                spans = [(len(text[:a].encode()), len(text[:b].encode())) for a, b in spans]
        stored = ~tokens
        for first, last in spans:
            stored[first:last] = tokens[first:last]
        yield stored


def _batches(items: Iterable[_Item], size: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= _BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _only(kind: type[_Item], records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, _Item]]:
    for place, item in records:
        if not isinstance(item, kind):
            raise _mixture(f"{place} has " + ("a conversation" if kind is list else "'text'"))
        yield place, item


def _bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _mixture(problem: str) -> DataError:
    return DataError(
        f"{problem}, unlike other data here; give conversations and text as two paths of input_dir"
    )


def _map(file: Path, dtype: Any) -> np.ndarray:
    return np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)
