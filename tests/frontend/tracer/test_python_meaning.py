"""Ordinary Python in a forward gives dynamic mode's gradients, or is refused with its line."""

import collections
import copy
import functools
import itertools
import math
import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_pp_passes as pp
from paddle_pp_passes.frontend.tracer.flow import lowering
from tests.frontend.patterns import Around, among, turns
from tests.support.problems import WIDTH, vectors
from tests.support.reference import Problem, assert_trains_like_plain_paddle, slow_sgd

UNCHANGED, CONVERTED, REFUSED = [], [], []
CONSTANT = paddle.arange(WIDTH, dtype="float32") / 9
Pair = collections.namedtuple("Pair", "first second")
STORED = {}
COUNTS = collections.Counter()


class Net(Around):
    """Its pattern also gets the model."""

    def __init__(self, pattern):
        super().__init__(functools.partial(pattern, self))
        self.inner = nn.Linear(WIDTH, WIDTH)
        self.calls, self.memory, self.log, self.kept = 0, None, [], [CONSTANT * 2]
        self.register_buffer("seen", paddle.zeros([1]), persistable=False)
        self.rng, self.counter = np.random.default_rng(0), itertools.count()


def problem(pattern):
    return Problem(lambda: Net(pattern), vectors)


def refused(message):
    return lambda pattern: REFUSED.append((pattern, message)) or pattern


@among(UNCHANGED)
def frozen_backbone(m, h, x):
    if m.training:
        with paddle.no_grad():
            return m.inner(h)
    return m.inner(h)


@among(UNCHANGED)
def return_in_try(m, h, x):
    try:
        return h * 3
    except KeyError:
        pass
    return h


@among(UNCHANGED)
def loops_with_else_and_break(m, h, x):
    for _ in range(2):
        h = h.sin()
    else:
        h = h * 0.5
    for i in range(5):
        h = h.sin()
        if i == 1:
            break
    for n, layer in enumerate([m.inner, m.a], start=1):
        h = layer(h) / n
    return h / i


@functools.singledispatch
def first_of(out):
    return out[0]


first_of.register(paddle.Tensor, lambda out: out)


@among(UNCHANGED)
def a_value_is_a_tensor(m, h, x):
    assert isinstance(m.a.weight, paddle.base.framework.EagerParamBase)
    assert m.a.weight.trainable and CONSTANT.stop_gradient and not CONSTANT.sin().requires_grad
    assert isinstance(x.shape[0], int) and not isinstance(x.shape[0], paddle.Tensor)
    match h:
        case paddle.Tensor():
            return x + functools.partial(first_of)(h)


@among(UNCHANGED)
def integer_tensors(m, h, x):
    pixels = (x.abs() * 99).astype("int64")
    hashed = (pixels * 2654435761 + 2**40 + 1) % 7
    return h + paddle.sin(1.0 / 10000.0 ** (paddle.arange(WIDTH) / 8)) + pixels / 255 + hashed / 7


@among(UNCHANGED)
def free_sizes(m, h, x):
    n = x.shape[0]
    numbers = n / 8, -n // 3, -n % 3, n**-0.5, 2**n / 16, round(n / 2), math.ceil(n / 3), n > 3
    whole = paddle.to_tensor([n, 2]).astype("float32").sum() + paddle.to_tensor(n / 2)
    return sum(h * each for each in numbers) / whole / np.sqrt(n) * (x.size / x.shape.numel())


@among(UNCHANGED)
def frozen_for_one_call(m, h, x):
    h = m.inner(h)
    for parameter in m.inner.parameters():
        parameter.stop_gradient = True
    h = m.inner(h.tanh())
    for parameter in m.inner.parameters():
        parameter.requires_grad = True
    return m.inner(h.tanh())


@among(UNCHANGED)
def a_new_leaf_cuts_the_gradient(m, h, x):
    with paddle.no_grad():
        leaf = m.inner(h)
    leaf.stop_gradient = False
    return leaf * h + paddle.to_tensor(h)


