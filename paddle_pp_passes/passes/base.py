"""What a pass is, and the registry of passes by name."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.options import Options, parse_options, suggest


class Pass(Options):
    """Takes a valid unit and leaves a valid one. A subclass's typed fields are its options."""

    name: ClassVar[str]
    requires: ClassVar[tuple[str, ...]] = ()
    """Facts that must hold before it runs."""
    optionally_requires: ClassVar[tuple[str, ...]] = ()
    """Facts that it can do without. A pass that provides one must still come before it."""
    provides: ClassVar[tuple[str, ...]] = ()
    """Facts that it establishes, and that therefore must not hold yet."""
    conflicts: ClassVar[tuple[str, ...]] = (Fact.JOBS,)
    """Facts that must not hold yet. Once there are jobs, changing the program has no effect."""
    _takes_folded: ClassVar[bool] = False
    """For built-in passes: it treats equal layers alike, and heeds `unit.repeats` in its tables."""

    @property
    def report(self) -> Result[Any]:
        """The key to what it leaves for the caller."""
        return Result(self.name)

    @abstractmethod
    def run(self, unit: Unit) -> None:
        """Change `unit` in place. Paddle's functions add their ops to `unit.program`."""


_PassType = TypeVar("_PassType", bound=type[Pass])
_registry: dict[str, type[Pass]] = {}


def register_pass(kind: _PassType) -> _PassType:
    """Class decorator: make a pass available under its `name`."""
    if not (isinstance(kind, type) and issubclass(kind, Pass) and hasattr(kind, "name")):
        raise ConfigError(f"{kind!r} must be a subclass of Pass that sets `name`")
    if not is_built_in(kind):
        _register_built_in()
    if _registry.setdefault(kind.name, kind) is not kind:
        raise ConfigError(f"there already is a pass named {kind.name!r}")
    return kind


def registered_passes() -> dict[str, type[Pass]]:
    _register_built_in()
    return dict(_registry)


def new_pass(name: str, options: Mapping[str, Any] | None = None) -> Pass:
    if name not in registered_passes():
        raise ConfigError(f"unknown pass {name!r}; {suggest(name, _registry)}")
    return parse_options(_registry[name], dict(options or {}), name)


def is_built_in(each: Pass | type[Pass]) -> bool:
    return each.__module__.startswith("paddle_pp_passes.")


@functools.cache
def _register_built_in() -> None:
    for package in ("passes", "targets.cpu", "targets.cuda"):
        folder = importlib.import_module(f"paddle_pp_passes.{package}")
        for module in pkgutil.walk_packages(folder.__path__, f"{folder.__name__}."):
            importlib.import_module(module.name)
