"""Ordering the ops inside one job, so that its all-gathers hide behind compute or stay small."""

from paddle_pp_passes.schedule.ops.graph import NodeKind, OpGraph, OpNode, SimulatedRun
from paddle_pp_passes.schedule.ops.loads import choose_loads
from paddle_pp_passes.schedule.ops.policies import Policy, order_ops

__all__ = ["NodeKind", "OpGraph", "OpNode", "Policy", "SimulatedRun", "choose_loads", "order_ops"]
