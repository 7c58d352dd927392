"""Extracts the tests' data classes, such as `ListNode`, so that the solution can construct them."""

import ast
import builtins
import copy
from collections.abc import Iterable

from rlmods.envs.rewards.code.data_flow import get_names, list_nodes

_METHOD_NAMES = ("__init__", "__eq__", "__hash__", "__lt__")


def extract_record_classes(statements: Iterable[ast.stmt]) -> dict[str, str]:
    """Return the source of each class by name, reduced to its fields and `_METHOD_NAMES`.

    The solution can read that source, so it has no other method and no constant that could be an expected value.
    """
    sources: dict[str, str] = {}
    for node in statements:
        if not isinstance(node, ast.ClassDef) or get_names(node.bases) - {"object"} or node.name.startswith("Test"):
            continue
        is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)
        members = [_remove_documentation(member) for member in node.body if _is_record_member(member)]
        shareable_members = [member for member in members if _is_shareable(member, node.name)]
        has_constructor = any(
            isinstance(item, ast.FunctionDef) and item.name == "__init__" for item in shareable_members
        )
        if has_constructor or (is_dataclass and members and members == shareable_members):
            header = "from dataclasses import dataclass, field\n@dataclass\n" if is_dataclass else ""
            sources[node.name] = header + ast.unparse(ast.ClassDef(node.name, body=shareable_members))
    return sources


def _is_record_member(node: ast.stmt) -> bool:
    return isinstance(node, ast.AnnAssign) or (isinstance(node, ast.FunctionDef) and node.name in _METHOD_NAMES)


def _remove_documentation(member: ast.stmt) -> ast.stmt:
    """Return a copy without docstrings and annotations, which may refer to the tests' other names."""
    member = copy.deepcopy(member)
    for node in list_nodes(member):
        match node:
            case ast.FunctionDef():
                node.returns = None
                if ast.get_docstring(node) is not None:
                    node.body[0] = ast.Pass()
            case ast.arg():
                node.annotation = None
            case ast.AnnAssign():
                node.annotation = ast.Name("object")
    return member


def _is_shareable(member: ast.stmt, class_name: str) -> bool:
    nodes = list_nodes(member)
    local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local_names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    has_trivial_constants = all(node.value in (None, 0, 1, "") for node in nodes if isinstance(node, ast.Constant))
    return has_trivial_constants and get_names(nodes) <= {*local_names, *vars(builtins), class_name, "field"}
