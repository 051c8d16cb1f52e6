"""Ops that talk to other ranks, or that wait for a stream."""

from __future__ import annotations

from dataclasses import replace

from paddle_pp_passes.ir.traits.entry import (
    Entries,
    Extent,
    Family,
    InPlace,
    OpTraits,
    Precision,
    each,
    like_first_operand,
)
from paddle_pp_passes.ir.values import Operation


def _other_number_of_rows(op: Operation) -> dict[int, list[Extent]]:
    value = op.operand_source(0)
    return {0: [*op.result(0).shape[:1], *((value, axis) for axis in range(1, value.ndim))]}


_COLLECTIVE = OpTraits(family=Family.COLLECTIVE)
_KEEPS_SHAPE = OpTraits(
    in_place=InPlace(), precision=Precision.FOLLOWS, result_shapes=like_first_operand
)

ENTRIES: Entries = [
    ("all_reduce", replace(_KEEPS_SHAPE, family=Family.COLLECTIVE)),
    ("all_to_all", replace(_KEEPS_SHAPE, family=Family.COLLECTIVE, in_place=None)),
    ("c_identity", _KEEPS_SHAPE),
    *each("broadcast c_allreduce_sum mp_allreduce_sum", replace(_COLLECTIVE, in_place=InPlace())),
    *each(
        "all_gather reduce_scatter",
        replace(_COLLECTIVE, precision=Precision.FOLLOWS, result_shapes=_other_number_of_rows),
    ),
    *each("c_concat reduce", _COLLECTIVE),
    ("c_softmax_with_cross_entropy", replace(_COLLECTIVE, grad_in_place=InPlace("softmax"))),
    ("barrier", replace(_COLLECTIVE, is_repeatable=False, drains=True)),
    ("c_split", OpTraits()),
    *each("send_v2 recv_v2", OpTraits(family=Family.TRANSFER, is_repeatable=False)),
    # They wait for one stream, not for the device: see ir/streams.py.
    *each("sync_calc_stream sync_comm_stream", OpTraits(is_repeatable=False)),
]
