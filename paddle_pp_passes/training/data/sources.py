"""Opens what a dataset's `input_dir` names: tokenized corpora, records or text."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.pretrained import Pretrained
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.data import templates, tokenized
from paddle_pp_passes.training.data.samples import Conversations, TokenWindows
from paddle_pp_passes.training.data.stream import Source
from paddle_pp_passes.training.data.tokenizing import Summary, Tokenizing
from paddle_pp_passes.training.schema import DatasetSection, TrainingConfig

_FILE_MANAGER_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
# So many tokens of a corpus are checked at once, and the others as they are read.
_TOKENS_CHECKED_FIRST = 2**21


def open_files(
    config: TrainingConfig, section: DatasetSection, name: str, tell: Callable[[str], None]
) -> Source:
    """`name` is one of the paths, or empty. `tell` is called before work that may take long."""
    path = Path(name).expanduser() if name else None
    try:
        files = list(files_in(path)) if path else []
        if path and (corpora := tokenized.find_corpora(path, files)):
            others = set(files) - {*corpora, *corpora.values(), path}
            return _open_tokenized(config, corpora, sorted(others))
        return _open_text(config, section, path, files, tell)
    except OSError as error:
        if error.filename is None:
            raise DataError(
                f"cannot tokenize or map {path or 'the built-in text'}: {error.strerror}; if the "
                "disk is full, set PADDLE_PP_CACHE and TMPDIR to folders with room for the tokens"
            ) from None
        raise DataError(
            f"cannot read {error.filename}: {error.strerror}; input_dir takes a file, a folder or "
            "the prefix of a tokenized corpus, or nothing for the built-in text"
        ) from None


def files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        skipped = entry.name.startswith(".") or entry.name.lower() in _FILE_MANAGER_LITTER
        links_upward = entry.is_symlink() and path.resolve().is_relative_to(entry.resolve())
        if not skipped and not links_upward:
            yield from files_in(entry)


def _open_tokenized(
    config: TrainingConfig, corpora: dict[Path, Path], others: list[Path]
) -> Source:
    arrays = {str(file): tokenized.map_tokens(file, index) for file, index in corpora.items()}
    windows = _windows(config, arrays)
    checksum = 0
    for number, tokens in enumerate(arrays.values()):
        share = _TOKENS_CHECKED_FIRST // len(arrays) // 2
        for start in (0, max(0, len(tokens) - share)):
            checksum = zlib.crc32(windows.read(number, start, share).data, checksum)
    warnings = []
    if others:
        warnings.append(
            f"{len(others)} file(s) beside the tokens are not read, such as {others[0]}"
        )
    count = sum(map(len, arrays.values()))
    return Source(windows, "tokenized", f"{count} tokens, checksum {checksum:08x}", warnings)


def _open_text(
    config: TrainingConfig,
    section: DatasetSection,
    path: Path | None,
    files: list[Path],
    tell: Callable[[str], None],
) -> Source:
    name, length = str(path or "the built-in text"), config.sequence_length
    train, tokenizer = config.Data.Train.dataset, templates.configured_tokenizer(config)
    given = section.chat_template or train.chat_template
    drops_long = (section.too_long or train.too_long) == "drop"
    tokens, ends, summary = Tokenizing(
        section.encoding,
        section.columns or train.columns,
        tokenizer,
        templates.given_template(given) if given else None,
        length,
        drops_long,
    ).open(path, files, tell)

    if not len(tokens) and not summary.conversations:
        raise DataError(f"{name} is empty; give a file, or a folder of files, with text in it")
    _check_vocabulary(config, name, summary, tokenizer)
    # Of several sources, some may use our keys.
    missing = set(section.columns.values()) - {"", *summary.columns_found}
    if missing and (summary.columns_found or len(section.paths) <= 1):
        raise DataError(f"columns names {min(missing)!r}, and no record of {name} has that key")
    identity, warnings = f"{len(tokens)} tokens, checksum {summary.checksum:08x}", []
    if summary.hidden_form:
        warnings.append(
            f"{name} has both 'text' and {summary.hidden_form!r}, and all of 'text' is learned; "
            "to learn only the answers, set the dataset's columns to {text: ''}"
        )
    if not summary.conversations:
        windows = _windows(config, {name: tokens})
        return Source(windows, "documents" if summary.has_records else "text", identity, warnings)

    if summary.too_long or summary.left_out:
        fate = "dropped as longer than" if drops_long else "cut to"
        warnings.append(
            f"of the {summary.conversations} conversations in {name}, {summary.too_long} are "
            f"{fate} max_seq_len {length}, and {summary.left_out} more are left out, since they "
            "have no token to learn within it"
        )
    if not len(ends):
        raise DataError(f"{warnings[-1]}; raise max_seq_len")
    return Source(Conversations(tokens, ends, length), "chats", identity, warnings)


def _check_vocabulary(
    config: TrainingConfig, name: str, summary: Summary, tokenizer: Tokenizer | None
) -> None:
    if summary.largest_token < (limit := _vocab_size(config) or math.inf):
        return
    if tokenizer:
        advice = "" if config.Model.pretrained else "; raise Model.vocab_size"
        raise DataError(
            f"{name} holds the token {summary.largest_token}: the tokenizer of {tokenizer.name} "
            f"has {summary.vocab_size} tokens, but the model has only {limit}{advice}"
        )
    raise DataError(
        f"{name} holds the byte {summary.largest_token}, beyond Model.vocab_size {limit}; "
        "set it to 256"
    )


def _vocab_size(config: TrainingConfig) -> int | None:
    if config.Model.pretrained:
        return Pretrained(config.Model.pretrained).vocab_size
    return config.padded_vocab_size if config.Model.is_sized_by_keys else None


def _windows(config: TrainingConfig, arrays: dict[str, np.ndarray]) -> TokenWindows:
    length, vocab_size = config.sequence_length, _vocab_size(config)
    if not (windows := TokenWindows(arrays, length, vocab_size)):
        name = max(arrays, key=lambda name: len(arrays[name]))
        raise DataError(
            f"{name} has {len(arrays[name])} tokens, and one sample needs {length + 1}; "
            "give more text, or lower max_seq_len"
        )
    return windows
