"""Starts a job's ranks through Paddle's launcher, and watches them until all are gone."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from paddle_pp_passes import errors
from paddle_pp_passes.errors import PeerError, RunError
from paddle_pp_passes.runtime.launch import launcher, rank_process, signals
from paddle_pp_passes.runtime.launch.rank_process import RankEvent, Report, log_file, naming_rank
from paddle_pp_passes.runtime.launch.tuning import user_environment
from paddle_pp_passes.runtime.paddle_version import (
    require_paddle,
    require_paddle_installed,
)
from paddle_pp_passes.runtime.transport import network
from paddle_pp_passes.targets.registry import HOST, machine_for

_POLL_SECONDS = 0.05
# A `PeerError` may be the echo of another rank's failure: how long to wait for that cause.
_CAUSE_SECONDS = 4.0
_LAUNCHER_EXIT_SECONDS = 3.0
# The launcher lets these override its arguments, and cluster schedulers set some of them.
_LAUNCHER_VARIABLES = re.compile(
    r"POD_IP|DISTRIBUTED_TRAINER_ENDPOINTS"
    r"|PADDLE_(MASTER|NNODES|NPROC_PER_NODE|RANK|IPS|RUN_MODE|LOG_\w+|TRAINER\w+|SERVER\w+)"
)


def check_machine(ranks: int, device: str) -> None:
    """Raise `SetupError` unless this machine can run `ranks` processes on `device`."""
    require_paddle_installed()
    machine_for(device).require(ranks)


def run_ranks(
    function: str,
    argument: Any,
    *,
    ranks: int,
    log_dir: Path,
    timeout: float,
    on_event: Report,
    device: str = HOST,
    grace_seconds: float = 0.0,
) -> None:
    """Call `function(argument, report)` in each of `ranks` new processes on this machine.

    `function` is a "module:name", and `argument` is JSON data. What a rank passes to `report`, a
    JSON object with a "kind", reaches `on_event` here with its "rank". The ranks' output goes to
    files in `log_dir`.

    Raises the first real error of any rank, with its class if it is one of ours. A rank that dies,
    or a silence of all ranks that outlasts `timeout`, is a `RunError`. No process is left behind.

    A SIGTERM is passed on to the ranks. Unless they finish all their work, `Terminated` is raised:
    once they have stopped, after `grace_seconds`, or at a second SIGTERM.
    """
    log_dir.mkdir(parents=True, exist_ok=True)
    # The launcher copies the whole environment into its log folder, so that folder is private.
    with tempfile.TemporaryDirectory(prefix="paddle-pp-") as name, _signals_as_exits():
        folder = Path(name)
        request = {
            "function": function,
            "argument": argument,
            "log_dir": str(log_dir.absolute()),
            "supervisor": os.getpid(),
        }
        (folder / rank_process.REQUEST_FILE).write_text(json.dumps(request))
        with (folder / rank_process.EVENTS_FILE).open("w+b") as events:
            parent = _start_launcher(folder, ranks, device, log_dir / "launcher.log")
            supervisor = _Supervisor(parent, events, ranks, log_dir, grace_seconds)
            try:
                with signals.handling({signal.SIGTERM: supervisor.on_sigterm}):
                    supervisor.watch(timeout + rank_process.STALL_MARGIN_SECONDS, on_event)
            except RunError:
                if not supervisor.saw_progress:
                    require_paddle()  # a broken or too old one explains it best
                raise
            finally:
                with signals.handling(
                    dict.fromkeys((signal.SIGINT, signal.SIGTERM), signal.SIG_IGN)
                ):
                    supervisor.end_processes()


def _start_launcher(folder: Path, ranks: int, device: str, log: Path) -> subprocess.Popen[bytes]:
    environment = {
        name: value
        for name, value in user_environment().items()
        if not _LAUNCHER_VARIABLES.fullmatch(name)
    }
    environment |= machine_for(device).launch_environment(ranks, environment)
    environment |= network.loopback_environment()
    # Ranks import what this process does, and no stray module of the working folder.
    search_path = filter(None, [sys.path[0] or str(Path.cwd()), environment.get("PYTHONPATH")])
    environment |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(search_path)}
    command = [
        *(sys.executable, "-u", "-m", launcher.__name__),
        *("--host", network.LOOPBACK, "--nproc_per_node", str(ranks)),
        *("--log_dir", str(folder), "--enable_gpu_log", "false"),
        *(sys.executable, "-u", "-m", rank_process.__name__, str(folder)),
    ]
    with log.open("wb") as output:
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
            # Ends it while it starts. Later it sees for itself that its parent is gone.
            preexec_fn=lambda: rank_process.signal_at_parent_exit(signal.SIGTERM),
        )


class _Supervisor:
    def __init__(
        self,
        parent: subprocess.Popen[bytes],
        events: BinaryIO,
        ranks: int,
        log_dir: Path,
        grace_seconds: float,
    ) -> None:
        self.saw_progress = False
        self._launcher = parent
        self._grace_seconds = grace_seconds
        self._events = events
        self._ranks = ranks
        self._log_dir = log_dir
        self._unread = b""
        self._processes: dict[int, psutil.Process] = {}
        self._finished: set[int] = set()
        self._failures: dict[int, RankEvent] = {}  # in the order of their arrival
        self._deaths: dict[int, int] = {}  # the status of each rank that ended without a word
        self._stopped_early = False
        self._sigterm_at: float | None = None
        self._last_heard = time.monotonic()
        self._first_failure_at = float("inf")

    def watch(self, longest_silence: float, on_event: Report) -> None:
        while True:
            launcher_ended = self._launcher.poll() is not None  # first, so that no event is missed
            for event in self._new_events():
                self._note(event)
                on_event(event)
            if len(self._finished) == self._ranks:
                if self._stopped_early:
                    raise signals.Terminated
                return
            if self._sigterm_at and (
                self._deaths or time.monotonic() > self._sigterm_at + self._grace_seconds
            ):
                raise signals.Terminated
            if error := self._verdict(launcher_ended, longest_silence):
                raise error
            time.sleep(_POLL_SECONDS)

    def on_sigterm(self, *_: object) -> None:
        if self._sigterm_at:
            if time.monotonic() > self._sigterm_at + signals.repetition_seconds():
                raise signals.Terminated
            return
        if len(self._processes) < self._ranks:
            raise signals.Terminated
        self._sigterm_at = time.monotonic()
        for process in self._processes.values():  # one that has nothing to save just dies
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def end_processes(self) -> None:
        """Kill the ranks and their children, then let the launcher reap them and go."""
        processes = set(self._processes.values())
        roots = list(processes)
        if self._launcher.poll() is None:
            roots.append(psutil.Process(self._launcher.pid))
        for root in roots:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes.update(root.children(recursive=True))
        for rank, process in self._processes.items():
            if rank not in self._finished and not process.is_running():
                # Its children have lost their parent, but are still in its process group.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._launcher.terminate()  # if it has started no rank yet
        try:
            self._launcher.wait(_LAUNCHER_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._launcher.kill()
            self._launcher.wait()

    def _new_events(self) -> list[RankEvent]:
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        return [json.loads(line) for line in lines]

    def _note(self, event: RankEvent) -> None:
        rank, self._last_heard = event["rank"], time.monotonic()
        if event["kind"] == "started":
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[rank] = psutil.Process(event["pid"])
        elif event["kind"] == "finished":
            self._finished.add(rank)
        elif event["kind"] == "terminated":
            self._stopped_early = True
        elif event["kind"] == "exited":
            if rank not in self._finished and rank not in self._failures:
                self._deaths[rank] = event["status"]
        elif event["kind"] == "failed":
            self._failures[rank] = event
            self._first_failure_at = min(self._first_failure_at, self._last_heard)
        else:
            self.saw_progress = True

    def _verdict(self, launcher_ended: bool, longest_silence: float) -> errors.Error | None:
        """The error that ends the job, once it is known which one is the cause."""
        for rank, failure in self._failures.items():
            if failure["error"] is None:
                return RunError(f"rank {rank} raised {failure['message']}\n{self._see_log(rank)}")
            if failure["error"] != PeerError.__name__:
                return getattr(errors, failure["error"])(naming_rank(rank, failure["message"]))

        silent = sorted(set(range(self._ranks)) - self._finished - self._failures.keys())
        for rank, status in self._deaths.items():
            return self._death(rank, status)
        now = time.monotonic()
        if self._failures:
            rank, failure = next(iter(self._failures.items()))
            stalled = failure["stalled"]
            if silent and not stalled and now < self._first_failure_at + _CAUSE_SECONDS:
                return None
            message = naming_rank(rank, failure["message"])
            return RunError(f"{message}\n{self._stall(stalled)}" if stalled else message)
        if launcher_ended:
            return RunError(
                f"the launcher ended with status {self._launcher.returncode} before its ranks "
                f"had finished; see {self._log_dir / 'launcher.log'}"
            )
        if now > self._last_heard + longest_silence:
            return RunError(
                f"no rank has made progress for {longest_silence:.0f} s; if a step really takes "
                f"that long, raise Distributed.timeout\n{self._stall(silent)}"
            )
        return None

    def _death(self, rank: int, status: int) -> RunError:
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            how += ", which the system also sends when memory runs out"
        return RunError(f"rank {rank} {how}\n{self._see_log(rank)}")

    def _stall(self, ranks: list[int]) -> str:
        """Name these ranks, and have each log its Python stack."""
        for rank in self._processes.keys() & set(ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[rank].send_signal(signal.SIGUSR1)
        time.sleep(4 * _POLL_SECONDS)
        return "\n".join(f"rank {rank} does not respond. {self._see_log(rank)}" for rank in ranks)

    def _see_log(self, rank: int) -> str:
        log = log_file(self._log_dir, rank)
        return f"See {log if log.exists() else self._log_dir / 'launcher.log'}"


def _signals_as_exits() -> contextlib.AbstractContextManager[None]:
    """Let SIGTERM and SIGHUP unwind the stack as Ctrl-C does, unless they are ignored (nohup)."""
    return signals.handling(
        {
            number: lambda number, _frame: sys.exit(128 + number)
            for number in (signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(number) != signal.SIG_IGN
        }
    )
