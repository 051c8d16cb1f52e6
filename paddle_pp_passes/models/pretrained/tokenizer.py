"""A model's tokenizer, as `transformers` loads it, and that of a model trained on bytes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.models.pretrained.files import CONFIG, TEXT_FILES, ModelFiles, read_json

_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))


class Tokenizer:
    """It is loaded at its first use, which takes seconds. Tokens in the cache need none."""

    def __init__(self, name_or_folder: str, *, with_torch: bool = False) -> None:
        self._with_torch = with_torch
        self.name = name_or_folder
        self._files = ModelFiles(name_or_folder)

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        return {name: file for name in TEXT_FILES if (file := self._files.find(name))}

    @property
    def exists(self) -> bool:
        return any(self.files.keys() >= set(names) for names in _VOCABULARIES)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for two tokenizers only if they encode alike."""
        digest = hashlib.sha256()
        for name, file in {**self.files, CONFIG: self._files.find(CONFIG)}.items():
            digest.update(name.encode() + (file.read_bytes() if file else b""))
        return f"{self.name} {digest.hexdigest()} {importlib.metadata.version('transformers')}"

    @functools.cached_property
    def loaded(self) -> Any:
        """The object of `transformers`."""
        if not self.exists:
            raise self._files.unreachable("tokenizer.json") or CheckpointError(
                f"{self.name} has no tokenizer: add tokenizer.json, or vocab.json and merges.txt, "
                "or name another in Model.tokenizer"
            )
        self._files.find(CONFIG)  # its model_type chooses the class
        folder = self.files[next(iter(self.files))].parent
        # `transformers` mends the tokenizers of some models, which it knows by name.
        is_fetched = folder.parent.name == "snapshots" and "~" not in self.name
        try:
            with _quiet(import_transformers(with_torch=self._with_torch)) as transformers:
                loaded = transformers.AutoTokenizer.from_pretrained(
                    self.name if is_fetched else str(folder),
                    local_files_only=True,
                    trust_remote_code=False,
                    **self._untyped_tokens(),
                )
        except Exception as error:  # the library raises all kinds
            reason = " ".join(str(error).split()) or type(error).__name__
            raise CheckpointError(
                f"the tokenizer of {self.name} is damaged, or transformers cannot load it: {reason}"
            ) from None
        if not getattr(loaded, "is_fast", False):
            raise CheckpointError(
                f"{self.name} has a {type(loaded).__name__}, which does not say where its tokens "
                "lie in a text; give a tokenizer with a tokenizer.json"
            )
        return loaded

    def _untyped_tokens(self) -> dict[str, str]:
        """`transformers` stumbles over a special token that is an object without a `__type`."""
        file = self.files.get("tokenizer_config.json")
        return {
            key: value["content"]
            for key, value in (read_json(file) if file else {}).items()
            if key.endswith("_token") and isinstance(value, dict) and "__type" not in value
        }

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.encode_all([text])[0].ids, np.int32)

    def encode_all(self, texts: Sequence[str], *, add_special_tokens: bool = False) -> list[Any]:
        """An `Encoding` of `tokenizers` for each text, made on all cores."""
        options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return self.loaded(list(texts), add_special_tokens=add_special_tokens, **options).encodings

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of `bos_token`, `eos_token` and their like."""
        return dict(self.loaded.special_tokens_map)

    @property
    def eos_id(self) -> int | None:
        return self.loaded.eos_token_id

    @property
    def chat_templates(self) -> dict[str, str]:
        """Jinja sources by name, such as `default` and `tool_use`."""
        found = self.loaded.chat_template
        return {"default": found} if isinstance(found, str) else dict(found or {})

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def saved(self) -> dict[str, bytes]:
        """Files that load as this tokenizer beside any model, by their names."""
        with tempfile.TemporaryDirectory(prefix="paddle-pp-") as folder:
            self.loaded.save_pretrained(folder)
            files = ((name, Path(folder, name)) for name in TEXT_FILES)
            return {name: file.read_bytes() for name, file in files if file.exists()}


def import_transformers(*, with_torch: bool = False) -> ModuleType:
    """Where PyTorch is installed, `transformers` imports it, unless it fails to find it at first.

    That takes seconds, and puts a second set of CUDA libraries beside Paddle's. A program that has
    imported either of the two keeps both.
    """
    with contextlib.ExitStack() as stack:
        if "transformers" not in sys.modules:
            if not with_torch and "torch" not in sys.modules:
                sys.modules["torch"] = None  # type: ignore[assignment]
                stack.callback(sys.modules.pop, "torch")
            if (advice := "TRANSFORMERS_NO_ADVISORY_WARNINGS") not in os.environ:
                os.environ[advice] = "1"
                stack.callback(os.environ.pop, advice)
        import transformers
    return transformers


@contextlib.contextmanager
def _quiet(transformers: ModuleType) -> Iterator[ModuleType]:
    """It warns about the model's config, which it does not run here."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(level)


def describe_byte_tokenizer() -> dict[str, Any]:
    """The tokenizer.json whose tokens are a text's UTF-8 bytes."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
    }
