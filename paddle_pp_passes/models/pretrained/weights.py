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
        array = array[0] if form.is_row else array
        array = array.T if form.transposed else np.split(array, form.parts, -1)[form.part]
        return np.ascontiguousarray(array, np.float32)

    def digest(self) -> str:
        """Of what was loaded, if it was: the files may have changed since."""
        return self._digest or digest_of(self.read())

    def load(self, parameter: paddle.Tensor, _block: object = None) -> None:
        parameter.set_value(array := self.read())
        if hasattr(parameter, "source_digest"):
            self._digest = digest_of(array)


class PretrainedExperts(PretrainedWeight):
    """A stack of ours, for which the files have tensors by expert."""

    def __init__(self, experts: list[list[_StoredTensor]], form: StoredAs) -> None:
        super().__init__([], form)
        self._experts = experts

    def read(self) -> np.ndarray:
        return self.read_rows(range(len(self._experts)))

    def read_rows(self, experts: range) -> np.ndarray:
        """Only these experts' tensors are read."""
        parts, (columns, rows) = len(self._experts[0]), self._experts[0][0].shape
        stack = np.empty((len(experts), rows, parts, columns), np.float32)
        for place, expert in enumerate(experts):
            for part, tensor in enumerate(self._experts[expert]):
                stack[place, :, part] = tensor.read().T
        return stack.reshape(len(experts), rows, -1)


def digest_of(weight: np.ndarray) -> str:
    """Of the values, so that it does not depend on the files' dtype or shards."""
    return hashlib.sha256(weight.data).hexdigest()


def locate(
    make_model: Callable[[], paddle.nn.Layer], family: ModelFamily, files: ModelFiles
) -> tuple[paddle.nn.Layer, dict[str, PretrainedWeight]]:
    """The model, and where each of its parameters is. Reads and checks only the files' headers."""
    stored = stored_by_name(family, files)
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
    model, unused, found = make_model(), dict(stored), dict[str, PretrainedWeight]()

    def taken(names: list[str | None], shape: tuple[int, ...]) -> list[_StoredTensor]:
        """Those of the names that the files have, which must be one at least."""
        short = [name.removeprefix(family.prefix) for name in names if name]
        if not (copies := [stored[name] for name in short if name in stored]):
            raise CheckpointError(f"the weights of {files.name} lack the tensor {short[0]}")
        for tensor in copies:
            tensor.check(shape)
            unused.pop(tensor.name.removeprefix(family.prefix), None)
        return copies

    for key, parameter in model.named_parameters():
        form = family.stored_as(key)
        shape = form.shape(tuple(parameter.shape))
        if form.matrices:
            names = map(form.of_expert, range(parameter.shape[0]))
            experts = [[taken([name], shape)[0] for name in own] for own in names]
            found[key] = PretrainedExperts(experts, form)
        else:
            found[key] = PretrainedWeight(taken([form.name, form.tied_name], shape), form)
    left = (tensor for name, tensor in unused.items() if not family.predicts_further(name))
    if ignored := sorted(t.name for t in left if not t.name.endswith(family.derived)):
        more = f" and {len(ignored) - _MOST_NAMED} more" if len(ignored) > _MOST_NAMED else ""
        raise CheckpointError(
            f"the weights of {files.name} have {', '.join(ignored[:_MOST_NAMED])}{more}, which "
            f"the {family.title} of its config.json would ignore; correct config.json, or remove "
            "them from the files"
        )
    return model, found


def stored_by_name(family: ModelFamily, files: ModelFiles) -> dict[str, _StoredTensor]:
    return {t.name.removeprefix(family.prefix): t for f in files.weights() for t in _headers(f)}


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
