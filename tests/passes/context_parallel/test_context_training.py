"""Models whose sequences the compiler splits, against plain Paddle."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

from paddle_pp_passes.ir import ops
from paddle_pp_passes.passes.context_parallel.summary import CONTEXT_PARALLEL
from paddle_pp_passes.targets.cpu.native import usage
from tests.analysis.memory.probes import estimated_and_measured
from tests.passes.tensor_parallel.test_split_training import (
    by_hand,
    shifted_with_ignored_labels,
    smoothed,
)
from tests.support import attention, documents, mixtures
from tests.support.activations import assert_trains_within
from tests.support.gpus import no_host_waits
from tests.support.llama import EXPERTS, LIKE_DEEPSEEK, llama_problem
from tests.support.problems import gpt_problem
from tests.support.reference import (
    Problem,
    assert_same_weights,
    assert_trains_like_plain_paddle,
    clipped_adamw,
    plain_loss,
    sgd,
    weights_of,
)
from tests.support.sampling import one_in
from tests.support.threads import on_ranks
from tests.support.transformers import BLOCKS, TRANSLATOR, WIDTH, Mixer, language_problem
from tests.targets.cuda.test_training import assert_step_rounds_like

pytestmark = pytest.mark.filterwarnings("ignore:.p_degree")
GPT, LLAMA = gpt_problem(1), llama_problem(1)
MIXTURE = llama_problem(1, **EXPERTS | {"num_experts": 4})
BY_KEYS, BY_HEADS = {"cp_exchange": "keys"}, {"cp_exchange": "heads"}
TENSOR = {"mp_degree": 2, "sequence_parallel": True}


def train(problem, make_optimizer=sgd, **options):
    """Rank 0's unit, after a step with plain Paddle's gradients."""
    options = {"cp_degree": 2, "accumulate_steps": 1, "schedule_mode": "1F1B"} | options
    ranks = math.prod(options.get(f"{kind}_degree", 1) for kind in ("cp", "dp", "mp", "pp"))
    results = on_ranks(ranks, assert_trains_like_plain_paddle, problem, make_optimizer, **options)
    return results[0][0]._training


def whole_in(unit):
    return unit.get(CONTEXT_PARALLEL).whole


def names_in(unit):
    return {ops.short_name(op) for op in ops.ops_of(unit.program)}


CASES = {
    "gpt, three ranks that gather again": (GPT, {"cp_degree": 3}),
    "heads, three ranks": (
        language_problem(BLOCKS["three_heads"][0], length=7),
        {"cp_degree": 3} | BY_HEADS,
    ),
    "window": (llama_problem(1, sliding_window=3).fixed(), BY_KEYS),
    "grouped heads": (LLAMA, BY_HEADS),
    "keys and tensor parallelism": (LLAMA, BY_KEYS | TENSOR),
    "repeated heads and tensor parallelism": (LLAMA.fixed(), BY_HEADS | TENSOR),
    "latent attention": (llama_problem(2, **LIKE_DEEPSEEK).fixed(), {"accumulate_steps": 3}),
    "spread experts": (MIXTURE, {"ep_degree": 2}),
    "experts over all axes": (MIXTURE.fixed(), {"ep_degree": 4, "sharding_stage": 1} | TENSOR),
    "two sequences": (TRANSLATOR, {}),
    "heads in the batch": (language_problem(BLOCKS["heads_in_the_batch"][0]), {}),
    "lookalikes": (documents.documents_problem(*documents.LOOKALIKES), BY_KEYS),
}


@one_in(4, name=CASES)
def test_no_op_gets_whole_operands(name):
    problem, options = CASES[name]
    assert not whole_in(train(problem, **options))


@one_in(13, form=attention.FORMS, exchange=["keys", "heads"])
def test_ways_to_write_attention(form, exchange):
    options = {"cp_exchange": "keys" if form is attention.one_head else exchange}
    unit = train(attention.attention_problem(form), **options)
    assert bool(whole_in(unit)) == (form is attention.fewer_queries)


def test_our_kernel_takes_a_ranks_own_queries_with_documents_and_windows(monkeypatch):
    monkeypatch.setattr(usage, "LEAST_PARAMETERS", 0)
    problem = documents.documents_problem(*documents.WITH_ENDS, length=83)
    names = names_in(train(problem, **BY_KEYS))
    assert "pp_attention_at" in {name.rpartition(".")[2] for name in names}
    assert "softmax" not in names


@one_in(3, loss=[shifted_with_ignored_labels, smoothed, by_hand])
def test_losses_leave_the_logits_split(loss):
    assert not whole_in(train(language_problem(BLOCKS["flat_rows"][0], loss=loss)))


@one_in(8, form=mixtures.FORMS)
def test_each_rank_routes_its_own_tokens_unless_they_compete_for_places(form):
    competes = form in (mixtures.first_come, mixtures.fixed_capacity)
    whole = whole_in(train(mixtures.problem(form, depth=1)))
    assert any("pd_op.any" not in line for line in whole) == competes


class Clipped(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1e-3 + gradient.norm())


def mixing(self, x):
    """Whole ops in the middle, on statistics, and with a backward that is not linear."""
    hidden = self.up(x).cumsum(1)
    centred = Clipped.apply(self.other(x).mean(1, keepdim=True))
    return hidden * (x - centred).tanh() + hidden.roll(1, 1)


def pooled(logits, labels):
    return F.cross_entropy(logits[:, 0], labels[:, 0]) + logits.max(1).square().mean()


def test_ops_that_mix_positions_get_whole_operands_and_are_announced():
    problem = language_problem(lambda: Mixer(mixing, up=WIDTH, other=WIDTH), loss=pooled, length=7)
    with pytest.warns(UserWarning, match=r"cp_degree 2: 3 op\(s\) get the whole sequence"):
        whole = whole_in(train(problem))
    assert "block: pd_op.cumsum" in whole[0] and "mixes positions" in whole[0]


def test_padding_is_no_neighbour_at_distance_zero():
    def path_length(logits, labels):
        steps = (logits[:, 1:] - logits[:, :-1]).square().sum(-1)
        return steps.sqrt().mean()

    def shifted_apart(self, x):
        return self.up(x).cumsum(1)

    train(language_problem(lambda: Mixer(shifted_apart, up=WIDTH), loss=path_length, length=7))


def test_what_the_model_cuts_off_may_be_infinite():
    def shifted(logits, labels):
        is_last = paddle.arange(logits.shape[1]) == logits.shape[1] - 1
        logits = logits + paddle.where(is_last, math.inf, 0.0).astype(logits.dtype).unsqueeze(1)
        return F.cross_entropy(logits[:, :-1], labels[:, 1:]) + logits[:, :-1].square().mean()

    def block():
        return Mixer(lambda self, x: self.up(x), up=WIDTH)

    assert not whole_in(train(language_problem(block, loss=shifted, length=7)))


class Masked(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, dropout=0)

    def forward(self, x, mask):
        return (self.encoder(x, mask)[..., :3] - x[..., 3:6]).square().mean()


def test_a_free_axis_of_a_padding_mask_may_turn_out_to_be_one():
    def batch(rng, samples):
        is_padding = np.arange(5) >= rng.integers(1, 5, (samples, 1, 1, 1))
        return rng.standard_normal((samples, 5, 8), np.float32), is_padding * np.float32(-1e4)

    class WithFreeMask(Problem):
        def input_spec(self, microbatch_size):
            return [InputSpec([None, None, 8]), InputSpec([None, 1, None, None])]

    assert not whole_in(train(WithFreeMask(Masked, batch), **BY_KEYS))


def test_evaluation_prediction_and_check_are_of_the_whole_sequence():
    batch, model = LLAMA.batch(2), LLAMA.model()

    def run():
        pipe = LLAMA.pipeline(cp_degree=2, schedule_mode="1F1B")
        pipe.check(*batch)
        return pipe.evaluate(*batch), pipe.predict(batch[0][:, :3])

    for loss, logits in on_ranks(2, run):
        np.testing.assert_allclose(loss, float(plain_loss(model, [batch])), rtol=1e-5)
        np.testing.assert_allclose(logits, model(paddle.to_tensor(batch[0][:, :3])), atol=1e-5)


def test_a_sharded_checkpoint_resumes_at_another_degree(tmp_path):
    problem = language_problem(BLOCKS["flat_rows"][0]).fixed()

    def step(number, **options):
        pipe = problem.pipeline(clipped_adamw, schedule_mode="1F1B", **options)
        if number:
            pipe.load(tmp_path / str(number))
        pipe.step(*problem.batch(2, seed=number))
        pipe.save(tmp_path / str(number + 1))
        return weights_of(pipe)

    on_ranks(2, step, 0, cp_degree=2, sharding_stage=3)
    resumed = on_ranks(3, step, 1, cp_degree=3, sharding_stage=1)[0]
    unbroken = problem.pipeline(clipped_adamw, schedule_mode="1F1B")
    for number in range(2):
        unbroken.step(*problem.batch(2, seed=number))
    assert_same_weights(resumed, weights_of(unbroken))


class Dropping(nn.Layer):
    """The table's gradient says which elements were kept."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 64)

    def forward(self, ids):
        return F.dropout(self.table(ids)).sum()


