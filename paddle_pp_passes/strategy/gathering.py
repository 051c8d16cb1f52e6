"""Putting together, on every rank, an array of which some ranks have parts."""

from __future__ import annotations

from typing import Any

import numpy as np

from paddle_pp_passes.paddle_internals.engine import Converter
from paddle_pp_passes.runtime.transport.peers import Peers

DistAttr = dict[str, list[int]]


def dist_attr_of(mesh: Any, dims_mapping: list[int]) -> DistAttr:
    return {
        "process_shape": list(mesh.shape),
        "process_group": list(mesh.process_ids),
        "dims_mapping": list(dims_mapping),
    }


def gather(peers: Peers, own: np.ndarray | None, dist_attr: DistAttr | None) -> np.ndarray | None:
    """None if a part is missing. Without `dist_attr`, a rank that has the array has all of it."""
    forms = peers.gather(None if own is None else (own.shape, own.dtype.str))
    holders = dist_attr["process_group"] if dist_attr else [r for r, f in enumerate(forms) if f][:1]
    if not holders or not all(forms[rank] for rank in holders):
        return None
    parts = [own if own is not None and r == peers.rank else np.empty(*forms[r]) for r in holders]
    for rank, part in zip(holders, parts, strict=True):
        peers.broadcast(part, rank)
    whole: np.ndarray = Converter.merge_with_dist_attr(parts, dist_attr) if dist_attr else parts[0]
    return whole
