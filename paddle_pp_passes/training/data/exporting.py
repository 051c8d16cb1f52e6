"""The files by which an export tokenizes, renders chats and stops generating as it was trained."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from paddle_pp_passes.errors import CheckpointError, DataError
from paddle_pp_passes.models.pretrained.files import (
    GENERATION,
    TEMPLATES,
    ModelFiles,
    json_bytes,
    read_json,
)
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer, describe_byte_tokenizer
from paddle_pp_passes.training.data import templates
from paddle_pp_passes.training.data.chat import ChatTemplate
from paddle_pp_passes.training.schema import TrainingConfig

Warn = Callable[[str], object]

_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BYTE_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
}


def text_files(
    config: TrainingConfig, kind: str | None, description: Mapping[str, Any], warn: Warn
) -> dict[str, bytes]:
    """`kind` is that of the training data, and `description` the export's config.json."""
    tokenizer, dataset = templates.configured_tokenizer(config), config.Data.Train.dataset
    files: dict[str, bytes] = {}
    generation = {key: description[key] for key in _SPECIAL_IDS if description.get(key) is not None}
    if config.Model.pretrained and (file := ModelFiles(config.Model.pretrained).find(GENERATION)):
        generation = read_json(file)
    if tokenizer and tokenizer.name != config.Model.pretrained:
        ids = {key: getattr(tokenizer.loaded, key) for key in _SPECIAL_IDS}
        generation |= {k: v for k, v in ids.items() if v not in _listed(generation.get(k))}
        files = tokenizer.saved() | {GENERATION: json_bytes(generation)}
    elif tokenizer:
        files = {name: file.read_bytes() for name, file in tokenizer.files.items()}
    elif kind != "tokenized" and not dataset.factory and config.padded_vocab_size >= 256:
        files["tokenizer.json"] = json_bytes(describe_byte_tokenizer())
        files["tokenizer_config.json"] = json_bytes(_BYTE_SETTINGS)
    if not (tokenizer.exists if tokenizer else files):
        warn("no tokenizer is written; add the files of the one that made the data")
        return files

    try:
        given = templates.given_template(dataset.chat_template) if dataset.chat_template else None
    except DataError:
        warn(
            f"the job's chat_template {dataset.chat_template} is gone; "
            "add it as chat_template.jinja"
        )
        return files
    try:
        sources = templates.chat_templates(given, tokenizer)
    except CheckpointError as error:  # a job on a tokenized corpus has never loaded it
        warn(f"the tokenizer's files are copied as they are: {error}")
        return files
    if given:
        files = {name: content for name, content in files.items() if name not in TEMPLATES.values()}
        files |= {TEMPLATES[name]: source.encode() for name, source in sources.items()}
    if sources and (stopping := _stopping(sources, tokenizer, generation, warn)):
        files[GENERATION] = json_bytes(generation | stopping)
    return files


def _stopping(
    sources: dict[str, str], tokenizer: Tokenizer | None, generation: dict[str, Any], warn: Warn
) -> dict[str, Any]:
    """What generation_config.json lacks, to stop at the first sign that a turn is over."""
    template = ChatTemplate(sources, tokenizer.special_tokens if tokenizer else {})
    if not (closing := template.closing().strip()):
        warn("the chat template writes nothing that ends a turn, so generation may run on")
        return {}
    ids = tokenizer.encode(closing).tolist() if tokenizer else list(closing.encode())
    added = [each for each in ids if tokenizer and each in tokenizer.loaded.added_tokens_decoder]
    if not added and len(ids) > 1:
        warn(f"no one token ends a turn, but {closing!r}; so pass the tokenizer to generate()")
        return {"stop_strings": [*_listed(generation.get("stop_strings")), closing]}
    known, stop = _listed(generation.get("eos_token_id")), (added or ids)[0]
    return {} if stop in known else {"eos_token_id": [*known, stop]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
