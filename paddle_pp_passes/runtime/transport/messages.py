"""Arrays that go from one member of a ring to the other. Every call blocks.

gloo shakes hands for each message, through a thread on either side. That takes several times the
CPU of a plain socket, so two ranks of one machine use a Unix socket.
"""

from __future__ import annotations

import contextlib
import secrets
import socket
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.ir.distributed.collectives import RECEIVER, SENDER
from paddle_pp_passes.runtime.transport.base import to_tensor

# A dtype's character, the number of axes, and their sizes: Paddle has at most 9.
_HEADER_WORDS = 11
_NAME_BYTES = 16
# The system lowers this to its own limit.
_BUFFER_BYTES = 2**22


def as_bytes(array: np.ndarray) -> paddle.Tensor:
    # Paddle's gloo ends the process on a dtype that it does not know.
    return to_tensor(_bytes_of(array), share=True)


class Messages:
    """One end of the one-way link within a gloo group."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._has_met = False
        self._socket: socket.socket | None = None

    def send(self, message: np.ndarray) -> None:
        if not self._has_met:
            self._socket, self._has_met = self._offer_socket(), True
        header = np.zeros(_HEADER_WORDS, np.int64)
        header[: 2 + message.ndim] = ord(message.dtype.char), message.ndim, *message.shape
        for array in (header, message) if message.size else (header,):
            if self._socket is None:
                self._group.send(as_bytes(array), RECEIVER, True)
            else:
                self._socket.sendall(_bytes_of(array).data)

    def receive(self) -> np.ndarray:
        if not self._has_met:
            self._socket, self._has_met = self._try_socket(), True
        header = self._fill(np.empty(_HEADER_WORDS, np.int64))
        message = np.empty(header[2 : 2 + header[1]], chr(header[0]))
        return self._fill(message) if message.size else message

    def _fill(self, array: np.ndarray) -> np.ndarray:
        if self._socket is None:
            self._group.recv(as_bytes(array), SENDER, True)
            return array
        rest = _bytes_of(array).data
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the peer has closed it")
            rest = rest[count:]
        return array

    def _offer_socket(self) -> socket.socket | None:
        """A receiver on another machine cannot reach it, and says so."""
        name = np.frombuffer(bytearray(secrets.token_bytes(_NAME_BYTES)), np.uint8)
        reached = np.zeros(1, np.uint8)
        with socket.socket(socket.AF_UNIX) as listener:
            with contextlib.suppress(OSError):  # Only Linux has names that are not files.
                listener.bind(_address(name))
                listener.listen(1)
            self._group.send(as_bytes(name), RECEIVER, True)
            self._group.recv(as_bytes(reached), RECEIVER, True)
            if not reached[0]:
                return None
            connection, _ = listener.accept()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        return connection

    def _try_socket(self) -> socket.socket | None:
        name, connection = np.empty(_NAME_BYTES, np.uint8), socket.socket(socket.AF_UNIX)
        self._group.recv(as_bytes(name), SENDER, True)
        reached = connection.connect_ex(_address(name)) == 0
        self._group.send(as_bytes(np.array([reached], np.uint8)), SENDER, True)
        if not reached:
            connection.close()
        return connection if reached else None


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _address(name: np.ndarray) -> str:
    return f"\0paddle-pp-{name.tobytes().hex()}"