def test_each_position_has_its_own_dropout_mask_in_any_schedule():
    problem = Problem(Dropping, lambda _, samples: (np.tile(np.arange(4), (samples, 1)),), ())

    def kept(**options):
        pipe = problem.pipeline(microbatch_size=1, cp_degree=2, seed=1, **options)
        before = weights_of(pipe)["table.weight"]
        pipe.step(*problem.batch(1))
        return np.round(before - weights_of(pipe)["table.weight"])

    first, second = on_ranks(2, kept, schedule_mode="1F1B")
    assert set(first.flat) == {0, 2}
    assert len(np.unique(first, axis=0)) == 4
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, on_ranks(2, kept, schedule_mode="ZBH1")[0])


@pytest.mark.ranks(4)
@one_in(
    4,
    options=[
        pytest.param({"pp_degree": 2, "schedule_mode": "ZBH1", "recompute": True}, id="split"),
        pytest.param({"pp_degree": 2, "sharding_stage": 3} | BY_HEADS, id="auto"),
        pytest.param({"dp_degree": 2, "sharding_stage": 2, "ep_degree": 4}, id="replicas"),
        pytest.param({"dp_degree": 2, "sharding_stage": 1, "sharding_degree": 2}, id="groups"),
    ],
)
def test_on_processes(options):
    options = {"cp_degree": 2, "accumulate_steps": 2, "steps": 2} | options
    assert_trains_like_plain_paddle(MIXTURE.fixed(), clipped_adamw, **options)[0].close()


