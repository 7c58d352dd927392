"""Static analysis of a chat template: what its output for one message can depend on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from jinja2 import Environment, meta, nodes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")  # An extension of transformers.
_MAX_LOCAL_NUMBER = 2
"""Templates use numbers up to this one to address adjacent messages and to check that roles alternate."""


@dataclass(frozen=True)
class TemplateAnalysis:
    """The properties of a chat template that `analyze_chat_template` finds."""

    has_length_threshold: bool
    """Whether it combines a message count or index with a number above `_MAX_LOCAL_NUMBER`, as in `messages[-20:]`."""
    marker_pattern: re.Pattern[str]
    """Captures the strings that it may search a message for, such as `</think>`."""
    variables: frozenset[str]
    """The names that it reads from its caller."""


def get_template_source(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the tokenizer's chat template, or all of its named templates together."""
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else template


def analyze_chat_template(tokenizer: PreTrainedTokenizerBase) -> TemplateAnalysis:
    return _analyze_source(get_template_source(tokenizer))


@lru_cache(maxsize=16)
def _analyze_source(source: str) -> TemplateAnalysis:
    tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    markers = sorted(set(_find_markers(tree)), key=len, reverse=True)
    marker_pattern = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
    return TemplateAnalysis(
        _has_length_threshold(tree), marker_pattern, frozenset(meta.find_undeclared_variables(tree))
    )


def _find_markers(tree: nodes.Template) -> Iterator[str]:
    """Yield the string constants that the template may search a message's content for."""
    for node in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Assign)):
        reads_content = isinstance(node, nodes.Compare | nodes.Call) and "content" in repr(node)
        for constant in node.find_all(nodes.Const):
            text = constant.value.strip() if isinstance(constant.value, str) else ""
            # Other plain words are keys and roles.
            if re.search(r"\w", text) and (re.search(r"\W", text) or (reads_content and _is_searched(constant, node))):
                yield text


def _is_searched(constant: nodes.Const, node: nodes.Node) -> bool:
    """Return whether `node` searches for `constant`, with `in` or with a string method such as `split`."""
    match node:
        case nodes.Compare(expr=left, ops=[nodes.Operand(op="in" | "notin")]):
            return left is constant
        case nodes.Call(node=nodes.Getattr(attr=method), args=arguments):
            return method != "get" and constant in arguments
    return False


def _has_length_threshold(tree: nodes.Template) -> bool:
    assignments = list(_find_assignments(tree))
    length_variables = _find_derived_variables(assignments, {"messages", "loop", *_find_accumulators(tree)})
    constants = (names for names, value in assignments if _has_large_number(value) and not value.find(nodes.Slice))
    number_variables = _find_derived_variables(assignments, set().union(*constants))
    for node in tree.find_all((nodes.Compare, nodes.Mod, nodes.FloorDiv, nodes.Getitem, nodes.Test, nodes.Filter)):
        variables = _find_variables(node)
        if variables & length_variables and (variables & number_variables or _has_large_number(node)):
            return True
    return False


def _find_accumulators(tree: nodes.Template) -> Iterator[str]:
    """Yield the namespace fields that a loop updates from their own value. No other variable outlives an iteration."""
    for loop in tree.find_all(nodes.For):
        for assignment in loop.find_all(nodes.Assign):
            if isinstance(assignment.target, nodes.NSRef):
                yield from _find_variables(assignment.target) & _find_variables(assignment.node)


def _find_assignments(tree: nodes.Template) -> Iterator[tuple[set[str], nodes.Node]]:
    """Yield the variables that each statement binds, and the expression that they get their value from."""
    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.target, nodes.Name) and isinstance(value := assignment.node, nodes.Call):
            yield from (({f"{assignment.target.name}.{field.key}"}, field.value) for field in value.kwargs)
        yield _find_variables(assignment.target), assignment.node
    for loop in tree.find_all(nodes.For):
        if isinstance(loop.iter, nodes.Call):  # Such as range(messages | length). A single message has no index.
            yield _find_variables(loop.target), loop.iter
    parameters = {macro.name: macro.args for macro in tree.find_all(nodes.Macro)}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name in parameters:
            pairs = zip(parameters[call.node.name], call.args, strict=False)
            yield from (({parameter.name}, argument) for parameter, argument in pairs)
            yield from (({keyword.key}, keyword.value) for keyword in call.kwargs)


def _find_derived_variables(assignments: list[tuple[set[str], nodes.Node]], variables: set[str]) -> set[str]:
    """Return `variables` and all variables that are computed from them."""
    while True:
        derived = [names for names, value in assignments if _find_variables(value) & variables]
        if (extended := variables.union(*derived)) == variables:
            return variables
        variables = extended


def _find_variables(node: nodes.Node) -> set[str]:
    """Return the variables in an expression. `ns.count` and `messages[0]` count as separate variables."""
    match node:
        case (
            nodes.NSRef(name=name, attr=field)
            | nodes.Getattr(node=nodes.Name(name=name), attr=field)
            | nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=0 as field))
        ):
            return {name if name == "loop" else f"{name}.{field}"}
        case nodes.Name(name=name):
            return {name}
    return set().union(*map(_find_variables, node.iter_child_nodes()))


def _has_large_number(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Const):
        return isinstance(node.value, int | float) and node.value > _MAX_LOCAL_NUMBER
    is_formatting = isinstance(node, nodes.Keyword) and node.key == "indent"
    return not is_formatting and any(map(_has_large_number, node.iter_child_nodes()))
