"""Giving a function its lowered code, for as long as a model is traced.

Nothing is converted until Python asks a traced value for its contents. The trace then starts again.
"""

from __future__ import annotations

import ast
import functools
import gc
import itertools
import linecache
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

from paddle_pp_passes.frontend.tracer.flow import lowering

_CONVERTIBLE = {
    ast.Lambda: "<lambda>",
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
    ast.GeneratorExp: "<genexpr>",
}
_FUTURE_ANNOTATIONS = 0x1000000


class StartAgain(BaseException):
    """Passes the model's own `except Exception`."""


class Conversions:
    """The functions of one model that need it."""

    def __init__(self, runtime: ModuleType) -> None:
        self._runtime = runtime
        self._lowered: weakref.WeakKeyDictionary[FunctionType, CodeType] = (
            weakref.WeakKeyDictionary()
        )
        self._tried: set[CodeType] = set()

    def add(self, code: CodeType, has_run: Iterable[CodeType]) -> bool:
        """Whether the function that runs `code` will be another on the next try.

        One that is made anew in each call is converted with the function that makes it.
        """
        makers = [each for each in has_run if any(inner is code for inner in _nested(each))]
        outermost = max(makers, key=lambda each: len(list(_nested(each))), default=code)
        if outermost in self._tried or not (new := _lowered(outermost, self._runtime)):
            return False
        self._tried.update([outermost, *_nested(new)])
        referrers = gc.get_referrers(outermost)
        functions = [each for each in referrers if isinstance(each, FunctionType)]
        self._lowered.update(dict.fromkeys(functions, new))
        return bool(functions)

    def __contains__(self, code: CodeType) -> bool:
        return bool(self._tried) and code in self._tried

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as restore:
            for function, code in list(self._lowered.items()):
                restore.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
            yield


def has_source(code: CodeType) -> bool:
    return bool(linecache.getlines(code.co_filename))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _lowered(code: CodeType, runtime: ModuleType) -> CodeType | None:
    source = "".join(linecache.getlines(code.co_filename))
    new = _compiled(code, code.co_filename, source) if source else None
    return new and _linked(new, runtime)


@functools.lru_cache(maxsize=256)
def _compiled(code: CodeType, path: str, source: str) -> CodeType | None:
    """Compiles the whole file, so that classes and closures mean what they did."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for position in itertools.count():
                if position == len(nodes := _candidates(code, tree := ast.parse(source))):
                    break
                if new := _compile_candidate(code, path, tree, nodes.pop(position), nodes):
                    return new
    except SyntaxError:  # The file has changed, or the blocks are now nested too deeply.
        pass
    return None


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _candidates(code: CodeType, tree: ast.AST) -> list[Any]:
    """Several lambdas may begin on one line."""
    return [
        node
        for node in ast.walk(tree)
        if (node.name if isinstance(node, ast.FunctionDef) else _CONVERTIBLE.get(type(node)))
        == code.co_name
        and _first_line(node) == code.co_firstlineno
    ]


def _compile_candidate(
    code: CodeType, path: str, tree: ast.Module, node: ast.AST, others: list[Any]
) -> CodeType | None:
    for other in set(others) - set(ast.walk(node)):  # So that the line tells which is `node`.
        other.lineno = other.end_lineno = code.co_firstlineno + 1

    def compiled() -> CodeType:
        module = compile(tree, path, "exec", code.co_flags & _FUTURE_ANNOTATIONS, True)
        place = code.co_name, code.co_firstlineno
        return next(c for c in _nested(module) if (c.co_name, c.co_firstlineno) == place)

    fresh = compiled()
    # The file may have been edited, and a tool such as pytest may have added to the code.
    if not _words(fresh) <= _words(code) or (others and fresh.co_code != code.co_code):
        return None
    lowering.lower(node)
    new = compiled()
    return new if new.co_freevars == code.co_freevars else None


def _words(code: CodeType) -> set[object]:
    numbers = [item for item in code.co_consts if isinstance(item, (int, float))]
    return {*code.co_names, *code.co_varnames, *map(repr, numbers), code.co_argcount}


def _linked(code: CodeType, runtime: ModuleType) -> CodeType:
    def link(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _linked(constant, runtime)
        return runtime if isinstance(constant, str) and constant == lowering.RUNTIME else constant

    return code.replace(co_consts=tuple(map(link, code.co_consts)))
