"""Reads, in a waiting program's source, what its call stands under and what it would call next.

That tells a skipped call from calls in another order. Nothing of the program is run.
"""

from __future__ import annotations

import ast
import itertools
import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ._loop_names import Loop, rest_of_loop, variables_in

_KINDS = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_NAMES = 1000
_DEEPEST_CALLS = 3


class Outlook(NamedTuple):
    """As `Account::Outlook` in csrc/diagnostics/rank_snapshot.h, which says what each part is."""

    conditions: list[tuple[str, str]]
    upcoming: list[str]
    knows_passes: bool


def outlook_of(frames: Sequence[FrameType], awaited: str) -> Outlook:
    """`frames` are the program's own, innermost first. They wait in the call named `awaited`."""
    sources = {path: _Source(path) for path in {frame.f_code.co_filename for frame in frames}}
    positions = [_Position(frame, sources[frame.f_code.co_filename]) for frame in frames]
    conditions: list[tuple[str, str]] = []
    upcoming: list[str] = []
    # Once the name is accounted for, the loops around it cannot change it.
    is_accounted_for = False
    knows_passes = sum(map(_is_collective, _calls_in(positions[0].statement))) <= 1
    for position in positions:
        conditions += position.conditions
        is_accounted_for |= awaited in _texts_in(position.statement)
        for loop in reversed(position.loops):
            if not is_accounted_for and variables_in(loop.target) & position.variables():
                rest = rest_of_loop(position.frame, loop, awaited)
                is_accounted_for = rest is not None
                knows_passes &= is_accounted_for
                upcoming += rest or ()
        upcoming += itertools.islice(position.later_names(awaited), _MOST_NAMES)
    return Outlook(conditions, upcoming[:_MOST_NAMES], knows_passes)


class _Source:
    def __init__(self, path: str) -> None:
        self.name = Path(path).name
        self.module = ast.parse("".join(linecache.getlines(path)), path)
        definitions = [n for n in ast.walk(self.module) if isinstance(n, ast.FunctionDef)]
        self.functions: dict[str, ast.FunctionDef | None] = {}  # None if a name has several.
        for function in definitions:
            self.functions[function.name] = None if function.name in self.functions else function

    def names_in(
        self, block: Sequence[ast.AST], wrappers: set[str], callers: tuple[str, ...] = ()
    ) -> Iterator[str]:
        for call in (call for statement in block for call in _calls_in(statement)):
            callee = _callee(call)
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            texts = [
                text for a in arguments if isinstance(a, ast.Constant) for text in _texts_in(a)
            ]
            if _is_collective(call) or callee in wrappers or callee in self.functions:
                yield from texts
            if (kind := _kind_of(call)) and not texts and not _has_name(call):
                yield f"{kind}()"
            function = self.functions.get(callee)
            if function and callee not in callers and len(callers) < _DEEPEST_CALLS:
                yield from self.names_in(function.body, wrappers, (*callers, callee))


class _Position:
    """Where one frame stands in its file."""

    def __init__(self, frame: FrameType, source: _Source) -> None:
        self.frame, self._source, self._line = frame, source, frame.f_lineno
        self.conditions: list[tuple[str, str]] = []  # The innermost first.
        self.loops: list[Loop] = []
        self._later: list[ast.stmt] = []
        self.statement = self._descend(source.module)
        if self.statement is source.module or not _calls_in(self.statement):
            raise LookupError(f"{source.name} has changed, or is gone")
        self.loops += [n for n in ast.walk(self.statement) if isinstance(n, ast.comprehension)]

    def variables(self) -> set[str]:
        return {name for call in _calls_in(self.statement) for name in variables_in(call)}

    def later_names(self, awaited: str) -> Iterator[str]:
        wrappers = {_callee(c) for c in _calls_in(self.statement) if awaited in _texts_in(c)}
        return self._source.names_in(self._later, wrappers)

    def _descend(self, node: ast.AST) -> ast.AST:
        """Returns the innermost statement at the frame's line, and notes what is around it."""
        for field in "body", "orelse", "handlers", "finalbody", "cases":
            block = getattr(node, field, [])
            for index, child in enumerate(block):
                if self._is_within(child):
                    self._enter(node, field, index)
                    if isinstance(child, ast.stmt):
                        self._pass(block[:index])
                        self._later[:0] = block[index + 1 :]
                    return self._descend(child)
        return node

    def _is_within(self, node: Any) -> bool:
        parts = [node] if hasattr(node, "lineno") else node.body  # A `case` has no lines.
        return any(part.lineno <= self._line <= part.end_lineno for part in parts)

    def _enter(self, node: ast.AST, field: str, index: int) -> None:
        if isinstance(node, _FUNCTIONS):  # What is outside is the matter of other frames.
            self.conditions, self.loops, self._later = [], [], []
        elif isinstance(node, (ast.For, ast.While)) and field == "body":
            self._note(node, "loop")
            self.loops += [node] if isinstance(node, ast.For) else []
        elif isinstance(node, ast.If):
            self._note(node, "if" if field == "body" else "else")
        elif isinstance(node, ast.stmt) and field in ("handlers", "cases"):
            self._note(node, f"case {index}")
        if isinstance(node, ast.Try) and field != "finalbody":
            self._later[:0] = [*(node.orelse if field == "body" else ()), *node.finalbody]

    def _pass(self, earlier: list[ast.stmt]) -> None:
        """An `if` that may leave the block is a condition of what follows it."""
        exits = ast.Continue, ast.Break, ast.Return
        for statement in earlier:
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], exits):
                self._note(statement, "else")

    def _note(self, node: ast.stmt, branch: str) -> None:
        self.conditions.insert(0, (f"{self._source.name}:{node.lineno}", branch))


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _kind_of(call: ast.Call) -> str | None:
    return next((kind for kind in _KINDS if _callee(call).startswith(kind)), None)


def _has_name(call: ast.Call) -> bool:
    return any(keyword.arg == "name" for keyword in call.keywords)


def _is_collective(call: ast.Call) -> bool:
    return _kind_of(call) is not None or _has_name(call)


def _calls_in(node: ast.AST) -> list[ast.Call]:
    """In the order of the source, without those of functions that are only defined there."""
    if isinstance(node, _FUNCTIONS):
        return []
    inner = [call for child in ast.iter_child_nodes(node) for call in _calls_in(child)]
    return [*inner, node] if isinstance(node, ast.Call) else inner


def _texts_in(node: ast.AST) -> list[str]:
    """The strings that are whole arguments or results, not keys or parts of a format."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    if isinstance(node, (ast.JoinedStr, ast.Subscript, ast.Compare, ast.comprehension)):
        return []
    return [text for child in ast.iter_child_nodes(node) for text in _texts_in(child)]
