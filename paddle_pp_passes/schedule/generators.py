"""The schedules that follow from the sizes alone. Each generator gives one rank's row."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence

from paddle_pp_passes.schedule.actions import Action, B, Cell, F, I, Kind, Overlap, Schedule, W
from paddle_pp_passes.schedule.stages import check_sizes, count_ranks

RowGenerator = Callable[[int, int, int, int], list[Cell]]  # rank, ranks, micro-batches, chunks


def generate(name: str, row: RowGenerator, ranks: int, microbatches: int, chunks: int) -> Schedule:
    rows = (row(rank, ranks, microbatches, chunks) for rank in range(ranks))
    return Schedule(name, tuple(map(tuple, rows)))


class _RowWriter:
    """Writes a row, numbering each stage's forwards and backwards in order.

    Actions past the last micro-batch are left out. So a pattern that needs many micro-batches
    can be written for that many, and serves fewer: removing a micro-batch cannot deadlock.
    """

    def __init__(self, microbatches: int) -> None:
        self.cells: list[Cell] = []
        self._microbatches = microbatches
        self._started: Counter[tuple[int, bool]] = Counter()
        self._deferred: deque[Action] = deque()

    def run(self, *jobs: tuple[int, Kind], times: int = 1) -> None:
        """Append (stage, kind) jobs. A W is the stage's oldest one that an I left behind."""
        for _ in range(times):
            for stage, kind in jobs:
                self._append(self._oldest_w(stage) if kind is W else self._next(stage, kind))

    def overlap(self, forward_stage: int, backward_stage: int) -> None:
        pair = Overlap(self._next(forward_stage, F), self._next(backward_stage, B))
        if all(map(self._exists, pair)):
            self.cells.append(pair)
        else:
            for action in pair:
                self._append(action)

    def catch_up(self, stage: int | None = None) -> None:
        """Run every deferred W, or those of one stage, oldest first."""
        for action in [a for a in self._deferred if stage in (None, a.stage)]:
            self._append(self._oldest_w(action.stage))

    def oldest_deferred(self) -> tuple[int, Kind]:
        return self._deferred[0].stage, W

    def _next(self, stage: int, kind: Kind) -> Action:
        microbatch = self._started[stage, kind is F]
        self._started[stage, kind is F] = microbatch + 1
        if kind is I:
            self._deferred.append(Action(stage, W, microbatch))
        return Action(stage, kind, microbatch)

    def _oldest_w(self, stage: int) -> Action:
        action = next(action for action in self._deferred if action.stage == stage)
        self._deferred.remove(action)
        return action

    def _exists(self, action: Action) -> bool:
        return (action.microbatch or 0) < self._microbatches

    def _append(self, action: Action) -> None:
        if self._exists(action):
            self.cells.append(action)


