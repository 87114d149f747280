"""Reads, in a waiting program's source, the names of the calls that it would make next.

It tells a skipped call from calls in another order. Nothing of the program is run, so it sees names
that are written out, and those that a `for` takes from a plain container.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from types import FrameType

_KINDS = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_NAMES = 1000


class _Unreadable(Exception):
    """A guess would be no better than silence."""


def upcoming_names(frames: Iterable[FrameType], awaited: str) -> list[str] | None:
    """`frames` are the program's own, and wait in the call named `awaited`. None if unsure.

    A call without a name is given as its kind: `barrier()`.
    """
    try:
        names = [name for frame in frames for name in _Position(frame).upcoming(awaited)]
    except (_Unreadable, SyntaxError, ValueError, RecursionError):
        return None
    return list(dict.fromkeys(names))[:_MOST_NAMES]


def _callee(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _calls_in(node: ast.AST) -> list[ast.Call]:
    """In the order of the source, without those of functions that are only defined there."""
    if isinstance(node, _FUNCTIONS):
        return []
    inner = [call for child in ast.iter_child_nodes(node) for call in _calls_in(child)]
    return [*inner, node] if isinstance(node, ast.Call) else inner


class _Position:
    """Where one frame stands in its file."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        module = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        self._functions = {n.name: n for n in ast.walk(module) if isinstance(n, ast.FunctionDef)}
        self._later: list[ast.stmt] = []
        self._loops: list[ast.For | ast.comprehension] = []
        self._statement = self._descend(module)
        if self._statement is module:
            raise _Unreadable
        self._loops += [n for n in ast.walk(self._statement) if isinstance(n, ast.comprehension)]

    def _descend(self, node: ast.AST) -> ast.AST:
        """Returns the innermost statement at the frame's line, and notes what is around it."""
        for _, block in ast.iter_fields(node):
            for index, child in enumerate(block if isinstance(block, list) else ()):
                is_statement = isinstance(child, ast.stmt)
                if not (is_statement or isinstance(child, ast.ExceptHandler)):
                    continue
                if not child.lineno <= self._frame.f_lineno <= (child.end_lineno or 0):
                    continue
                if isinstance(node, _FUNCTIONS):  # What is outside is the matter of other frames.
                    self._later, self._loops = [], []
                if isinstance(node, ast.For):
                    self._loops.append(node)
                if is_statement:
                    self._later[:0] = block[index + 1 :]
                return self._descend(child)
        return node

    def upcoming(self, awaited: str) -> Iterator[str]:
        for loop in self._loops:
            yield from self._rest_of(loop, awaited)
        wrappers = {_callee(call) for call in _calls_in(self._statement) if awaited in _texts(call)}
        yield from self._names_in(self._later, wrappers, dict(self._functions))

    def _names_in(
        self, block: list[ast.stmt], wrappers: set[str], unread: dict[str, ast.FunctionDef]
    ) -> Iterator[str]:
        for call in (call for statement in block for call in _calls_in(statement)):
            callee = _callee(call)
            kind = next((kind for kind in _KINDS if callee.startswith(kind)), None)
            is_named = any(keyword.arg == "name" for keyword in call.keywords)
            if kind or is_named or callee in wrappers or callee in self._functions:
                yield from _texts(call)
            if kind and not is_named and not _texts(call):
                yield f"{kind}()"
            if function := unread.pop(callee, None):
                yield from self._names_in(function.body, wrappers, unread)

    def _rest_of(self, loop: ast.For | ast.comprehension, awaited: str) -> list[str]:
        """If the loop's variable is part of the name: the names of its passes to come."""
        variables = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
        for variable in variables:
            current = self._frame.f_locals.get(variable)
            if isinstance(current, str) and current and current in awaited:
                items = self._items_of(loop.iter)
                rest = items[items.index(current) + 1 :]
                return [awaited.replace(current, item) for item in rest]
        return []

    def _items_of(self, node: ast.expr) -> list[str]:
        if isinstance(node, ast.Call) and not node.keywords:
            callee = _callee(node)
            if isinstance(node.func, ast.Attribute) and callee in ("items", "keys"):
                return self._items_of(node.func.value)
            if callee in ("enumerate", "list", "zip", "sorted", "reversed") and node.args:
                inner = self._items_of(node.args[0])
                return {"sorted": sorted(inner), "reversed": inner[::-1]}.get(callee, inner)
        container = self._value_of(node)
        if not isinstance(container, (list, tuple, set, frozenset, dict)):
            raise _Unreadable  # Going through anything else might use it up.
        firsts = (i[0] if isinstance(i, (list, tuple)) and i else i for i in list(container))
        return [item for item in firsts if isinstance(item, str)]

    def _value_of(self, node: ast.expr) -> object:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            frame = self._frame
            while frame.f_back and frame.f_code.co_name.endswith("comp>"):  # Before Python 3.12.
                frame = frame.f_back
            return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
        if isinstance(node, (ast.Tuple, ast.List)):
            return [self._value_of(element) for element in node.elts]
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(self._value_of(node.value), node.attr, None)
        return None


def _texts(call: ast.Call) -> list[str]:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [a.value for a in arguments if isinstance(a, ast.Constant) and isinstance(a.value, str)]
