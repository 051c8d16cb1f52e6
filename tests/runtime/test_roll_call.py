"""Who is blamed for a wait. Each rank's roll call runs in this process, over pipes."""

import multiprocessing
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from paddle_pp_passes.errors import PeerError, RunError
from paddle_pp_passes.ir.distributed.collectives import Reduce
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.paddle_internals import gloo_timeout
from paddle_pp_passes.runtime.launch.rank_process import launched_rank
from paddle_pp_passes.runtime.transport import gloo_groups, messages, roll_call
from paddle_pp_passes.runtime.transport.blame import Whereabouts, find_cause
from paddle_pp_passes.runtime.transport.gloo import GlooTransport
from paddle_pp_passes.runtime.transport.roll_call import RollCall, Waiting


@pytest.fixture
def links():
    """For ranks 1 and 2: the end in rank 0, and their own."""
    return {rank: multiprocessing.Pipe() for rank in (1, 2)}


def meet(rank, links, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", str(rank))
    call = RollCall()
    call.begin_meeting(lambda: {0: links[rank][1]} if rank else {r: links[r][0] for r in links})
    return call


def wait(call, rank, peer, timeout):
    """The error of a wait that never ends."""
    ring = Ring(0, f"link {peer}>{rank}", ((peer, rank),))
    with pytest.raises(PeerError) as raised:
        call.wait(Future(), timeout, lambda: Waiting.on([ring], rank, f"in job {rank}RECV"))
    return raised.value


@pytest.mark.parametrize(
    ("fate", "cause", "stalled"),
    [
        ("computes", "rank 2 has stalled in job 2F1", (2,)),
        ("is stopped", "rank 2 does not respond", (2,)),
        ("is killed", "rank 2 has ended", ()),
        ("fails", "an op failed on rank 2", ()),
    ],
)
def test_the_end_of_a_chain_is_blamed(links, monkeypatch, fate, cause, stalled):
    if fate == "is stopped":
        monkeypatch.setattr(roll_call, "_ANSWER_SECONDS", 1.0)
    first, second = (meet(rank, links, monkeypatch) for rank in (0, 1))
    if fate == "is killed":
        links[2][1].close()
    elif fate != "is stopped":
        third = meet(2, links, monkeypatch)
        third.job = "2F1"
    with ThreadPoolExecutor() as pool:
        middle = pool.submit(wait, second, 1, 2, 60)
        while not second._waits:
            time.sleep(0.01)
        if fate == "fails":
            third.announce(RunError("an op failed on rank 2"))
        error = wait(first, 0, 1, 60 if fate == "fails" else 0.05)
    assert str(error).endswith(
        f"in job 0RECV for rank 1 on ring link 1>0, which is not at fault. The cause: {cause}"
    )
    assert str(middle.result()).endswith(f"for rank 2 on ring link 2>1. The cause: {cause}")
    assert error.stalled == middle.result().stalled == stalled


def test_rank_0_is_blamed_if_it_does_not_hold_the_roll_call(links, monkeypatch):
    monkeypatch.setattr(roll_call, "_ANSWER_SECONDS", 0.05)
    error = wait(meet(2, links, monkeypatch), 2, 1, 0.05)
    assert str(error).endswith("not at fault. The cause: rank 0 does not respond")


def test_a_later_pipeline_does_not_inherit_a_failure(links, monkeypatch):
    call = meet(0, links, monkeypatch)
    call.announce(RunError("an op failed"))
    call.begin_meeting(dict)
    future = Future()
    threading.Timer(0.6, future.set_result, [1]).start()
    call.wait(future, 60, lambda: Waiting.on([], 0, "outside a job"))
    assert future.done()


def test_ranks_that_all_wait_are_all_named_unless_one_may_be_busy():
    answers = {0: Whereabouts("in job 0RECV_B0", [1]), 1: Whereabouts("outside a job", [0])}
    answers[2] = Whereabouts("in job 2F0")  # Nobody waits for it.
    waits = "the ranks wait for each other: rank 0 in job 0RECV_B0; rank 1 outside a job"
    assert find_cause(0, answers, ()) == (waits, [0, 1], ())
    answers[1] = Whereabouts("in job 1F0", [0], computes=True)
    assert find_cause(0, answers, ()).text == "rank 1 has stalled in job 1F0"


@pytest.mark.ranks(2)
def test_a_wait_outlasts_gloos_own_time_out_where_that_cannot_be_lifted(monkeypatch):
    """0.3 s stand for gloo's 30. Only one rank lacks the patch, and messages go through gloo."""
    rank, lift = launched_rank(), gloo_timeout.lift_timeout
    monkeypatch.setattr(gloo_timeout, "_YEAR_IN_MILLISECONDS", 300)
    monkeypatch.setattr(gloo_groups, "lift_timeout", lambda group: lift(group) and rank == 0)
    monkeypatch.setattr(messages, "_address", lambda name: f"\0paddle-pp-far-{rank}")
    ring, transport = Ring(0, "short of patience", ((0, 1),)), GlooTransport(rank, 60)
    transport.connect([ring])
    total = np.ones(3)
    time.sleep(0.6 * rank)
    transport.all_reduce(ring, total, Reduce.SUM)()
    np.testing.assert_equal(total, [2, 2, 2])
    time.sleep(0.6 * (1 - rank))
    if rank == 0:
        transport.send(ring, np.arange(3))()
    else:
        np.testing.assert_equal(transport.receive(ring), [0, 1, 2])
