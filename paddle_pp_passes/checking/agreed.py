"""The results of a model's own collectives, for a reference that runs one replica at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_pp_passes.frontend.replicas import Replicas
from paddle_pp_passes.ir.distributed.collectives import Reduce

_FUNCTIONS: dict[Reduce, Any] = {
    Reduce.SUM: np.sum,
    Reduce.MAX: np.max,
    Reduce.MIN: np.min,
    Reduce.PROD: np.prod,
}


class AgreedReplicas(Replicas):
    """Runs a micro-batch on each replica, again and again until the results no longer change."""

    def __init__(self, count: int) -> None:
        super().__init__(count, 0)
        self.results: dict[tuple[int, int], np.ndarray] = {}
        """By the micro-batch's number, and the call's within it."""
        self._given: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
        self._kinds: dict[tuple[int, int], Reduce] = {}
        self._call = 0, 0

    def begin(self, replica: int, number: int) -> None:
        self.index, self._call = replica, (number, 0)

    def reduced(self, tensor: paddle.Tensor, reduce: Reduce) -> paddle.Tensor:
        call, own = self._call, tensor.numpy()
        self._call, self._kinds[call] = (call[0], call[1] + 1), reduce
        self._given[call].append(own)
        return paddle.to_tensor(self.results.get(call, own), place=tensor.place)

    def settle(
        self,
        layer: paddle.nn.Layer,
        microbatches: Sequence[tuple[int, int]],
        run: Callable[[int, int], object],
    ) -> None:
        """A micro-batch is a replica and a number. Leaves `layer`'s buffers as they were."""
        tables = [each._buffers for each in layer.sublayers(include_self=True)]
        first = [dict(table) for table in tables]
        before = dict.fromkeys(range(self.count), first)
        for number in sorted({number for _, number in microbatches}):
            after, is_settled = dict(before), False
            while not is_settled:
                self._given.clear()
                for replica in (replica for replica, own in microbatches if own == number):
                    for table, held in zip(tables, before[replica], strict=True):
                        table.update({k: v if v is None else v.clone() for k, v in held.items()})
                    run(replica, number)
                    after[replica] = [dict(table) for table in tables]
                found: dict[tuple[int, int], np.ndarray] = {
                    call: _FUNCTIONS[self._kinds[call]](arrays, 0).astype(arrays[0].dtype)
                    for call, arrays in self._given.items()
                }
                is_settled = all(
                    call in self.results and self.results[call].tobytes() == each.tobytes()
                    for call, each in found.items()
                )
                self.results |= found
            if not self.results:
                break
            before = after
        for table, held in zip(tables, first, strict=True):
            table.update(held)
