"""Finds the solution in a model's response. Model text is scanned in linear time, and parsed only in the sandbox."""

import keyword
import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

_PYTHON_LANGUAGES = ("", "py", "py3", "python", "python3", "pypy", "pypy3")
_OPENING_FENCE = re.compile(r"(?<![`~])(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)([^`~]*+)$")
_TAGGED_BLOCK = re.compile(r"<(answer|code|solution)>((?:(?!<(?:answer|code|solution)>).)*?)</\1>", re.DOTALL)
_CODE_START = re.compile(r"^(?:def \w+\(|async def \w|class \w+[(:]|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:async def|def|class)[ \t]++(\w+)", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^(\w++)[ \t]*+(?::[^=\n]*+)?=(?!=)", re.MULTILINE)
_READS_STDIN = re.compile(
    r"\binput(?:\(| \(\))|[=(,] ?input(?:[,)]|$)|\bsys\.stdin\b|\bstdin[.)]|\b(?:in|import) stdin\b"
    r"|\b(?:open|read)\((?:0|./dev/stdin)",
    re.MULTILINE,
)
_WRITES_STDOUT = re.compile(r"\bprint ?\(|\bstdout\b|\bwrite\(")
_FIRST_LINE = re.compile(r"^[ \t]*+([^#\s].*+)", re.MULTILINE)
_NON_PYTHON_LINE = re.compile(r"[$%>]|\./|(\w++)(?:[ \t]++([\w\"'<-]\w*+)|:[^=]*+$)")
_STRING_OR_COMMENT = re.compile(r"(\"\"\"|''')(?s:.*?)(?:\1|\Z)|([\"'])(?:\\.|(?!\2).)*+\2?|#.*+")
_BRACKET = re.compile(r"([()\[\]{}])")
_STUB_LINE = re.compile(
    r"\s*+(?:@.*+|(?:(?:async def|def|class)\b[^:]*+:?+)?+\s*+(?:\.\.\.|pass|raise NotImplementedError)?)\s*+"
)
_STATEMENT_START = re.compile(r"^(?=[\w@])", re.MULTILINE)
_WORD = re.compile(r"\w+")


def extract_solution(response: str, solution_names: Collection[str], starter_code: str = "") -> str:
    """Return the last block that implements one of `solution_names`, with its dependencies from other blocks.

    `starter_code` is prepended. If no block implements a name, the response may be the rest of its last function.
    """
    blocks = _find_blocks(response)
    dedented_blocks = list(map(textwrap.dedent, blocks))
    name_finders: list[Callable[[str], list[str]]] = [_find_implemented_names, _ASSIGNMENT.findall]
    if not starter_code:
        name_finders.append(_DEFINITION.findall)
    for find_names in name_finders:
        for block in reversed(dedented_blocks):
            if any(name in solution_names for name in find_names(block)):
                return _join_sources(starter_code, _add_dependencies(block, dedented_blocks, solution_names))
    if starter_code:
        bodies = [block for block in blocks if block.lstrip("\n").startswith((" ", "\t"))] or blocks or [""]
        return f"{starter_code}\n{bodies[-1]}"
    return dedented_blocks[-1] if blocks else ""


def extract_program(response: str) -> str:
    """Return the last block that reads the standard input and prints, with its dependencies from other blocks.

    Without such a block, one that only reads is preferred to one that only prints.
    """
    blocks = list(map(textwrap.dedent, _find_blocks(response))) or [""]
    main_block = max(
        reversed(blocks), key=lambda block: (bool(_READS_STDIN.search(block)), bool(_WRITES_STDOUT.search(block)))
    )
    return _add_dependencies(main_block, blocks, ())


def extract_starter_code(prompt: str, entry_name: str) -> str:
    """Return the code in `prompt` that declares `entry_name`, or an empty string if there is no such valid code."""
    for block in reversed(_find_blocks(prompt)):
        if entry_name in _DEFINITION.findall(block) and (start := _CODE_START.search(block)):
            for source in (block, block[start.start() :]):
                with suppress(SyntaxError, ValueError):
                    compile(source, "<prompt>", "exec")
                    return source
    return ""


def _find_blocks(text: str) -> list[str]:
    """Return the fenced Python blocks. Without any fence, return the content of tags such as `<code>`, or `text`."""
    if fenced_blocks := list(_find_fenced_blocks(text)):
        blocks = [(language, code) for language, code in fenced_blocks if language in _PYTHON_LANGUAGES]
        python_blocks = [code for language, code in blocks if language or _starts_like_python(code)]
        return python_blocks or [code for _, code in blocks]
    return [code for _, code in _TAGGED_BLOCK.findall(text)] or [text]


def _starts_like_python(block: str) -> bool:
    """Return False for a shell command, an interactive transcript, prose, or a label such as `input: 2 5`."""
    line = _FIRST_LINE.search(block)
    match = _NON_PYTHON_LINE.match(line[1]) if line else None
    if not match:
        return True
    first_word, second_word = (word or "" for word in match.groups())
    return keyword.iskeyword(first_word) or keyword.issoftkeyword(first_word) or second_word == "-"


def _find_implemented_names(block: str) -> list[str]:
    """Return the functions and classes that have more than signatures, docstrings and placeholders such as `...`."""
    unbracketed_chunks: list[str] = []
    depth = 0
    for chunk in _BRACKET.split(_STRING_OR_COMMENT.sub("", block)):
        if chunk in ("(", "[", "{"):
            depth += 1
        elif chunk in (")", "]", "}"):
            depth = max(depth - 1, 0)
        elif not depth:
            unbracketed_chunks.append(chunk)
    if depth:  # A syntax error in the final version must not select an earlier one.
        return _DEFINITION.findall(block)
    statements = _split_statements(" ".join(unbracketed_chunks))
    implementations = [item for item in statements if not all(map(_STUB_LINE.fullmatch, item.split("\n")))]
    return [name for statement in implementations for name in _DEFINITION.findall(statement)]


def _find_fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield each block's language and code. A fence may follow other text on its line, and may stay unclosed."""
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        opening = _OPENING_FENCE.search(line)
        if not opening:
            continue
        fence, language, suffix = opening.groups()
        starts_line = not line[: opening.start()].strip()
        if not starts_line and (line.count(fence) % 2 == 0 or fence[0] == "~" or suffix.strip()):
            continue  # Inline code, or a fence inside a string literal.
        code = "\n".join(_read_until_fence(lines, fence))
        if code.strip():
            yield language.lower(), code


def _read_until_fence(lines: Iterator[str], fence: str) -> Iterator[str]:
    for line in lines:
        if line.lstrip().startswith(fence):
            return
        code, separator, suffix = line.partition(fence)
        if separator and "#" not in code and (not suffix.strip() or suffix.lstrip().startswith("</")):
            yield code
            return
        yield line


def _add_dependencies(main_block: str, blocks: list[str], required_names: Collection[str]) -> str:
    """Prepend the imports, definitions and constants of other blocks that `main_block` uses but does not define."""
    statements = [statement for block in blocks if block is not main_block for statement in _split_statements(block)]
    providers: dict[str, int] = {}
    for statement_index, statement in enumerate(statements):
        is_stub = _DEFINITION.search(statement) and not _find_implemented_names(statement)
        providers |= {
            name: statement_index for name in _get_bound_names(statement) if not (is_stub and name in providers)
        }
    for statement in _split_statements(main_block):
        for name in [*_get_bound_names(statement), *_ASSIGNMENT.findall(statement)]:
            providers.pop(name, None)
    pending_names = [*required_names, *_WORD.findall(main_block)]
    used_indices: set[int] = set()
    while pending_names:
        index = providers.get(pending_names.pop())
        if index is not None and index not in used_indices:
            used_indices.add(index)
            pending_names += _WORD.findall(statements[index])
    return _join_sources("\n".join(statements[index] for index in sorted(used_indices)), main_block)


def _split_statements(block: str) -> Iterator[str]:
    """Split `block` before each unindented line, except after a decorator."""
    decorators: list[str] = []
    for chunk in _STATEMENT_START.split(block):
        if chunk.startswith("@"):
            decorators.append(chunk)
        else:
            yield "".join([*decorators, chunk])
            decorators.clear()


def _get_bound_names(statement: str) -> list[str]:
    if statement.startswith(("import ", "from ")):
        imported_names = statement.partition("import ")[2].partition("#")[0]
        return [name for name in _WORD.findall(imported_names) if name != "as"]
    return _DEFINITION.findall(statement) or [name for name in _ASSIGNMENT.findall(statement) if name.isupper()]


def _join_sources(preamble: str, source: str) -> str:
    """Concatenate both, with the `__future__` imports first as Python requires."""
    lines = f"{preamble}\n{source}".split("\n")
    return "\n".join(sorted(lines, key=lambda line: not line.startswith("from __future__ import ")))
