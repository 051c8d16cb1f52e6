"""A CPU tensor's memory, for the Python ops that write to it."""

from __future__ import annotations

import ctypes
import math

import numpy as np
import paddle

from paddle_pp_passes.ir.values import dtype_name, numpy_dtype


def view_of(tensor: paddle.Tensor) -> np.ndarray:
    """A writable array over a CPU tensor's own memory, valid while the tensor keeps it."""
    dtype = numpy_dtype(dtype_name(tensor.dtype))
    size = math.prod(tensor.shape) * dtype.itemsize
    memory = memoryview((ctypes.c_byte * size).from_address(tensor.data_ptr()) if size else b"")
    return np.frombuffer(memory, dtype).reshape(tensor.shape)
