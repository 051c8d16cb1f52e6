"""A first look at a job's training data, which needs no tokenizer and reads only a few records."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from pathlib import Path

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.data import formats
from paddle_pp_passes.training.data.messages import Conversation
from paddle_pp_passes.training.data.records import Records
from paddle_pp_passes.training.data.sources import files_in
from paddle_pp_passes.training.schema import DatasetSection

_RECORDS = 256
# A template adds a few tokens to each turn, and a token is about four characters.
_CHARACTERS_PER_TOKEN, _HEADER, _ENDING = 4, 16, 4


def labelled_share(section: DatasetSection, length: int) -> float | None:
    """Roughly the share of the tokens that are learned. None if no source has conversations.

    A source that cannot be read counts as text: a job is planned without its data too.
    """
    found = [_first_conversations(section, Path(path).expanduser()) for path in section.paths]
    if not any(found):
        return None
    return statistics.mean(_share(each, length) if each else 1.0 for each in found)


def _first_conversations(section: DatasetSection, path: Path) -> list[Conversation]:
    with contextlib.suppress(DataError, OSError):
        reader = Records(section.encoding, section.columns)
        files = filter(formats.has_records, files_in(path))
        records = itertools.islice(itertools.chain.from_iterable(map(reader.read, files)), _RECORDS)
        return [record for _, record in records if isinstance(record, Conversation)]
    return []


def _share(conversations: list[Conversation], length: int) -> float:
    learned = total = 0
    for conversation in conversations:
        room = length * _CHARACTERS_PER_TOKEN - len(str(conversation.tools or ""))
        total += length * _CHARACTERS_PER_TOKEN - max(room, 0)
        for message, is_learned in zip(conversation.messages, conversation.learned, strict=True):
            text = sum(len(str(value)) for key, value in message.items() if key != "role")
            size = max(0, min(room, _HEADER + text + _ENDING))
            learned += max(0, size - _HEADER) * is_learned
            total, room = total + size, room - size
    return learned / max(total, 1)
