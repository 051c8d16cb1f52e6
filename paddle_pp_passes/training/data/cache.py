"""Keeps what was tokenized on disk, so that one rank does it once."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from paddle_pp_passes.hardware.measured import cache_folder
from paddle_pp_passes.locks import file_lock

# Less is tokenized in about a second, and is kept only where that is asked for.
LEAST_CACHED_BYTES = 2**20
# Raise it when the same files and settings would give other tokens.
_VERSION = 4
_LISTING = "listing"


@contextlib.contextmanager
def cached(
    source: object,
    files: Sequence[Path],
    write: Callable[[Path], None],
    tell: Callable[[str], None],
    *,
    always: bool,
) -> Iterator[Path]:
    """A folder that `write` has filled from `files` as they are now. Open its files in the block.

    `source` is all else that the contents depend on. It has one entry, which a change of the files
    replaces.
    """
    stats = [(str(file.resolve()), file.stat()) for file in files]
    is_large = sum(stat.st_size for _, stat in stats) >= LEAST_CACHED_BYTES
    with contextlib.ExitStack() as stack:
        home = None
        if is_large or always:
            with contextlib.suppress(OSError, RuntimeError):  # a home folder may be read-only
                home = stack.enter_context(_locked(cache_folder() / "tokens" / _digest(source)))
        if home is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paddle-pp-")))
            write(folder)
            yield folder
            return

        # ctime also shows a change after which mtime was put back.
        stamps = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
        # A small file may be written twice within one tick of the clock.
        contents = [] if is_large else [zlib.crc32(file.read_bytes()) for file in files]
        entry = home / _digest((_VERSION, stamps, contents))
        if not _is_intact(entry):
            if is_large:
                tell(f"Tokenizing into {home}")
            for old in filter(Path.is_dir, list(home.iterdir())):
                shutil.rmtree(old, ignore_errors=True)
            (draft := home / "draft").mkdir()
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            write(draft)
            (draft / _LISTING).write_text(_listing(draft))
            draft.rename(entry)
        yield entry


def _listing(folder: Path) -> str:
    stats = ((file.name, file.stat()) for file in sorted(folder.iterdir()) if file.name != _LISTING)
    return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _is_intact(entry: Path) -> bool:
    """Whether its files are as they were written. One that was cut short would lose samples."""
    try:
        return (entry / _LISTING).read_bytes() == _listing(entry).encode()
    except OSError:
        return False


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with file_lock(folder / "lock"):
        yield folder


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
