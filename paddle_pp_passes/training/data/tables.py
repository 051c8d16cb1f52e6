"""The rows of CSV and Parquet tables, one at a time, each after its place."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paddle_pp_passes.errors import DataError, SetupError
from paddle_pp_passes.training.data.texts import open_bytes, read_pieces, split_lines

Wanted = Callable[[str], bool]

_BATCH_BYTES = 2**20


class Cells(dict[str, Any]):
    """A row of CSV. All its values are text, also those that stand for lists."""


def read_csv(
    file: Path, encoding: str, separator: str, wanted: Wanted
) -> Iterator[tuple[str, Any]]:
    """The separator is the one that gives most of the `wanted` columns, or else `separator`."""
    lines = (line + "\n" for line in split_lines(read_pieces(file, encoding)))
    # Excel's hint names the separator, which the header shows as well.
    numbered = itertools.dropwhile(
        lambda each: re.fullmatch(r"(sep=.)?[\s,;|]*", each[1]), enumerate(lines)
    )
    before, first = next(numbered, (0, ""))

    def score(mark: str) -> tuple[int, bool]:
        names = next(csv.reader([first], delimiter=mark, skipinitialspace=True), [])
        return sum(map(wanted, names)), len(names) > 1

    csv.field_size_limit(2**31 - 1)
    separator = max((separator, *",;\t|"), key=score)
    rows = csv.reader(
        itertools.chain([first], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in first,
        strict=True,
    )
    place = f"{file}, line {before + 1}"
    try:
        header = next(rows, [])
        named = [name.strip().lower() for name in header if wanted(name)]
        if len(set(named)) < len(named):
            raise DataError(f"{place}: two columns have one name, in {header}")
        least = max((n for n, name in enumerate(header, 1) if name.strip()), default=0)
        while True:
            place = f"{file}, line {before + rows.line_num + 1}"
            if (row := next(rows, None)) is None:
                return
            if not "".join(row).strip() or [row[0].removeprefix("\ufeff"), *row[1:]] == header:
                continue  # files that were joined keep their headers
            if len(row) < least or "".join(row[least:]).strip():
                raise DataError(
                    f"{place} has {len(row)} cells, and the header {header} has {least}; the first "
                    f"line must name the columns, and a cell with {separator!r} needs quotes"
                )
            yield place, Cells(zip(header, row, strict=False))
    except csv.Error as error:
        raise DataError(
            f"{place}: bad CSV: {error}; put a cell that has quotes in quotes, and double its own"
        ) from None


def read_parquet(file: Path, wanted: Wanted) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError as error:  # PaddleFormers holds NumPy at a release that a new one refuses
        raise SetupError(
            f"{file} needs pyarrow, which does not load ({error}); "
            "with NumPy 1, take an older one: pip install 'pyarrow==21.*'"
        ) from None

    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(open_bytes(file))
        if not hasattr(stream, "raw"):  # packed, and Parquet is read from its end
            shutil.copyfileobj(stream, stream := stack.enter_context(tempfile.TemporaryFile()))
        try:
            # With a buffer, a row group of any size is read page by page.
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)
            names, facts = table.schema_arrow.names, table.metadata
            size = sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups))
            batches = table.iter_batches(
                min(256, 1 + _BATCH_BYTES * facts.num_rows // (size + 1)),
                columns=list(filter(wanted, names)) or names[:1],
                use_threads=False,
            )
            rows = (row for each in batches for row in each.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, 1):
                yield f"{file}, row {number}", dict.fromkeys(names) | _without_nulls(row)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise DataError(f"{file} is damaged, or no Parquet table: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A column has every field that any of its rows has, such as the arguments of other tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
