"""Rewrites a function so that its control flow and assignments go through an Activation, `_tile_`.

    if c: A                  for arm in _tile_.branch(c):
    else: B                      if arm: A
                                 else: B

    for i in loop: A         for item in _tile_.loop(loop):
                                 i = _tile_.bind("i", item); A

    x = y + 1                x = _tile_.assign("x", _tile_.read("y", y) + 1)

Functions and classes defined inside it are left as they are.
"""

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any

ACTIVATION = "_tile_"


def _name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def _target(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Store())


def _hook(method: str, *arguments: ast.expr | str | int) -> ast.Call:
    operands = [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments]
    return ast.Call(ast.Attribute(_name(ACTIVATION), method, ast.Load()), operands, [])


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _deferred(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(_parameters(), value)


def _on_line_of(node: ast.stmt | ast.expr, new: Any) -> Any:
    """Only the first line, so that a compound statement is put down to its header."""
    for part in ast.walk(new):
        if isinstance(part, ast.stmt | ast.expr) and not hasattr(part, "lineno"):
            part.lineno = part.end_lineno = node.lineno
            part.col_offset = part.end_col_offset = node.col_offset
    return new


def parameter_names(tree: ast.FunctionDef) -> list[str]:
    signature = tree.args
    parts = (*signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg)
    return [part.arg for part in parts if part is not None]


def declarations(tree: ast.FunctionDef) -> Iterator[tuple[str, ast.AnnAssign]]:
    """Bare annotations of parameters, at the top level of the body."""
    names = parameter_names(tree)
    for node in tree.body:
        match node:
            case ast.AnnAssign(target=ast.Name(id=name), value=None) if name in names:
                yield name, node


def rewrite(tree: ast.FunctionDef) -> ast.FunctionDef:
    """The result takes the activation, then every parameter by position."""
    rewriter = _Rewriter(tree)
    tree.body = rewriter.block(tree.body)
    tree.args = _parameters(ACTIVATION, *parameter_names(tree))
    return tree


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.FunctionDef) -> None:
        self.counter = itertools.count()
        self.declarations = {id(node): name for name, node in declarations(tree)}
        stored = (n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        self.assigned = set(stored)

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if isinstance(node, ast.stmt | ast.expr) and result is not node:
            for new in result if isinstance(result, list) else [result]:
                _on_line_of(node, new)
        return result

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        results = [self.visit(node) for node in body]
        return [new for result in results for new in (result if isinstance(result, list) else [result])]

    def temporary(self) -> str:
        return f"{ACTIVATION}{next(self.counter)}"

    def store(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [ast.Assign([target], _hook(method, target.id, value))]
        if isinstance(target, ast.Tuple | ast.List):
            names = [self.temporary() for _ in target.elts]
            pattern: list[ast.expr] = []
            stores = []
            for part, name in zip(target.elts, names, strict=True):
                pattern.append(
                    ast.Starred(_target(name), ast.Store()) if isinstance(part, ast.Starred) else _target(name)
                )
                stores += self.store(part.value if isinstance(part, ast.Starred) else part, _name(name), method)
            return [ast.Assign([ast.Tuple(pattern, ast.Store())], _hook("unpack", value)), *stores]
        return [ast.Assign([self.place(target)], value)]

    def place(self, target: ast.expr) -> Any:
        if isinstance(target, ast.Subscript):
            return ast.Subscript(_hook("container", self.visit(target.value)), self.visit(target.slice), ast.Store())
        assert isinstance(target, ast.Attribute)
        return ast.Attribute(_hook("refuse_attribute", target.attr), target.attr, ast.Store())

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value, first = self.visit(node.value), node.targets[0]
        if len(node.targets) > 1:
            shared = self.temporary()
            stores = [new for target in node.targets for new in self.store(target, _name(shared))]
            return [ast.Assign([_target(shared)], _hook("evaluate_once", value)), *stores]
        is_named_call = isinstance(first, ast.Name) and isinstance(node.value, ast.Call)
        naming: list[ast.stmt] = [ast.Expr(_hook("expect", ast.unparse(first)))] if is_named_call else []
        return naming + self.store(first, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is not None:
            return self.visit_Assign(ast.Assign([node.target], node.value))
        name = self.declarations.get(id(node))
        if name is None:
            return [ast.Pass()]
        return [ast.Assign([_target(name)], _hook("declare", name, _name(name), self.visit(node.annotation)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        value = self.visit(node.value)
        if not isinstance(node.target, ast.Name):
            return [ast.AugAssign(self.place(node.target), node.op, value)]
        result, name = self.temporary(), node.target.id
        return [
            ast.Assign([_target(result)], _hook("read_to_update", name, _name(name))),
            ast.AugAssign(_target(result), node.op, value),
            *self.store(node.target, _name(result)),
        ]

    def visit_If(self, node: ast.If) -> ast.stmt:
        arm = self.temporary()
        arms = _hook("branch", self.visit(node.test))
        return ast.For(_target(arm), arms, [ast.If(_name(arm), self.block(node.body), self.block(node.orelse))], [])

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        item, items = self.temporary(), self.visit(node.iter)
        if isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and items.func.id == "range":
            items.func = _on_line_of(node, _hook("range", items.func))
        body = self.store(node.target, _name(item), "bind") + self.block(node.body)
        return [*self.no_else(node), ast.For(_target(item), _hook("loop", items), body, [])]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        turns = _hook("repeat", _deferred(self.visit(node.test)))
        return [*self.no_else(node), ast.For(_target(self.temporary()), turns, self.block(node.body), [])]

    def no_else(self, node: ast.For | ast.While) -> list[ast.stmt]:
        return [ast.Expr(_hook("refuse_loop_else"))] if node.orelse else []

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.Expr(_hook("jump", True))

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.Expr(_hook("jump", False))

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.block(node.body)
        for item in reversed(node.items):
            entered = self.temporary()
            stores = self.store(item.optional_vars, _name(entered), "bind") if item.optional_vars else []
            body = [ast.With([ast.withitem(self.visit(item.context_expr), _target(entered))], stores + body)]
        return body[0]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_hook("result", self.visit(node.value or ast.Constant(None))))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test))
        return ast.Expr(_hook("check", self.visit(node.test), _deferred(message)))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.stmt:
        return node

    visit_ClassDef = visit_FunctionDef

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_tracked = isinstance(node.ctx, ast.Load) and node.id in self.assigned
        return _hook("read", node.id, node) if is_tracked else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, _hook("assign", node.target.id, self.visit(node.value)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _hook("choose", self.visit(node.test), *(_deferred(self.visit(arm)) for arm in (node.body, node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        method = "both" if isinstance(node.op, ast.And) else "either"
        result: ast.expr = self.visit(node.values[0])
        for operand in node.values[1:]:
            result = _hook(method, result, _deferred(self.visit(operand)))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _hook("negate", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        links: list[ast.expr] = [ast.Compare(copy.deepcopy(a), [op], [copy.deepcopy(b)]) for a, op, b in pairs]
        return self.visit_BoolOp(_on_line_of(node, ast.BoolOp(ast.And(), links)))
