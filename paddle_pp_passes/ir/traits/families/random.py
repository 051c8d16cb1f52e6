"""Ops that draw random numbers. Paddle's definitions show only those that take a seed."""

from __future__ import annotations

from dataclasses import replace

from paddle_pp_passes.ir.traits.call import operand
from paddle_pp_passes.ir.traits.entry import Entries, InPlace, OpTraits, Precision, each
from paddle_pp_passes.ir.values import Operation


def _is_seeded_or_off(op: Operation) -> bool:
    return operand(op, "seed_tensor").initialized() or bool(op.attrs()["is_test"])


_RANDOM = OpTraits(is_random=True)

ENTRIES: Entries = [
    (
        "dropout",
        replace(
            _RANDOM,
            is_fixed=_is_seeded_or_off,
            host_operands=frozenset({"seed_tensor"}),
            in_place=InPlace(),
            precision=Precision.FOLLOWS,
        ),
    ),
    *each(
        "fractional_max_pool2d fractional_max_pool3d",
        replace(_RANDOM, is_fixed=lambda op: bool(op.attrs()["random_u"])),
    ),
    ("rrelu", replace(_RANDOM, is_fixed=lambda op: bool(op.attrs()["is_test"]))),
    *each(
        "bernoulli binomial dirichlet exponential poisson randint randperm standard_gamma", _RANDOM
    ),
    ("gumbel_softmax", replace(_RANDOM, scratch=lambda call: 2 * call.size(0))),
    *each(
        """class_center_sample graph_khop_sampler graph_sample_neighbors multinomial
        weighted_sample_neighbors""",
        replace(_RANDOM, drains=True),
    ),
]
