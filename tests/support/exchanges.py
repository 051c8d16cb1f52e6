"""A model with a layer of experts by replica, and passes that exchange its rows and interleave."""

from itertools import chain, zip_longest
from typing import ClassVar

import numpy as np
import paddle
import paddle.nn.functional as F

import paddle_pp_passes as pp
from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.distributed import collectives
from paddle_pp_passes.ir.distributed.uneven import Route
from paddle_pp_passes.ir.labels import Label
from paddle_pp_passes.ir.step.order import reordered, segments_in_order
from paddle_pp_passes.schedule.actions import RECEIVES, Kind
from tests.support.reference import Problem


class Routed(paddle.nn.Layer):
    """`homes` has each row's replica, in rising order. A row's result depends on its home."""

    def __init__(self, width=8, depth=2):
        super().__init__()
        self.first = paddle.nn.Linear(width, width)
        self.layers = paddle.nn.LayerList(
            paddle.nn.Linear(width, width, bias_attr=False) for _ in range(depth)
        )

    def forward(self, x, y, homes):
        x, factor = self.first(x), homes.astype(x.dtype).unsqueeze(1) + 0.75
        for layer in self.layers:
            x = x + (paddle.matmul(x, layer.weight) * factor).tanh()
        return F.mse_loss(x, y)


def routed(homes_of, rows, width=8):
    """`homes_of(rng)` gives those of a micro-batch of that many rows."""

    def batch(rng, samples):
        x, y = rng.normal(size=(2, samples, width)).astype("float32")
        homes = [np.sort(homes_of(rng)) for _ in range(samples // rows)]
        return x, y, np.concatenate(homes).astype("int64")

    return Problem(lambda: Routed(width), batch).fixed()


class SendRowsHome(pp.Pass):
    """Each replica multiplies the rows that are at home there, and by its own factor alone."""

    name: ClassVar[str] = "send_rows_home"
    requires = (pp.Fact.MODEL,)

    even: bool
    wire: str = "float32"

    def run(self, unit):
        all_ops = ops.ops_of(unit.program)
        (homes,) = (op.result(0) for op in all_ops if ops.feed_name(op) == "@input2")
        ring, degree = unit.rings.over(unit.mesh.data).id, unit.mesh.dp_degree
        for scaling in (op for op in all_ops if op.name() == "pd_op.multiply"):
            product = scaling.operand_source(0).get_defining_op()
            if product.name() != "pd_op.matmul":
                continue
            x, weight = product.operands_source()
            with builder.inserting(Label.of(scaling), before=scaling):
                if self.even:
                    forth = back = lambda rows: collectives.all_to_all(rows, ring, degree)
                else:
                    route = Route.of(homes, 1, ring, degree)
                    forth, back = route.forth, route.back
                here = forth(x.astype(self.wire)).astype("float32")
                here = paddle.matmul(here, weight) * (0.75 + unit.dp_rank)
                result = back(here.astype(self.wire)).astype("float32").reshape(x.shape)
            scaling.result(0).replace_all_uses_with(result)
            scaling.erase()
            product.erase()


def pairs_interleaved(plan):
    """Each backward takes turns with the next forward, if that is of another micro-batch."""
    by_job = []
    for job, number in segments_in_order(plan):
        by_job += [] if number else [[]]
        by_job[-1].append((job, number))
    order = []
    while by_job:
        first = by_job.pop(0)
        at = next((at for at, each in enumerate(by_job) if each[0][0].kind.is_compute), None)
        job, following = first[0][0], None if at is None else by_job[at][0][0]
        is_backward = job.kind in (Kind.B, Kind.I)
        if is_backward and following and following.kind is Kind.F:
            between = list(chain(*by_job[:at]))
            turns = filter(None, chain(*zip_longest(first, by_job[at])))
            order += [each for each in between if each[0].kind in RECEIVES]
            order += [*turns, *(each for each in between if each[0].kind not in RECEIVES)]
            del by_job[: at + 1]
        else:
            order += first
    return reordered(plan, order)


class Interleave(pp.Pass):
    name: ClassVar[str] = "interleave"
    requires = (pp.Fact.JOBS, pp.Fact.STREAMS)
    conflicts = (pp.Fact.SKIP_GC,)

    def run(self, unit):
        unit.plans = {rank: pairs_interleaved(plan) for rank, plan in unit.plans.items()}
