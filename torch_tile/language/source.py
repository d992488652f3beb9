"""Finds a function's syntax tree, and turns a changed tree back into a function."""

import __future__

import ast
import builtins
import copy
import functools
import inspect
import linecache
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch_tile.language.dtypes import NAMES
from torch_tile.language.errors import fail


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, str | None]]:
    """By name and first line, each with the class whose private names it sees."""
    found: dict[tuple[str, int], tuple[ast.FunctionDef, str | None]] = {}

    def search(node: ast.AST, owner: str | None) -> None:
        if isinstance(node, ast.FunctionDef):
            found[node.name, (node.decorator_list[0] if node.decorator_list else node).lineno] = node, owner
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                search(child, node.name if isinstance(node, ast.ClassDef) else owner)

    search(ast.parse(text), None)
    return found


def definition(function: Callable[..., Any]) -> tuple[ast.FunctionDef, str | None]:
    """The tree, which must not be changed, and the name of the enclosing class."""
    code = function.__code__
    for _ in range(2):
        lines = linecache.getlines(code.co_filename, function.__globals__)
        found = _definitions("".join(lines)).get((code.co_name, code.co_firstlineno))
        if found is not None:
            return found
        linecache.checkcache(code.co_filename)
    fail(f"the source of {code.co_name} cannot be found. Define it with `def`, in a file or a notebook")


def recompiled(function: Callable[..., Any], change: Callable[[ast.FunctionDef], ast.FunctionDef]) -> CodeType:
    """The code of the changed function, with the file, lines and free variables of the original."""
    code = function.__code__
    original, owner = definition(function)
    tree = change(copy.deepcopy(original))
    tree.decorator_list, tree.returns = [], None
    enclosing: Any = ast.parse(f"def enclosing({', '.join(code.co_freevars)}): pass").body[0]
    # Under another name, so that a recursive call still means what it did.
    tree.name = "_tile_function"
    enclosing.body = [tree]
    if owner is not None:
        members = [enclosing]
        enclosing = ast.parse(f"class {owner}: pass").body[0]
        enclosing.body = members
    module = ast.fix_missing_locations(ast.Module(body=[enclosing], type_ignores=[]))
    flags = code.co_flags & __future__.annotations.compiler_flag
    result: CodeType = compile(module, code.co_filename, "exec", flags=flags, dont_inherit=True)
    while result.co_name != tree.name:
        result = next(c for c in reversed(result.co_consts) if isinstance(c, CodeType) and c.co_name[0] != "<")
    return result.replace(co_name=code.co_name)


def with_code(function: Callable[..., Any], code: CodeType) -> Callable[..., Any]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return FunctionType(code, function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))


def annotations(function: Callable[..., Any]) -> dict[str, Any]:
    """The parameters' annotations. Strings are evaluated among the variables that the definition can see."""
    written = {name: value for name, value in inspect.get_annotations(function).items() if name != "return"}
    if not any(isinstance(value, str) for value in written.values()):
        return written
    visible = _enclosing_variables(function)
    return {name: _evaluated(value, function, visible) for name, value in written.items()}


def _evaluated(annotation: Any, function: Callable[..., Any], visible: dict[str, Any]) -> Any:
    if type(annotation) is not str or (annotation in NAMES and not hasattr(builtins, annotation)):
        return annotation
    try:
        return eval(annotation, {**function.__globals__, **visible})
    except NameError as error:
        return error  # Matters only if the parameter is a run-time one.


def _enclosing_variables(function: Callable[..., Any]) -> dict[str, Any]:
    """A name that only annotations use is not in the closure, but its function is still running."""
    visible: dict[str, Any] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            visible[name] = cell.cell_contents
        except ValueError:
            continue
    inner = function.__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if any(constant is inner for constant in frame.f_code.co_consts):
            visible = {**frame.f_locals, **visible}
            inner = frame.f_code
        frame = frame.f_back
    return visible
