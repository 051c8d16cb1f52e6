"""Reads a pretrained model's weights, each when its parameter is initialised."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.models.pretrained.family import ModelFamily, StoredAs
from paddle_pp_passes.models.pretrained.files import ADAPTER_CONFIG, ModelFiles, import_extra

if TYPE_CHECKING:
    import paddle

_READABLE_DTYPES = ("BF16", "F16", "F32", "F64")
_MOST_NAMED = 4


@dataclass(frozen=True)
class _StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _READABLE_DTYPES:
            raise CheckpointError(
                f"{self.file}: {self.name} is {self.dtype}; save it as float32, float16 or bfloat16"
            )
        if self.dtype == "BF16":
            import_extra("ml_dtypes")  # teaches NumPy that dtype
        if self.shape != shape:
            raise CheckpointError(
                f"{self.file}: {self.name} has the shape {list(self.shape)}, "
                f"but config.json implies {list(shape)}"
            )

    def read(self) -> np.ndarray:
        with safe_open(self.file, "np") as tensors:
            return tensors.get_tensor(self.name)


class PretrainedWeight:
    """A parameter of the built-in model, as the files have it."""

    def __init__(self, copies: list[_StoredTensor], form: StoredAs) -> None:
        self._copies, self._form = copies, form
        self._digest: str | None = None

    def read(self) -> np.ndarray:
        first, form = self._copies[0], self._form
        array = first.read()
        for copy in self._copies[1:]:
            if not np.array_equal(array, copy.read()):
                raise CheckpointError(
                    f"{copy.file}: {copy.name} differs from {first.name}, though config.json "
                    "ties them; set its tie_word_embeddings to false"
                )
        array = array.T if form.transposed else np.split(array, form.parts, -1)[form.part]
        return np.ascontiguousarray(array, np.float32)

    def digest(self) -> str:
        """Of what was loaded, if it was: the files may have changed since."""
        return self._digest or digest_of(self.read())

    def load(self, parameter: paddle.Tensor, _block: object = None) -> None:
        parameter.set_value(array := self.read())
        if hasattr(parameter, "source_digest"):
            self._digest = digest_of(array)


def digest_of(weight: np.ndarray) -> str:
    """Of the values, so that it does not depend on the files' dtype or shards."""
    return hashlib.sha256(weight.data).hexdigest()


def locate(
    make_model: Callable[[], paddle.nn.Layer], family: ModelFamily, files: ModelFiles
) -> tuple[paddle.nn.Layer, dict[str, PretrainedWeight]]:
    """The model, and where each of its parameters is. Reads and checks only the files' headers."""
    stored = {t.name.removeprefix(family.prefix): t for f in files.weights() for t in _headers(f)}
    if (layers := family.settings()["num_layers"]) > len(stored):  # before they are all made
        raise CheckpointError(
            f"the config.json of {files.name} has {layers} layers, and its weights only "
            f"{len(stored)} tensors"
        )
    if files.find(ADAPTER_CONFIG):
        raise CheckpointError(
            f"{files.name} also has an adapter ({ADAPTER_CONFIG}), which would be ignored; merge "
            "it into the weights, or move it away"
        )
    model, unused, found = make_model(), dict(stored), {}
    for key, parameter in model.named_parameters():
        form = family.stored_as(key)
        name = form.name.removeprefix(family.prefix)
        copies = [stored[each] for each in (name, form.tied_name) if each in stored]
        if not copies:
            raise CheckpointError(f"the weights of {files.name} lack the tensor {name}")
        for tensor in copies:
            tensor.check(form.shape(tuple(parameter.shape)))
            unused.pop(tensor.name.removeprefix(family.prefix), None)
        found[key] = PretrainedWeight(copies, form)
    if ignored := sorted(t.name for t in unused.values() if not t.name.endswith(family.derived)):
        more = f" and {len(ignored) - _MOST_NAMED} more" if len(ignored) > _MOST_NAMED else ""
        raise CheckpointError(
            f"the weights of {files.name} have {', '.join(ignored[:_MOST_NAMED])}{more}, which "
            f"the {family.title} of its config.json would ignore; correct config.json, or remove "
            "them from the files"
        )
    return model, found


def _headers(file: Path) -> list[_StoredTensor]:
    try:
        with safe_open(file, "np") as tensors:
            names = tensors.keys()
            return [
                _StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype())
                for name, header in zip(names, map(tensors.get_slice, names), strict=True)
            ]
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{file} is damaged: {error}; fetch it again") from None
