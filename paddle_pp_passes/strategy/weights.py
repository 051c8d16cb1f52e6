"""Handing the model's tensors to the engine: each once, and again when the script writes to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from paddle_pp_passes.paddle_internals import patching
from paddle_pp_passes.runtime.changes import WeightWatch, noting_writes
from paddle_pp_passes.runtime.transport.peers import Peers


class EngineWeights:
    """Those of one engine, in the order of their first use, which is the same on all ranks."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[paddle.Tensor, Any, Any]] = {}
        """By its id: each tensor, with the `ProgramHelper` and the program that it went into."""
        patching.hold(self, noting_writes)
        self._watch_anew()

    @contextmanager
    def only_new(self, helper: Any, program: Any) -> Iterator[None]:
        """While `helper` places tensors. Those that it has placed before are out of date."""
        with _only(helper, lambda tensor: id(tensor) not in self._placed) as new:
            yield
        written = [self._placed[int(key)][0] for key in self._watch.written()]
        self._placed |= {id(tensor): (tensor, helper, program) for tensor in new}
        self._watch_anew()
        for tensor in written:
            tensor._bump_inplace_version()

    def were_written(self) -> bool:
        return bool(self._watch.written())

    def place_written(self, peers: Peers, place: Any) -> None:
        """All ranks must call this, since a distributed tensor may have to move."""
        keys = list(self._placed)
        own = [keys.index(int(key)) for key in self._watch.written()]
        for position in sorted({each for theirs in peers.gather(own) for each in theirs}):
            tensor, helper, program = self._placed[keys[position]]
            if position in own or tensor.is_dist():
                with _only(helper, lambda each, tensor=tensor: each is tensor):  # type: ignore[misc]
                    helper.init_pir(program, place)
        self._watch_anew()

    def _watch_anew(self) -> None:
        self._watch = WeightWatch({str(key): each[0] for key, each in self._placed.items()})


def initialize_lazy(parameters: Sequence[Any]) -> None:
    """If any parameter is distributed, Paddle would fill those of a `LazyGuard` with zeros."""
    for each in parameters if any(each.is_dist() for each in parameters) else ():
        if each._init_func is not None and not each._is_initialized():
            each.initialize()


@contextmanager
def _only(helper: Any, is_wanted: Callable[[Any], bool]) -> Iterator[list[paddle.Tensor]]:
    concrete = helper.concrete_program
    everything = concrete.parameters
    pairs = [pair for pair in zip(*everything, strict=True) if is_wanted(pair[0])]
    concrete.parameters = [tensor for tensor, _ in pairs], [value for _, value in pairs]
    try:
        yield concrete.parameters[0]
    finally:
        concrete.parameters = everything
