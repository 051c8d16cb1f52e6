"""An all-to-all whose counts of rows are known only at run time.

Paddle's own uneven ops fetch their counts by a blocking copy, which waits for every open send. So
each member's rows are padded to the ring's largest count, and go through the even op. The host
learns the sizes once, by a copy that waits for no other stream.
"""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.paddle_internals.private import _C_ops


class _End(NamedTuple):
    """How one end's rows lie among the padded ones."""

    pad: Value
    """The row that each padded one is a copy of. Padding is never read, so any row serves."""
    unpad: Value

    @classmethod
    def of(cls, counts: Value, rows: Value, slots: Value, width: Value) -> _End:
        """`rows` numbers its rows, and `slots` the padded rows for one member."""
        ends = paddle.cumsum(counts, 0)
        sources = (ends - counts).unsqueeze(1) + slots
        # A row comes after the padding of each member whose rows end before it.
        padding = (rows.unsqueeze(1) >= ends).astype("int64") * (width - counts)
        return cls(sources.flatten() % (ends[-1] + 1), rows + padding.sum(1))


class Route(NamedTuple):
    """Where rows go. One route serves any number of tensors, in both directions."""

    ring: int
    degree: int
    sender: _End
    receiver: _End
    received_counts: Value
    """How many rows come from each member."""

    @classmethod
    def of(cls, counts: Value, ring: int, degree: int, most_rows: int) -> Route:
        """Insert the exchange of `counts`: how many rows, in their order, go to each member.

        Memory is estimated as if each member had `most_rows`, and sent them all to this one.
        """
        counts = counts.astype("int64")
        told = paddle.stack([counts, paddle.expand(counts.max(), [degree])], 1)
        heard = collectives.all_to_all(told, ring, degree)
        arriving, width = heard[:, 0], paddle.maximum(heard[:, 1].max(), paddle.ones([], "int64"))
        sizes = paddle.stack([width, counts.sum(), arriving.sum()])
        sizes = streams.download(sizes, most=(most_rows, most_rows, degree * most_rows))
        slots, sent, received = (paddle.arange(sizes[at], dtype="int64") for at in range(3))
        ends = _End.of(counts, sent, slots, width), _End.of(arriving, received, slots, width)
        return cls(ring, degree, *ends, arriving)

    def forth(self, rows: Value) -> Value:
        """The rows that come to this member, in the order of their senders."""
        # With one more, there is a row to pad with even where there are none.
        rows = _C_ops.pad(rows, [0, 1, *[0, 0] * (rows.ndim - 1)], 0.0)
        padded = paddle.gather(rows, self.sender.pad)
        arrived = collectives.all_to_all(padded, self.ring, self.degree)
        return paddle.gather(arrived, self.receiver.unpad)

    def back(self, rows: Value) -> Value:
        """Return each of the rows that `forth` gave to the place that it came from."""
        return self._replace(sender=self.receiver, receiver=self.sender).forth(rows)
