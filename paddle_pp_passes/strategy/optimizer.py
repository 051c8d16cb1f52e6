"""Making the engine's update the one that `optimizer.step()` would make.

Paddle's engine updates every parameter that has a gradient, all with the optimizer's defaults, at
the rate that it had at first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.frontend.optimizer_watch import SETTINGS, described, groups_of
from paddle_pp_passes.ir.values import TensorType, Value, type_of
from paddle_pp_passes.paddle_internals.patching import around, entries
from paddle_pp_passes.paddle_internals.private import pir_core
from paddle_pp_passes.runtime import state_dicts
from paddle_pp_passes.strategy.gradient_hooks import refuse_earlier_hooks, refuse_hooks

# Attributes of the optimizer: its groups, and for the `_identity` of each parameter its first name.
_GROUPS, _NAMES = "_pp_groups", "_pp_names"
# What an optimizer notes of the program that it adds its ops to.
_OF_A_PROGRAM = (
    *("_accumulators", "_already_create_accumulator", "_auxiliary_vars", "_learning_rate_map"),
    *("_master_weights", "_master_grads"),
)
_HOW_TO_SAVE = (
    "in place of pipe.save, give the state_dict() of what dist.to_static returned to "
    "dist.save_state_dict"
)
_Gradients = list[tuple[Value, Value]]


class _Groups(list[dict[str, Any]]):
    def __deepcopy__(self, _: object) -> _Groups:
        """The engine copies its optimizer, and would copy the parameters with it."""
        return self


def _inner(optimizer: Any) -> Any:
    """The optimizer that `dist.shard_optimizer` wraps."""
    return vars(optimizer).get("_inner_opt", optimizer)


def _identity(parameter: Any) -> str:
    """`dist.shard_tensor` makes a new parameter, and adds `.dist` to the name."""
    name: str = parameter.name
    while name.endswith(".dist"):
        name = name.removesuffix(".dist")
    return name


def _remember_groups(optimizer: Any) -> None:
    if optimizer is None or not _inner(optimizer)._param_groups:
        return
    own = vars(_inner(optimizer))
    groups = own.setdefault(_GROUPS, _Groups(groups_of(_inner(optimizer))))
    own.setdefault(_NAMES, {_identity(each): each.name for g in groups for each in g["params"]})


def _update_param_list(original: Callable[..., None], wrapper: Any, parameters: Any) -> None:
    """`dist.parallelize` replaces the groups with one list of all the model's parameters."""
    _remember_groups(wrapper.optimizer)
    successors = {_identity(each): each for each in parameters}
    for group in vars(_inner(wrapper.optimizer)).get(_GROUPS, ()):
        group["params"] = [successors.get(_identity(each), each) for each in group["params"]]
    original(wrapper, parameters)


def _validate_opt(original: Callable[..., Any], optimizer: Any) -> Any:
    """The engine drops the optimizer's parameters."""
    _remember_groups(optimizer)
    return original(optimizer)


