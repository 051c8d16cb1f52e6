"""The stores at which ranks meet, and making a gloo group."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

from paddle_pp_passes.errors import PeerError
from paddle_pp_passes.paddle_internals.gloo_timeout import lift_timeout
from paddle_pp_passes.paddle_internals.patching import entries
from paddle_pp_passes.paddle_internals.private import core, libpaddle
from paddle_pp_passes.runtime.launch.rank_process import launched_rank, launched_world_size
from paddle_pp_passes.runtime.transport import network
from paddle_pp_passes.runtime.transport.patient_group import patient

# What Paddle's store allows its clients.
_PADDLE_TIMEOUT = 900.0

_global_store: Any = None


def join_group(index: int, size: int, group_id: int, timeout: float = _PADDLE_TIMEOUT) -> Any:
    """Blocks until all members have joined. Only one thread of a process may call it at a time.

    Each group gets a store of its own. Paddle files some addresses under keys that do not name
    the group, so in a shared store a member may read those of an earlier group.
    """
    directory, key = global_store(timeout), f"paddle_pp_passes/group/{group_id}"
    if index == 0:
        host, port = network.own_host(), network.free_port()
        store = core.TCPStore(host, port, True, 0)
        network.confine(host, port)
        directory.set(key, f"{host}:{port}")
    else:
        host, _, number = directory.get(key).decode().rpartition(":")
        store = core.TCPStore(host, int(number), False, 0)
    group = core.ProcessGroupGloo.create(store, index, size, group_id)
    if index == 0:
        network.stop_listening(port)
    if size == launched_world_size() and launched_rank() == 0:
        network.stop_listening(network.master()[1])
    lift_timeout(group_id)
    return group


def join_patient_group(index: int, size: int, group_id: int, timeout: float) -> Any:
    """`join_group`, for calls that may wait for any time. Paddle's own code cannot use it."""
    group = join_group(index, size, group_id, timeout)
    return patient(group, times_out=not lift_timeout(group_id))


def global_store(timeout: float = _PADDLE_TIMEOUT) -> Any:
    """Paddle's store in rank 0. It listens until a group of all ranks has been joined."""
    global _global_store
    if _global_store is None:
        network.choose_interface()
        host, port = network.master()
        # One that the script has made is left as it is: other ranks may be on their way to it.
        is_new = launched_rank() == 0 and not network.is_listening(port)
        if launched_rank() != 0:
            _wait_for_master(host, port, timeout)
        # Told of more ranks, it would wait for them with its port open on every interface.
        with entries(os.environ, {"PADDLE_MASTER": f"{host}:{port}", "PADDLE_TRAINERS_NUM": "1"}):
            _global_store = libpaddle.create_or_get_global_tcp_store()
        if is_new:
            network.confine(host, port)
            _wait_for_ranks(_global_store, f"{host}:{port}", timeout)
    return _global_store


def _wait_for_master(host: str, port: int, timeout: float) -> None:
    """Paddle sleeps 3 s whenever rank 0 does not listen yet, so wait for that in shorter steps."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), timeout).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise PeerError(
                    f"rank 0 has not answered at {host}:{port} for {timeout:g} s ({error})"
                ) from None
            time.sleep(0.05)


def _wait_for_ranks(store: Any, address: str, timeout: float) -> None:
    deadline, size = time.monotonic() + timeout, launched_world_size() or 1
    while (count := store.add("init/", 0)) < size:  # Each client adds 1 there.
        if time.monotonic() > deadline:
            raise PeerError(f"only {count} of {size} ranks came to {address} within {timeout:g} s")
        time.sleep(0.01)