def f_then_b(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """GPipe: every forward, then every backward."""
    return [Action(rank, kind, m) for kind in (F, B) for m in range(microbatches)]


def looped_bfs(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """Breadth first: a chunk runs all its forwards at once, and the backwards mirror them."""
    jobs = [(chunk * ranks + rank, m) for chunk in range(chunks) for m in range(microbatches)]
    return [*(Action(s, F, m) for s, m in jobs), *(Action(s, B, m) for s, m in reversed(jobs))]


def one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """Warm up with one forward per later rank, then alternate forwards and backwards."""
    return _alternate(rank, ranks, microbatches, chunks, lead=1)


def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """1F1B with twice the warm-up, which hides transfers: VPP, or Eager1F1B for one chunk."""
    return _alternate(rank, ranks, microbatches, chunks, lead=2)


def zero_bubble(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """1F1B in which rank r keeps r Ws back, to fill the cool-down: ZBH1 for one chunk."""
    return _alternate(rank, ranks, microbatches, chunks, lead=1, w_lag=rank)


def paired(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """`interleaved` with one more forward ahead, so that no backward needs the one it runs with."""
    return _alternate(rank, ranks, microbatches, chunks, lead=2, in_pairs=True)


def _alternate(
    rank: int,
    ranks: int,
    microbatches: int,
    chunks: int,
    lead: int,
    w_lag: int | None = None,
    *,
    in_pairs: bool = False,
) -> list[Cell]:
    # Micro-batches pass through a chunk in rounds of at least `ranks`, as even as possible.
    count = max(1, microbatches // ranks)
    rounds = [len(range(first, microbatches, count)) for first in range(count)]
    stages = range(rank, ranks * chunks, ranks)
    forwards = [stage for size in rounds for stage in stages for _ in range(size)]
    backwards = [stage for size in rounds for stage in reversed(stages) for _ in range(size)]
    warm_up = (chunks - 1) * rounds[0] + lead * (ranks - 1 - rank) + in_pairs

    row = _RowWriter(microbatches)
    row.run(*((stage, F) for stage in forwards[:warm_up]))
    for step, stage in enumerate(backwards):
        if warm_up + step < len(forwards):
            if in_pairs:
                row.overlap(forwards[warm_up + step], stage)
                continue
            row.run((forwards[warm_up + step], F))
        row.run((stage, B if w_lag is None else I))
        if w_lag is not None and step >= w_lag:
            row.run(row.oldest_deferred())
    row.catch_up()
    return row.cells


def zero_bubble_v(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """ZB-V: no bubble within 1F1B's memory, if F, I and W take equally long."""
    down, up, inward = rank, 2 * ranks - 1 - rank, ranks - rank
    steady = max(microbatches, 2 * ranks - 1) - ranks
    row = _RowWriter(microbatches)
    # Warm-up: until the first micro-batch comes back up, then until its gradient does.
    row.run((down, F), times=2 * inward - 1)
    row.run((up, F), (down, F), times=rank)
    row.run((up, F), (up, I), (up, W), times=inward)
    # Steady state; its last forwards on the way down are past the end, and drop out.
    row.run((down, F), (down, I), (down, W), (up, F), (up, I), (up, W), times=steady)
    # Cool-down: gradients first, so that the ranks behind are not kept waiting.
    row.run((down, I), (up, I), times=rank)
    row.run((down, I), (down, W), times=inward)
    row.catch_up(stage=up)
    row.catch_up()
    return row.cells


def dual_pipe_v(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Cell]:
    """DualPipe folded into a V: in the steady state each forward is paired with a backward."""
    down, up, inner_ranks = rank, 2 * ranks - 1 - rank, ranks - 1 - rank
    steady = max(microbatches, 2 * ranks) - 2 * ranks + rank + 1
    row = _RowWriter(microbatches)
    # Warm-up.
    row.run((down, F), times=2 * inner_ranks)
    row.run((down, F), (up, F), times=rank + 1)
    row.run((up, I), (up, W), (up, F), times=inner_ranks)
    # Steady state. At the tip of the V the first pair stays apart: its gradient comes late.
    for step in range(steady):
        if step == inner_ranks == 0:
            row.run((down, F), (up, B))
        else:
            row.overlap(down, up)
        row.overlap(up, down)
    for _ in range(inner_ranks):
        row.run((up, B))
        row.overlap(up, down)
    # Cool-down: the later half of the backwards is split, and its Ws fill the drain.
    for step, stage in enumerate([up, down] * (rank + 1)):
        row.run((stage, B if step <= rank else I))
    for _ in range(inner_ranks):
        row.run(row.oldest_deferred(), (down, I))
    row.catch_up()
    return row.cells


def forward_only(placement: Sequence[int], microbatches: int) -> Schedule:
    """The schedule of evaluation, for any placement, with one micro-batch in flight per rank."""
    ranks = count_ranks(placement)
    check_sizes(len(placement), microbatches)
    rows: list[list[Action]] = [[] for _ in range(ranks)]
    waiting = deque(range(microbatches))
    next_stage: dict[int, int] = {}  # by micro-batch in flight, oldest first
    while waiting or next_stage:
        if waiting and len(next_stage) < ranks:
            next_stage[waiting.popleft()] = 0
        busy = set()
        for microbatch, stage in list(next_stage.items()):
            if placement[stage] not in busy:
                busy.add(placement[stage])
                rows[placement[stage]].append(Action(stage, F, microbatch))
                next_stage[microbatch] += 1
                if stage + 1 == len(placement):
                    del next_stage[microbatch]
    return Schedule("forward-only", tuple(map(tuple, rows)), training=False)