class EngineUpdate:
    """The update of one engine's training program."""

    def __init__(self, optimizer: Any, parameters: Mapping[str, Any], *, scales_loss: bool) -> None:
        """`parameters` has the model's tensors, by their names in the program."""
        self.scales_loss = scales_loss
        self._optimizer = optimizer
        self._inner = _inner(optimizer)
        self._parameters = parameters
        everything = [{"params": list(parameters.values())}]
        self._groups: list[dict[str, Any]] = vars(self._inner).get(_GROUPS, everything)
        self._compiled: object = None
        self._rates: dict[str, tuple[Any, TensorType]] = {}
        """For each variable with a learning rate: a parameter that takes it, and its type."""
        self._changing = {name for name, tensor in parameters.items() if tensor.stop_gradient}
        """Until the first step: the tensors that it may change. The forward may write to these."""
        self._trained = [tensor for tensor in parameters.values() if not tensor.stop_gradient]
        # These levels of sharding hook every parameter, for dynamic mode alone.
        stage = vars(self._inner).get("_shard_fn")
        is_hooked = isinstance(stage, dist.ShardingStage2 | dist.ShardingStage3)
        refuse_hooks(self._trained)
        refuse_earlier_hooks(self._trained, expected=int(is_hooked))

    @contextmanager
    def building(self) -> Iterator[None]:
        """While Paddle adds the optimizer's ops. With `amp` it calls the second method."""
        optimizer, methods = self._optimizer, ("_apply_optimize", "apply_gradients")
        originals = {name: getattr(optimizer, name) for name in methods}

        def apply(method: str, *arguments: Any, params_grads: _Gradients) -> list[Any]:
            with entries(vars(optimizer), originals):  # One may call the other.
                return self._apply(functools.partial(originals[method], *arguments), params_grads)

        replacements = {
            "_apply_optimize": functools.partial(apply, "_apply_optimize"),
            "apply_gradients": lambda pairs: apply("apply_gradients", params_grads=pairs),
        }
        for name in _OF_A_PROGRAM:  # The new program finds the same state by its names.
            getattr(self._inner, name, {}).clear()
        # Through `vars`, since a sharded optimizer passes assignments on to the one that it wraps.
        with (
            entries(vars(optimizer), replacements),
            entries(vars(self._inner), {"_param_groups": None}),
        ):
            yield
        self._inner._param_groups = self._groups  # For the script to change.
        self._compiled = self._settings()
        if self._inner._accumulators:
            refusal = f"the engine has this optimizer's state; {_HOW_TO_SAVE}"
            state_dicts.note_trainer(self._inner, "engine", refusal)

    def is_current(self) -> bool:
        """Raises for a change that no program can follow."""
        refuse_hooks(self._trained)
        return self._settings() == self._compiled

    def _settings(self) -> object:
        """All that the update has built in."""
        inner = self._inner
        decays = getattr(inner, "_apply_decay_param_fun", None)
        ratio = getattr(inner, "_lr_ratio", None)
        return (
            [described(value) for name, value in vars(inner).items() if name in SETTINGS],
            [
                [list(map(id, v)) if key == "params" else described(v) for key, v in group.items()]
                for group in self._groups
            ],
            [tensor.stop_gradient for tensor in self._parameters.values()],
            [
                (
                    _factor(tensor) == 1,
                    described(getattr(tensor, "regularizer", None)),
                    getattr(tensor, "need_clip", True),
                    decays and decays(self._first_name(tensor)),
                    ratio and ratio(tensor),
                )
                for tensor in self._trained
            ],
        )

    def _first_name(self, tensor: Any) -> str:
        return str(vars(self._inner).get(_NAMES, {}).get(_identity(tensor), tensor.name))

    def before_step(self, place: Any) -> None:
        """Follow the learning rate and the parameters' multipliers."""
        while self._changing:
            is_true = functools.partial(_shows_variable, name := self._changing.pop())
            refusal = f"the engine trains a copy; {_HOW_TO_SAVE}"
            state_dicts.note_hollow(self._parameters[name], refusal, is_true)
        for name, (tensor, kind) in self._rates.items():
            rate = np.full(kind.shape, self._inner.get_lr() * _factor(tensor), kind.numpy_dtype)
            paddle.static.global_scope().var(name).get_tensor().set(rate, place)

    def _apply(self, apply: Callable[[_Gradients], list[Any]], pairs: _Gradients) -> list[Any]:
        if len(self._groups) > 1 and type(self._optimizer).__name__ == "ShardingOptimizerStage1":
            raise ConfigError(
                "sharding.enable_tensor_fusion joins the parameters of different groups; turn it "
                "off, or use one group with apply_decay_param_fun"
            )
        # Paddle takes every distributed parameter for trainable.
        trained = {name for name, each in self._parameters.items() if not each.stop_gradient}
        pairs = [pair for pair in pairs if pair[0].name in trained]
        added, is_used = [], False
        for group in self._groups:
            members = set(map(_identity, group["params"]))
            own = [pair for pair in pairs if _identity(self._tensor(pair[0])) in members]
            for value, _ in own:
                self._changing.add(value.name)
                value.regularizer = getattr(self._tensor(value), "regularizer", None)
                value.need_clip = getattr(self._tensor(value), "need_clip", True)
            if own:
                with self._settings_of(group):
                    added += apply(own) or []
                is_used = True
        if not is_used:
            raise ConfigError(
                "the optimizer has no trainable parameter of this model; "
                "make it with parameters=model.parameters()"
            )
        return added

    def _tensor(self, value: Value) -> Any:
        return self._parameters[value.name]

    def _settings_of(self, group: dict[str, Any]) -> AbstractContextManager[None]:
        inner = self._inner
        changes = {
            "_grad_clip": group.get("grad_clip", inner._grad_clip),
            "_create_param_lr": self._rate_of,
        }
        # The user's callbacks expect the user's parameters, not values of the program.
        if decays := getattr(inner, "_apply_decay_param_fun", None):
            changes["_apply_decay_param_fun"] = lambda name: decays(
                self._first_name(self._parameters[name])
            )
        if ratio := getattr(inner, "_lr_ratio", None):
            changes["_lr_ratio"] = lambda value: ratio(self._tensor(value))
        if len(group) > 1:
            inner._update_param_group({**group, "params": []})
        return entries(vars(inner), changes)

    def _rate_of(self, pair: tuple[Value, Value]) -> Value:
        """A variable of its own for each parameter with a factor.

        Paddle would keep a product or a shared variable on one stage's mesh, and it merges all
        variables that have `learning_rate` in their names.
        """
        tensor, rate = self._tensor(pair[0]), self._inner._global_learning_rate()
        if (factor := _factor(tensor)) != 1:
            first = paddle.nn.initializer.Constant(self._inner.get_lr() * factor)
            rate = pir_core.create_persistable_value(
                rate.dtype, [], name=f"{tensor.name}_rate_0", initializer=first
            )
        self._rates[rate.name] = tensor, type_of(rate)
        return rate


def _factor(tensor: Any) -> float:
    return float((getattr(tensor, "optimize_attr", None) or {}).get("learning_rate", 1.0))


def _shows_variable(name: str, tensor: Any) -> bool:
    """Also true for a part that is on another mesh, and says so: Paddle saves it from there."""
    if not tensor._is_initialized():
        return bool(tensor.is_dist())
    variable = paddle.static.global_scope().find_var(name)
    own = tensor._local_value() if tensor.is_dist() else tensor
    return variable is not None and variable.get_tensor()._ptr() == own.data_ptr()


_AUTO_PARALLEL = "paddle.distributed.auto_parallel"
PATCHES = (
    around(f"{_AUTO_PARALLEL}.static.utils:validate_opt", _validate_opt),
    around(
        f"{_AUTO_PARALLEL}.intermediate.parallel_base:ParallelOptimizer.update_param_list",
        _update_param_list,
    ),
)
