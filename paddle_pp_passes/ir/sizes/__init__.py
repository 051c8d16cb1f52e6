"""The size of every axis of a program: fixed, free, or dependent on the data."""

from paddle_pp_passes.ir.sizes.analysis import Sizes
from paddle_pp_passes.ir.sizes.formulas import FeedAxis, Size, fixed, quotient, shifted_axis
from paddle_pp_passes.ir.sizes.rules import SHAPE_OPS

__all__ = ["SHAPE_OPS", "FeedAxis", "Size", "Sizes", "fixed", "quotient", "shifted_axis"]
