"""A tokenizer's chat format: how completions parse, and which tokens end a turn."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from rlmods.chat import probing
from rlmods.chat.messages import Message, ToolCall, ToolSchema
from rlmods.chat.reasoning import REASONING_KEYS, ReasoningSyntax, get_reasoning
from rlmods.chat.rendering import Renderer
from rlmods.chat.template_analysis import analyze_chat_template
from rlmods.chat.tool_calls import (
    TOOL_CALL_PARSERS,
    ResponseTemplateDict,
    TemplateCallParser,
    ToolCallParser,
    find_first_call,
    get_delimiter_pattern,
    parse_tool_calls,
)
from rlmods.chat.turn_rendering import TurnRenderer
from rlmods.utils.errors import InputError, suggest_closest_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FORMAT_ATTRIBUTE = "rlmods_chat_format"
_RESERVED_KWARGS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")
_FORMAT_HINT = (
    "Supply a format with chat_format=<file.json with a transformers response_template> or "
    "chat_format=<file.py:name of a ChatFormat>, or name another template with chat_template=<file or model>."
)


@dataclass(frozen=True)
class ChatFormat:
    """The syntax of a model's completions, for `set_chat_format`. A field that is None is detected from the template.

    Args:
        reasoning: The delimiters of the reasoning.
        tool_calls: The parser of tool calls.

    Example:
        >>> from rlmods.chat import ChatFormat, ReasoningSyntax, set_chat_format
        >>> from rlmods.testing import ScriptedSampler, tiny_tokenizer
        >>> tokenizer = tiny_tokenizer()
        >>> set_chat_format(tokenizer, ChatFormat(reasoning=ReasoningSyntax("<plan>", "</plan>")))
        >>> history = ScriptedSampler("<plan>Add them.</plan>4", tokenizer).generate("2 + 2?")["history"][0]
        >>> history.reasoning_trace, history.final_response
        ('Add them.', '4')
    """

    reasoning: ReasoningSyntax | None = None
    tool_calls: ToolCallParser | None = None

    @classmethod
    def from_response_template(cls, template: ResponseTemplateDict) -> ChatFormat:
        """Read the reasoning field and the `tool_calls` field of a transformers response template."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            load_response_template(dict(template))
        except (ValueError, TypeError) as error:
            raise InputError(f"The response template is not valid: {error}") from error
        fields = template["fields"]
        reasoning_field: ResponseTemplateDict = next((fields[key] for key in REASONING_KEYS if key in fields), {})
        opening = get_delimiter_pattern(reasoning_field, "open")
        closing = get_delimiter_pattern(reasoning_field, "close")
        reasoning = None
        if opening and closing:
            reasoning = ReasoningSyntax(_get_literal_text(opening), _get_literal_text(closing), opening, closing)
        return cls(reasoning, TemplateCallParser(fields["tool_calls"]) if "tool_calls" in fields else None)


def _get_literal_text(pattern: str) -> str:
    """Return the text that `pattern` matches, with its whitespace classes and escapes removed."""
    return re.sub(r"\\([^\w])", r"\1", re.sub(r"\\[sn][*+?]?", "", pattern))


