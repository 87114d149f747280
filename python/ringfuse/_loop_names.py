"""The names of a running loop's passes to come, found without running any of the program's code."""

from __future__ import annotations

import ast
import collections
import inspect
import re
from types import FrameType
from typing import Any, Union

Loop = Union[ast.For, ast.comprehension]

# Not their subclasses: going through anything else might change it.
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.OrderedDict, collections.defaultdict)
_FRAMES_OF_EXPRESSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def variables_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def rest_of_loop(frame: FrameType, loop: Loop, awaited: str) -> list[str] | None:
    """None unless the loop's variable is one word of the name, and comes from a plain container."""
    items = _strings_of(frame, loop.iter)
    for variable in sorted(variables_in(loop.target)) if items else ():
        current = frame.f_locals.get(variable)
        if type(current) is str and current in items:
            around = re.split(rf"(?<![^\W_]){re.escape(current)}(?![^\W_])", awaited)
            if len(around) == 2:
                return [item.join(around) for item in items[items.index(current) + 1 :]]
    return None


def _strings_of(frame: FrameType, node: ast.expr) -> list[str]:
    if isinstance(node, ast.Call) and not node.keywords:
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("items", "keys"):
            return _strings_of(frame, node.func.value)
        callee = getattr(node.func, "id", None)
        if callee in ("enumerate", "list", "zip", "sorted", "reversed") and node.args:
            inner = _strings_of(frame, node.args[0])
            return {"sorted": sorted(inner), "reversed": inner[::-1]}.get(callee, inner)
    container = _value_of(frame, node)
    items = list(container) if type(container) in _CONTAINERS else []
    firsts = (item[0] if type(item) in (list, tuple) and item else item for item in items)
    return [item for item in firsts if type(item) is str]


def _value_of(frame: FrameType, node: ast.expr) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        while frame.f_back and frame.f_code.co_name in _FRAMES_OF_EXPRESSIONS:
            frame = frame.f_back
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, (ast.Tuple, ast.List)):
        return [_value_of(frame, element) for element in node.elts]
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(frame, node.value), node.attr, None)
    return None
