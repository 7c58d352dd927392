"""Splits a rendered chat into the prompts that a model is given and the completions that it writes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlmods.chat.messages import Message, ToolSchema
from rlmods.chat.probing import THINKING_KWARGS, StopTokens
from rlmods.chat.reasoning import DELIMITERS_KEY, THINK_TAGS, ReasoningSyntax, get_reasoning
from rlmods.chat.rendering import Renderer
from rlmods.utils.errors import InputError
from rlmods.utils.prefixes import get_common_prefix_length

_MARKER = "RLMODSMARKER"
"""Inserted into a message to locate that message in the rendered text."""


class Turn(NamedTuple):
    """The text of one turn. `completion` ends with `stop_token`, which is empty if the template has none."""

    prompt: str
    completion: str
    stop_token: str


@dataclass(frozen=True)
class TurnRenderer:
    """Renders the turns of chats that have the same tools and template arguments."""

    renderer: Renderer
    stop_tokens: StopTokens
    tools: Sequence[ToolSchema] | None = None
    template_kwargs: Mapping[str, object] | None = None

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        return self.renderer.render(messages, self.tools, add_generation_prompt, self.template_kwargs)

    def render_turn(self, context: Sequence[Message], message: Message) -> Turn:
        """Return the generation prompt of `context`, and the completion with which a model would write `message`."""
        messages = [*context, message]
        text = self.render(messages)
        if context:
            prompt = self.render(context, add_generation_prompt=True)
        else:
            prompt = text[: self.find_turn_start(messages, 0, text)]
        suffix = self.renderer.reasoning.find_prompt_suffix(prompt)
        header = prompt.removesuffix(suffix)
        body_start = len(header) if text.startswith(header) else self.find_turn_start(messages, len(context), text)
        body = text[body_start:]
        if stop := self.find_last_stop_token(body):
            stop_index, stop_token = stop
            body = body[:stop_index]
        else:
            stop_token = self.stop_tokens.after_call if message.get("tool_calls") else self.stop_tokens.after_content
        body = self._restore_reasoning(body, message, suffix) + stop_token
        if body.startswith(suffix):
            return Turn(prompt, body[len(suffix) :], stop_token)
        # The message has reasoning, and the prompt turns reasoning off.
        kwargs = dict(self.template_kwargs or {})
        if name := next((name for name in THINKING_KWARGS if name in kwargs and not kwargs[name]), None):
            raise InputError(
                f"An assistant message has reasoning, but chat_template_kwargs sets {name}={kwargs[name]!r}."
            )
        if kwargs.keys() >= THINKING_KWARGS.keys():
            return Turn(header, body, stop_token)
        return replace(self, template_kwargs=THINKING_KWARGS | kwargs).render_turn(context, message)

    def render_prefill(self, context: Sequence[Message], message: Message) -> str:
        """Return the prompt from which a model continues `message`."""
        syntax = self.renderer.reasoning
        if message.get("tool_calls"):
            raise InputError("The prompt ends with tool calls, so the results of the calls must follow.")
        text = self.get_prefill_text(message)
        split = syntax.split(text)
        if split and not split.closing:
            prompt = self.render(context, add_generation_prompt=True)
            return prompt.removesuffix(syntax.find_prompt_suffix(prompt)) + text
        if not text:
            return self.render(context, add_generation_prompt=True)
        marked_message = separate_reasoning(message | {"content": message["content"] + _MARKER}, syntax)
        turn = self.render_turn(context, marked_message)
        if _MARKER not in turn.completion:
            raise InputError("The model's chat template omits the assistant message that ends the prompt.")
        return turn.prompt + turn.completion.rpartition(_MARKER)[0]

    def get_prefill_text(self, message: Message) -> str:
        """Return the start of the completion that `message` holds. Reasoning without content is left open."""
        syntax = self.renderer.reasoning
        content = message["content"]
        if get_reasoning(message) and not content and DELIMITERS_KEY not in message:
            return syntax.opening + get_reasoning(message)
        if not syntax.split(content) and (split := THINK_TAGS.split(content)) and not split.closing:
            return syntax.opening + split.reasoning
        return syntax.join(separate_reasoning(message, syntax))

    def find_turn_start(self, messages: Sequence[Message], index: int, text: str) -> int:
        """Return the index in `text`, the rendered `messages`, after the header of the assistant's message `index`."""
        if index == 0:
            return get_common_prefix_length(
                text, self.render([{"role": "assistant", "content": _MARKER}]).partition(_MARKER)[0]
            )
        marked_messages = list(messages)
        marked_messages[index - 1] = messages[index - 1] | {"content": messages[index - 1]["content"] + _MARKER}
        text_end = self.render(marked_messages).rpartition(_MARKER)[2]
        prompt_end = self.render(marked_messages[:index], add_generation_prompt=True).rpartition(_MARKER)[2]
        header = prompt_end.removesuffix(self.renderer.reasoning.find_prompt_suffix(prompt_end))
        return len(text) - len(text_end) + get_common_prefix_length(text_end, header)

    def find_next_content(self, messages: Sequence[Message], index: int, text: str) -> int:
        """Return the index in `text` of the content that follows message `index`, or the length of `text`."""
        if index + 1 == len(messages):
            return len(text)
        marked_messages = list(messages)
        marked_messages[index + 1] = messages[index + 1] | {"content": _MARKER}
        return get_common_prefix_length(text, self.render(marked_messages))

    def find_last_stop_token(self, text: str) -> tuple[int, str] | None:
        """Return the index and the text of the last stop token, or None.

        Of consecutive stop tokens, which Phi's templates write, the first one ends the turn.
        """
        stop_pattern = "|".join(map(re.escape, self.stop_tokens.texts)) or "(?!)"
        runs = list(re.finditer(rf"({stop_pattern})(?:\s*(?:{stop_pattern}))*", text))
        return (runs[-1].start(), runs[-1][1]) if runs else None

    def _restore_reasoning(self, body: str, message: Message, prompt_suffix: str) -> str:
        """Return `body` with the message's reasoning, and starting with `prompt_suffix` where that is possible.

        Many templates drop reasoning, or write a finished turn without the delimiters of the generation prompt.
        """
        syntax = self.renderer.reasoning
        reasoning = get_reasoning(message)
        if not (reasoning or prompt_suffix):
            return body
        split = syntax.split(body)
        is_open = syntax.opens_reasoning(prompt_suffix)
        content = split.content if split and split.closing else body
        if split and split.reasoning and not (reasoning or is_open):  # The renderer has moved a call's content there.
            return prompt_suffix + split.reasoning + content
        if split and split.reasoning:
            return prompt_suffix + body[len(split.opening) :] if is_open else body
        if reasoning:
            return f"{prompt_suffix if is_open else syntax.opening}{reasoning}{syntax.closing}{content}"
        if body.startswith(prompt_suffix):
            return body
        return prompt_suffix + (syntax.closing.lstrip() if is_open else "") + content


def separate_reasoning(message: Message, syntax: ReasoningSyntax) -> Message:
    """Move a closed block from the start of an assistant message's content to `reasoning_content`.

    A block in `<think>` tags gets the model's own delimiters when it is rendered.
    """
    if message["role"] != "assistant" or get_reasoning(message):
        return message
    if split := syntax.split(message["content"]):
        return message | split.to_message() if split.reasoning and split.closing else message
    split = THINK_TAGS.split(message["content"])
    if split and split.opening and split.closing:
        return message | {"reasoning_content": split.reasoning, "content": split.content}
    return message
