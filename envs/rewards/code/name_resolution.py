"""Decides which of the tests' undefined names the solution provides, and which of those are classes."""

import ast
import builtins
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module

from rlmods.envs.rewards.code.analysis import SourceAnalysis, find_imported_modules, parse_source
from rlmods.envs.rewards.code.data_flow import DataFlow, find_conditions, get_names, list_nodes
from rlmods.utils.errors import InputError

_BUILTIN_NAMES = frozenset({*vars(builtins), "__file__", "__builtins__"})
_BUILTIN_ATTRIBUTES = frozenset(name for cls in (int, float, complex, str, list, set, dict) for name in dir(cls))
_IMPLICIT_IMPORTS = {
    "deepcopy": "from copy import deepcopy",
    "isclose": "from math import isclose",
    "np": "import numpy as np",
    "numpy": "import numpy",
    "pytest": "import pytest",
}
_LIBRARY_MODULES = ("math", "collections", "itertools", "functools", "fractions", "decimal", "statistics", "datetime")
"""The modules whose members tests use without an import, in order of precedence."""


def resolve_names(
    analyses: Sequence[SourceAnalysis], entry_point: str | None, helper_names: set[str]
) -> tuple[set[str], list[str]]:
    """Return the names that the solution or the prompt's `helper_names` define, and the imports that the tests omit.

    The tests import those themselves: a solution that supplied `math` or `sqrt` would choose the expected value.
    """
    nodes = [node for analysis in analyses for node in analysis.nodes]
    global_names = set().union(*(analysis.global_names for analysis in analyses))
    global_names -= set().union(*(analysis.bound_names for analysis in analyses), _find_star_imports(nodes))
    declared_names = get_names(list_nodes(parse_source(entry_point or ""))) & global_names
    declared_names.update(*(_find_solution_imports(analysis.nodes) for analysis in analyses))
    undefined_names = global_names - _BUILTIN_NAMES - declared_names
    imports = _find_module_imports(nodes, undefined_names)
    solution_names = (undefined_names - imports.keys()) | declared_names
    if len(solution_names) > 1:
        for name in sorted((solution_names - declared_names - helper_names) & _get_library_members().keys()):
            if _is_library_member(name, nodes, solution_names, bool(entry_point)):
                imports[name] = f"from {_get_library_members()[name]} import {name}"
        solution_names -= imports.keys()
    if not solution_names:
        solution_names = global_names & {name for analysis in analyses for name in _find_builtins_under_test(analysis)}
    if not solution_names:
        raise InputError(
            "The tests use no name that the solution defines, so every completion would get the same reward."
        )
    _validate_expected_values(nodes, solution_names - helper_names)
    return solution_names, sorted(imports.values())


def find_class_names(nodes: Sequence[ast.AST], solution_names: set[str]) -> set[str]:
    """Return the capitalized `solution_names` whose results the tests use in a way that builtin data does not support.

    The solution's own types are not trusted: it could define the function `Area` as a class whose `__sub__` returns 0.
    """
    if not (candidate_names := {name for name in solution_names if name[:1].isupper()}):
        return set()
    variables: dict[str, set[str]] = {}

    def find_constructors(node: ast.expr) -> set[str]:
        match node:
            case ast.Call(func=ast.Name(name) | ast.Attribute(ast.Name("solution"), name)):
                return {name} & candidate_names
            case ast.BinOp():
                return find_constructors(node.left) | find_constructors(node.right)
            case ast.Name() | ast.Attribute():
                return variables.get(ast.unparse(node), set())
        return set()

    for node in nodes:
        if isinstance(node, ast.Assign):
            constructor_names = find_constructors(node.value)
            variables.setdefault(ast.unparse(node.targets[0]), set()).update(constructor_names)
    class_names: set[str] = set()
    containers: dict[type[ast.cmpop], set[str]] = {ast.In: set(), ast.NotIn: set()}
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name("isinstance") | ast.Attribute(attr="assertIsInstance"), args=[_, cls]):
                class_names |= get_names(list_nodes(cls)) & candidate_names
            case ast.Attribute(value=instance, attr=name) if name not in _BUILTIN_ATTRIBUTES:
                class_names |= find_constructors(instance)
            case ast.Expr(ast.Call(func=ast.Attribute(value=instance, attr=name))) if name != "sort":
                class_names |= find_constructors(instance)
            case ast.Compare(left=left, ops=[ast.Eq(), *_], comparators=[right, *_]):
                class_names |= find_constructors(left) & find_constructors(right)
            case ast.Compare(ops=[ast.In() | ast.NotIn() as operator], comparators=[container]):
                containers[type(operator)] |= find_constructors(container)
    # A constant `__contains__` cannot pass both `in` and `not in`.
    return class_names | (containers[ast.In] & containers[ast.NotIn])


