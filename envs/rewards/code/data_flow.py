"""Approximates which names each expression of the tests depends on. Scopes and statement order are ignored."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence


class DataFlow:
    """A dependency graph of variable names. `nodes` are all the reachable nodes of one or more tests."""

    def __init__(self, nodes: Sequence[ast.AST]) -> None:
        self._functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        self._sources: defaultdict[str, set[str]] = defaultdict(set)
        for node in nodes:
            for name, value in self._find_bindings(node):
                self._sources[name] |= get_names(list_nodes(value))

    def find_dependencies(self, node: ast.AST) -> set[str]:
        """Return the names in `node`, and transitively the names that their values are computed from."""
        names = get_names(list_nodes(node))
        pending_names = list(names)
        while pending_names:
            new_names = self._sources[pending_names.pop()] - names
            names |= new_names
            pending_names += new_names
        return names

    def _find_bindings(self, node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
        """Yield each name that `node` binds or appends to, with the expression of its value."""
        match node:
            case ast.Assign(targets=targets, value=value):
                yield from ((name, value) for target in targets for name in _get_target_names(target))
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
                | ast.Expr(ast.Call(func=ast.Attribute(value=target, attr="append" | "add" | "extend")) as value)
            ):
                yield from ((name, value) for name in _get_target_names(target))
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name, node
            case ast.Call(func=ast.Name(name)) if name in self._functions:
                parameter_names = [parameter.arg for parameter in self._functions[name].args.args]
                yield from zip(parameter_names, node.args, strict=False)
                yield from ((keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)


def list_nodes(root: ast.AST) -> list[ast.AST]:
    """Return the nodes of `ast.walk(root)`, except contexts such as `Load`, several times as fast.

    Every data row is analyzed before the first step, and that time is mostly traversal.
    """
    nodes = [root]
    for node in nodes:
        if type(node) in (ast.Name, ast.Constant):
            continue
        for name in node._fields:
            value = getattr(node, name)
            if type(value) is list:
                nodes += [item for item in value if isinstance(item, ast.AST)]
            elif name != "ctx" and isinstance(value, ast.AST):
                nodes.append(value)
    return nodes


def get_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def get_root_expression(node: ast.expr) -> ast.expr:
    """Return `items` for `items[:count]` or `items.next.value`."""
    return get_root_expression(node.value) if isinstance(node, ast.Subscript | ast.Attribute) else node


def find_conditions(nodes: Iterable[ast.AST]) -> Iterator[list[ast.expr]]:
    """Yield the operands of each checked condition: two or more for a comparison, and one for a truth test."""
    for node in nodes:
        match node:
            case ast.Assert(test=condition) | ast.If(test=condition, body=[*_, ast.Raise()]):
                yield from _split_condition(condition)
            case ast.Call(func=ast.Attribute(attr="assertTrue" | "assertFalse"), args=[condition, *_]):
                yield from _split_condition(condition)
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(name), args=[_, *_]) if name.startswith("assert"):
                yield node.args[:2]


def _split_condition(condition: ast.expr) -> Iterator[list[ast.expr]]:
    match condition:
        case ast.BoolOp():
            for value in condition.values:
                yield from _split_condition(value)
        case ast.UnaryOp(op=ast.Not()):
            yield from _split_condition(condition.operand)
        case ast.Compare():
            yield [condition.left, *condition.comparators]
        case _:
            yield [condition]


def _get_target_names(target: ast.expr) -> set[str]:
    return get_names(list_nodes(get_root_expression(target)))
