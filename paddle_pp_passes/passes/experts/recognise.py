"""Finding routed experts by dataflow, and replacing them."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.analysis.patterns.outcomes import FusionOutcome, FusionOutcomes
from paddle_pp_passes.frontend.parameter_hooks import HOOKS
from paddle_pp_passes.ir import builder, labels, ops
from paddle_pp_passes.ir.replacement import Replacement, replace_ops
from paddle_pp_passes.ir.split import readers, tensor_inputs
from paddle_pp_passes.ir.step import reached
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.ir.traits.axes import axes_of, named_axes, operand_slots
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import FREE, Operation, Value, is_float, users, value_id
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.experts import routers
from paddle_pp_passes.passes.experts.copies import (
    VIEWS,
    Copies,
    Loop,
    NotRouted,
    Unrolled,
    before,
    name_of,
)
from paddle_pp_passes.passes.experts.rebuilding import PRODUCTS
from paddle_pp_passes.passes.experts.roles import AxisRole
from paddle_pp_passes.passes.experts.sites import Site
from paddle_pp_passes.passes.experts.skipping import asks_for_tokens, is_always_reached
from paddle_pp_passes.passes.experts.stacks import Members, Stacker, members_of, outermost
from paddle_pp_passes.passes.experts.updates import ExpertUpdate, plain, term_of, update_of

_CHOOSING = frozenset({"pd_op.topk", "pd_op.argmax", "pd_op.argsort"})
_ROUTERS = _CHOOSING | {"pd_op.nonzero"}
_UNKNOWN_FORM = "no loop adds or assigns the selected rows to one result, in the same way each time"
_Try = tuple[Value, Callable[[], Copies], Callable[[Site], Value]]
"""The value to replace, how to find the experts' copies, and how to insert what replaces it."""