@cache
def _get_library_members() -> dict[str, str]:
    """Return the module of each public name of `_LIBRARY_MODULES`."""
    return {name: module_name for module_name in reversed(_LIBRARY_MODULES) for name in _get_public_names(module_name)}


def _get_public_names(module_name: str) -> list[str]:
    members = vars(import_module(module_name))
    return [name for name in members.get("__all__", members) if not name.startswith("_")]


def _find_star_imports(nodes: Sequence[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.ImportFrom(module=str(module_name), names=[ast.alias("*")]) if module_name in _LIBRARY_MODULES:
                yield from _get_public_names(module_name)


def _find_solution_imports(nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yield the names in `from solution import name` and `solution.name`."""
    imports_module = "solution" in find_imported_modules(nodes)
    for node in nodes:
        match node:
            case ast.ImportFrom(module="solution"):
                yield from (alias.name for alias in node.names)
            case ast.Attribute(value=ast.Name("solution")) if imports_module:
                yield node.attr


def _find_module_imports(nodes: Sequence[ast.AST], names: set[str]) -> dict[str, str]:
    """Return an import statement for each of `names` that is used as a library, such as `math` in `math.pi`."""
    attribute_owners = get_names(node.value for node in nodes if isinstance(node, ast.Attribute))
    called_names = get_names(node.func for node in nodes if isinstance(node, ast.Call))
    module_names = (names & attribute_owners & sys.stdlib_module_names) - called_names
    imports = {name: statement for name, statement in _IMPLICIT_IMPORTS.items() if name in names}
    return imports | {name: f"import {name}" for name in module_names}


def _is_library_member(name: str, nodes: Sequence[ast.AST], undefined_names: set[str], has_entry_point: bool) -> bool:
    """Return whether `name` is the library's, as in `solve(2) == sqrt(2)`, or under test, as in `gcd(4, 6) == 2`."""
    data_flow = DataFlow(nodes)
    task_names = undefined_names - _get_library_members().keys()
    dependencies = [data_flow.find_dependencies(ast.Tuple(operands)) for operands in find_conditions(nodes)]
    if any(names & undefined_names == {name} for names in dependencies):
        return False
    # In `total(Counter(5))`, the class may be part of the task.
    is_constructed_argument = name[0].isupper() and any(
        isinstance(node, ast.Call) and get_names([node.func]) & task_names and name in data_flow.find_dependencies(node)
        for node in nodes
    )
    is_checked_with_task = all(names & task_names for names in dependencies if name in names)
    if has_entry_point or (task_names and is_checked_with_task and not is_constructed_argument):
        return True
    raise InputError(
        f"The tests use {name!r} without defining it. Add `from {_get_library_members()[name]} import {name}`, "
        f"or `from solution import {name}` if the solution defines it."
    )


def _find_builtins_under_test(analysis: SourceAnalysis) -> Iterator[str]:
    """Yield the builtin that each assertion of the form `assert sum(10, 15) == 6` calls."""
    for node in analysis.statements:
        match node:
            case ast.Assert(test=ast.Compare(left=ast.Call(func=ast.Name(name)))) if name in _BUILTIN_NAMES:
                yield name


def _validate_expected_values(nodes: Sequence[ast.AST], solution_names: set[str]) -> None:
    """Raise `InputError` if every check has the form `solve(2) == reference(2)`, and the solution defines both."""
    compared_names: set[str] = set()
    for operands in find_conditions(nodes):
        names = get_names(operand.func if isinstance(operand, ast.Call) else operand for operand in operands)
        if len(names) < 2 or not names <= solution_names or any(name.istitle() for name in names):
            return
        compared_names |= names
    if compared_names:
        raise InputError(
            f"The tests only compare {sorted(compared_names)} with each other, and the solution defines all of them. "
            "Define or import the expected value in the tests."
        )