@pytest.mark.ranks(3)
def test_the_memory_estimate_is_exact():
    options = {"cp_degree": 3, "accumulate_steps": 2, "schedule_mode": "1F1B"}
    estimated, measured = estimated_and_measured(GPT, clipped_adamw, GPT.batch(4), **options)
    np.testing.assert_allclose(estimated[0], measured[0], rtol=0.002)
    assert estimated[1] == measured[1]


@pytest.mark.gpus(4)
@one_in(
    2,
    options=[
        pytest.param({"pp_degree": 2, "schedule_mode": "ZBH1"} | BY_HEADS, id="heads"),
        pytest.param({"cp_degree": 4, "sharding_stage": 2}, id="four"),
        pytest.param(TENSOR | BY_KEYS, id="tensor"),
    ],
)
def test_on_gpus(options):
    options = {"cp_degree": 2, "accumulate_steps": 2} | options
    with no_host_waits():
        assert_trains_like_plain_paddle(LLAMA.fixed(), device="gpu", **options)[0].close()


def train_with_everything(**options):
    """Keys that are gathered again, sharding, offloading and automatic recomputation."""
    options |= {"cp_degree": 3, "sharding_stage": 1, "offload": ["optimizer"]}
    assert_trains_within(gpt_problem(2).fixed(), 0.5, schedule_mode="FThenB", **options).close()


@pytest.mark.ranks(3)
def test_three_ranks_with_the_ways_to_save_memory():
    train_with_everything()


@pytest.mark.gpus(3)
def test_three_gpus_with_the_ways_to_save_memory():
    train_with_everything(device="gpu")


@pytest.mark.gpus(2)
def test_experts_on_gpus():
    options = {"cp_degree": 2, "ep_degree": 2, "accumulate_steps": 2}
    with no_host_waits(but_for_counts=True):
        assert_trains_like_plain_paddle(MIXTURE.fixed(), device="gpu", **options)[0].close()


@pytest.mark.gpus(2)
@pytest.mark.parametrize("hardware", ["a100", "h100"])
@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_flash_attention(exchange, hardware):
    window = 3 if hardware == "a100" else None
    problem = llama_problem(1, head_dim=64 if hardware == "h100" else 8, sliding_window=window)
    options = {"cp_degree": 2, "cp_exchange": exchange, "mix_precision": {}, "hardware": hardware}
    pipe = problem.fixed().pipeline(device="gpu", accumulate_steps=2, **options)
    assert "softmax" not in names_in(pipe._training)
    assert_step_rounds_like("bfloat16", pipe, problem, replicas=1)


@pytest.mark.gpus(2)
@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_a_models_own_flash_kernel(exchange):
    problem = documents.documents_problem(documents.own_call, documents.counted).fixed()
    options = {"cp_degree": 2, "cp_exchange": exchange, "mix_precision": {}}
    pipe = problem.pipeline(device="gpu", accumulate_steps=2, **options)
    assert not whole_in(pipe._training) and "softmax" not in names_in(pipe._training)
    assert_step_rounds_like("bfloat16", pipe, problem, replicas=1)