@among(UNCHANGED)
def tensors_from_outside(m, h, x, default=(CONSTANT,)):
    others = [p for p in m.inner.parameters() if p is not m.inner.weight]
    h = paddle.where(m.kept[0] > 1, CONSTANT, h) + CONSTANT.cos() * default[0][1]
    return h + paddle.concat([CONSTANT[:4], others[0][:4]]) + h.clip(max=CONSTANT[2])


@among(UNCHANGED)
def values_that_are_only_written(m, h, x):
    m.calls += 1
    m.aux = STORED["last"] = h.square().mean()
    m.log.append(f"{h.mean().item():.3f}")
    return h + m.aux


@among(UNCHANGED)
def caches(m, h, x):
    if m.memory is None:
        m.memory = paddle.arange(WIDTH, dtype="float32").cos()
    m.log.clear()
    m.log.extend([h.sin(), h * m.memory])
    return sum(m.log) + ones(WIDTH)


@functools.cache
def ones(width):
    return paddle.ones([width]) if not paddle.in_dynamic_mode() else 1


@among(UNCHANGED)
def draws_that_decide_nothing(m, h, x):
    fixed = np.random.RandomState(0).randn(WIDTH) + np.random.default_rng(1).random()
    return h if random.uniform(0, 1) < 0.0 else h + paddle.to_tensor(fixed.astype("float32"))


@among(UNCHANGED)
def rows_of_a_fixed_number(m, h, x):
    first, second = h.reshape([-1, 2, 4]).transpose([1, 0, 2])
    return paddle.concat([second, first], 1) * len(m.inner.weight)


@among(CONVERTED)
def jumps_under_tests(m, h, x):
    for n in range(4):
        if x[0, n] > 0.5:
            break
        if x[1, n] > 0:
            continue
        h = m.inner(h).tanh()
    else:
        with paddle.no_grad():
            return h.cos()
    return h * (n + 1)


@among(CONVERTED)
def endless_loop(m, h, x):
    turn = 0
    while True:
        h, turn = m.inner(h).sin(), turn + 1
        if turn > turns(x):
            return h / turn


@among(CONVERTED)
def expressions(m, h, x):
    n, is_high = len(x), x.sum() > 0
    h = h.sin() if is_high and not 2 < n <= 3 else h * math.sqrt(n)
    h = h * (int(h.max() * 3) % 2 + float(x.max()) + math.log(n, 2) + min(n, 3, x.min()))
    return h.cos() if any([x[0, 0] > 1, n in (3, 5)]) or type(h) is not paddle.Tensor else h


@among(CONVERTED)
def structures(m, h, x):
    table, gain = {"h": h}, 1
    if x.sum() > 0:
        table["h"], gain, pair, m.aux = h.sin(), 2.5, Pair(h, 1), h.mean()
    else:
        pair = Pair(x, 2)
    return table["h"] * gain + pair.first / pair.second


@among(CONVERTED)
def rows_of_a_free_number(m, h, x):
    total = 0
    for n, row in enumerate(h):
        total = total + row * n
    for n in reversed(range(1, len(h), 2)):
        total = total * 0.5 + h[n]
    return h + total / 9


@among(CONVERTED)
def checks(m, h, x):
    assert h.shape == x.shape
    if x.shape[0] > 99:
        raise ValueError(f"{x.shape[0]} rows are too many")
    return h


@among(CONVERTED)
def a_list_without_gradients(m, h, x):
    parts = [x[0]]
    for n in range(turns(x)):
        parts.append(x[0] * n)
    if x.sum() > 0:
        parts.append(x[1])
    return h + paddle.stack(parts).sum(0) / len(parts)


@among(UNCHANGED)
def explicit_control_flow(m, h, x):
    h = paddle.static.nn.cond(x.sum() > 0, lambda: h.sin(), lambda: h * 2)
    start = [paddle.zeros([], "int64"), x * 1]
    _, gain = paddle.static.nn.while_loop(
        lambda n, _: n < turns(x), lambda n, gain: [n + 1, gain.cos()], start
    )
    return h * gain


