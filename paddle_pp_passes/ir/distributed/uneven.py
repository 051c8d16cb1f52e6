"""An all-to-all whose counts of rows are known only at run time.

Paddle's own uneven ops fetch their counts by a blocking copy, which waits for every open send. So
each member's rows are padded to the ring's largest count, and go through the even op. The host
learns the sizes once, by a copy that waits for no other stream.
"""

from __future__ import annotations

from typing import NamedTuple

import paddle

from paddle_pp_passes.ir import labels
from paddle_pp_passes.ir.distributed import collectives, streams
from paddle_pp_passes.ir.labels import Mark
from paddle_pp_passes.ir.values import Value
from paddle_pp_passes.paddle_internals.private import _C_ops


class _End(NamedTuple):
    """How one end's rows lie among the padded ones."""

    pad: Value
    """The row that each padded one is a copy of. Padding is never read, so any row serves."""
    unpad: Value

    @classmethod
    def of(cls, unpad: Value, rows: Value, any_rows: Value) -> _End:
        """The marks let a target gather the gradients too."""
        pad = paddle.scatter(any_rows, unpad, rows)
        labels.mark(pad.get_defining_op(), Mark.INVERSE)
        labels.mark(unpad.get_defining_op(), Mark.DISTINCT)
        return cls(pad, unpad)


class Route(NamedTuple):
    """Where rows go, and come back from. One route serves any number of tensors.

    Each row belongs to a group, such as an expert, and each member is home to a run of groups. The
    rows are sorted by group at both ends. A member that is sent nothing gets one row of padding,
    which is never read back, so that no kernel has to take an empty tensor.
    """

    ring: int
    degree: int
    sender: _End
    receiver: _End
    groups: Value
    """Of the rows that arrive, counted from this member's first."""
    counts: Value
    """On the host: how many rows each of this member's groups gets."""
    may_be_empty: bool

    @classmethod
    def of(
        cls, groups: Value, each: int, ring: int, degree: int, *, may_be_empty: bool = False
    ) -> Route:
        """Insert the exchange of the counts. `groups` has each row's; a member has `each`."""
        ones = paddle.ones_like(groups)
        counts = paddle.index_add(paddle.zeros([degree * each], "int64"), groups, 0, ones)
        counts = counts.reshape([degree, each])
        sent = counts.sum(1)
        told = paddle.concat([counts, paddle.expand(sent.max(), [degree, 1])], 1)
        heard = collectives.all_to_all(told, ring, degree)
        labels.mark(heard.get_defining_op(), Mark.ROWS_LEAVE)
        arriving = heard[:, :each]
        is_first = (paddle.arange(degree * each) == 0).reshape([degree, each])
        arriving = arriving + (is_first & (arriving.sum() == 0)).astype("int64")
        own = arriving.sum(0)
        width = paddle.maximum(heard[:, each].max(), paddle.ones([], "int64"))
        on_host = streams.download(paddle.concat([paddle.stack([width, own.sum()]), own]))
        loads = streams.loads(on_host[:2], paddle.shape(groups), degree)
        slots, rows = (paddle.arange(loads[at], dtype="int64") for at in range(2))
        firsts = paddle.arange(degree) * width

        starts = paddle.cumsum(sent, 0) - sent
        limit = sent.sum() + 1 if may_be_empty else sent.sum()
        every, pad = paddle.cumsum(ones, 0) - ones, (starts.unsqueeze(1) + slots).flatten() % limit
        places = every + paddle.gather(firsts - starts, groups // each)
        sender = _End(pad, places) if may_be_empty else _End.of(places, every, pad)

        # A block has one member's rows for one group. They come by member, and are wanted by group.
        lengths = arriving.transpose([1, 0]).flatten()
        ends = paddle.cumsum(lengths, 0)
        arrived_ends = firsts.unsqueeze(1) + paddle.cumsum(arriving, 1)
        blocks = _C_ops.searchsorted(ends, rows, False, True)
        unpad = rows + paddle.gather(arrived_ends.transpose([1, 0]).flatten() - ends, blocks)
        any_rows = (firsts.unsqueeze(1) + slots).flatten() % own.sum()
        receiver = _End.of(unpad, rows, any_rows)
        return cls(ring, degree, sender, receiver, blocks // degree, on_host[2:], may_be_empty)

    def forth(self, rows: Value, *, feeds_products: bool = False) -> Value:
        """The rows that come to this member. Those for products alone travel in their dtype."""
        if self.may_be_empty:  # With one more, there is a row to pad with.
            rows = _C_ops.pad(rows, [0, 1, *[0, 0] * (rows.ndim - 1)], 0.0)
        padded = paddle.gather(rows, self.sender.pad)
        if feeds_products:
            labels.mark(padded.get_defining_op(), Mark.FEEDS_PRODUCTS)
        return paddle.gather(self._exchanged(padded), self.receiver.unpad)

    def back(self, rows: Value) -> Value:
        """Return each of the rows that `forth` gave to the place that it came from."""
        padded = paddle.gather(rows, self.receiver.pad)
        returned = paddle.gather(self._exchanged(padded), self.sender.unpad)
        labels.mark(returned.get_defining_op(), Mark.ROWS_RETURN)
        return returned

    def _exchanged(self, padded: Value) -> Value:
        if padded.dtype == paddle.bool:  # NCCL carries none.
            return self._exchanged(padded.astype("int32")).astype("bool")
        return collectives.all_to_all(padded, self.ring, self.degree)
