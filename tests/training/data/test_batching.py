"""How conversations of mixed lengths fall into rows and micro-batches."""

import itertools

import numpy as np
import pytest

from paddle_pp_passes.schedule import build_schedule, simulate
from paddle_pp_passes.schedule.uneven import OrderSearch
from paddle_pp_passes.training.data.batching import Arrangement, own_share, share_out, tokens_in
from paddle_pp_passes.training.data.packing import PackedRows, SeparateDocuments
from paddle_pp_passes.training.data.samples import Conversations, TokenWindows


def mixed_lengths(count, seed=0):
    return np.random.default_rng(seed).integers(20, 501, count).tolist()


def test_rows_hold_each_conversation_once_and_are_nearly_full():
    lengths = np.array(mixed_lengths(1500))
    numbers = np.repeat(np.arange(1500), lengths + 1)
    rows = PackedRows(Conversations(numbers, np.cumsum(lengths + 1), 512), range(100, 1500), 512)
    found = []
    for index in range(len(rows)):
        tokens, _, positions = rows.unpadded(index)
        own = tokens[positions == 0]
        assert len(tokens) == rows.lengths([index])[0] <= 512
        assert positions.tolist() == [n for each in own for n in range(lengths[each])]
        found += own.tolist()
    assert sorted(found) == list(range(100, 1500))
    assert lengths[100:].sum() > 0.96 * 512 * len(rows)


@pytest.mark.parametrize("arrangement", Arrangement)
def test_any_batch_fits_its_micro_batches(arrangement):
    for seed, (count, rows) in enumerate(itertools.product((1, 2, 6), (1, 2, 5))):
        for lengths in ([512] * count * rows, mixed_lengths(count * rows, seed), [7]):
            shared = share_out(lengths, arrangement, count, rows, 512)
            assert len(shared) == count
            assert max(tokens_in(each, lengths) for each in shared) <= rows * 512
            assert arrangement is Arrangement.ONE_ROW or max(map(len, shared)) <= rows
            indices = [index for each in shared for row in each for index in row]
            assert sorted(indices) == list(range(len(lengths)))


@pytest.mark.parametrize(
    ("arrangement", "padding"),
    [(Arrangement.ONE_ROW, 0), (Arrangement.SHARED_ROWS, 0.05), (Arrangement.TRIMMED, 0.15)],
)
def test_little_is_padding(arrangement, padding):
    lengths = mixed_lengths(32)
    shared = share_out(lengths, arrangement, 8, 4, 512)
    assert sum(tokens_in(each, lengths) for each in shared) <= (1 + padding) * sum(lengths)


def test_micro_batches_and_replicas_get_even_shares():
    lengths = mixed_lengths(32)
    shared = share_out(lengths, Arrangement.ONE_ROW, 8, 4, 512)
    costs = [tokens_in(each, lengths) for each in shared]
    assert max(costs) < 1.05 * min(costs)
    shared = share_out(lengths, Arrangement.ONE_ROW, 32, 1, 512)
    costs = [sum(tokens_in(each, lengths) for each in own_share(shared, n, 2)) for n in (0, 1)]
    assert max(costs) < 1.03 * min(costs)


@pytest.mark.parametrize("name", ["1F1B", "ZBH1", "ZBV"])
def test_the_order_is_nearly_the_best_of_all(name):
    schedule = build_schedule(name, 2, 6)
    search = OrderSearch(schedule)
    assert search.makespans(np.ones((1, 6)))[0] == simulate(schedule).makespan
    for seed in range(5):
        costs = np.array(mixed_lengths(6, seed), float)
        every = search.makespans(np.array(list(itertools.permutations(costs))))
        order = search.best(costs)
        assert sorted(order) == list(range(6))
        assert search.makespans(costs[None, order])[0] < min(1.02 * every.min(), every.mean())


def test_a_document_begins_after_each_end_token():
    windows = TokenWindows({"corpus": np.array([5, 6, 0, 7, 0, 0, 8, 9, 0, 5, 6, 7, 8])}, 6, None)
    documents = SeparateDocuments(windows, 0)
    positions = [documents.unpadded(index)[2].tolist() for index in range(len(documents))]
    assert positions == [[0, 1, 2, 0, 1, 0], [0, 1, 2, 0, 1, 2]]
