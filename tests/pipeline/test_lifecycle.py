"""Where weights come from and go, and what a pipeline leaves behind."""

import gc
import os
import time

import numpy as np
import paddle
import pytest
from paddle.base import core

import paddle_pp_passes as pp
from paddle_pp_passes.ir.distributed.topology import Ring
from paddle_pp_passes.runtime.transport import messages
from paddle_pp_passes.runtime.transport.gloo import GlooTransport
from tests.support.problems import SMALL_GPT, SMALL_MLP
from tests.support.reference import (
    assert_same_weights,
    clipped_adamw,
    plain_step,
    slow_sgd,
    weights_of,
)

RANK = int(os.environ.get("PADDLE_TRAINER_ID", 0))


def lazy_pipeline(**options):
    with paddle.LazyGuard():
        model = SMALL_GPT.model()
    return pp.Pipeline(model, slow_sgd(model), SMALL_GPT.input_spec(), **options), model


def allocated_bytes():
    gc.collect()
    return core.host_memory_stat_current_value("Allocated", 0)


@pytest.mark.ranks(2)
def test_a_lazy_model_gets_the_same_weights_in_every_layout_and_a_rank_makes_only_its_own():
    pipe, model = lazy_pipeline(pp_degree=2, split_points=["layers.1"])
    expected = weights_of(pipe)
    assert model.layers[RANK].mlp.up.weight._is_initialized()
    assert not model.layers[1 - RANK].mlp.up.weight._is_initialized()
    for layout in ({"dp_degree": 2}, {"mp_degree": 2}, {"pp_degree": 2, "schedule_mode": "ZBV"}):
        np.testing.assert_equal(weights_of(lazy_pipeline(**layout)[0]), expected)
    other_seed = weights_of(lazy_pipeline(pp_degree=2, seed=7)[0])
    assert not np.array_equal(*(w["layers.0.mlp.up.weight"] for w in (other_seed, expected)))


@pytest.mark.ranks(2)
def test_a_rank_frees_other_stages_and_a_second_pipeline_gets_them_back():
    model, plain = SMALL_MLP.model(), SMALL_MLP.model()
    batch = SMALL_MLP.batch(2)
    for schedule_mode in ("1F1B", "ZBV"):
        pipe = pp.Pipeline(
            model, slow_sgd(model), SMALL_MLP.input_spec(), pp_degree=2, schedule_mode=schedule_mode
        )
        assert model.layers[0].weight._is_initialized() == (RANK == 0)
        pipe.step(*batch)
        plain_step(plain, slow_sgd(plain), [batch])
    assert_same_weights(weights_of(pipe), weights_of(plain))


@pytest.mark.ranks(2)
def test_ranks_with_different_configs_are_refused_on_both():
    with pytest.raises(pp.Error, match="different configs: accumulate_steps is 2 on one and 3"):
        SMALL_MLP.pipeline(pp_degree=2, accumulate_steps=2 + RANK)
    with pytest.raises(pp.Error, match="different configs: the digest of the schedule"):
        SMALL_MLP.pipeline(pp_degree=2, accumulate_steps=4, schedule_mode=["1F1B", "GPipe"][RANK])
    with pytest.raises(pp.Error, match=r"1 × 1 × 3 = 3, but 2 process\(es\) run"):
        SMALL_MLP.pipeline(pp_degree=3)


@pytest.mark.ranks(2)
def test_gloo_has_no_time_out_of_its_own():
    import ctypes

    from paddle_pp_passes.paddle_internals import gloo_timeout
    from paddle_pp_passes.runtime.transport import gloo

    SMALL_MLP.pipeline(pp_degree=2)
    library = gloo_timeout._library()
    get_timeout = library["_ZNK4gloo7Context10getTimeoutEv"]
    get_timeout.restype = ctypes.c_int64
    context = gloo_timeout._gloo_context(library, gloo._FIRST_GROUP_ID + 1)
    assert get_timeout(ctypes.c_void_p(context)) > 24 * 3600 * 1000


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_far", [False, True])
def test_messages_take_a_socket_within_a_machine_and_gloo_between_two(monkeypatch, is_far):
    if is_far:
        monkeypatch.setattr(messages, "_address", lambda _: f"\0{os.getpid()}-unreachable")
    ring, transport = Ring(0, f"test {is_far}", ((0, 1),)), GlooTransport(RANK, 60)
    transport.connect([ring])
    arrays = [np.arange(3_000_000).reshape(2, -1), np.zeros((0, 3), "float32"), np.array(True)]
    if RANK == 0:
        for wait in [transport.send(ring, array) for array in arrays]:
            wait()
    for array in arrays if RANK else ():
        np.testing.assert_array_equal(transport.receive(ring), array, strict=True)
    assert (transport._channel(ring)._messages.result()._socket is None) == is_far


