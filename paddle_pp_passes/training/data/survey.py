"""A first look at a job's training data, which needs no tokenizer and reads only a few records."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.training.data import formats
from paddle_pp_passes.training.data.messages import Conversation
from paddle_pp_passes.training.data.records import Records
from paddle_pp_passes.training.data.sources import files_in
from paddle_pp_passes.training.data.templates import configured_tokenizer
from paddle_pp_passes.training.schema import DatasetSection, TrainingConfig

_RECORDS = 256
# Roughly: a tokenizer's bytes per token, and the tokens that a template adds around a turn.
_BYTES_PER_TOKEN, _HEADER, _ENDING = 4, 4, 1


class Typical(NamedTuple):
    """The average sample, roughly."""

    tokens: float
    labels: float


def typical_sample(config: TrainingConfig) -> Typical | None:
    """None if no source has conversations.

    A source that cannot be read counts as text: a job is planned without its data too.
    """
    section, length = config.Data.Train.dataset, config.sequence_length
    found = [_first_conversations(section, Path(path).expanduser()) for path in section.paths]
    if not any(found):
        return None
    size = _BYTES_PER_TOKEN if configured_tokenizer(config) else 1
    text = Typical(length, length)
    means = [
        np.mean([_counts(each, length, size) for each in own] or [text], axis=0) for own in found
    ]
    return Typical(*np.average(means, axis=0, weights=section.weights or None).tolist())


def _first_conversations(section: DatasetSection, path: Path) -> list[Conversation]:
    with contextlib.suppress(DataError, OSError):
        reader = Records(section.encoding, section.columns)
        files = filter(formats.has_records, files_in(path))
        records = itertools.islice(itertools.chain.from_iterable(map(reader.read, files)), _RECORDS)
        return [record for _, record in records if isinstance(record, Conversation)]
    return []


def _counts(conversation: Conversation, length: int, bytes_per_token: int) -> Typical:
    def tokens_in(*values: object) -> float:
        texts = (str(value).encode(errors="replace") for value in values if value)
        return sum(map(len, texts)) / bytes_per_token

    tokens, labels = min(length, tokens_in(conversation.tools)), 0.0
    for message, is_learned in zip(conversation.messages, conversation.learned, strict=True):
        text = tokens_in(*(value for key, value in message.items() if key != "role"))
        own = min(length - tokens, _HEADER + text + _ENDING)
        tokens, labels = tokens + own, labels + max(0, own - _HEADER) * is_learned
    return Typical(tokens, labels)
