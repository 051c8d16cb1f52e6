"""The life of one rank's process: what it tells its supervisor, and how it ends.

Ranks that `supervisor.run_ranks` starts append events, one JSON object per line, to a file that
they share. Its order tells which error came first. This module is also their entry point.
"""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil

from paddle_pp_passes import errors
from paddle_pp_passes.decoding import escape_controls
from paddle_pp_passes.runtime.launch.signals import TERMINATED_STATUS, Terminated

RankEvent = dict[str, Any]
Report = Callable[[RankEvent], None]

REQUEST_FILE = "request.json"
EVENTS_FILE = "events.jsonl"
# How much longer than the job's time-out a silence may last. A peer that waits gives up first,
# and its error says more.
STALL_MARGIN_SECONDS = 20.0

_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def launched_world_size() -> int | None:
    """The number of ranks, if a launcher started this process as one of them."""
    count = os.environ.get("PADDLE_TRAINERS_NUM", "")
    return int(count) if count.isdigit() and "PADDLE_TRAINER_ID" in os.environ else None


def launched_rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", 0))


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.log"


def reporter(folder: Path, rank: int) -> Report:
    """A function that appends an event about `rank` to the supervisor's file in `folder`."""
    events = os.open(folder / EVENTS_FILE, _APPEND)

    def report(event: RankEvent) -> None:
        os.write(events, (json.dumps(event | {"rank": rank}) + "\n").encode())

    return report


def naming_rank(rank: int, message: str) -> str:
    return message if message.startswith(f"rank {rank} ") else f"rank {rank}: {message}"


def exit_status(error: BaseException) -> int:
    """2 for a mistake of the user, 1 for a run that failed."""
    return 2 if isinstance(error, errors.Error) and not isinstance(error, errors.RunError) else 1


def signal_at_parent_exit(number: signal.Signals) -> None:
    """Have Linux send this process a signal when its parent ends, however that happens."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def with_watchdog(show: Report, timeout: float) -> Report:
    """`show`, in a process that ends itself if it has nothing to report for too long."""

    def report(event: RankEvent) -> None:
        # This timer is a C thread: it prints every stack and exits even if the GIL is held.
        if event["kind"] != "preparing":  # tokenizing takes as long as it takes
            faulthandler.dump_traceback_later(timeout + STALL_MARGIN_SECONDS, exit=True)
        show(event)

    return report


def run_under_other_launcher(work: Callable[[], None]) -> NoReturn:
    """Run `work` as a rank that has no supervisor of ours, so that it never outlives its job."""
    if "PADDLE_LOG_DIR" in os.environ:  # the parent is Paddle's launcher, not a passing shell
        signal_at_parent_exit(signal.SIGKILL)
    try:
        work()
    except errors.Error as error:
        message = escape_controls(naming_rank(launched_rank(), str(error)), but="\n")
        print(f"error: {message}", file=sys.stderr)
        leave(exit_status(error))
    except Terminated:
        leave(TERMINATED_STATUS)
    except BaseException:
        print(f"error: rank {launched_rank()} failed", file=sys.stderr)
        traceback.print_exc()
        leave(1)
    leave(0)


def _run_supervised(folder: Path) -> NoReturn:
    request = json.loads((folder / REQUEST_FILE).read_text())
    rank = launched_rank()
    signal_at_parent_exit(signal.SIGKILL)
    if request["supervisor"] not in [parent.pid for parent in psutil.Process().parents()]:
        leave(1)  # it ended before the signal was arranged

    log = os.open(log_file(Path(request["log_dir"]), rank), _APPEND, 0o666)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.register(signal.SIGUSR1)
    report = reporter(folder, rank)
    report({"kind": "started", "pid": os.getpid()})
    try:
        pkgutil.resolve_name(request["function"])(request["argument"], report)
    except Terminated:
        report({"kind": "terminated"})
    except BaseException as error:
        try:
            report({"kind": "failed", **_describe(error)})
            traceback.print_exc()
            # Leaving now would break the peers' connections, and bury this error under theirs.
            time.sleep(STALL_MARGIN_SECONDS)
        finally:
            leave(1)
    report({"kind": "finished"})
    leave(0)


def _describe(error: BaseException) -> RankEvent:
    """The nearest of our error classes, or None, and a message."""
    ours = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__]
    if ours:
        stalled = error.stalled if isinstance(error, errors.PeerError) else ()
        return {"error": ours[0], "message": str(error), "stalled": stalled}
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
    return {"error": None, "message": message}


def leave(status: int) -> NoReturn:
    """Exit without joining threads: one of gloo's may wait for a peer for ever."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _run_supervised(Path(sys.argv[1]))
