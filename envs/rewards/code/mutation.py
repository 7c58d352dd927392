"""Decides whether a test sees the solution's changes to its arguments.

If it always did, `xs.clear(); return []` would pass `assert solve(xs) == sorted(xs)`.
"""

import ast
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from rlmods.envs.rewards.code.data_flow import DataFlow, find_conditions, get_names, get_root_expression, list_nodes


def inspects_arguments(nodes: Sequence[ast.AST], solution_names: set[str]) -> bool:
    """Return whether the test checks the state of a variable that it passes to the solution, or only passes it on."""
    analysis = _ArgumentAnalysis(nodes, solution_names)
    return bool(analysis.arguments) and (analysis.checks_state() or analysis.only_passes_arguments())


class _ArgumentAnalysis:
    """Finds how the tests in `nodes` use `arguments`, the variables that they pass to the solution."""

    def __init__(self, nodes: Sequence[ast.AST], solution_names: set[str]) -> None:
        self._nodes = nodes
        self._solution_names = solution_names
        self._data_flow = DataFlow(nodes)
        self.arguments = {
            root
            for node in nodes
            if isinstance(node, ast.Call) and self._calls_solution(node)
            for argument in (*node.args, *(keyword.value for keyword in node.keywords))
            if isinstance(root := get_root_expression(argument), ast.Name)
        }

    def checks_state(self) -> bool:
        """Return whether a condition checks an argument's state.

        An argument from which an expected value is computed counts only if it is itself an operand of `==`.
        """
        conditions = list(find_conditions(self._nodes))
        comparisons = [node for node in self._nodes if isinstance(node, ast.Compare)]
        inequality_operands = {node.left for node in comparisons if not isinstance(node.ops[0], ast.Eq)}
        # After `assert count == 2`, the solution no longer controls `count`.
        verified_names = get_names(
            left
            for left, *others in conditions
            if others
            and left not in inequality_operands
            and not any(self._depends_on_result(item) or self._find_read_arguments(item) for item in others)
        )
        checked_names = get_names(
            node.comparators[0] for node in comparisons if isinstance(node.ops[0], ast.Is | ast.IsNot)
        )
        expected_value_names: set[str] = set()
        for operands in conditions:
            is_equality = operands[0] not in inequality_operands
            for operand in operands:
                if not (names := self._find_read_arguments(operand)):
                    continue
                others = [other for other in operands if other is not operand]
                if self._depends_on_result(_remove_indices(operand), verified_names):
                    expected_value_names |= names
                elif any(self._depends_on_result(other, verified_names) for other in others):
                    if is_equality and not ast.unparse(operand).startswith("len("):
                        expected_value_names |= names
                elif not any(names & self._find_read_arguments(other) for other in others):
                    if is_equality and others and isinstance(operand, ast.Name):
                        return True
                    checked_names |= names
        return bool((checked_names - expected_value_names) & self._argument_names)

    def only_passes_arguments(self) -> bool:
        """Return whether a variable is passed in several calls, as a heap is, and no argument is otherwise read."""
        reads = (node for node in self._nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        call_counts = Counter(argument.id for argument in self.arguments)
        return max(call_counts.values()) > 1 and not any(map(self._find_read_arguments, reads))

    def _calls_solution(self, call: ast.Call) -> bool:
        is_assertion = isinstance(call.func, ast.Attribute) and call.func.attr.startswith("assert")
        return not is_assertion and self._depends_on_result(call.func)

    def _find_read_arguments(self, node: ast.AST) -> set[str]:
        """Return the argument variables that `node` uses other than by passing them to the solution."""
        return get_names(child for child in list_nodes(node) if child not in self.arguments) & self._argument_names

    @cached_property
    def _argument_names(self) -> set[str]:
        return get_names(self.arguments)

    def _depends_on_result(self, node: ast.AST, ignored_names: Collection[str] = ()) -> bool:
        variables = (
            child for child in list_nodes(node) if isinstance(child, ast.Name) and child.id not in ignored_names
        )
        return any(self._data_flow.find_dependencies(variable) & self._solution_names for variable in variables)


def _remove_indices(node: ast.expr) -> ast.expr:
    """Drop subscripts, which may be results: return `sorted` and `xs` for `sorted(xs[:count])`."""
    if isinstance(root := get_root_expression(node), ast.Call):
        return ast.Tuple([root.func, *map(_remove_indices, root.args), *(item.value for item in root.keywords)])
    return root
