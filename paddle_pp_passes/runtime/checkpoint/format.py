"""A checkpoint on disk: a manifest, and the safetensors files that it names. Needs no Paddle.

Each save writes files under new names and then replaces the manifest in one step. So a folder
holds the old checkpoint or the new one, whole, wherever a save is cut off.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from safetensors import SafetensorError

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.runtime.checkpoint import migration
from paddle_pp_passes.runtime.checkpoint.parts import Copy, Part, overlap
from paddle_pp_passes.runtime.checkpoint.tensor_files import LazyArray, TensorFile, write_tensors

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
_PART_FILES = "part-*-*.safetensors"


class StoredWeight(pydantic.BaseModel):
    shape: tuple[int, ...]
    dtype: str
    saved_keys: tuple[str, ...]
    digest: str | None = None
    """Stands in for the parts of a weight that is as its pretrained model has it."""


class StoredPart(pydantic.BaseModel):
    part: Part
    file: Annotated[str, pydantic.Field(pattern=r"^part-\w+-\d+\.safetensors$")]
    name: str
    crc32: int


class Manifest(pydantic.BaseModel):
    # A loss scale may be anything, and a scheduler's best metric starts out infinite.
    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    steps_done: int
    seed: int
    optimizer: str | None = None
    lr_scheduler: dict[str, Any] | None
    scalars: dict[str, float]
    extra: dict[str, Any]
    weights: dict[str, StoredWeight]
    parts: list[StoredPart]


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def write_parts(
    folder: Path, save_id: str, rank: int, arrays: Mapping[str, tuple[Part, LazyArray | np.ndarray]]
) -> list[StoredPart]:
    file = folder / f"part-{save_id}-{rank}.safetensors"
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if arrays:
            checksums = write_tensors(file, {name: array for name, (_, array) in arrays.items()})
            _flush(file)
    return [
        StoredPart(part=part, file=file.name, name=name, crc32=checksums[name])
        for name, (part, _) in arrays.items()
    ]


def publish(folder: Path, manifest: Manifest) -> None:
    """Make `manifest` the folder's checkpoint."""
    if missing := [p.file for p in manifest.parts if not (folder / p.file).is_file()]:
        raise CheckpointError(f"{folder} lacks {missing[0]}; all ranks must see the same folder")
    content = manifest.model_dump(mode="json")
    with _writing(folder), _replacing(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(content | {"crc32": _content_crc32(content)}), "utf-8")


def remove_unused_parts(folder: Path) -> None:
    """Those of the checkpoint that was replaced, and of saves that failed."""
    with contextlib.suppress(CheckpointError, OSError):
        parts = Checkpoint(folder).manifest.parts if is_checkpoint(folder) else []
        for name in {file.name for file in folder.glob(_PART_FILES)} - {p.file for p in parts}:
            (folder / name).unlink()


class Checkpoint:
    """Reads a checkpoint, and checks whatever it reads. Holds no more than what is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = self._read_manifest()
        self.tensors: dict[tuple[str, str | None], list[StoredPart]] = defaultdict(list)
        """By key and slot."""
        for stored in self.manifest.parts:
            self.tensors[stored.part[:2]].append(stored)
        self._open = functools.cache(TensorFile)
        self._sound: set[tuple[str, str]] = set()

    def read(self, key: str, slot: str | None = None) -> np.ndarray:
        """A whole tensor, whatever the layout that wrote it."""
        shape = self.manifest.weights[key].shape
        if self.tensors[key, slot][0].part.span is None:
            return self.read_part(Part(key, slot, (), None))
        return self.read_part(Part(key, slot, (), (0, math.prod(shape)))).reshape(shape)

    def read_part(self, part: Part) -> np.ndarray:
        """What a rank of any layout holds of a tensor: flat, if the part has a span."""
        self.check_part(part)
        stored_parts = self.tensors[part.key, part.slot]
        dtype, shape = self._type_of(stored_parts[0])
        array = np.zeros(part.span[1] - part.span[0] if part.span else shape, dtype)
        for stored in stored_parts:
            if any(self._copies(stored, part)):
                with self._reading(stored) as file:
                    copies = self._copies(stored, part)
                    file.read_into(array.reshape(-1), stored.name, copies)
        return array

    def check_part(self, part: Part) -> None:
        """Raise if `read_part` would meet any damage."""
        self._type_of(self.tensors[part.key, part.slot][0])
        for stored in self.tensors[part.key, part.slot]:
            name = stored.file, stored.name
            if name not in self._sound and any(self._copies(stored, part)):
                with self._reading(stored) as file:
                    if file.checksum(stored.name) != stored.crc32:
                        raise CheckpointError(
                            f"{self.folder / stored.file} is damaged: "
                            f"the checksum of {stored.name} is wrong"
                        )
                self._sound.add(name)

    def check_base(self, key: str, digest: str | None) -> None:
        """Raise unless both take that weight from equal pretrained models, or neither does."""
        if (stored := self.manifest.weights[key].digest) == digest:
            return
        if stored and digest:
            problem = f"another base: the digest of {key} is {stored[:12]}, not {digest[:12]}"
        elif stored:
            problem = f"a pretrained base, and has only the digest of {key}"
        else:
            problem = f"no pretrained base, and has its own {key}"
        raise CheckpointError(
            f"{self.folder} was trained on {problem}; use the model that it was trained on"
        )

    def export(self, file: Path) -> None:
        """Write the weights that it holds as one safetensors file, under the model's own keys."""
        arrays: dict[str, LazyArray] = {}
        for key, weight in self.manifest.weights.items():
            if weight.digest:
                continue
            dtype, _ = self._type_of(self.tensors[key, None][0])
            array = LazyArray(weight.shape, dtype, functools.partial(self.read, key))
            arrays |= dict.fromkeys(weight.saved_keys, array)
        with _writing(file), _replacing(file) as draft:
            write_tensors(draft, arrays)

    def _copies(self, stored: StoredPart, part: Part) -> Iterator[Copy]:
        if part.span is None:
            return iter([Copy(0, 0, math.prod(self._type_of(stored)[1]))])
        return overlap(stored.part, part, self.manifest.weights[part.key].shape)

    def _type_of(self, stored: StoredPart) -> tuple[np.dtype, tuple[int, ...]]:
        with self._reading(stored) as file:
            return file.type_of(stored.name)

    @contextlib.contextmanager
    def _reading(self, stored: StoredPart) -> Iterator[TensorFile]:
        file = self.folder / stored.file
        try:
            yield self._open(file)
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise CheckpointError(f"{file} is missing or damaged: {error}") from None

    def _read_manifest(self) -> Manifest:
        if not is_checkpoint(self.folder):
            raise CheckpointError(f"{self.folder} is not a checkpoint: it has no {MANIFEST}")
        file = self.folder / MANIFEST
        try:
            content = json.loads(file.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{self.folder} has format version {content['format_version']}, and this "
                    f"release reads up to {FORMAT_VERSION}; upgrade paddle-pp-passes"
                )
            if content.pop("crc32") != _content_crc32(content):
                raise ValueError("its checksum is wrong")
            if content["format_version"] <= 2:
                content = migration.from_format_2(content)
            return Manifest.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{file} is damaged: {error}") from None


def _content_crc32(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    draft = file.with_name(f".{file.name}.partial")
    try:
        yield draft
        _flush(draft)
        draft.replace(file)
        _flush(file.parent)
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error}") from None
