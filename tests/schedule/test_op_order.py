"""The list scheduler, on plain graphs."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_pp_passes.errors import ScheduleError, ScheduleMemoryError
from paddle_pp_passes.schedule.ops import NodeKind, OpGraph, OpNode, choose_loads, order_ops

INPUT, COMPUTE, GATHER, REDUCE, OUTPUT = NodeKind
POLICIES = ["prefetch", "fast_free", "least_memory"]
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@st.composite
def graphs(draw):
    nodes = []
    for index in range(draw(st.integers(0, 25))):
        kind = draw(st.sampled_from([*NodeKind, COMPUTE, COMPUTE, GATHER]))
        is_source = kind in (INPUT, GATHER) or not index
        earlier = st.just([]) if is_source else st.lists(st.integers(0, index - 1), max_size=3)
        size, reads, after = draw(st.integers(0, 50)), draw(earlier), draw(earlier)[:1]
        nodes.append(OpNode(kind, draw(st.integers(0, 9)), size, tuple(reads), tuple(after)))
    return nodes


def most_gathered(nodes, order):
    """From each gather's interval, with none of the scheduler's own code."""
    at = {index: position for position, index in enumerate(order)}
    held = [0] * len(order)
    for index, node in enumerate(nodes):
        if node.kind is GATHER:
            readers = [i for i, other in enumerate(nodes) if index in other.reads]
            is_kept = any(nodes[reader].kind is OUTPUT for reader in readers)
            last = len(order) - 1 if is_kept else max(at[i] for i in (index, *readers))
            for position in range(at[index], last + 1):
                held[position] += node.nbytes
    return max(held, default=0)


@SEEDED
@given(graphs(), st.integers(0, 150) | st.just(math.inf), st.sampled_from(POLICIES))
def test_every_order_is_topological_and_within_budget(nodes, budget, policy):
    graph = OpGraph(nodes)
    try:
        order = order_ops(graph, policy, budget)
    except ScheduleMemoryError as refusal:
        assert refusal.least[0] > budget
        (budget,) = refusal.least
        order = order_ops(graph, policy, budget)
        with pytest.raises(ScheduleMemoryError):
            order_ops(graph, policy, budget - 1)
    assert sorted(order) == list(range(len(nodes)))
    for position, index in enumerate(order):
        assert {*nodes[index].reads, *nodes[index].after} <= set(order[:position])
    assert graph.simulate(order).gathered_bytes == most_gathered(nodes, order) <= budget


@SEEDED
@given(st.lists(st.sets(st.integers(1, 8), max_size=3), max_size=30), st.integers(0, 20))
def test_ops_that_each_fit_can_always_be_ordered(buckets, spare):
    steps = [{size: size for size in step} for step in buckets]
    budget = max(map(sum, buckets), default=0) + spare
    loads, served = choose_loads(steps, budget)
    assert [{loads[load] for load in step.values()} for step in served] == buckets
    if budget >= sum(set().union(*buckets)):
        assert len(loads) == len(set(loads))
    nodes = [OpNode(GATHER, 1, size) for size in loads]
    nodes += [OpNode(COMPUTE, 1, 0, tuple(step.values())) for step in served]
    for policy in POLICIES:
        assert most_gathered(nodes, order_ops(OpGraph(nodes), policy, budget)) <= budget


def layers(count):
    nodes = [OpNode(INPUT, nbytes=1)]
    for _ in range(count):
        nodes += [OpNode(GATHER, 1, 10), OpNode(COMPUTE, 2, 1, (len(nodes) - 1, len(nodes)))]
    return OpGraph(nodes)


def test_prefetch_hides_gathers_until_the_budget_leaves_only_fast_free():
    graph = layers(10)
    outcomes = {b: graph.simulate(order_ops(graph, "prefetch", b)) for b in (10, 20, 100)}
    assert [each.exposed_seconds for each in outcomes.values()] == [10, 1, 1]
    assert [each.gathered_bytes for each in outcomes.values()] == [10, 20, 100]
    assert order_ops(graph, "prefetch", 10) == order_ops(graph, "fast_free", 100)


def test_each_policy_picks_its_own_first_gather():
    nodes = [OpNode(GATHER, 1, 10), OpNode(GATHER, 1, 10), OpNode(GATHER, 1, 1)]
    nodes += [OpNode(COMPUTE, seconds, 1, (gather,)) for gather, seconds in enumerate((1, 9, 1))]
    assert [order_ops(OpGraph(nodes), policy)[0] for policy in POLICIES[:2]] == [1, 0]
    nodes[5] = nodes[5]._replace(nbytes=0)
    assert order_ops(OpGraph(nodes), "least_memory")[0] == 2


def test_fast_free_puts_off_a_gather_that_would_wait_for_another():
    held, other = 0, 1
    nodes = [OpNode(GATHER, 1, 10), OpNode(GATHER, 1, 10)]
    nodes += [OpNode(COMPUTE, 1, 1, reads) for reads in ((held,), (other,), (held, 2, 3))]
    graph = OpGraph(nodes)
    for policy in ("fast_free", "prefetch"):
        assert order_ops(graph, policy, 10) == [other, 3, held, 2, 4]


def test_fast_free_runs_reductions_and_outputs_once_they_are_ready():
    nodes = [OpNode(GATHER, 1, 10), OpNode(COMPUTE, 1, 5, (0,)), OpNode(COMPUTE, 1, 5, (0, 1))]
    nodes += [OpNode(REDUCE, 1, 1, (1,)), OpNode(OUTPUT, reads=(3,)), OpNode(OUTPUT, reads=(2,))]
    assert order_ops(OpGraph(nodes), "fast_free") == [0, 1, 3, 4, 2, 5]


def test_least_memory_finishes_one_branch_before_it_opens_the_next():
    nodes = [OpNode(COMPUTE, 1, 100), OpNode(COMPUTE, 1, 100)]
    nodes += [OpNode(COMPUTE, 1, 1, (0,)), OpNode(COMPUTE, 1, 1, (1,))]
    graph = OpGraph(nodes)
    assert graph.simulate(order_ops(graph, "least_memory")).peak_bytes == 101


@pytest.mark.parametrize("node", [OpNode(COMPUTE, reads=(1,)), OpNode(GATHER, after=(0,))])
def test_a_malformed_graph_is_refused(node):
    with pytest.raises(ScheduleError, match="node 1"):
        OpGraph([OpNode(COMPUTE), node])
