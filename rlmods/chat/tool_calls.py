"""Parsers of the tool calls in a completion, one for each syntax that chat templates write."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rlmods.chat.messages import ToolCall, ToolSchema

if TYPE_CHECKING:
    from transformers.utils.chat_parsing.response_templates import ResponseTemplate

type ResponseTemplateDict = Mapping[str, Any]
"""A transformers response template, or one of its fields, as parsed JSON."""

_DECODER = json.JSONDecoder(strict=False)  # Models write literal line breaks inside strings of code.
_PYTHON_STRING = re.compile(r"""(['"])(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)
_FUNCTION_TRANSFORM = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class ToolCallParser(ABC):
    r"""The base class of parsers for one syntax of tool calls.

    A subclass implements `parse`, and sets `start_pattern`: a regular expression that matches where the calls begin.

    Example:
        >>> import re
        >>> from rlmods.chat import ToolCallParser
        >>> class CommandParser(ToolCallParser):
        ...     start_pattern = "RUN "
        ...
        ...     def parse(self, text, schemas):
        ...         return [{"name": name, "arguments": {}} for name in re.findall(r"RUN (\w+)", text)]
        >>> CommandParser().find_start("One moment. RUN get_time")
        12
        >>> CommandParser().parse("RUN get_time", schemas=[])
        [{'name': 'get_time', 'arguments': {}}]
    """

    start_pattern: str

    @abstractmethod
    def parse(self, text: str, schemas: Sequence[ToolSchema]) -> list[ToolCall]:
        """Return a dict with `name` and `arguments` for each call, or raise `ValueError` for a malformed one.

        `text` starts at the match of `start_pattern`.
        """

    def find_start(self, text: str) -> int | None:
        """Return the index in `text` at which the calls begin, or None if there is no call."""
        match = re.search(self.start_pattern, text)
        return match.start() if match else None


class JSONCallParser(ToolCallParser):
    """Parses tool calls that are written as JSON after a header.

    Args:
        header_pattern: Matches the text before each JSON value. If its group `name` matches, the value holds the
            arguments. Otherwise it is a call, or a list of calls.
        start_pattern: Matches where the calls begin. By default `header_pattern`.

    Example:
        >>> from rlmods.chat import JSONCallParser
        >>> JSONCallParser("<call>").parse('<call>{"name": "add", "arguments": {"a": 1}}', schemas=[])
        [{'name': 'add', 'arguments': {'a': 1}}]
    """

    def __init__(self, header_pattern: str, start_pattern: str | None = None) -> None:
        self.start_pattern = start_pattern or header_pattern
        self._header_regex = re.compile(header_pattern)

    def parse(self, text: str, schemas: Sequence[ToolSchema]) -> list[ToolCall]:
        calls = []
        index = 0
        while header := self._header_regex.search(text, index):
            value, index = _DECODER.raw_decode(text, header.end())
            if header.groupdict().get("name"):
                value = header.groupdict() | {"arguments": value}
            calls += value if isinstance(value, list) else [value]
        return calls


class TemplateCallParser(ToolCallParser):
    """Parses the tool calls that the `tool_calls` field of a transformers response template describes.

    Transformers converts each argument to the type in the tool's schema.
    """

    def __init__(self, field: ResponseTemplateDict, start_pattern: str | None = None) -> None:
        self.start_pattern = start_pattern or get_delimiter_pattern(field, "open")
        self._field = dict(field)

    @cached_property
    def _template(self) -> ResponseTemplate:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        return load_response_template({"start_anchor": "unused", "fields": {"tool_calls": self._field}})

    def parse(self, text: str, schemas: Sequence[ToolSchema]) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        tools = [_resolve_parameter_types(schema.get("function", schema)) for schema in schemas]
        calls = parse_response(text, self._template, prefix="", tools=tools).get("tool_calls", [])
        calls = calls if isinstance(calls, list) else [calls]
        calls = [call for item in calls for call in (item if isinstance(item, list) else [item])]
        for call in calls:
            _convert_python_literals(call.get("function", call), tools)
        return calls


class PythonCallParser(ToolCallParser):
    """Parses Python calls with keyword arguments between two delimiters: a list of calls, or one per line."""

    def __init__(self, opening: str, closing: str) -> None:
        self.start_pattern = re.escape(opening)
        self._block_regex = re.compile(rf"{self.start_pattern}(.*?)(?:{re.escape(closing)}|\Z)", re.DOTALL)
        field = {"open": "\0", "content": "python-call-list", "transform_each": True}
        transform = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
        self._list_parser = TemplateCallParser(field | {"transform": transform})

    def parse(self, text: str, schemas: Sequence[ToolSchema]) -> list[ToolCall]:
        calls = []
        for block in self._block_regex.findall(text):
            # Templates write literal line breaks inside strings, which the grammar rejects.
            source = _PYTHON_STRING.sub(lambda string: string[0].replace("\n", r"\n").replace("\r", r"\r"), block)
            source = re.sub(r"(?<=\))\s*\n\s*(?=\w)", ",", source.strip())
            calls += self._list_parser.parse(f"\0{source}" if source.startswith("[") else f"\0[{source}]", schemas)
        return calls


def get_delimiter_pattern(field: ResponseTemplateDict, name: str) -> str:
    """Return the delimiter "open" or "close" of a response template's field as a regular expression."""
    literals = [field[name]] if isinstance(field.get(name), str) else field.get(name, [])
    return field.get(f"{name}_pattern") or "|".join(map(re.escape, literals))


def _resolve_parameter_types(function: ToolSchema) -> ToolSchema:
    """Replace `$ref` in the parameters, since transformers reads only types that are written inline."""
    parameters = function.get("parameters") or {}
    definitions = parameters.get("$defs", {})
    properties = {
        name: _resolve_references(schema, definitions) for name, schema in (parameters.get("properties") or {}).items()
    }
    return {"name": function.get("name"), "parameters": {"properties": properties}}


def _resolve_references(schema: object, definitions: Mapping[str, object]) -> object:
    """Replace a `$ref` in `schema`, or in its `anyOf` and `oneOf` alternatives, with its definition."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return definitions.get(schema["$ref"].rpartition("/")[2], schema)
    keys = [key for key in ("anyOf", "oneOf") if schema.get(key)]
    return schema | {key: [_resolve_references(item, definitions) for item in schema[key]] for key in keys}


def _convert_python_literals(function: ToolCall, functions: Sequence[ToolSchema]) -> None:
    """Convert a list or an object that is written as Python prints it, as some templates do."""
    schema = next((schema for schema in functions if schema["name"] == function.get("name")), None)
    if schema is None or not isinstance(arguments := function.get("arguments"), dict):
        return
    for name, parameter in schema["parameters"]["properties"].items():
        types = str([choice.get("type") for choice in parameter.get("anyOf", [parameter])])
        if isinstance(arguments.get(name), str) and re.search("array|object", types) and "string" not in types:
            with suppress(ValueError, SyntaxError, MemoryError):
                arguments[name] = ast.literal_eval(arguments[name].strip())


def _build_xml_parser(
    start_pattern: str, header_pattern: str, closing: str, argument_pattern: str, **content_args: object
) -> TemplateCallParser:
    """Return a parser for XML calls. `header_pattern` captures `name`, and `argument_pattern` `key` and `value`."""
    field = {"open_pattern": header_pattern, "close": closing, "repeats": True, "transform": _FUNCTION_TRANSFORM}
    content = {"content": "xml-inline", "content_args": {"tag_pattern": argument_pattern, **content_args}}
    return TemplateCallParser(field | content, start_pattern)


TOOL_CALL_PARSERS: dict[str, ToolCallParser] = {
    "hermes": JSONCallParser(r"<tool_call>\s*"),
    "mistral": JSONCallParser(r"\[TOOL_CALLS\]\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\](?P<id>\w+))?(?:\[ARGS\])?)?"),
    # The whole content is calls. Other JSON is an answer.
    "llama": JSONCallParser(
        r"\A\s*(?:<\|python_tag\|>\s*)?|(?<=\})[\s;,]*+(?=\{)",
        r'(?s)\A\s*+(?:<\|python_tag\|>|(?=\{)(?=.*"name")(?=.*"parameters"))',
    ),
    "deepseek": JSONCallParser(
        r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?=[\w.-]+\s*```))?(?P<name>[\w.-]+)"  # noqa: RUF001
        r"(?:<｜tool▁sep｜>|\s*```json)\s*",  # noqa: RUF001
        "<｜tool▁calls?▁begin｜>",  # noqa: RUF001
    ),
    # The template writes the recipient before the channel, and the model writes it after.
    "harmony": JSONCallParser(
        r"to=(?:functions\.)?(?P<name>[\w.-]+)(?:[ \w]|<\|channel\|>|<\|constrain\|>){0,64}<\|message\|>\s*",
        r"(?:<\|end\|>)?(?:<\|start\|>assistant)?(?:<\|channel\|>\w+ to=| ?to=[\w.-]+\s?<\|)",
    ),
    "inkling": JSONCallParser(
        r"<\|content_invoke_tool_json\|>\s*",
        r"(?:<\|end_message\|>)?(?:<\|message_model\|>)?(?<![\w.-])[\w.-]*+<\|content_invoke_tool_json\|>",
    ),
    "qwen_xml": _build_xml_parser(
        "<tool_call>|<function=",
        r"<function=(?P<name>[^>\n]+)>",
        "</function>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|(?=\n<parameter=)|\Z)",
    ),
    "glm": _build_xml_parser(
        "<tool_call>",
        r"<tool_call>\s*(?P<name>[\w.-]+)",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)",
    ),
    "minicpm": _build_xml_parser(
        "<function name=",
        r'<function name="(?P<name>[^"]+)">',
        "</function>",
        r'<param name="(?P<key>[^"]+)">(?|<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))(?:</param>|\Z)',
    ),
    "muse": _build_xml_parser(
        r"(?:<\|eom\|>)?(?:<\|start\|>assistant)?(?: ?to=[\w.-]+<\|message\|>)?<atem:function_calls>",
        r'<atem:invoke name="(?P<name>[^"]+)">',
        "</atem:invoke>",
        r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)(?:</atem:parameter>|\Z)',
    ),
    "dsml": _build_xml_parser(
        "<.DSML.",
        r'<.DSML. ?invoke name="(?P<name>[^"]+)">',
        "</｜DSML｜ invoke>",  # noqa: RUF001
        r'<.DSML. ?parameter name="(?P<key>[^"]+)" string="(?P<is_string>\w+)">(?P<value>.*?)(?:</.DSML.|\Z)',
        value_parser_by={"group": "is_string", "parsers": {"false": {"name": "json"}}},
    ),
    "gemma": TemplateCallParser(
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _FUNCTION_TRANSFORM,
        },
        r"<\|tool_call>",
    ),
    "lfm": PythonCallParser("<|tool_call_start|>", "<|tool_call_end|>"),
    "olmo": PythonCallParser("<function_calls>", "</function_calls>"),
}


def find_first_call(parsers: Sequence[ToolCallParser], text: str) -> tuple[int, ToolCallParser] | None:
    """Return the index at which the first call in `text` starts, and the parser of its syntax."""
    starts = [(start, parser) for parser in parsers if (start := parser.find_start(text)) is not None]
    return min(starts, key=lambda item: item[0], default=None)


def parse_tool_calls(
    parsers: Sequence[ToolCallParser], text: str, schemas: Sequence[ToolSchema], first_call_index: int = 0
) -> tuple[str, list[ToolCall]]:
    """Return the content before the calls, and the calls in OpenAI's format.

    A malformed call raises `ValueError`. Calls without a usable id are numbered from `first_call_index`.
    """
    if (first_call := find_first_call(parsers, text)) is None:
        return text, []
    start, parser = first_call
    try:
        calls = parser.parse(text[start:], schemas)
        json.dumps(calls, ensure_ascii=False).encode()  # No tokenizer accepts half of a surrogate pair.
    except (RecursionError, TypeError, KeyError) as error:
        raise ValueError(str(error)) from error
    if not calls:
        raise ValueError("it is not in the syntax that the prompt shows")
    return text[:start].rstrip(), [_normalize_call(call, index) for index, call in enumerate(calls, first_call_index)]


def _normalize_call(call: object, index: int) -> ToolCall:
    """Validate a parser's result, and convert it to OpenAI's format. `index` determines the default id."""
    fields = call if isinstance(call, dict) else {}
    function = fields.get("function", fields)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call is a JSON object with a name")
    arguments: object = next((function[key] for key in ("arguments", "parameters", "args") if key in function), {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be a JSON object")
    call_id = str(fields.get("id"))
    if not re.fullmatch("[a-zA-Z0-9]{9}", call_id):  # Mistral's templates require nine letters or digits.
        call_id = f"call{index:05d}"
    return {"type": "function", "id": call_id, "function": {"name": function["name"], "arguments": arguments}}
