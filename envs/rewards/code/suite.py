"""Builds a validated test suite from the columns of a data row."""

import ast
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeGuard

from rlmods.envs.rewards.code.analysis import PythonTest, SourceAnalysis, parse_source
from rlmods.envs.rewards.code.data_flow import list_nodes
from rlmods.envs.rewards.code.extraction import extract_starter_code
from rlmods.envs.rewards.code.isolation import validate_isolation
from rlmods.envs.rewards.code.mutation import inspects_arguments
from rlmods.envs.rewards.code.name_resolution import find_class_names, resolve_names
from rlmods.envs.rewards.code.record_classes import extract_record_classes
from rlmods.utils.errors import InputError, suggest_closest_name

TEST_COLUMNS = ("tests", "test", "test_list", "input_output")
"""In order of precedence."""
SETUP_COLUMNS = ("test_imports", "test_setup_code")
SUITE_COLUMNS = (*TEST_COLUMNS, *SETUP_COLUMNS, "entry_point", "time_limit")


@dataclass(frozen=True)
class PythonSuite:
    """Tests that call the solution's functions and classes."""

    tests: list[PythonTest]
    setup_source: str
    solution_names: set[str]
    class_names: set[str]
    """The `solution_names` that the tests use as classes."""
    record_classes: dict[str, str]
    """The source of the tests' classes that the solution may construct, by name."""
    starter_code: str
    """The prompt's code, which declares the entry point."""
    time_limit: float | None


@dataclass(frozen=True)
class StdioCase:
    input_text: str
    expected_output: str

    def accepts_output(self, output: str) -> bool:
        """Compare line by line, ignoring the amount of whitespace within a line and around the whole output."""
        return _split_tokens(output) == _split_tokens(self.expected_output)


@dataclass(frozen=True)
class StdioSuite:
    """Cases that run the solution as a program, and compare its standard output."""

    tests: list[StdioCase]
    max_output_bytes: int
    time_limit: float | None


type Suite = PythonSuite | StdioSuite


def build_suite(row: Mapping[str, object], prompt: str = "") -> Suite:
    """Return the suite of `row`. Raise `InputError` if its tests are missing, malformed or unable to fail."""
    column = next((name for name in TEST_COLUMNS if row.get(name) is not None), None)
    if column is None:
        raise InputError(
            f"CodeReward needs the column 'tests', or one of {TEST_COLUMNS[1:]}, but the row has values only for "
            f"{[name for name, value in row.items() if value is not None]}."
            f"{suggest_closest_name('tests', map(str, row))} Set columns.tests=<column>."
        )
    tests = row[column]
    if isinstance(tests, str) and tests.lstrip().startswith(("{", "[")):
        with suppress(json.JSONDecodeError):
            tests = json.loads(tests)
    time_limit = _parse_time_limit(row.get("time_limit"))
    match tests:
        case {"fn_name": str(function_name)} if function_name:
            raise InputError(f"The column {column!r} has fn_name={function_name!r}. Write such cases as assertions.")
        case {"inputs": [*inputs], "outputs": [*outputs], **options}:
            return _build_stdio_suite(inputs, outputs, _parse_time_limit(options.get("time_limit")) or time_limit)
        case [{"input": _, "output": _}, *_] if _are_mappings(tests):
            inputs = [case.get("input") for case in tests]
            outputs = [case.get("output") for case in tests]
            return _build_stdio_suite(inputs, outputs, time_limit)
    sources = _parse_sources(column, tests)
    if not sources:
        raise InputError(f"The column {column!r} is empty, so it checks nothing.")
    return _build_python_suite(sources, row, prompt, time_limit)


def _are_mappings(items: Sequence[object]) -> TypeGuard[Sequence[Mapping[str, object]]]:
    return all(isinstance(item, Mapping) for item in items)


