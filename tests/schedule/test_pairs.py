"""Pairs of a forward and a backward: their turns, their lowering, and `auto`'s choice of them."""

from itertools import combinations
from random import Random

import pytest

from paddle_pp_passes.schedule import (
    Kind,
    Schedule,
    add_send_recv,
    build_schedule,
    generators,
    validate,
)
from paddle_pp_passes.schedule.actions import parse_cell
from paddle_pp_passes.schedule.auto import fitting, portfolio
from paddle_pp_passes.schedule.auto.fitting import Option, fit
from paddle_pp_passes.schedule.auto.workload import JobCost, StageCost, Workload
from paddle_pp_passes.schedule.interleaving import Phase, in_sequence, interleave, timed
from paddle_pp_passes.schedule.pairs import without_deadlocks
from paddle_pp_passes.schedule.stages import candidate_placements


def chain(compute, exchange, count=4):
    return (*[Phase(compute, exchange, awaits=True)] * count, Phase(0.0, awaits=True))


def schedule_of(*rows):
    return Schedule("mine", tuple(tuple(map(parse_cell, row.split())) for row in rows))


def test_equal_phases_hide_all_but_the_last_exchange():
    assert in_sequence(chain(1, 1), chain(1, 1)).seconds == 16
    assert interleave(chain(1, 1), chain(1, 1), 0.01).seconds == 9


def test_the_order_is_near_the_best_of_all():
    random, ratios = Random(0), []
    for _ in range(40):
        jobs = tuple(
            tuple(Phase(random.random(), random.random(), random.random() < 0.8) for _ in range(5))
            for _ in range(2)
        )
        orders = ([int(at in own) for at in range(10)] for own in combinations(range(10), 5))
        best = min(timed(jobs, order).seconds for order in orders)
        ratios.append(interleave(*jobs, 0.0).seconds / best)
    assert max(ratios) < 1.1
    assert sum(ratios) / len(ratios) < 1.01


def test_turns_keep_to_the_hosts_waits_and_to_shared_states():
    first, second = list(chain(1, 1)), list(chain(1, 1))
    first[1] = first[1]._replace(follows_at_once=True)
    second[1] = second[1]._replace(after=4)
    order = [turn[:2] for turn in interleave(tuple(first), tuple(second), 0.01).turns]
    assert order.index((0, 1)) == order.index((0, 0)) + 1
    assert order.index((1, 1)) > order.index((0, 3))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("microbatches", [1, 3, 8, 13])
def test_generated_pairs_all_survive_lowering(ranks, microbatches):
    sizes = ranks, microbatches
    looped = [generators.generate("paired", generators.paired, *sizes, n) for n in (1, 2)]
    for schedule in (build_schedule("DualPipeV", *sizes), *looped):
        validate(lowered := add_send_recv(schedule, keeps_pairs=True))
        assert without_deadlocks(lowered) == lowered
        assert not add_send_recv(schedule).pairs
        if ranks == 1 or microbatches % ranks == 0 or schedule.name == "DualPipeV":
            assert lowered.pairs == schedule.pairs


def test_a_pair_receives_first_and_sends_last_unless_it_would_deadlock():
    schedule = schedule_of(
        "(0F0;0B0)OVERLAP_F_B 0F1 (0F2;0B1)OVERLAP_F_B 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"
    )
    assert " ".join(map(str, add_send_recv(schedule, keeps_pairs=True).rows[0])) == (
        "0F0 0SEND_F0 0RECV_B0 0B0 0F1 0SEND_F1 0RECV_B1 (0F2;0B1)OVERLAP_F_B 0SEND_F2 0RECV_B2 0B2"
    )


def fitted(ranks, chunks, room, exchange=1.0, switch_seconds=0.0):
    f, b = JobCost(4 + 4 * exchange, 1, 1), JobCost(8 + 4 * exchange, 0, -1)
    stage = StageCost(f, JobCost(4 + 4 * exchange, 0, -0.5), JobCost(4, 0, -0.5), b)
    phases = chain(1, exchange), chain(1, exchange), (Phase(4),), chain(2, exchange)
    stages = ranks * chunks
    workload = Workload((stage,) * stages, 0.1, 16, ranks > 1, (phases,) * stages, switch_seconds)
    options = tuple(Option(each, (room,) * ranks) for each in candidate_placements(ranks, stages))
    return fit(workload, options, 0.02)


@pytest.mark.parametrize(
    ("ranks", "chunks", "tight", "room"),
    [(1, 1, 1, 1.5), (2, 1, 2, 4), (2, 2, 3, 6), (4, 2, 7, 10)],
)
def test_auto_pairs_only_within_the_memory(ranks, chunks, tight, room):
    lean, fast = fitted(ranks, chunks, tight), fitted(ranks, chunks, room)
    validate(fast.schedule)
    assert max(lean.peaks) <= tight
    assert max(fast.peaks) <= room
    assert fast.makespan < 0.85 * 16 * chunks * 20 < lean.makespan
    assert {action.kind for pair in fast.schedule.pairs for action in pair} == {Kind.F, Kind.B}


def test_auto_does_not_pair_where_the_turns_cost_more_than_they_hide():
    assert not fitted(1, 1, 4, exchange=0.01, switch_seconds=0.1).schedule.pairs


def test_a_search_is_not_repeated_with_the_same_budget(monkeypatch):
    searched, search = [], fitting._search

    def counted(workload, attempt, effort):
        searched.append((attempt.option, attempt.is_split))
        return search(workload, attempt, effort)

    monkeypatch.setattr(fitting, "_search", counted)
    monkeypatch.setattr(portfolio, "_MOST_VISITS", 1000)  # As if the problem were huge.
    fitted(7, 2, 9)
    assert searched and len(searched) == len(set(searched))
