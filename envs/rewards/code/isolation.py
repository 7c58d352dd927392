"""Rejects tests that no solution could pass, because they need to share a process or a file system with it."""

import ast
from collections.abc import Sequence

from rlmods.envs.rewards.code.data_flow import DataFlow, get_names, get_root_expression
from rlmods.utils.errors import InputError

_PATCHABLE_TARGETS = ("builtins.input", "builtins.print", "sys.stdout", "sys.path")
_PATCH_FUNCTIONS = ("patch", "patch.object", "patch.dict", "patch.multiple", "setattr", "setitem", "delattr")
_FILE_METHODS = frozenset({"read_bytes", "read_text", "write_bytes", "write_text", "touch", "mkdir", "makedirs"})
_FILE_FUNCTIONS = ("tempfile.", "shutil.", "os.path.exists", "os.path.isfile", "os.listdir", "sqlite3.connect")
_FILE_FIXTURES = ("tmp_path", "tmp_path_factory", "tmpdir")
_UNSUPPORTED_ARGUMENTS = ("object", "io.", "pandas.", "torch.", "queue.", "re.compile", "types.SimpleNamespace")


def validate_isolation(nodes: Sequence[ast.AST], solution_names: set[str]) -> None:
    """Raise `InputError` if the tests in `nodes` depend on state that the two sandboxes do not share."""
    checker = _IsolationChecker(nodes, solution_names)
    for node in nodes:
        if reason := checker.find_violation(node):
            source = ast.unparse(node).partition("\n")[0]
            raise InputError(f"The test code {source!r:.100} {reason}, but the solution runs in a separate sandbox.")


class _IsolationChecker:
    def __init__(self, nodes: Sequence[ast.AST], solution_names: set[str]) -> None:
        self._solution_names = solution_names
        self._data_flow = DataFlow(nodes)
        self._imports: dict[str, str] = {}
        self._assigned_values: dict[str, ast.expr] = {}
        for node in nodes:
            match node:
                case ast.Import():
                    for alias in node.names:
                        package_name = alias.name.partition(".")[0]
                        self._imports[alias.asname or package_name] = alias.name if alias.asname else package_name
                case ast.ImportFrom() if node.module != "solution":
                    self._imports |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
                case ast.Assign(targets=[ast.Name(name)]):
                    self._assigned_values[name] = node.value

    def find_violation(self, node: ast.AST) -> str | None:
        """Return what `node` does that isolation prevents, such as "patches os.environ", or None."""
        match node:
            case ast.ClassDef() if get_names(node.bases) & self._solution_names:
                return "subclasses a class of the solution"
            case ast.arg(arg=name) if name in _FILE_FIXTURES:
                return "shares files with the solution"
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) if self._is_module_member(node):
                target = self._get_qualified_name(node)
                is_container_write = isinstance(node, ast.Subscript) and target.startswith("solution.")
                return None if target in _PATCHABLE_TARGETS or is_container_write else f"patches {target}"
            case ast.Call():
                return self._find_call_violation(node)
        return None

    def _find_call_violation(self, call: ast.Call) -> str | None:
        name = self._get_qualified_name(call.func)
        arguments = [*call.args, *(item.value for item in call.keywords)]
        if self._data_flow.find_dependencies(call.func) & self._solution_names and "assert" not in name:
            for argument in arguments:
                value = self._assigned_values.get(argument.id) if isinstance(argument, ast.Name) else argument
                if isinstance(value, ast.Call) and self._returns_unsupported_value(value.func):
                    return f"passes the result of {ast.unparse(value.func)}(), which cannot be copied"
            if get_names([call.func]) or not self._is_module_member(call.func):
                return None
        if name == "open" or name.rpartition(".")[2] in _FILE_METHODS or self._matches_name(call.func, _FILE_FUNCTIONS):
            return None if "devnull" in ast.unparse(call) else "shares files with the solution"
        if name in ("monkeypatch.setenv", "monkeypatch.delenv", "os.putenv", "os.environ.update"):
            return "patches os.environ"
        if name.endswith(("raises", "assertRaises")) and "SystemExit" in get_names(arguments):
            return "expects SystemExit"
        if self._matches_name(call.func, ("inspect.",)) or (
            name == "isinstance" and any(self._matches_name(argument, ("types.",)) for argument in arguments[1:])
        ):
            return "inspects the implementation of an object"
        if any(f".{name}".endswith(f".{suffix}") for suffix in _PATCH_FUNCTIONS):
            target = self._get_patch_target(call)
            return f"patches {target}" if target and target not in _PATCHABLE_TARGETS else None
        return None

    def _returns_unsupported_value(self, function: ast.expr) -> bool:
        if isinstance(function, ast.Attribute) and function.attr in ("keys", "values", "items"):
            return not self._data_flow.find_dependencies(function) & self._solution_names
        return self._matches_name(function, _UNSUPPORTED_ARGUMENTS)

    def _get_patch_target(self, call: ast.Call) -> str | None:
        """Return the qualified name of the module member that `call` replaces, if any."""
        match call.args:
            case [ast.Constant(str(target)), *_]:
                return target
            case [owner, ast.Constant(str(name)), *_] if self._is_module_member(owner):
                return f"{self._get_qualified_name(owner)}.{name}"
            case [owner, *_] if self._is_module_member(owner):
                return self._get_qualified_name(owner)
        return None

    def _is_module_member(self, node: ast.expr) -> bool:
        return bool(get_names([get_root_expression(node)]) & self._imports.keys())

    def _matches_name(self, node: ast.expr, patterns: Sequence[str]) -> bool:
        """Return whether `node` matches a pattern: a qualified name, or a module name followed by a dot."""
        name = self._get_qualified_name(node)
        return name in patterns or (self._is_module_member(node) and f"{name.partition('.')[0]}." in patterns)

    def _get_qualified_name(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return self._imports.get(name, name)
            case ast.Attribute():
                return f"{self._get_qualified_name(node.value)}.{node.attr}"
            case ast.Subscript():
                return self._get_qualified_name(node.value)
        return ""