@among(UNCHANGED)
def kinds_and_copies(m, h, x):
    m.note = f"{type(h)} in {type(m).__name__}"
    is_float = h.dtype is paddle.float32 and h.dtype is m.inner.weight.dtype
    return h * (1 + is_float + 2 * paddle.is_tensor(h.shape[0])) + copy.deepcopy(x)


@among(UNCHANGED)
def counts_that_are_only_written(m, h, x):
    COUNTS["calls"] += 1
    COUNTS[m.training] += h.mean().detach()
    return h


@among(UNCHANGED)
def nll_loss_of_sequences(m, h, x):
    scores, labels = F.log_softmax(h.reshape([-1, 2, 4]), 1), (x[:, :4] > 0).astype("int64")
    return h * nn.NLLLoss()(scores, labels) + F.nll_loss(scores, labels, reduction="none")[:, :1]


@among(UNCHANGED)
def a_hook_for_one_call(m, h, x):
    found = []
    hook = m.inner.register_forward_post_hook(lambda layer, given, output: found.append(output))
    h = m.inner(h).sin()
    hook.remove()
    return h + found[0]


@among(UNCHANGED)
def padded_to_a_multiple(m, h, x):
    n = h.shape[0]
    padded = F.pad(h, [n // 2, -n % 4, 1, 0], value=0.5)
    return h + padded.mean(0)[1:] + nn.Sequential(m.inner, nn.Tanh())(padded[:n, :WIDTH])


@among(UNCHANGED)
def free_sizes_where_paddle_wants_ints(m, h, x):
    n = h.shape[0]
    h = paddle.triu(h, 3 - n) + h.tril(diagonal=n - 1) * paddle.tril(x > 0, n).astype(h.dtype)
    order = paddle.randperm(n).sort()
    return h[order] + h.repeat_interleave(n, 0)[n - 1 : n + 1].sum(0)


@among(UNCHANGED)
def free_sizes_that_paddle_computes_with(m, h, x):
    divergence = nn.KLDivLoss("batchmean")(F.log_softmax(h), F.softmax(x))
    spread = paddle.linalg.cov(h.T).mean() + paddle.pdist(h).mean()
    pairs = F.npair_loss(h, x, (x[:, 0] > 0).astype("float32"))
    halves = h.unflatten(1, [2, -1]).flip(1).flatten(1)
    return halves * divergence + 0.1 * (paddle.trapezoid(h, axis=0) + spread + pairs)


@among(UNCHANGED)
def free_sizes_that_paddle_passes_on(m, h, x):
    spectrum = paddle.fft.rfft(h, 4, axis=0).real().mean(0)
    spread = paddle.distribution.Dirichlet(h.T.exp()).entropy()
    picked = h.take_along_axis(x[:1].argsort(1), 1) + paddle.take(h, paddle.arange(8) * 9, "wrap")
    return picked + 0.1 * (spectrum + spread)


@among(CONVERTED)
def a_cache_beside_control_flow(m, h, x):
    if m.memory is None:
        m.memory = paddle.arange(WIDTH, dtype="float32").cos()
    for _ in range(turns(x)):
        h = (h * m.memory if h.sum() > 0 else h).tanh()
    return recompute(m.inner, h)


@among(CONVERTED)
def exact_types(m, h, x):
    return h * (1 + (type(h.shape[0]) is int) + 2 * (type(h).__name__ == "Tensor"))


@among(CONVERTED)
def shapes_as_sequences(m, h, x):
    assert tuple(h.shape) == (x.shape[0], WIDTH)
    return h / int(np.prod(h.shape)) if [len(x), WIDTH] != [3, WIDTH] else h


@pytest.mark.parametrize("pattern", UNCHANGED + CONVERTED)
def test_pattern(pattern, monkeypatch):
    if pattern in UNCHANGED:
        monkeypatch.setattr(lowering, "lower", None)
    code = pattern.__code__
    assert_trains_like_plain_paddle(
        problem(pattern), slow_sgd, pp_degree=2, schedule_mode="ZBH1", samples=11, steps=2
    )
    assert pattern.__code__ is code


@refused("tensor_split")
def sections_of_a_free_size(m, h, x):
    return h + paddle.tensor_split(h, 2)[0].sum(0)


@refused(r"m\.calls \+= 1\n.*'calls'.*buffer")
def warm_up(m, h, x):
    m.calls += 1
    return h if m.calls < 1000 else h * 2


@refused(r"m\.memory = True\n.*'memory'")
def first_call_differs(m, h, x):
    if m.memory is None:
        m.memory = True
        return h * 2
    return h


@refused(r"register_forward_post_hook.*\n.*which the next call reads")
def adds_a_hook_in_each_call(m, h, x):
    m.c.register_forward_post_hook(lambda layer, given, output: output * 0.5)
    return h


@refused(r"m\.inner, m\.b = .*\n.*which the next call reads")
def swaps_layers(m, h, x):
    m.inner, m.b = m.b, m.inner
    return h


@functools.cache
def first_weight(layer):
    return layer.weight.detach() * 2


@refused(r"in first_weight.*\n.*from a weight or from random")
def caches_a_weight(m, h, x):
    return h @ first_weight(m.inner)


@refused(r"m\.seen = paddle\.concat.*\n.*'seen'")
def grows_a_buffer(m, h, x):
    m.seen = paddle.concat([m.seen, h[0].detach()])
    return h - m.seen.mean()


@refused(r"m\.memory = 3\n.*'memory'")
def reads_before_it_writes(m, h, x):
    h = h * (m.memory or 2)
    m.memory = 3
    return h


@refused(r"paddle\.seed\(3\)\n.*seed=")
def seeds_paddle(m, h, x):
    paddle.seed(3)
    return h + paddle.randn([WIDTH])


@refused(r"m\.memory = h\.detach\(\)\n.*'memory'")
def remembers(m, h, x):
    h = h if m.memory is None else h + m.memory
    m.memory = h.detach()
    return h


@refused(r"m\.log\.append\(1\)\n.*a list")
def counts_in_a_list(m, h, x):
    m.log.append(1)
    return h / min(len(m.log), 9)


@refused(r"STORED\[.n.\] = .*\n.*a dict")
def counts_in_a_global(m, h, x):
    STORED["n"] = STORED.get("n", 0) + 1
    return h


@refused(r"next\(m\.counter\).*\n.*a count")
def advances_an_iterator(m, h, x):
    return h * (next(m.counter) < 1000)


@refused(r"random\.random\(\).*\n.*paddle\.rand")
def layer_drop(m, h, x):
    return h if random.random() < 0.5 else h * 0


@refused(r"np\.random\.randn.*\n.*paddle\.rand")
def noise_that_is_caught(m, h, x):
    try:
        return h + paddle.to_tensor(np.random.randn(WIDTH).astype("float32"))
    except Exception:
        return h


@refused(r"m\.rng\.integers.*\n.*paddle\.rand")
def own_generator(m, h, x):
    return h * int(m.rng.integers(1000) >= 0)


@refused(r"default_rng\(\).*\n.*paddle\.rand")
def unseeded_generator(m, h, x):
    return h * np.random.default_rng().random()


@refused(r"h\.numpy\(\).*\n.*not known until the step runs")
def contents_that_are_caught(m, h, x):
    try:
        return h * float(h.numpy().max())
    except Exception:
        return h


@refused(r"return layer\(h\)\n`layer` cannot be read here.*\n.*x\.sum\(\) > 0")
def two_layers(m, h, x):
    layer = m.a
    if x.sum() > 0:
        layer = m.inner
    return layer(h)


@refused(r"x\.sum\(\) > 0:\n.*an exception under")
def error_that_is_caught(m, h, x):
    try:
        if x.sum() > 0:
            raise KeyError
    except KeyError:
        return h * 2
    return h


@refused(r"for v in \(h, x\) if.*\n.*not known until the step runs")
def filter_on_a_tensor(m, h, x):
    return sum([v for v in (h, x) if v.sum() > 0], h)


@refused(r"\.get\(x\.shape\[0\].*\n.*key of a dict")
def size_as_a_key(m, h, x):
    return h * {4: 2}.get(x.shape[0], 1)


@refused(r"itertools\.count\(\):\n.*use `while`")
def endless_iterator(m, h, x):
    for n in itertools.count():
        if n > turns(x):
            break
    return h


@refused(r"nn\.Linear\(WIDTH, WIDTH\).*\n.*makes a parameter")
def new_weights(m, h, x):
    return nn.Linear(WIDTH, WIDTH)(h)


@pytest.mark.parametrize(("pattern", "message"), REFUSED)
def test_a_refusal_has_the_line_and_leaves_the_model_as_it_was(pattern, message):
    model = problem(pattern).model()
    with pytest.raises(pp.Error, match=rf"test_python_meaning\.py.*{message}"):
        pp.Pipeline(model, slow_sgd(model), problem(pattern).input_spec())
    assert (model.calls, model.memory, model.log) == (0, None, [])
    assert model.rng.random() == np.random.default_rng(0).random()


def test_a_check_on_a_tensor_stops_the_step_that_fails_it():
    pipe = problem(checks).pipeline()
    with pytest.raises(pp.Error, match=r"x\.shape\[0\] > 99"):
        pipe.step(*problem(checks).batch(100))
    assert np.isfinite(pipe.step(*problem(checks).batch(3)))


def test_a_stored_value_says_why_it_is_not_there_and_does_not_stop_dynamic_mode():
    model = problem(values_that_are_only_written).model()
    pp.Pipeline(model, slow_sgd(model), problem(caches).input_spec())
    with pytest.raises(pp.Error, match="return it as a metric"):
        float(copy.deepcopy(model.aux))
    model(*map(paddle.to_tensor, problem(caches).batch(2)))
    assert float(model.aux) > 0


def test_evaluation_may_not_read_what_training_steps_would_have_written():
    def pattern(m, h, x):
        if m.training:
            m.memory = h.mean()
            return h
        return h - m.memory

    pipe = problem(pattern).pipeline()
    with pytest.raises(pp.Error, match=r"h - m\.memory\n.*another call of the forward changes"):
        pipe.evaluate(*problem(pattern).batch(2))


def test_a_function_without_source_runs_unless_it_tests_a_tensor():
    def made(body):
        return problem(eval(f"lambda m, h, x: {body}", {"F": F}))

    assert_trains_like_plain_paddle(made("F.relu(h) / x.shape[0]"))
    with pytest.raises(pp.Error, match="source cannot be found"):
        made("h if x.sum() > 0 else x").pipeline()


class Recurrent(Around):
    def __init__(self, time_major):
        super().__init__(self.recur)
        self.rnn = nn.BiRNN(nn.LSTMCell(4, 2), nn.LSTMCell(4, 2), time_major)

    def recur(self, h, x):
        h = h.reshape([-1, 2, 4])
        lengths = paddle.to_tensor([2, 1]) if self.rnn.time_major else 1 + (x[:, 0] > 0).long()
        outputs, ((_, cell), (last, _)) = self.rnn(h, sequence_length=lengths)
        return outputs.flatten(1) + cell.mean() + last.mean()


@pytest.mark.parametrize("time_major", [False, True], ids=["fixed length", "free length"])
def test_a_recurrent_layer_of_cells(time_major):
    assert_trains_like_plain_paddle(
        Problem(lambda: Recurrent(time_major), vectors), slow_sgd, samples=11, steps=2
    )
