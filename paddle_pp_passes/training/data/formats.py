"""Tells a file's format by its ending, and refuses those that would be mistaken for text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.data import json_files, tables

_JSON = (".jsonl", ".ndjson", ".json")
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_PARQUET = (".parquet", ".parq", ".pq")
_SAVE = "save it as JSON Lines, Parquet or CSV"
_NOT_READ = {
    suffix: (kind, advice)
    for suffixes, kind, advice in (
        (".json5 .jsonc", "a dialect of JSON", f"{_SAVE}, or as .txt to learn its characters"),
        (".arrow .feather .orc .avro", "a binary table", _SAVE),
        (".xls .xlsx .ods", "a spreadsheet", _SAVE),
        (
            ".bz2 .xz .zst .zip .tar .tgz .7z",
            "an archive",
            "unpack it, or pack each file with gzip",
        ),
    )
    for suffix in suffixes.split()
}


def has_records(file: Path) -> bool:
    """False for plain text."""
    if (suffix := _suffix(file)) in _NOT_READ:
        kind, advice = _NOT_READ[suffix]
        raise DataError(f"{file} is {kind}, which is not read; {advice}")
    return suffix in (*_JSON, *_SEPARATORS, *_PARQUET)


def read_rows(file: Path, encoding: str, wanted: tables.Wanted) -> Iterator[tuple[str, Any]]:
    """Each record as it is stored, after its place. Columns that are not `wanted` may be empty."""
    if (suffix := _suffix(file)) in _SEPARATORS:
        return tables.read_csv(file, encoding, _SEPARATORS[suffix], wanted)
    if suffix in _PARQUET:
        return tables.read_parquet(file, wanted)
    return json_files.read_json(file, encoding)


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix
