"""Static analysis of Python tests: whether they can fail, and how to run them."""

import ast
import symtable
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec

from rlmods.envs.rewards.code.data_flow import get_names, list_nodes
from rlmods.utils.errors import InputError

_DEFINITION_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CHECK_FUNCTION_NAMES = ("raises", "fail", "exit")
_PYTEST_HOOK_NAMES = ("setup_function", "teardown_function", "setup_module", "teardown_module")
_RUNNER_NAMES = ("unittest.main", "pytest.main")
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")

type Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class PythonTest:
    source: str
    pytest_names: list[str] = field(default_factory=list)
    """The definitions that pytest runs after `source`. Empty if `source` calls its test functions itself."""
    inspects_arguments: bool = False
    """Whether it sees the solution's changes to the arguments of a call."""


class SourceAnalysis:
    """One test or setup script. Raises `InputError` if `source` is not valid Python or imports a missing module."""

    def __init__(self, source: str, entry_point: str | None = None) -> None:
        self._source = source
        self.statements = _extract_statements(source)
        self._definitions = {node.name: node for node in self.statements if isinstance(node, _DEFINITION_TYPES)}
        self._test_definitions = [node for node in self._definitions.values() if _is_test_definition(node)]
        called_names = get_names(
            node.value.func
            for node in self.statements
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        )
        self._uncalled_tests = [node for node in self._test_definitions if node.name not in called_names]
        self._pytest_names = [
            name for name in self._definitions if not name.startswith("test") or name not in called_names
        ]
        if entry_point and "check" in self._definitions and "check" not in get_names(self._find_reachable_nodes()):
            self.statements += parse_source(f"check({entry_point})").body
        self.nodes = self._find_reachable_nodes()
        self._executable_source = ast.unparse(ast.Module(self.statements))
        table = symtable.symtable(self._executable_source, "<tests>", "exec")
        self.bound_names = {
            symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()
        }
        self.global_names = set(_find_global_names(table)) & get_names(self.nodes)
        for module_name in find_imported_modules(self.statements):
            _check_importable(module_name)

    def build_test(self) -> PythonTest:
        """Return the runnable test. Raise `InputError` if it could not fail."""
        self._validate_checks()
        if all(map(_is_directly_callable, self._uncalled_tests)) and not self._uses_pytest_fixtures():
            return PythonTest(
                "\n".join([self._executable_source, *(f"{node.name}()" for node in self._uncalled_tests)])
            )
        _check_importable("pytest")
        return PythonTest(self._executable_source, self._pytest_names)

    def _validate_checks(self) -> None:
        for definition in self._test_definitions:
            if any(
                isinstance(node, ast.AsyncFunctionDef) and _is_test_definition(node) for node in list_nodes(definition)
            ):
                raise InputError(f"The test {definition.name} is async. Call asyncio.run in a synchronous test.")
            if _discards_result(definition):
                raise InputError(f"The test {definition.name} returns or discards its result. Use assert instead.")
        if not _contains_check(self.nodes):
            hint = " check() is never called: add the column 'entry_point'." if "check" in self._definitions else ""
            raise InputError(f"The test {self._source!r:.100} executes no assertion that can fail.{hint}")

    def _uses_pytest_fixtures(self) -> bool:
        return any(map(_is_pytest_fixture, self._definitions.values())) or "pytestmark" in self.bound_names

    def _find_reachable_nodes(self) -> list[ast.AST]:
        """Return the nodes of the top-level statements, the tests, and the definitions that those refer to."""
        pending: list[ast.AST] = [node for node in self.statements if not isinstance(node, _DEFINITION_TYPES)]
        unvisited = dict(self._definitions)
        for name, definition in self._definitions.items():
            if _is_test_definition(definition) or _is_pytest_fixture(definition):
                pending.append(unvisited.pop(name))
        nodes: list[ast.AST] = []
        while pending:
            new_nodes = list_nodes(pending.pop())
            nodes += new_nodes
            pending += [unvisited.pop(name) for name in get_names(new_nodes) & unvisited.keys()]
        return nodes


class _RunnerRemover(ast.NodeTransformer):
    """Replaces with `pass` each simple statement that starts a test runner, or uses a runner's result."""

    def __init__(self, module: ast.Module) -> None:
        self._runner_names = set(_RUNNER_NAMES)
        for node in list_nodes(module):
            match node:
                case ast.Import():
                    aliases = [alias for alias in node.names if f"{alias.name}.main" in _RUNNER_NAMES]
                    self._runner_names.update(f"{alias.asname or alias.name}.main" for alias in aliases)
                case ast.ImportFrom(module="unittest" | "pytest"):
                    self._runner_names.update(alias.asname or "main" for alias in node.names if alias.name == "main")

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Expr | ast.Assign | ast.Raise | ast.Assert | ast.Return):
            if isinstance(node, ast.If) and self._uses_runner(node.test):
                return ast.Pass()
            return node if isinstance(node, ast.expr) else self.generic_visit(node)
        if not self._uses_runner(node):
            return node
        if isinstance(node, ast.Assign):
            self._runner_names |= get_names(node.targets)
        return ast.Pass()

    def _uses_runner(self, node: ast.AST) -> bool:
        references = (child for child in list_nodes(node) if isinstance(child, ast.Name | ast.Attribute))
        return any(ast.unparse(reference) in self._runner_names for reference in references)


def parse_source(source: str) -> ast.Module:
    try:
        module = ast.parse(source)
        compile(module, "<tests>", "exec")  # Only the compiler rejects a `return` outside a function.
        return module
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"The test code {source!r:.100} is not valid Python: {error}.") from error


def _find_global_names(table: symtable.SymbolTable) -> Iterator[str]:
    if table.get_type() is not symtable.SymbolTableType.ANNOTATION:
        yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
        for child in table.get_children():
            yield from _find_global_names(child)


def find_imported_modules(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import():
                yield from (alias.name.partition(".")[0] for alias in node.names)
            case ast.ImportFrom(module=str(module_name)):
                yield module_name.partition(".")[0]


@cache
def _check_importable(module_name: str) -> None:
    if module_name not in ("solution", "__main__") and find_spec(module_name) is None:
        raise InputError(
            f"The tests need the module {module_name!r}, which is not installed. The solution's module is 'solution'."
        )


def _extract_statements(source: str) -> list[ast.stmt]:
    """Inline the `__main__` block. Omit `from solution import *` and the test runner, which `SuiteRunner` replaces."""
    module = parse_source(source)
    if "main" in source and ("unittest" in source or "pytest" in source):
        _RunnerRemover(module).visit(module)
    statements: list[ast.stmt] = []
    for statement in module.body:
        match statement:
            case ast.If() if ast.unparse(statement.test) in _MAIN_GUARDS:
                statements += statement.body
            case ast.ImportFrom(module="solution", names=[ast.alias("*")]):
                pass
            case _:
                statements.append(statement)
    return statements


def _is_test_definition(node: Definition) -> bool:
    if any(ast.unparse(decorator).partition("(")[0].endswith((".skip", ".xfail")) for decorator in node.decorator_list):
        return False
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any(ast.unparse(base).endswith("TestCase") for base in node.bases)
    return node.name.startswith("test") and not _is_pytest_fixture(node)


def _is_pytest_fixture(node: Definition) -> bool:
    return node.name in _PYTEST_HOOK_NAMES or any("fixture" in ast.unparse(item) for item in node.decorator_list)


def _is_directly_callable(node: Definition) -> bool:
    return isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.args.args


def _discards_result(definition: Definition) -> bool:
    """Return whether a test function has no check, and instead returns a value or evaluates a bare comparison."""
    if isinstance(definition, ast.ClassDef) or _contains_check(list_nodes(definition)):
        return False
    return any(
        isinstance(node, ast.Return | ast.Expr) and isinstance(node.value, ast.Compare | ast.BoolOp)
        for node in list_nodes(definition)
    )


def _contains_check(nodes: Sequence[ast.AST]) -> bool:
    """Return whether `nodes` has a check that can fail the test."""
    ineffective_nodes = {
        child for node in nodes for statement in _get_ineffective_statements(node) for child in list_nodes(statement)
    }
    return any(_is_check(node) and node not in ineffective_nodes for node in nodes)


def _get_ineffective_statements(node: ast.AST) -> list[ast.stmt]:
    """Return the body of `node` if it never executes, or if `node` suppresses its failed assertions."""
    match node:
        case ast.If(test=ast.Constant(value)) if not value:
            return node.body
        case ast.Try() if any(map(_suppresses_assertions, node.handlers)):
            return node.body
    return []


def _suppresses_assertions(handler: ast.ExceptHandler) -> bool:
    caught_names = get_names(list_nodes(handler.type)) if handler.type else {"BaseException"}
    catches_assertions = caught_names & {"AssertionError", "Exception", "BaseException"}
    return bool(catches_assertions) and not any(map(_is_check, list_nodes(handler)))


def _is_check(node: ast.AST) -> bool:
    match node:
        case ast.Assert(test=ast.Constant(value)):
            return not value
        case ast.Assert(test=ast.Tuple() | ast.List() | ast.GeneratorExp() | ast.Lambda()):  # Always true.
            return False
        case ast.Assert(test=ast.BoolOp(op=ast.Or(), values=[*_, ast.Constant(value)])) if value:
            return False
        case ast.Assert():
            return any(isinstance(child, ast.Name) for child in list_nodes(node.test))
        case ast.Call(func=ast.Name(name) | ast.Attribute(attr=name)):
            return name.startswith("assert") or name in _CHECK_FUNCTION_NAMES
    return isinstance(node, ast.Raise)
