"""Detects the syntax and the capabilities of a chat template by rendering probe messages with it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import TYPE_CHECKING

from rlmods.chat.messages import Message, ToolSchema
from rlmods.chat.reasoning import REASONING_KEYS, REASONING_SYNTAXES, THINK_TAGS, ReasoningSyntax
from rlmods.chat.rendering import Renderer
from rlmods.chat.template_analysis import get_template_source
from rlmods.utils.errors import InputError
from rlmods.utils.prefixes import get_common_prefix_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

QUESTION = "ProbeQuestion"
REASONING = "ProbeReasoning"
CONTENT = "ProbeContent"
RESULT = "ProbeResult"
_ARGUMENTS = {"code": "007", "digits": "12", "count": 3, "sizes": [1, 2]}
_PARAMETER_TYPES = {"code": "string", "digits": "string", "count": "integer", "sizes": "array"}
FUNCTION = {"name": "probe_tool", "arguments": _ARGUMENTS}
_PROPERTIES = {name: {"type": type_name, "description": "Any."} for name, type_name in _PARAMETER_TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A probe.", "parameters": _PARAMETERS}}]
USER_MESSAGE: Message = {"role": "user", "content": QUESTION}
PLAIN_MESSAGE: Message = {"role": "assistant", "content": CONTENT}
REASONING_MESSAGE: Message = PLAIN_MESSAGE | {"reasoning_content": REASONING}
CALL_MESSAGE: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00000", "function": FUNCTION}],
}
_RESULT_MESSAGE: Message = {"role": "tool", "content": RESULT, "name": "probe_tool", "tool_call_id": "call00000"}
THINKING_KWARGS = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True)
class StopTokens:
    """The tokens that end an assistant turn, as text. All are empty if the template writes none."""

    after_content: str = ""
    after_call: str = ""
    alternative: str = ""
    """The token after the content of an earlier turn, where that differs from the last turn's."""
    content_suffix: str = ""
    """The text between the content and `after_content`."""

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.after_content, self.after_call, self.alternative])))


def get_added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """Return the id of each added token that is not whitespace, by its text."""
    return {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}


def probe_template(tokenizer: PreTrainedTokenizerBase) -> Renderer:
    """Return a renderer with the conversions that the template needs. Its reasoning syntax is still the default."""
    renderer = Renderer(tokenizer)
    if not tokenizer.chat_template:
        return renderer
    if QUESTION not in _try_render(renderer, [USER_MESSAGE, PLAIN_MESSAGE]):
        renderer = replace(renderer, needs_content_parts=True)
    native_renderer = replace(renderer, writes_tool_calls=True, writes_tool_schemas=True)
    candidates = [native_renderer, replace(native_renderer, needs_json_arguments=True)]
    renderer = next(filter(_writes_tool_calls, candidates), renderer)
    for key in REASONING_KEYS:
        if _render_reasoning(replace(renderer, reasoning_key=key)):
            renderer = replace(renderer, reasoning_key=key)
            break
    if not renderer.writes_tool_calls:
        return renderer
    prompt = _try_render(renderer, [USER_MESSAGE], TOOLS, add_generation_prompt=True)
    text = _try_render(
        renderer, [USER_MESSAGE, CALL_MESSAGE | REASONING_MESSAGE, _RESULT_MESSAGE], TOOLS, add_generation_prompt=True
    )
    moves_call_content = CONTENT not in text.partition(RESULT)[0]
    return replace(renderer, writes_tool_schemas="probe_tool" in prompt, moves_call_content=moves_call_content)


def find_reasoning_syntaxes(renderer: Renderer, tokenizer_syntax: ReasoningSyntax | None) -> Iterator[ReasoningSyntax]:
    """Yield the candidates for the template's reasoning syntax, the most likely one first."""
    text = _render_reasoning(renderer)
    before, _, after = text.partition(QUESTION)[2].partition(REASONING)
    closing, has_content, _ = after.partition(CONTENT)
    searched_text = before or get_template_source(renderer.tokenizer) + "".join(get_added_tokens(renderer.tokenizer))
    for syntax in filter(None, [*REASONING_SYNTAXES.values(), tokenizer_syntax]):
        if syntax.opening_regex.search(searched_text):
            yield _copy_template_whitespace(syntax, before, closing) if has_content else syntax
    if not text:
        yield tokenizer_syntax or THINK_TAGS
    elif (opening := re.search(r"(?:<[^<>]+>|\[[^\[\]]+\])\s*\Z", before)) and has_content and closing.strip():
        yield ReasoningSyntax(opening[0], closing)