class ResolvedFormat:
    """The renderer, stop tokens and completion parsers of one tokenizer. `get_chat_format` returns it.

    Each syntax that `user_format` leaves unset is the first candidate that passes a round trip: a probe message is
    rendered with the chat template, and must be parsed back to the same message.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, user_format: ChatFormat) -> None:
        self.tokenizer = tokenizer
        tokenizer_format = ChatFormat()
        if template := getattr(tokenizer, "response_template", None):
            tokenizer_format = ChatFormat.from_response_template(template)
        self.tool_call_parsers: list[ToolCallParser] = []
        renderer = probing.probe_template(tokenizer)
        syntaxes = probing.find_reasoning_syntaxes(renderer, tokenizer_format.reasoning)
        self._parses_reasoning = False
        self._set_renderer(renderer)
        for syntax in [user_format.reasoning] if user_format.reasoning else syntaxes:
            self._set_renderer(replace(renderer, reasoning=syntax))
            if self._round_trips(probing.REASONING_MESSAGE):
                self._parses_reasoning = True
                break
        candidates = [*TOOL_CALL_PARSERS.values(), *filter(None, [tokenizer_format.tool_calls])]
        self._select_tool_call_parsers([user_format.tool_calls] if user_format.tool_calls else candidates)

    @property
    def reasoning(self) -> ReasoningSyntax:
        return self.renderer.reasoning

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The ids of the tokens that end a turn. The first one ends a turn without tool calls."""
        added_tokens = probing.get_added_tokens(self.tokenizer)
        return [added_tokens[text] for text in self.stop_tokens.texts]

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        return frozenset(index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special)

    def check_round_trip(self, uses_tools: bool = False) -> None:
        """Raise `InputError` unless rendered content, reasoning and, if `uses_tools`, tool calls can be parsed."""
        if self._content_error:
            raise InputError(self._content_error)
        if self.renderer.reasoning_key and not self._parses_reasoning:
            raise InputError(f"This model's chat template writes reasoning that rlmods cannot parse. {_FORMAT_HINT}")
        if uses_tools and not self.tool_call_parsers:
            raise InputError(
                f"This model's chat template writes tool calls in a format that rlmods cannot parse. {_FORMAT_HINT}"
            )

    def check_template_kwargs(self, template_kwargs: Mapping[str, object]) -> None:
        """Raise `InputError` for a name in `chat_template_kwargs` that the template would ignore."""
        for name in template_kwargs:
            if name in _RESERVED_KWARGS:
                raise InputError(f"chat_template_kwargs cannot set {name!r}, which rlmods passes itself.")
            variables = analyze_chat_template(self.tokenizer).variables
            if name not in variables:
                raise InputError(
                    f"chat_template_kwargs has {name!r}, which the model's chat template does not read."
                    f"{suggest_closest_name(name, variables)}"
                )

    def has_delimiters(self, text: str) -> bool:
        """Return whether `text` has reasoning, a channel header or a tool call, whose special tokens must be kept."""
        has_call = find_first_call(self.tool_call_parsers, text)
        return bool(has_call or self.reasoning.skip_content_prefix(text) or self.reasoning.split(text))

    def parse_reasoning(self, text: str, is_open: bool = False) -> Message:
        """Parse a completion without its stop token into a message. Any tool calls stay in the content.

        `is_open` means that the prompt has opened the reasoning.
        """
        syntax = self.reasoning
        if suffix := self.stop_tokens.content_suffix:
            text = text.removesuffix(suffix)
        split = syntax.split(text, is_open)
        if split and not (split.opening or is_open):
            first_call = find_first_call(self.tool_call_parsers, text)
            if first_call and len(split.reasoning) > first_call[0]:  # The closing is inside a call's arguments.
                split = None
        if split:
            return split.to_message()
        return {"role": "assistant", "content": text[syntax.skip_content_prefix(text) :]}

    def parse_tool_calls(
        self, message: Message, schemas: Sequence[ToolSchema] | None, first_call_index: int = 0
    ) -> Message:
        """Return `message` with the calls moved from its content to `tool_calls`. Malformed ones raise `ValueError`."""
        content, calls = parse_tool_calls(self.tool_call_parsers, message["content"], schemas or [], first_call_index)
        return message | {"content": content, "tool_calls": calls} if calls else message

    def is_parsed_as(self, text: str, message: Message, schemas: Sequence[ToolSchema] | None) -> bool:
        """Return whether `text` has the reasoning, content and calls of `message`, ignoring whitespace."""
        parsed = self.parse_reasoning(text)
        if message.get("tool_calls"):
            try:
                parsed = self.parse_tool_calls(parsed, schemas)
            except ValueError:
                return False
        return _get_comparison_key(parsed) == _get_comparison_key(message)

    def find_message_end(
        self, text: str, message: Message, schemas: Sequence[ToolSchema] | None, stop_texts: Sequence[str]
    ) -> re.Match[str] | None:
        """Return the stop token in `text` before which it is parsed as `message`.

        The texts cannot be compared directly, since a template may format calls, channels and whitespace differently.
        """
        stops = re.finditer("|".join(map(re.escape, stop_texts)) or "(?!)", text)
        return next((stop for stop in stops if self.is_parsed_as(text[: stop.start()], message, schemas)), None)

    @cached_property
    def _content_error(self) -> str | None:
        """The error message if a message with only content fails the round trip, or None."""
        if self._round_trips(probing.PLAIN_MESSAGE):
            return None
        try:
            text = self.renderer.render([probing.USER_MESSAGE, probing.PLAIN_MESSAGE])
        except InputError as error:
            return str(error)
        if probing.CONTENT not in text:  # Sampling does not need it, and supervised data is validated separately.
            return None
        return f"This model's chat template writes a completion that rlmods cannot parse: {text!r:.300}. {_FORMAT_HINT}"

    def _set_renderer(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.stop_tokens = probing.find_stop_tokens(renderer)

    def _render_probe(self, message: Message) -> str:
        """Return the text of `message` as a model would write it, with the prompt's delimiters and no stop token."""
        tools = probing.TOOLS if message.get("tool_calls") else None
        turn = TurnRenderer(self.renderer, self.stop_tokens, tools).render_turn([probing.USER_MESSAGE], message)
        suffix = self.reasoning.find_prompt_suffix(turn.prompt)
        return suffix + turn.completion.removesuffix(turn.stop_token)

    def _round_trips(self, message: Message) -> bool:
        """Return whether `message`, once rendered, is parsed back to the same message."""
        with suppress(InputError):
            text = self._render_probe(message)
            if message["content"] and not self.stop_tokens.texts:  # No token separates it from the template's text.
                return probing.CONTENT in text
            return self.is_parsed_as(text, message, probing.TOOLS)
        return False

    def _select_tool_call_parsers(self, candidates: Sequence[ToolCallParser]) -> None:
        """Set `tool_call_parsers`. Also set the renderer's `call_example` if the template writes no schemas."""
        renderer = self.renderer
        if renderer.writes_tool_calls and not renderer.writes_tool_schemas:
            self.renderer = replace(renderer, writes_tool_schemas=True)
            if self._select_first_parser(candidates):
                function = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}
                call = probing.CALL_MESSAGE["tool_calls"][0] | {"function": function}
                example = self.parse_reasoning(self._render_probe(probing.CALL_MESSAGE | {"tool_calls": [call]}))
                renderer = replace(renderer, call_example=example["content"].strip())
            self.renderer = renderer
        if self._select_first_parser(candidates) and not renderer.writes_tool_schemas:
            # The prompt shows one syntax, but the model may have been trained on another one in its vocabulary.
            vocabulary = "\n".join(["<tool_call>", *probing.get_added_tokens(self.tokenizer)])
            self.tool_call_parsers += [parser for parser in candidates if parser.find_start(vocabulary) is not None]

    def _select_first_parser(self, candidates: Sequence[ToolCallParser]) -> bool:
        """Set `tool_call_parsers` to the first candidate that passes the round trip. Return whether one does."""
        for parser in candidates:
            self.tool_call_parsers = [parser]
            if self._round_trips(probing.CALL_MESSAGE):
                return True
        self.tool_call_parsers = []
        return False


