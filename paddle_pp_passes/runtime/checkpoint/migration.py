"""Reading the manifests of earlier formats. Their tensor files need no change."""

from __future__ import annotations

from typing import Any


def from_format_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 know one mesh axis: a weight has the split, and a part only its `mp_rank`.

    Format 1 lacks `split_segments`.
    """
    degree = 1 + max((stored["part"][2] for stored in manifest["parts"]), default=0)
    parts = []
    for stored in manifest["parts"]:
        key, slot, mp_rank, span = stored["part"]
        weight = manifest["weights"][key]
        split = weight["split_axis"], weight.get("split_segments", ())
        is_split = degree > 1 and span is not None and weight["split_axis"] is not None
        cuts = [("tensor", degree, mp_rank, split)] if is_split else []
        parts.append(stored | {"part": (key, slot, cuts, span)})
    return manifest | {"format_version": 3, "parts": parts}