def _build_python_suite(
    sources: list[str], row: Mapping[str, object], prompt: str, time_limit: float | None
) -> PythonSuite:
    entry_point = row.get("entry_point") or None
    if not isinstance(entry_point, str | None):
        raise InputError(f"The column 'entry_point' must be the name of a function, not {entry_point!r:.100}.")
    setup_sources = [source for name in SETUP_COLUMNS for source in _parse_sources(name, row.get(name) or [])]
    analyses = [SourceAnalysis(source, entry_point) for source in sources]
    tests = [analysis.build_test() for analysis in analyses]
    entry_name = (entry_point or "").partition("(")[0]
    starter_code = extract_starter_code(prompt, entry_name) if entry_name else ""
    helper_source, helper_names = _extract_helpers(starter_code, entry_name) if starter_code else ("", set())
    all_analyses = [*map(SourceAnalysis, setup_sources), *analyses]
    solution_names, imports = resolve_names(all_analyses, entry_point, helper_names)
    if solution_names & helper_names:
        setup_sources.insert(0, helper_source)
    solution_names -= helper_names
    nodes = [node for analysis in all_analyses for node in analysis.nodes]
    validate_isolation([*list_nodes(parse_source("\n".join(imports))), *nodes], solution_names)
    inspection_flags = _find_argument_inspections(analyses, nodes, solution_names)
    return PythonSuite(
        tests=[replace(test, inspects_arguments=flag) for test, flag in zip(tests, inspection_flags, strict=True)],
        setup_source="\n".join([*imports, *setup_sources]),
        solution_names=solution_names,
        class_names=find_class_names(nodes, solution_names),
        record_classes=extract_record_classes(node for analysis in all_analyses for node in analysis.statements),
        starter_code=starter_code,
        time_limit=time_limit,
    )


def _find_argument_inspections(
    analyses: list[SourceAnalysis], all_nodes: list[ast.AST], solution_names: set[str]
) -> list[bool]:
    """Return `inspects_arguments` for each test. Tests that share variables are analyzed as one."""
    variable_names = {node.id for node in all_nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if any((analysis.global_names - analysis.bound_names) & variable_names for analysis in analyses):
        return [inspects_arguments(all_nodes, solution_names)] * len(analyses)
    return [inspects_arguments(analysis.nodes, solution_names) for analysis in analyses]


def _extract_helpers(starter_code: str, entry_name: str) -> tuple[str, set[str]]:
    """Return `starter_code` without its unimplemented functions and its entry point, and the names that it binds.

    The tests use these helpers and not the solution's copies, which the solution could redefine.
    """
    statements = [node for node in parse_source(starter_code).body if not _is_solution_stub(node, entry_name)]
    source = ast.unparse(ast.Module(statements))
    return source, SourceAnalysis(source).bound_names


def _is_solution_stub(node: ast.stmt, entry_name: str) -> bool:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name) if (
            name == entry_name
        ):
            return True
        case ast.FunctionDef(body=[*_, ast.Pass() | ast.Raise() | ast.Expr(ast.Constant())] as body):
            return len(body) <= 2
    return False


def _build_stdio_suite(inputs: Sequence[object], outputs: Sequence[object], time_limit: float | None) -> StdioSuite:
    if len(inputs) != len(outputs):
        raise InputError(f"The tests have {len(inputs)} inputs but {len(outputs)} outputs.")
    cases = list(map(StdioCase, map(_parse_stdio_text, inputs), map(_parse_stdio_text, outputs), strict=True))
    if not any(case.expected_output.strip() for case in cases):
        raise InputError("The tests expect no output, so an empty program would pass them.")
    return StdioSuite(cases, max(len(case.expected_output.encode()) for case in cases), time_limit)


def _parse_sources(column: str, value: object) -> list[str]:
    sources = [value] if isinstance(value, str) else value
    if not isinstance(sources, list | tuple) or not all(isinstance(source, str) for source in sources):
        raise InputError(
            f"The column {column!r} must be code, a list of code, or 'inputs' and 'outputs', not {value!r:.100}."
        )
    return list(sources)


def _parse_stdio_text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "".join(f"{line}\n" for line in value)
    if not isinstance(value, str):
        raise InputError(f"A test's input or output must be a string or a list of lines, not {value!r:.100}.")
    return value


def _parse_time_limit(value: object) -> float | None:
    if value is None or value == "":
        return None
    with suppress(ValueError):
        if 0.001 <= (seconds := float(str(value).removesuffix("s").removesuffix("second"))) < math.inf:
            return seconds
    raise InputError(f"time_limit must be a positive number of seconds, such as 2 or '2 seconds', not {value!r:.100}.")


def _split_tokens(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]