def _get_comparison_key(message: Message) -> tuple[str, str, list[ToolCall]]:
    """Return the reasoning and the content without whitespace, and the called functions."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return "".join(get_reasoning(message).split()), "".join(message["content"].split()), functions


def set_chat_format(tokenizer: PreTrainedTokenizerBase, chat_format: ChatFormat | ResponseTemplateDict) -> None:
    """Make `tokenizer` use a `ChatFormat`, or a transformers response template, which is saved with it."""
    if isinstance(chat_format, Mapping):
        template = dict(chat_format)
        chat_format = ChatFormat.from_response_template(template)
        tokenizer.response_template = template
    if not isinstance(chat_format, ChatFormat):
        raise InputError(f"chat_format must be a ChatFormat or a response template, not {chat_format!r:.100}.")
    setattr(tokenizer, _FORMAT_ATTRIBUTE, chat_format)
    get_chat_format(tokenizer).check_round_trip(uses_tools=chat_format.tool_calls is not None)


def get_chat_format(tokenizer: PreTrainedTokenizerBase) -> ResolvedFormat:
    """Return the tokenizer's format. It is detected once, and again after the template has been replaced."""
    attributes = vars(tokenizer)
    cache_key = str(tokenizer.chat_template), str(attributes.get("response_template")), str(tokenizer.eos_token)
    return _resolve_format(tokenizer, attributes.get(_FORMAT_ATTRIBUTE), cache_key)


@lru_cache(maxsize=16)
def _resolve_format(
    tokenizer: PreTrainedTokenizerBase, user_format: ChatFormat | None, cache_key: tuple[str, ...]
) -> ResolvedFormat:
    """Detect the format. `cache_key` is unused: it invalidates the cache when the tokenizer is modified."""
    return ResolvedFormat(tokenizer, user_format or ChatFormat())