@pytest.mark.ranks(2)
def test_a_wait_past_the_time_out_names_the_peer():
    pipe = SMALL_MLP.pipeline(pp_degree=2)
    pipe._peers.transport._timeout = 0.2
    if RANK == 0:
        with pytest.raises(pp.Error, match=r"rank 0 has waited 0\.2 s .* for rank 1"):
            pipe._peers.broadcast(np.zeros(1), 1)
    else:
        time.sleep(2)
        pipe._peers.transport._timeout = 60
        pipe._peers.broadcast(np.zeros(1), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp_degre": 2}, "unknown option 'pp_degre'; did you mean 'pp_degree'"),
        ({"pp_degree": 0}, "pp_degree=0"),
        ({"max_memory_size": -1}, "max_memory_size=-1"),
        ({"schedule_mode": "ZBH2"}, "unknown schedule 'ZBH2'.*ZBH1"),
        ({"dp_degree": 2}, "launch --nproc_per_node 2"),
        ({"tensor_parallel": {"mlp": "row"}}, "'mlp' matches no sublayer"),
        ({"pp_degree": 64}, r"can be cut into at most \d+ stage\(s\), not 64"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(pp.Error, match=message):
        SMALL_MLP.pipeline(**options)


def test_the_caller_keeps_its_mode_and_random_stream():
    paddle.seed(3)
    expected = paddle.rand([3]).numpy()
    pipe, model = lazy_pipeline(pp_degree=2)
    paddle.seed(3)
    pipe.step(*SMALL_GPT.batch(2))
    pipe.evaluate(*SMALL_GPT.batch(2))
    assert paddle.in_dynamic_mode()
    assert model.training
    np.testing.assert_equal(paddle.rand([3]).numpy(), expected)


def test_memory_stays_flat_over_500_steps_and_is_returned_at_the_end():
    batch, before = SMALL_MLP.batch(4), allocated_bytes()
    pipe = SMALL_MLP.pipeline(clipped_adamw, pp_degree=2, accumulate_steps=2, schedule_mode="ZBH1")
    first_loss = pipe.step(*batch)
    resident = allocated_bytes()
    losses = [pipe.step(*batch) for _ in range(500)]
    assert losses[-1] < first_loss / 2
    assert allocated_bytes() <= resident * 1.02
    pipe.close()
    with pytest.raises(pp.Error, match="is closed"):
        pipe.step(*batch)
    del pipe
    assert allocated_bytes() - before < (resident - before) / 10


def test_the_timeline_has_every_job_in_order():
    pipe = SMALL_MLP.pipeline(
        pp_degree=2, accumulate_steps=2, schedule_mode="1F1B", record_times=True
    )
    pipe.step(*SMALL_MLP.batch(4))
    first, last = ({str(span.job): span for span in row} for row in pipe.timeline().ranks)
    assert list(last)[:4] == ["1RECV_F0", "1F0", "1B0", "1SEND_B0"]
    assert first["0F0"].end <= last["1F0"].start < last["1B0"].end <= first["0B0"].start


def test_a_pipeline_can_be_made_and_stepped_within_the_lazy_guard():
    def first_loss(model):
        pipe = pp.Pipeline(model, clipped_adamw(model), SMALL_MLP.input_spec(), pp_degree=2, seed=1)
        return pipe.step(*SMALL_MLP.batch(2))

    with paddle.LazyGuard():
        within, after = first_loss(SMALL_MLP.model()), SMALL_MLP.model()
    assert within == first_loss(after)
