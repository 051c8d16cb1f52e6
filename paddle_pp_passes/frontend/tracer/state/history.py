"""What is left of a trace in Python's state, and what later traces of that model must know."""

from __future__ import annotations

from typing import Any, NoReturn

import paddle

from paddle_pp_passes.errors import RunError
from paddle_pp_passes.frontend.tracer import numbers
from paddle_pp_passes.frontend.tracer.failures import Refusal
from paddle_pp_passes.frontend.tracer.flow import runtime
from paddle_pp_passes.frontend.tracer.flow.conversion import Conversions
from paddle_pp_passes.frontend.tracer.state import heap
from paddle_pp_passes.frontend.tracer.state.heap import Place, has_type
from paddle_pp_passes.frontend.tracer.state.watch import Undecided, Watch


class Unavailable(paddle.pir.Value):
    """Takes the place of a traced value that a forward has stored. Its program will not last."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RunError(
            "a forward stored this tensor, and a compiled step keeps no such values; "
            "return it as a metric, or keep it in a buffer"
        )

    __bool__ = __float__ = __int__ = __array__ = item = numpy = tolist = _refuse

    def __add__(self, other: object) -> object:
        """So that a running sum does not stop the forward in dynamic mode."""
        return self

    def __repr__(self) -> str:
        return "<a tensor that a compiled forward stored>"

    __str__ = __repr__

    def __deepcopy__(self, _: object) -> Unavailable:
        return self

    def __reduce_ex__(self, _: object) -> tuple[type, tuple[()]]:
        return Unavailable, ()


class History:
    def __init__(self) -> None:
        self.conversions = Conversions(runtime)
        self.changing: set[Place] = set()
        """Where the script has changed a number."""
        self.fixed: set[Place] = set()
        """Those of them whose number an op needs when it is built."""
        self._stale: dict[Place, Any] = {}
        """What each step should have written again, with the item that the trace left there."""
        self._stale_holders: dict[int, Any] = {}

    def check_read(self, place: Place, item: Any) -> None:
        is_stale = place in self._stale and heap.is_same(self._stale[place], item)
        if is_stale or id(item) in self._stale_holders or has_type(item, Unavailable):
            raise Refusal.here(
                f"it reads {place.key!r}, which another call of the forward changes, and a "
                "compiled step runs no Python; keep it in a buffer"
            )

    def settle(self, watch: Watch) -> None:
        """After the last try. Plain values stay as the forward wrote them, and no traced one."""
        for place, item in watch.before.changed_places().items():
            is_read = place in watch.read_places
            if _holds_traced(item):
                is_restored = is_read or _hides_a_buffer(place)
                place.put(watch.before.places[place] if is_restored else Unavailable())
            elif _hides_a_buffer(place):
                place.put(heap.MISSING)
            elif place in watch.accumulated and not is_read:
                self._stale[place] = item
        self._stale_holders |= {key: holder for key, (holder, _) in watch.lost.items()}
        for holder, before, after in list(watch.before.changed_holders()):
            traced = [key for key, item in after.items() if _holds_traced((key, item))]
            if id(holder) not in watch.read_holders:
                self._stale_holders[id(holder)] = holder
            if traced and (id(holder) in watch.read_holders or not heap.has_places(holder)):
                heap.restore(holder, before)
            else:
                for key in traced:
                    heap.put(holder, key, Unavailable())


def _holds_traced(item: Any) -> bool:
    kinds = paddle.pir.Value, numbers.Deferred, Undecided
    found = (each for each in heap.reachable([item]) if not has_type(each, Unavailable))
    return any(has_type(each, kinds) for each in found)


def _hides_a_buffer(place: Place) -> bool:
    return has_type(place.holder, dict) and place.key in place.holder.get("_buffers", ())
