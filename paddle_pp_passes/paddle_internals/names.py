"""Which of the names that this package takes from Paddle are missing in the installed one.

The names are read from the package's own source, so there is no list to keep.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType

_PACKAGE = Path(__file__).parents[1]
# `pp.register()` looks for its own names, and the last file has those of another library.
_LEFT_OUT = frozenset({"strategy", "engine.py", "paddleformers.py"})
_PIR_TYPES = "pir_types.py"
_PIR = "paddle.base.libpaddle.pir"
_NAMED_TUPLE = frozenset({"_asdict", "_field_defaults", "_fields", "_make", "_replace"})


def sources(*, with_cuda: bool) -> list[Path]:
    left_out = _LEFT_OUT | (set() if with_cuda else {"cuda"})
    found = (path.relative_to(_PACKAGE) for path in sorted(_PACKAGE.rglob("*.py")))
    return [_PACKAGE / path for path in found if left_out.isdisjoint(path.parts)]


def missing_names(paths: Sequence[Path]) -> dict[str, str]:
    """Each with a file and line that uses it."""
    modules = [_Uses(path) for path in paths]
    missing = {
        name: where for each in modules for name, where in each.names.items() if not _exists(name)
    }
    # The class of such a member is not known, so any of Paddle's will do.
    known = _NAMED_TUPLE.union(_class_members(), *(each.functions for each in modules))
    assigned = set().union(*(each.assigned for each in modules))
    for each in modules:
        for (name, is_called), where in each.members.items():
            if name not in known and (
                is_called or not (name in assigned or _is_set_by_paddle(name))
            ):
                missing.setdefault(name, where)
    return missing


class _Uses(ast.NodeVisitor):
    """What one module takes from Paddle."""

    def __init__(self, path: Path) -> None:
        self.names: dict[str, str] = {}
        """Dotted names from `paddle` on."""
        self.members: dict[tuple[str, bool], str] = {}
        """Private members of objects other than `self`, and whether they are called."""
        self.functions: set[str] = set()
        self.assigned: set[str] = set()
        self._path = path
        self._imported: dict[str, str] = {}
        tree = ast.parse(path.read_bytes())
        if path.name == _PIR_TYPES:
            self._take_protocols(tree)
        else:
            self.visit(tree)

    def _take_protocols(self, tree: ast.Module) -> None:
        for kind in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            for member in kind.body if _exists(f"{_PIR}.{kind.name}") else ():
                if isinstance(member, ast.FunctionDef) and not member.name.startswith("__"):
                    self._use(f"{_PIR}.{kind.name}.{member.name}", member)

    def visit_Import(self, node: ast.Import) -> None:
        for each in node.names:
            root = each.name.partition(".")[0]
            self._imported[each.asname or root] = each.name if each.asname else root
            self._use(each.name, node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for each in node.names:
            name = f"{node.module}.{each.name}"
            if node.module == f"{__package__}.private":
                name = _passed_on()[each.name]
            self._imported[each.asname or each.name] = name
            self._use(name, node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.functions.add(node.name)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.assigned.add(node.id)

    def visit_Tuple(self, node: ast.Tuple) -> None:
        """A patch. One for a name that Paddle no longer calls would silently do nothing."""
        match node.elts:
            case [owner, ast.Constant(value=str(name)), _] if _is_private(name):
                if dotted := self._dotted(owner):
                    self._use(f"{dotted}.{name}", node)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        if isinstance(node.func, ast.Attribute):
            self.visit_Attribute(node.func, is_called=True)
        else:
            self.visit(node.func)
        for argument in (*node.args, *node.keywords):
            self.visit(argument)

    def visit_Attribute(self, node: ast.Attribute, is_called: bool = False) -> None:
        if isinstance(node.ctx, ast.Store):
            self.assigned.add(node.attr)
        elif dotted := self._dotted(node):
            self._use(dotted, node)
            return
        elif _is_private(node.attr) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            self.members.setdefault((node.attr, is_called), self._where(node))
        self.visit(node.value)

    def _dotted(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute):
            return (owner := self._dotted(node.value)) and f"{owner}.{node.attr}"
        return self._imported.get(node.id) if isinstance(node, ast.Name) else None

    def _use(self, name: str, node: ast.stmt | ast.expr) -> None:
        if name.partition(".")[0] == "paddle":
            self.names.setdefault(name, self._where(node))

    def _where(self, node: ast.stmt | ast.expr) -> str:
        return f"{self._path.name}:{node.lineno}"


@functools.cache
def _passed_on() -> dict[str, str]:
    return _Uses(Path(__file__).with_name("private.py"))._imported


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__")


def _exists(name: str) -> bool:
    import paddle

    found: object = paddle
    parts = name.split(".")
    for depth, part in enumerate(parts[1:], 2):
        try:
            found = getattr(found, part)
        except AttributeError:
            try:  # A module that is not imported yet, or that a function of its name hides.
                found = pkgutil.resolve_name(".".join(parts[:depth]))
            except (ImportError, AttributeError):
                return False
    return True


def _paddles_classes() -> Iterator[type]:
    seen, classes = {id(object)}, [object]
    for kind in classes:
        news = [each for each in type.__subclasses__(kind) if id(each) not in seen]
        seen.update(map(id, news))
        classes += news
    import paddle

    yield paddle.Tensor  # It names no module.
    yield from (
        each
        for each in classes
        if str(getattr(each, "__module__", "")).partition(".")[0] == "paddle"
    )


def _class_members() -> set[str]:
    modules = [each for name, each in sys.modules.items() if name.partition(".")[0] == "paddle"]
    return set().union(*map(vars, _paddles_classes()), *map(vars, modules))


@functools.cache
def _is_set_by_paddle(name: str) -> bool:
    """Whether a method of Paddle's gives an object this attribute."""
    methods = (each for kind in _paddles_classes() for each in vars(kind).values())
    codes = (
        getattr(inspect.unwrap(each), "__code__", each.__code__)
        for each in methods
        if isinstance(each, FunctionType)
    )
    steps = (step for code in codes if name in code.co_names for step in dis.get_instructions(code))
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)