@register_pass
class RecogniseExperts(Pass):
    """Routed experts become a dispatch, a grouped product for each matrix, and a combine."""

    name: ClassVar[str] = "pp_recognise_experts"
    requires = (Fact.MODEL,)
    optionally_requires = (HOOKS,)
    conflicts = (Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    def run(self, unit: Unit) -> None:
        all_ops = ops.ops_of(unit.program)
        routes = any(inner.name() in _ROUTERS for op in all_ops for inner in ops.nested_ops(op))
        if routes or unit.model.stack_keys:
            unit.put(self.report, _SiteFinder(unit, all_ops).replace_all())
            routers.keep_precision(unit.program)


class _SiteFinder:
    def __init__(self, unit: Unit, all_ops: list[Operation]) -> None:
        self._unit, self._program, self._ops = unit, unit.program, all_ops
        self._harmless = {op.id() for op in all_ops if op.num_regions() and _only_computes(op)}
        others = ((at, op) for at, op in enumerate(all_ops) if op.id() not in self._harmless)
        writes = {at: own for at, op in others if (own := ops.mutated(op))}
        self._writes = list(writes)
        made = (value.get_defining_op() for own in writes.values() for value in own)
        self._stacker = Stacker(unit, {str(ops.state_name(op)) for op in made if op is not None})
        self._counts: set[int] = set()
        self._visits: dict[Members, str] = {}
        self._reached: set[int] = set()  # The ids of ops that every backward reaches.
        self._position = {op.id(): at for at, op in enumerate(all_ops)}
        self._tried: set[int] = set()  # The ids of the ops that are part of a later op's try.

    def replace_all(self) -> FusionOutcomes:
        outcomes = FusionOutcomes()
        for op in reversed(self._ops):
            is_used = any(not result.use_empty() for result in op.results())
            for old, find, insert in (
                self._tries(op) if is_used and op.id() not in self._tried else ()
            ):
                if outcome := self._replace(op, old, find, insert):
                    outcomes.insert(0, outcome)
        ops.remove_dead_ops(self._program, self._harmless)
        self._stacker.run(self._counts, self._visits)
        told = {each.layer for each in outcomes}
        for op in ops.ops_of(self._program):
            selects = any(inner.name() == "pd_op.nonzero" for inner in ops.nested_ops(op))
            if selects and labels.layer(op) not in told and _follows_a_router(op, _CHOOSING):
                told.add(labels.layer(op))
                outcomes.append(FusionOutcome("experts", labels.layer(op), _UNKNOWN_FORM))
        return outcomes

    def _replace(
        self, op: Operation, old: Value, find: Callable[[], Copies], insert: Callable[[Site], Value]
    ) -> FusionOutcome | None:
        sites: list[Site] = []

        def build() -> list[Value]:
            sites.append(site := Site(find(), op))
            new = insert(site)
            self._check(site, op, old)
            if self._unit.training and not old.stop_gradient:
                self._publish_visits(site, old)
            return [new]

        try:
            replace_ops(Replacement(op, build, [old]))
        except (NotRouted, ValueError, RuntimeError) as reason:  # Paddle refuses some dtypes.
            # Anything may be summed over an axis, such as the terms of a balancing loss.
            is_vague = ops.short_name(op) in ("sum", *PRODUCTS)
            if isinstance(reason, _NoProducts) or (is_vague and not sites[0].per_expert.products):
                return None
            return FusionOutcome("experts", labels.layer(op), str(reason).strip().splitlines()[0])
        self._tried.update(each.id() for each in sites[0].per_expert.products)
        self._counts.add(sites[0].copies.count)
        return FusionOutcome(f"{sites[0].copies.count} experts", labels.layer(op))

    def _check(self, site: Site, anchor: Operation, old: Value) -> None:
        products = site.per_expert.products
        if not products:
            raise _NoProducts
        first = min(self._position[outermost(each).id()] for each in products)
        if any(first <= at <= self._position[anchor.id()] for at in self._writes):
            raise NotRouted("a buffer is written while the experts run")
        if _has_other_uses([anchor, *map(outermost, products)], old, self._harmless):
            raise NotRouted("the model also uses what single experts compute")

    def _publish_visits(self, site: Site, old: Value) -> None:
        """Tell the updates which experts have run, if the others get no gradient."""
        if not all(asks_for_tokens(*test, site.copies) for test in site.tests):
            raise NotRouted("it may skip an expert that has tokens, which then gets no update")
        made = (each.get_defining_op() for each in site.per_expert.stacks if not each.stop_gradient)
        trains = self._unit.optimizer.trains
        stacks = {own: op for op in made if any(map(trains, own := members_of(op)))}
        if site.visited is None or not stacks:
            return
        arms = {
            outermost(op).id() for op in site.per_expert.products if outermost(op).num_regions()
        }
        for members, op in stacks.items():
            obstacle = self._stacker.obstacle(members)
            readers = {user.id() for each in operand_slots(op) for user in users(each)}
            if not readers.intersection(self._position) <= arms:
                obstacle = "their weights are also read elsewhere"
            if obstacle:
                raise NotRouted(f"it skips the experts without tokens, and {obstacle}")
        if not is_always_reached(old, self._reached):
            raise NotRouted("it skips the experts without tokens, and an `if` may skip its result")
        if len(later := users(old)) == 1:
            self._reached.add(later[0].id())
        name = reached.visits_name(next(iter(stacks))[0])
        builder.output(site.visited.astype("float32"), name)
        self._visits |= dict.fromkeys(stacks, name)

    def _tries(self, op: Operation) -> Iterator[_Try]:
        name = ops.short_name(op)
        if op.name() == ops.WHILE:
            yield from self._loop(op)
        elif name in ("add", "add_n"):
            yield from self._sum(op)
        elif name == "sum":
            axes = named_axes(op, 1, op.operand_source(0).ndim) or []
            count = op.operand_source(0).shape[axes[0]] if len(axes) == 1 else FREE
            if count > 1 and is_float(op.result(0)) and op.operand_source(0).ndim > 2:
                yield op.result(0), lambda: Copies(count), lambda site: site.summed(op)
        elif name in PRODUCTS:
            yield from self._product(op)
        else:
            for result in filter(is_float, op.results()):
                yield from self._chain(result)

    def _chain(self, result: Value) -> Iterator[_Try]:
        """Each expert takes the result so far from the one before."""
        if not plain(result).is_same(result):
            return
        updates: list[ExpertUpdate] = []
        last = result
        while (update := update_of(last)) and (not updates or update.form == updates[0].form):
            if update.previous is None:
                break
            updates.insert(0, update)
            self._tried.add(last.get_defining_op().id())
            last = update.previous
        if len(updates) > 1:
            yield result, lambda: _unrolled(updates), lambda site: site.updated(last, updates[0])

    def _sum(self, op: Operation) -> Iterator[_Try]:
        """Each expert gives a term."""
        result, terms = op.result(0), self._terms(op)
        if not is_float(result) or len(terms) < 2:
            return
        groups: dict[object, list[int]] = defaultdict(list)
        updates = list(map(term_of, terms))
        for at, (term, update) in enumerate(zip(terms, updates, strict=True)):
            if term.shape == result.shape and (update.places or _is_gated(term)):
                groups[update.form, _outline(update.rows)].append(at)
        chosen = max(groups.values(), key=len, default=[])
        others = [term for at, term in enumerate(terms) if at not in chosen]

        def insert(site: Site) -> Value:
            update = updates[chosen[0]]
            return functools.reduce(operator.add, others, site.updated(update.previous, update))

        if len(chosen) > 1:
            yield result, lambda: _unrolled([updates[at] for at in chosen]), insert

    def _terms(self, op: Operation) -> list[Value]:
        found, waiting = [], operand_slots(op)[::-1]
        while waiting:
            value = waiting.pop()
            inner, name = value.get_defining_op(), name_of(value)
            is_copy = name == "scale" and (Constants().affine(inner) or ())[1:] == (1, 0)
            is_open = value.stop_gradient == op.result(0).stop_gradient and len(readers(value)) == 1
            if is_open and (name in ("add", "add_n", "assign") or is_copy):
                self._tried.add(inner.id())
                waiting += operand_slots(inner)[: 1 if is_copy else None][::-1]
            else:
                found.append(value)
        return found

    def _loop(self, op: Operation) -> Iterator[_Try]:
        try:
            loop = Loop(op)
        except NotRouted:
            return
        for result, start, carried, following in loop.others if len(loop.others) == 1 else ():
            update = update_of(following, carried)
            if update and update.previous is not None and update.previous.is_same(carried):
                insert = functools.partial(
                    Site.updated, base=start, update=update, visited=loop.visited
                )
                yield result, lambda: loop, insert

    def _product(self, op: Operation) -> Iterator[_Try]:
        if (axes := axes_of(op)) is None:
            return
        result, slots = op.result(0), list(zip(operand_slots(op), axes.operands, strict=False))
        summed = {
            size
            for value, own in slots
            for label, size in zip(own, value.shape, strict=True)
            if label not in axes.results[0] and size > 1 and _is_gated(value, or_gate=True)
        }
        for count in summed if any(value.ndim > 2 for value, _ in slots) else ():
            yield result, functools.partial(Copies, count), lambda site: site.summed(op)
        stacks = [
            value for value, own in slots if _is_stack(value) and own[0] == axes.results[0][0]
        ]
        if stacks and result.ndim == 3 and not result.use_empty() and _follows_a_router(op):
            own = AxisRole.EXPERT, AxisRole.TOKEN, None
            yield result, lambda: Copies(result.shape[0]), lambda site: site.filled(result, own)


class _NoProducts(NotRouted):
    """Something else is summed, such as a balancing loss."""


def _unrolled(updates: Sequence[ExpertUpdate]) -> Unrolled:
    copies = Unrolled(len(updates))
    for twins in zip(*(each.values for each in updates), strict=True):
        copies.match(twins)
    return copies


def _only_computes(region: Operation) -> bool:
    """A quick test, since there may be a region for each expert."""
    kinds = {op.name(): op for op in ops.nested_ops(region)}
    return not any(
        ops.in_place_slots(op, name) or traits_of(op).has_side_effect
        for name, op in kinds.items()
        if name != ops.DETACH
    )


def _has_other_uses(start: list[Operation], result: Value, harmless: set[int]) -> bool:
    """Whether these ops would stay if nothing read `result`."""
    start = list({op.id(): op for op in start}.values())
    seen = {op.id() for op in start}
    for op in start:
        if not op.num_results() or (op.id() not in harmless and ops.mutated(op)):
            return True
        for user in (
            u for each in ops.outputs(op) if not each.is_same(result) for u in users(each)
        ):
            if user.id() not in seen:
                seen.add(user.id())
                start.append(user)
    return False


def _outline(value: Value, depth: int = 4) -> object:
    op = value.get_defining_op()
    inner = () if op is None or not depth else (_outline(v, depth - 1) for v in ops.inputs(op))
    return name_of(value), *inner


def _is_gated(value: Value, *, or_gate: bool = False) -> bool:
    name = name_of(before(value, "cast", "transpose", *VIEWS))
    return name == "multiply" or (
        or_gate and name in ("put_along_axis", "sum", "divide", "softmax")
    )


def _is_stack(value: Value) -> bool:
    op = before(value, "cast", "transpose", "assign").get_defining_op()
    members = operand_slots(op) if op is not None and ops.short_name(op) == "stack" else [None]
    made = [op] if members[0] is None else [each.get_defining_op() for each in members]
    return value.ndim == 3 and all(each is not None and ops.state_name(each) for each in made)


def _follows_a_router(op: Operation, routers: frozenset[str] = _ROUTERS) -> bool:
    """Whether the rows of `op` were put in their places by a router, and not by another layer."""
    waiting, seen = [op], set()
    scope = labels.layer(op).rpartition(".")[0] or labels.layer(op)
    while waiting:
        op = waiting.pop()
        if op.name() in routers:
            return True
        for value in tensor_inputs(op):
            made = value.get_defining_op()
            is_within = made is not None and labels.layer(made).startswith(scope)
            if made is not None and value_id(value) not in seen and is_within:
                seen.add(value_id(value))
                waiting.append(made)
    return False
