"""The files of a model on the Hugging Face hub or in a folder."""

from __future__ import annotations

import functools
import importlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_pp_passes.errors import CheckpointError, SetupError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GENERATION = "generation_config.json"
TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# What tells `transformers` how to tokenize, render chats and generate. A model may lack any.
TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
    *(*TEMPLATES.values(), GENERATION),
)


class ModelFiles:
    """Each file is fetched when it is first needed."""

    def __init__(self, name_or_folder: str) -> None:
        self.name = name_or_folder
        self._folder = Path(name_or_folder).expanduser()

    def find(self, name: str) -> Path | None:
        """Offline, a file that was never fetched counts as absent, so a filled cache is enough."""
        found = self._look_up(name)
        return found if isinstance(found, Path) else None

    def unreachable(self, name: str) -> CheckpointError | None:
        """The error for a file of which the hub did not say whether it exists."""
        found = self._look_up(name)
        return found if isinstance(found, CheckpointError) else None

    def _look_up(self, name: str) -> Path | CheckpointError | None:
        if self._folder.is_dir():
            return self._folder / name if (self._folder / name).is_file() else None
        if self._folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name):
            raise CheckpointError(
                f"the pretrained model {self.name} is neither a folder nor a Hugging Face name"
            )
        return _download(self.name, name)

    def require(self, name: str) -> Path:
        if isinstance(found := self._look_up(name), Path):
            return found
        raise found or CheckpointError(
            f"the pretrained model {self.name} has no {name}"
            + ("" if self._folder.is_dir() else "; it is not a folder, so check the name")
        )

    def weights(self) -> list[Path]:
        if whole := self.find(WEIGHTS):
            return [whole]
        if index := self.find(WEIGHTS_INDEX):
            shards = read_json(index).get("weight_map")
            if not (isinstance(shards, dict) and all(isinstance(s, str) for s in shards.values())):
                raise CheckpointError(f"{index} is damaged: weight_map should name the files")
            return [self.require(shard) for shard in sorted(set(shards.values()))]
        raise self.unreachable(WEIGHTS) or CheckpointError(
            f"{self.name} has no {WEIGHTS}; pickled weights are never read, "
            "so save the model as safetensors"
        )


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} is damaged: it should hold a JSON object")
    return content


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"


def import_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SetupError(
            f"pretrained models need {module}: pip install 'paddle-pp-passes[hf]'"
        ) from None


@functools.cache
def _download(repository: str, name: str) -> Path | CheckpointError | None:
    hub = import_extra("huggingface_hub")
    errors = import_extra("huggingface_hub.utils")
    # The cache comes first: ranks then need no network, and all read the same revision.
    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    if cached is not None:  # the cache remembers that the repository has no such file
        return None
    for client in ("httpx", "httpx2"):  # Paddle lowers the root logger's level to INFO.
        logging.getLogger(client).setLevel(logging.getLogger(client).level or logging.WARNING)
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # its classes differ with the HTTP library of each release
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        # A mirror's 404 lacks the header by which the library tells a missing file.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and (status == 404 or not is_offline):
            return None
        reason = str(error).strip().partition("\n")[0]
        failure = CheckpointError(
            f"{repository} is not a folder, and its {name} cannot be fetched from Hugging Face; "
            f"check the name and the network ({reason})"
        )
        if is_offline:
            return failure
        raise failure from None