def find_stop_tokens(renderer: Renderer) -> StopTokens:
    """Detect the tokens that the template writes after an assistant message, with and without tool calls."""
    added_tokens = sorted(get_added_tokens(renderer.tokenizer), key=len, reverse=True)
    token_regex = re.compile(f"({'|'.join(map(re.escape, added_tokens)) or '(?!)'})")
    last_turn_suffix = _try_render(renderer, [USER_MESSAGE, PLAIN_MESSAGE]).partition(CONTENT)[2]
    second_prompt = _try_render(renderer, [USER_MESSAGE, PLAIN_MESSAGE, USER_MESSAGE], add_generation_prompt=True)
    last_turn_tokens = _find_leading_tokens(last_turn_suffix, token_regex)
    earlier_turn_tokens = _find_leading_tokens(second_prompt.partition(CONTENT)[2], token_regex)
    if common_count := get_common_prefix_length(last_turn_tokens, earlier_turn_tokens):
        candidates = [last_turn_tokens[common_count - 1]]
    else:  # A token that also closes the reasoning does not end the turn.
        first_tokens = last_turn_tokens[:1] + earlier_turn_tokens[:1]
        candidates = [token for token in first_tokens if token not in renderer.reasoning.closing]
    if not candidates:
        return StopTokens()
    after_content = candidates[0]
    alternative = "".join(candidates[1:])
    content_suffix = last_turn_suffix.partition(after_content)[0].strip()
    stop_tokens = StopTokens(after_content, after_content, alternative, content_suffix)

    call_suffix = _try_render(renderer, [USER_MESSAGE, CALL_MESSAGE], TOOLS).rpartition("probe_tool")[2]
    if not call_suffix or any(token in call_suffix for token in candidates):
        return stop_tokens
    if last_turn_tokens:
        tokens = token_regex.findall(call_suffix)[-1:]
    else:  # As in GLM's templates, the header of the next message ends a turn.
        text = _try_render(renderer, [USER_MESSAGE, CALL_MESSAGE, _RESULT_MESSAGE], TOOLS, add_generation_prompt=True)
        tokens = _find_leading_tokens(text.partition(call_suffix)[2], token_regex)[:1]
    return replace(stop_tokens, after_call=tokens[0]) if tokens else stop_tokens


def find_template_token_ids(renderer: Renderer) -> list[int]:
    """Return the added tokens that the template writes in a chat with reasoning and tools."""
    chats = [[USER_MESSAGE, REASONING_MESSAGE], [USER_MESSAGE, CALL_MESSAGE, _RESULT_MESSAGE, PLAIN_MESSAGE]]
    text = "".join(_try_render(renderer, chat, TOOLS) for chat in chats)
    return sorted(index for token, index in get_added_tokens(renderer.tokenizer).items() if token in text)


def _find_leading_tokens(text: str, token_regex: re.Pattern[str]) -> list[str]:
    """Return the added tokens before the first word of `text`, except one that is the header of that word."""
    segments = token_regex.split(text)  # Text and tokens alternate.
    blank_count = len(list(takewhile(lambda segment: not segment.strip(), segments[::2])))
    return segments[1::2][: max(blank_count - 1, min(blank_count, 1))]


def _copy_template_whitespace(syntax: ReasoningSyntax, before: str, closing: str) -> ReasoningSyntax:
    """Return `syntax` with the whitespace that the template writes around its delimiters."""
    opening = syntax.find_prompt_suffix(before)
    if not (opening and closing.strip()) or syntax.content_prefix_pattern:
        return syntax
    patterns = syntax.opening_regex.pattern, syntax.closing_regex.pattern
    return ReasoningSyntax(opening, closing, *patterns)


def _render_reasoning(renderer: Renderer) -> str:
    """Return a rendered chat with reasoning under the renderer's key, or "" if the template does not read that key."""
    if renderer.reasoning_key:
        messages = [REASONING_MESSAGE, CALL_MESSAGE | {"reasoning_content": REASONING}]
        for message, kwargs in product(messages, [None, THINKING_KWARGS]):
            if REASONING in (text := _try_render(renderer, [USER_MESSAGE, message], template_kwargs=kwargs)):
                return text
    return ""


def _writes_tool_calls(renderer: Renderer) -> bool:
    """Return whether two rounds of calls and results are written, each call after its generation prompt."""
    messages = [USER_MESSAGE, CALL_MESSAGE, _RESULT_MESSAGE]
    first_round, _, prompt_end = _try_render(renderer, messages, TOOLS, add_generation_prompt=True).partition(RESULT)
    second_call = _try_render(renderer, [*messages, CALL_MESSAGE], TOOLS).partition(RESULT)[2]
    suffix = max((syntax.find_prompt_suffix(prompt_end) for syntax in REASONING_SYNTAXES.values()), key=len)
    header = prompt_end.removesuffix(suffix).rstrip()
    return "007" in first_round.partition(QUESTION)[2] and "007" in second_call and second_call.startswith(header)


def _try_render(
    renderer: Renderer,
    messages: Sequence[Message],
    tools: Sequence[ToolSchema] | None = None,
    add_generation_prompt: bool = False,
    template_kwargs: Mapping[str, object] | None = None,
) -> str:
    """Return the rendered text, or "" if the template rejects the messages."""
    try:
        return renderer.render(messages, tools, add_generation_prompt, template_kwargs)
    except InputError:
        return ""
