"""How a model is called: its arguments, which of them are tensors, and its loss function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.static import InputSpec

from paddle_pp_passes.errors import ConfigError, DataError
from paddle_pp_passes.frontend import nested
from paddle_pp_passes.frontend.returned import CountedLabels, Returned
from paddle_pp_passes.ir.step import state
from paddle_pp_passes.ir.values import FREE, TensorType, dtype_name

LABELS = "labels"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class BoundedSpec(InputSpec):
    """An input whose free sizes have a known bound, so that it can be planned for like a fixed one.

    Memory is estimated for the `largest` shape, and time for the `typical` one.
    """

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: str,
        name: str | None,
        largest: Sequence[int],
        typical: Sequence[int] | None = None,
    ) -> None:
        super().__init__(list(shape), dtype, name)
        self.largest, self.typical = tuple(largest), tuple(typical or largest)


@dataclass(frozen=True)
class Argument:
    """One argument of the model or of the loss."""

    name: str
    spec: Any
    """Nested `InputSpec`s and constants."""
    by_keyword: bool
    is_label: bool
    has_default: bool = False

    @property
    def specs(self) -> dict[str, InputSpec]:
        found = nested.leaves(self.spec, self.name)
        return {path: leaf for path, leaf in found if isinstance(leaf, InputSpec)}


class _Call(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


class Signature:
    """The compiled program takes the arguments' tensors as one flat list, its inputs."""

    is_for_prediction = False

    def __init__(
        self,
        arguments: Sequence[Argument],
        loss: Callable[..., object] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        self.arguments, self.loss, self.ignore_index = tuple(arguments), loss, ignore_index
        specs = [(each, *item) for each in arguments for item in each.specs.items()]
        if not specs:
            raise ConfigError("input_spec must hold at least one paddle.static.InputSpec")
        self.input_names = tuple(path for _, path, _ in specs)
        self.input_types = tuple(_tensor_type(spec) for _, _, spec in specs)
        bounded = {
            state.input_name(index): spec
            for index, (_, _, spec) in enumerate(specs)
            if isinstance(spec, BoundedSpec)
        }
        self.largest_shapes = {feed: spec.largest for feed, spec in bounded.items()}
        self.typical_shapes = {feed: spec.typical for feed, spec in bounded.items()}
        self.is_bounded = all(
            kind.is_static or state.input_name(index) in bounded
            for index, kind in enumerate(self.input_types)
        )
        """Whether the most that a step can need is known before it has a batch."""
        labels = [i for i, (argument, _, _) in enumerate(specs) if argument.is_label] or [
            i
            for i, (_, path, spec) in enumerate(specs)
            if LABELS in (path, spec.name) or path.endswith(f"[{LABELS!r}]")
        ]
        self.labels = labels[0] if labels else None
        """Which input holds the labels, if that is known."""
        if ignore_index is not None and self.labels is None:
            raise ConfigError(
                f"ignore_index needs an argument named {LABELS!r}, or a loss with label_spec; "
                f"the arguments are {', '.join(self.input_names)}"
            )

    @classmethod
    def of(
        cls,
        layer: object,
        input_spec: object,
        loss: Callable[..., object] | None = None,
        label_spec: object = None,
        ignore_index: int | None = None,
    ) -> Signature:
        """From the arguments of `Pipeline`."""
        if isinstance(input_spec, Signature):
            return input_spec
        if loss is not None and not callable(loss):
            raise ConfigError(f"loss must be a function or a layer, not {type(loss).__name__}")
        if loss is None and label_spec is not None:
            raise ConfigError("label_spec describes the arguments of loss, and no loss is given")
        if ignore_index is not None and not isinstance(ignore_index, (int, np.integer)):
            raise ConfigError(f"ignore_index must be a whole number, not {ignore_index!r}")
        arguments = list(_model_arguments(layer, input_spec))
        arguments += _label_arguments(label_spec, {each.name for each in arguments})
        return cls(arguments, loss, None if ignore_index is None else int(ignore_index))

    def call(self, layer: paddle.nn.Layer, inputs: Sequence[Any]) -> Returned:
        """Run the model and the loss, in either mode."""
        inputs, counted = self._count_labels(inputs)
        model, labels = self._bind(inputs)
        output = layer(*model.args, **model.kwargs)
        if self.loss is not None:
            output = self.loss(output, *labels.args, **labels.kwargs)
        return Returned(output, counted)

    def _count_labels(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], CountedLabels | None]:
        if self.ignore_index is None or self.labels is None:
            return inputs, None
        labels = inputs[self.labels]
        counted = CountedLabels((labels != self.ignore_index).astype("int64").sum())
        to_stand_in = int(self.ignore_index == 0) - self.ignore_index
        changed = list(inputs)
        changed[self.labels] = labels + counted.are_stand_ins.astype(labels.dtype) * to_stand_in
        return changed, counted

    def _bind(self, inputs: Sequence[Any]) -> tuple[_Call, _Call]:
        remaining = iter(inputs)
        calls = _Call([], {}), _Call([], {})
        for argument in self.arguments:
            value = nested.map_leaves(
                lambda leaf: next(remaining) if isinstance(leaf, InputSpec) else leaf, argument.spec
            )
            if argument.by_keyword:
                calls[argument.is_label].kwargs[argument.name] = value
            else:
                calls[argument.is_label].args.append(value)
        return calls

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> dict[str, Any]:
        """A caller's arguments by name. Positional ones fill the places that keywords leave."""
        names = [argument.name for argument in self.arguments]
        if unknown := [name for name in kwargs if name not in names]:
            raise DataError(f"{what} has {unknown[0]!r}, but input_spec has {', '.join(names)}")
        places = [name for name in names if name not in kwargs]
        if len(args) > len(places):
            raise self._miscount(len(args) + len(kwargs), what)
        return dict(zip(places, args, strict=False)) | dict(kwargs)

    def inputs(self, given: Mapping[str, Any], what: str) -> list[Any]:
        """The tensors among the arguments that `match` found. Constants may be left out."""
        found: list[Any] = []
        for argument in self.arguments:
            if argument.name in given:
                found += _tensors(argument.spec, given[argument.name], f"{what}: {argument.name}")
            elif argument.specs:
                raise self._miscount(len(given), what)
        return found

    def _miscount(self, given: int, what: str) -> DataError:
        names = [argument.name for argument in self.arguments if argument.specs]
        return DataError(
            f"{what} needs {len(names)} arrays, as input_spec has ({', '.join(names)}); got {given}"
        )

    def for_prediction(self, given: Collection[str]) -> Signature:
        """The model alone, without the optional tensors that are not `given`, such as labels."""
        kept: list[Argument] = []
        for index, each in enumerate(self.arguments):
            is_left_out = each.has_default and each.specs and each.name not in given
            if not each.is_label and not is_left_out:
                kept.append(replace(each, by_keyword=each.by_keyword or len(kept) < index))
        if not any(each.specs for each in kept):
            raise self._miscount(len(given), "the batch")
        signature = Signature(kept)
        signature.is_for_prediction = True
        if self.loss is None and signature.labels is not None:  # The model may return its loss.
            signature.ignore_index = self.ignore_index
        return signature

    def describe(self) -> list[str]:
        """What ranks must agree on: each input's type, and each constant that is plain."""
        pairs = zip(self.input_names, self.input_types, strict=True)
        leaves = (pair for each in self.arguments for pair in nested.leaves(each.spec, each.name))
        constants = [pair for pair in leaves if isinstance(pair[1], (int, float, str))]
        return [f"{name}: {value}" for name, value in (*pairs, *constants)]


