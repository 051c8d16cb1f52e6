"""The passes."""

from paddle_pp_passes.passes.base import Pass, new_pass, register_pass, registered_passes
from paddle_pp_passes.passes.manager import run_passes

__all__ = ["Pass", "new_pass", "register_pass", "registered_passes", "run_passes"]
