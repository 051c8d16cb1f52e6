"""Safetensors files, written and read a tensor or less at a time. Needs no Paddle.

The library writes only what is all in host memory, reads through a map that counts as the process's
memory, and gives its files the mode 0600.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from paddle_pp_passes.runtime.checkpoint.parts import Copy

_DTYPE_CODES = {
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, code in _DTYPE_CODES.items()}
_PIECE_BYTES = 2**18


@dataclass(frozen=True)
class LazyArray:
    """An array that is made when its turn comes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


def write_tensors(
    file: Path,
    tensors: Mapping[str, LazyArray | np.ndarray],
    metadata: Mapping[str, str] | None = None,
) -> dict[str, int]:
    """Returns the checksum of each."""
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps each aligned
    end = 0
    for name in names:
        shape, dtype = list(tensors[name].shape), tensors[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        code = _DTYPE_CODES[dtype.name]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def write(tensor: LazyArray | np.ndarray) -> int:
        array = tensor.read() if isinstance(tensor, LazyArray) else tensor
        contents = _as_bytes(np.ascontiguousarray(array, tensor.dtype).reshape(tensor.shape))
        stream.write(contents)
        return zlib.crc32(contents, _layout_checksum(tensor.dtype, tensor.shape))

    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        return {name: write(tensors[name]) for name in names}


class TensorFile:
    """Raises `OSError`, `SafetensorError` or `KeyError` for what is missing or damaged."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with safe_open(file, "np"), file.open("rb") as stream:  # the library checks the header
            self._header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            self._data_start = stream.tell()

    def type_of(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        entry = self._header[name]
        return np.dtype(_DTYPE_NAMES[entry["dtype"]]), tuple(entry["shape"])

    def checksum(self, name: str) -> int:
        start, end = self._header[name]["data_offsets"]
        checksum = _layout_checksum(*self.type_of(name))
        with self._file.open("rb") as stream:
            stream.seek(self._data_start + start)
            for offset in range(start, end, _PIECE_BYTES):
                checksum = zlib.crc32(stream.read(min(_PIECE_BYTES, end - offset)), checksum)
        return checksum

    def read_into(self, flat: np.ndarray, name: str, copies: Iterable[Copy]) -> None:
        start = self._data_start + self._header[name]["data_offsets"][0]
        with self._file.open("rb") as stream:
            for source, target, count in copies:
                stream.seek(start + source * flat.itemsize)
                stream.readinto(_as_bytes(flat[target : target + count]))


def _layout_checksum(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return zlib.crc32(f"{dtype}{list(shape)}".encode())


def _as_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