def layers_of(*roots: object) -> list[paddle.nn.Layer]:
    """All that a call may run: those of the model, and those of a loss that is a layer."""
    layers = (each for each in roots if isinstance(each, paddle.nn.Layer))
    return [layer for root in layers for layer in root.sublayers(include_self=True)]


def _model_arguments(layer: object, input_spec: object) -> Iterator[Argument]:
    forward = getattr(layer, "forward", None)
    parameters = dict(inspect.signature(forward).parameters) if callable(forward) else {}
    optional = {name for name, p in parameters.items() if p.default is not p.empty}
    if isinstance(input_spec, Mapping):
        # In the model's order, which a caller who gives them by position has in mind.
        known = [name for name in parameters if name in input_spec]
        for name in dict.fromkeys([*known, *input_spec]):
            has_default = name in optional or name not in parameters
            yield Argument(str(name), input_spec[name], True, False, has_default)
        return
    positional = [name for name, p in parameters.items() if p.kind in _POSITIONAL]
    for index, spec in enumerate(_as_list(input_spec)):
        name = positional[index] if index < len(positional) else f"argument {index}"
        if isinstance(spec, InputSpec) and spec.name != name and spec.name in parameters:
            raise ConfigError(
                f"input_spec[{index}] is named {spec.name!r}, but in that position "
                f"{type(layer).__name__} takes {name!r}; give input_spec as a dict of keyword "
                "arguments, or put None in the places that you skip"
            )
        yield Argument(name, spec, False, False, name in optional)


def _label_arguments(label_spec: object, taken: set[str]) -> Iterator[Argument]:
    if isinstance(label_spec, Mapping):
        if shared := sorted(taken & label_spec.keys()):
            raise ConfigError(f"input_spec and label_spec both have {shared[0]!r}; rename one")
        yield from (Argument(name, spec, True, True) for name, spec in label_spec.items())
        return
    for index, spec in enumerate([] if label_spec is None else _as_list(label_spec)):
        names = getattr(spec, "name", None), None if index else LABELS, f"label {index}"
        name = next(name for name in names if name and name not in taken)
        taken = taken | {name}
        yield Argument(name, spec, False, True)


def _as_list(spec: object) -> Sequence[Any]:
    return spec if isinstance(spec, (list, tuple)) else [spec]


def _tensor_type(spec: InputSpec) -> TensorType:
    return TensorType(tuple(FREE if n is None else n for n in spec.shape), dtype_name(spec.dtype))


def _tensors(spec: Any, given: Any, where: str) -> Iterator[Any]:
    if isinstance(spec, InputSpec):
        yield given
    elif (parts := nested.children(spec)) is not None:
        items = nested.children(given)
        if items is None or items.keys() != parts.keys():
            found = type(given).__name__ if items is None else f"the items {list(items)}"
            raise DataError(f"{where} must have the items {list(parts)}, not {found}")
        for key, part in parts.items():
            yield from _tensors(part, items[key], f"{where}[{key!r}]")
    elif given is not spec and not np.array_equal(given, spec):
        raise DataError(
            f"{where} is {given!r:.60}, but the model was compiled for the constant {spec!r:.60}; "
            "to let it change, give it an InputSpec"
        )
