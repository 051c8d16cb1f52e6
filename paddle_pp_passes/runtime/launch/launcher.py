"""The parent of a supervised job's ranks. Takes the arguments of `paddle.distributed.launch`.

Paddle's launcher gives each rank its environment and starts it. Its own watching is left out: it
tells how a rank ended only in its log, and kills ranks that take 30 s to save after a SIGTERM.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from paddle_pp_passes.runtime.launch import rank_process

_POLL_SECONDS = 0.05


def main() -> None:
    supervisor = os.getppid()
    from paddle.distributed.launch import controllers
    from paddle.distributed.launch.context import Context

    context = Context()
    controller = controllers.init(context)
    # A cluster signals every process, and the supervisor decides when the job ends.
    signal.signal(signal.SIGTERM, lambda *_: None)
    controller.build_job()
    controller.build_pod()
    controller.deploy_pod()
    groups = [child.pid for child in psutil.Process().children()]  # each rank leads its own

    running = list(controller.pod.containers)
    while running and os.getppid() == supervisor:
        time.sleep(_POLL_SECONDS)
        for container in [each for each in running if each.exit_code is not None]:
            running.remove(container)
            container.tail()  # what it printed before it had a log of its own
            report = rank_process.reporter(Path(context.args.log_dir), container.rank)
            report({"kind": "exited", "status": container.exit_code})
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
