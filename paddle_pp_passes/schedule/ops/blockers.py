"""For every op, the gathers that it still waits for, directly or through other ops."""

from __future__ import annotations

from collections import Counter

from paddle_pp_passes.schedule.ops.graph import OpGraph

_NONE, _SEVERAL = -1, -2


class Blockers:
    """Tracks whether each op waits for no gather, for one, or for several.

    An op's state changes at most twice, so taking all the gathers is linear in the graph.
    """

    def __init__(self, graph: OpGraph) -> None:
        self._graph = graph
        self._blocker: list[int] = []
        self._votes: list[Counter[int]] = []  # The blockers of each node's needs.
        self.unblocked_seconds = [0.0] * len(graph.nodes)
        """By gather: the time of the ops that wait for it alone."""
        for index, needs in enumerate(graph.needs):
            blockers = [index] if graph.is_gather[index] else [self._blocker[n] for n in needs]
            self._votes.append(Counter(each for each in blockers if each != _NONE))
            self._blocker.append(_verdict(self._votes[-1]))
            if self._blocker[-1] >= 0 and not graph.is_gather[index]:
                self.unblocked_seconds[self._blocker[-1]] += graph.nodes[index].seconds
        self._stuck_readers = [
            sum(self._blocker[reader] == _SEVERAL for reader in readers)
            for readers in graph.readers
        ]

    def is_clear(self, index: int) -> bool:
        return self._blocker[index] == _NONE

    def is_self_sufficient(self, gather: int) -> bool:
        """Whether all its readers can run, and so release it, without another gather."""
        return not self._stuck_readers[gather]

    def take(self, gather: int) -> tuple[list[int], set[int]]:
        """Returns the ops that now wait for nothing, and the gathers that now unblock more."""
        cleared, improved = [], set()
        self._blocker[gather] = _NONE
        changes = [(gather, gather, _NONE)]
        for changed, old, new in changes:
            for user in self._graph.users[changed]:
                before, after = self._blocker[user], self._recount(user, old, new)
                if after == before:
                    continue
                changes.append((user, before, after))
                if before == _SEVERAL:
                    for read in self._graph.nodes[user].reads:
                        self._stuck_readers[read] -= 1
                if after == _NONE:
                    cleared.append(user)
                else:
                    self.unblocked_seconds[after] += self._graph.nodes[user].seconds
                    improved.add(after)
        return cleared, improved

    def _recount(self, index: int, old: int, new: int) -> int:
        votes = self._votes[index]
        votes[old] -= 1
        if not votes[old]:
            del votes[old]
        if new != _NONE:
            votes[new] += 1
        self._blocker[index] = _verdict(votes)
        return self._blocker[index]


def _verdict(votes: Counter[int]) -> int:
    return _SEVERAL if len(votes) > 1 else next(iter(votes), _NONE)
