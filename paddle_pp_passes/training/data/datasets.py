"""A job's data: what it trains on, and what it holds out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.registry import IGNORE_INDEX
from paddle_pp_passes.training.data.blend import Blend, Joined
from paddle_pp_passes.training.data.packing import PackedRows, SeparateDocuments
from paddle_pp_passes.training.data.sources import open_files
from paddle_pp_passes.training.data.stream import Arrays, Dataset, SampleStream, Source, as_arrays
from paddle_pp_passes.training.data.templates import configured_tokenizer
from paddle_pp_passes.training.factories import call_factory
from paddle_pp_passes.training.schema import DatasetSection, TrainingConfig

Tell = Callable[[str], None]

_SPLIT_FOR_EVALUATION = (95.0, 5.0)


@dataclass(frozen=True)
class TrainingData:
    train: SampleStream
    held_out: SampleStream | None
    tokens_per_sample: int | None
    sources: tuple[Source, ...]
    """Those of training, and then those of evaluation if it has its own."""
    identity: str
    """Differs if a position in `train` would mean other samples, at the same seed."""
    is_padded: bool
    """Whether the model is given labels to ignore."""

    def tokens_at(self, position: int, count: int) -> int:
        """In that many samples for training, without their padding; 0 for a dataset factory."""
        if not self.is_padded or self.tokens_per_sample is None:
            return count * (self.tokens_per_sample or 0)
        dataset: Any = self.train.dataset
        return int(dataset.lengths(self.train.indices(position, count)).sum())

    @property
    def options(self) -> dict[str, Any]:
        """What a `Pipeline` must be told about this data."""
        return {"ignore_index": IGNORE_INDEX} if self.is_padded else {}


def load_data(config: TrainingConfig) -> TrainingData:
    """Open a job's training data and, if it evaluates, data that training never sees."""
    train, other = config.Data.Train.dataset, config.Data.Eval.dataset
    opened = {part: _open(config, section, part) for part, section in _sections(config).items()}
    if train.packing:
        opened = {part: [_separated(config, each) for each in opened[part]] for part in opened}
    holds_out = config.Engine.evaluates and "Eval" not in opened
    split = train.split or ((other.split or _SPLIT_FOR_EVALUATION) if holds_out else (1.0, 0.0))

    streams, identities = [], []
    for number, source in enumerate(opened["Train"]):
        part = _cut(len(source.dataset), split)[0]
        identities.append(f"{source.identity}, {len(part)} samples for training")
        if train.packing and source.kind == "chats":
            rows = PackedRows(source.dataset, part, config.sequence_length)
            source, part = source._replace(dataset=rows), range(len(rows))
            identities[-1] += f", packed into {len(rows)} rows"
        streams.append(_stream(config, source, part, number))
    identity = "; ".join(identities)
    if train.weights:
        stream: SampleStream = Blend(streams, train.weights, train.samples_per_epoch)
        identity += f"; weights {train.weights}"
    else:
        stream = _concatenated(config, streams)

    held_out = None
    if config.Engine.evaluates:
        held_out = _held_out(
            config, opened.get("Eval", opened["Train"]), split if holds_out else None
        )
    sources = tuple(source for each in opened.values() for source in each)
    has_factory = config.Model.factory or any(source.kind == "factory" for source in sources)
    is_padded = any(source.kind == "chats" for source in sources)
    is_padded |= config.Engine.counts_epochs and not has_factory  # the last batch is filled up
    tokens_per_sample = None if train.factory else config.sequence_length
    return TrainingData(stream, held_out, tokens_per_sample, sources, identity, is_padded)


def _separated(config: TrainingConfig, source: Source) -> Source:
    """Text fills its rows anyway, so packing only keeps its documents apart."""
    if source.kind not in ("documents", "tokenized"):
        return source
    tokenizer = configured_tokenizer(config)
    if not (tokenizer and tokenizer.exists) or (end := tokenizer.eos_id) is None:
        warning = (
            "packing: the documents in a row see each other, since no token is known to end one; "
            "give Model.tokenizer a tokenizer with an EOS token"
        )
        return source._replace(warnings=[*source.warnings, warning])
    return source._replace(dataset=SeparateDocuments(source.dataset, end))


def _held_out(
    config: TrainingConfig, sources: list[Source], split: tuple[float, ...] | None
) -> SampleStream:
    """Each sample is in it once, whatever the weight of its source."""
    split, streams = split or config.Data.Eval.dataset.split, []
    for source in sources:
        count = len(source.dataset)
        if part := _cut(count, split)[1] if split else range(count):
            streams.append(_stream(config, source, part))
    if not streams:
        raise DataError(
            "no sample is left for evaluation; give more data, raise the second number of "
            "the dataset's split, or leave Engine.eval_freq empty"
        )
    return _concatenated(config, streams)


def _stream(config: TrainingConfig, source: Source, part: range, number: int = 0) -> SampleStream:
    """Sources of one size get orders of their own by their `number`."""
    listed = source.kind in ("text", "factory")
    return SampleStream(source.dataset, part, config.Global.seed + number, listed=listed)


def _concatenated(config: TrainingConfig, streams: list[SampleStream]) -> SampleStream:
    if len(streams) == 1:
        return streams[0]
    joined = Joined(streams)
    return SampleStream(joined, range(len(joined)), config.Global.seed, listed=False)


def prepare_data(config: TrainingConfig, tell: Tell) -> None:
    """Check the job's files and fill the cache, while no time-out runs and no peer waits."""
    for part, section in _sections(config).items():
        if section.input_dir:
            _open(config, section, part, tell)


def first_sample(config: TrainingConfig) -> Arrays:
    return as_arrays(_open(config, config.Data.Train.dataset, "Train")[0].dataset[0])


def _sections(config: TrainingConfig) -> dict[str, DatasetSection]:
    train, other = config.Data.Train.dataset, config.Data.Eval.dataset
    is_apart = _source(other) != _source(train) or train.split == (1, 0)
    if config.Engine.evaluates and any(_source(other)) and is_apart:
        return {"Train": train, "Eval": other}
    return {"Train": train}


def _source(section: DatasetSection) -> tuple[object, ...]:
    return section.input_dir, section.factory, section.args


def _cut(count: int, split: tuple[float, ...]) -> tuple[range, range]:
    """The first two parts of `count` samples; the first is never empty."""
    train_end = max(1, math.floor(count * split[0] / sum(split)))
    held_out_end = min(count, train_end + math.ceil(count * split[1] / sum(split)))
    return range(train_end), range(train_end, held_out_end)


def _open(
    config: TrainingConfig, section: DatasetSection, part: str, tell: Tell = lambda _: None
) -> list[Source]:
    key = f"Data.{part}.dataset"
    if not section.factory:
        try:
            return [open_files(config, section, path, tell) for path in section.paths or [""]]
        except DataError as error:
            raise DataError(f"{key}.input_dir: {error}") from None
    key += ".factory"
    dataset: Dataset = call_factory(key, section.factory, section.args, config.Global)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise DataError(
            f"{key}: {section.factory} returned {type(dataset).__name__}; it must return a list "
            "of samples, or an object with __len__ and __getitem__ such as a paddle.io.Dataset"
        )
    if len(dataset) == 0:
        raise DataError(f"{key}: {section.factory} returned no samples")
    return [Source(dataset, "factory", section.factory)]
