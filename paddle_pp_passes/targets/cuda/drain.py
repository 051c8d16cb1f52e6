"""Waiting for a plan's streams without the GIL.

Paddle's device sync keeps the GIL (`cuda_streams_py.cc`), and so does reading a tensor. Behind a
stalled peer, either would stop the watchdog too. Its executor lets go of the GIL.
"""

from __future__ import annotations

import weakref
from typing import Any

from paddle_pp_passes.ir import builder, ops
from paddle_pp_passes.ir.distributed import streams
from paddle_pp_passes.ir.split import SubProgram
from paddle_pp_passes.ir.step.plan import RankPlan
from paddle_pp_passes.paddle_internals.private import core
from paddle_pp_passes.runtime.executor import in_program_order
from paddle_pp_passes.runtime.program_executor import ProgramExecutor


class Drain:
    def __init__(self, plan: RankPlan, place: Any) -> None:
        all_ops = (op for each in plan.programs.values() for op in ops.ops_of(each.program))
        priorities = {name: streams.priority(op) for op in all_ops if (name := streams.stream(op))}
        program = builder.new_program()
        with builder.editing(program):
            streams.sync()
            for name, priority in priorities.items():
                for op in streams.sync():
                    streams.set_stream(op, name, priority)
        scope = core.Scope()
        with in_program_order():
            self._executor = ProgramExecutor("drain", SubProgram.of(program), (), scope, place)
        weakref.finalize(self, _close, self._executor, scope).atexit = False

    def wait(self) -> None:
        """Within `in_program_order`."""
        self._executor.run({}, [])


def _close(executor: ProgramExecutor, scope: Any) -> None:
    """`scope` must outlive its executor."""
    executor.close()
