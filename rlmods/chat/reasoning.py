"""The delimiters of reasoning, and the split of a completion into reasoning and content."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rlmods.chat.messages import Message
from rlmods.utils.errors import InputError

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The message keys under which datasets and templates store reasoning. Parsed messages use the first."""
DELIMITERS_KEY = "reasoning_delimiters"
_MAX_PROMPT_SUFFIX_LENGTH = 128
_NON_WHITESPACE = re.compile(r"\S")


class ReasoningSplit(NamedTuple):
    """Four strings whose concatenation is the completion. `closing` is empty if the reasoning is not closed."""

    opening: str
    reasoning: str
    closing: str
    content: str

    def to_message(self) -> Message:
        """Return an assistant message that also stores the delimiters, so that the completion can be restored."""
        fields = {"reasoning_content": self.reasoning, "content": self.content}
        return {"role": "assistant", **fields, DELIMITERS_KEY: [self.opening, self.closing]}


@dataclass(frozen=True)
class ReasoningSyntax:
    """The delimiters of a model's reasoning, such as `ReasoningSyntax("<think>", "</think>")`.

    Args:
        opening: The text that opens the reasoning.
        closing: The text between the reasoning and the content. `max_reasoning_tokens` inserts it.
        opening_pattern: A regular expression for every variant of the opening. By default, `opening` stripped.
        closing_pattern: The same for the closing.
        content_prefix_pattern: For formats with channels, the header of the content, with or without reasoning
            before it.
        requires_opening: Whether a closing is content unless an opening precedes it. Set it for formats with channels,
            in which the closing ends any channel.

    Example:
        >>> from rlmods.chat import ReasoningSyntax
        >>> split = ReasoningSyntax("<think>", "</think>").split("<think>Add them.</think>4")
        >>> split.reasoning, split.content
        ('Add them.', '4')
    """

    opening: str
    closing: str
    opening_pattern: str | None = None
    closing_pattern: str | None = None
    content_prefix_pattern: str = ""
    requires_opening: bool = False

    def __post_init__(self) -> None:
        if not (self.opening.strip() and self.closing.strip()):
            raise InputError(f"opening and closing must not be blank: got {self.opening!r} and {self.closing!r}.")

    @cached_property
    def opening_regex(self) -> re.Pattern[str]:
        return re.compile(self.opening_pattern or re.escape(self.opening.strip()))

    @cached_property
    def closing_regex(self) -> re.Pattern[str]:
        return re.compile(self.closing_pattern or re.escape(self.closing.strip()))

    @cached_property
    def content_prefix_regex(self) -> re.Pattern[str]:
        return re.compile(self.content_prefix_pattern)

    @cached_property
    def _prompt_suffix_regex(self) -> re.Pattern[str]:
        closing = "" if self.content_prefix_pattern else rf"(?:(?:{self.closing_regex.pattern})\s*)?"
        return re.compile(rf"(?:(?:{self.opening_regex.pattern})\s*)?{closing}\Z")

    def split(self, text: str, is_open: bool = False) -> ReasoningSplit | None:
        """Return None unless `text` starts with reasoning. `is_open` means that this started before `text`.

        The reasoning ends at its first closing that no further opening follows. Later delimiters are content.
        """
        opening = None if is_open else self._match_opening(text, 0)
        if not (opening or is_open or self._has_bare_closing(text)):
            return None
        start = index = _skip_whitespace(text, opening.end() if opening else 0)
        while closing := self.closing_regex.search(text, index):
            index = self.skip_content_prefix(text, _skip_whitespace(text, closing.end()))
            if not self._match_opening(text, index):
                end = start + len(text[start : closing.start()].rstrip())
                return ReasoningSplit(text[:start], text[start:end], text[end:index], text[index:])
        return ReasoningSplit(text[:start], text[start:], "", "")

    def _match_opening(self, text: str, index: int) -> re.Match[str] | None:
        return self.opening_regex.match(text, _skip_whitespace(text, index))

    def _has_bare_closing(self, text: str) -> bool:
        """Return whether the first closing ends reasoning whose opening the model has omitted, and is not quoted."""
        if self.requires_opening or not (closing := self.closing_regex.search(text)):
            return False
        before = text[: closing.start()]
        is_quoted = before.count("```") % 2 or before.endswith(("`", '"', "'"))
        return not is_quoted and bool(text[closing.end() :].strip())

    def is_opening(self, text: str) -> bool:
        """Return whether `text` is an opening and nothing else."""
        return self.opening_regex.fullmatch(text.strip()) is not None

    def skip_content_prefix(self, text: str, index: int = 0) -> int:
        """Return the index after the content's channel header at `index`, or `index` if there is none."""
        match = self.content_prefix_regex.match(text, index)
        return match.end() if match else index

    def find_prompt_suffix(self, prompt: str) -> str:
        """Return the delimiters that end `prompt`: an opening, or an empty block that turns reasoning off."""
        match = self._prompt_suffix_regex.search(prompt[-_MAX_PROMPT_SUFFIX_LENGTH:])
        return match[0] if match else ""

    def opens_reasoning(self, prompt_suffix: str) -> bool:
        """Return whether `prompt_suffix`, a result of `find_prompt_suffix`, leaves the reasoning open."""
        return bool(prompt_suffix) and not self.closing_regex.search(prompt_suffix)

    def join(self, message: Message) -> str:
        """Return the message's content with its reasoning before it, in the delimiters that it was sampled with."""
        if DELIMITERS_KEY in message:
            return get_completion(message)
        reasoning = get_reasoning(message)
        return f"{self.opening}{reasoning}{self.closing}{message['content']}" if reasoning else message["content"]


THINK_TAGS = ReasoningSyntax("<think>\n", "\n</think>\n\n")
"""The default syntax for templates that have none, so that any model can learn to reason in tags."""
REASONING_SYNTAXES = {
    "harmony": ReasoningSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        closing_pattern=r"<\|end\|>",
        # A preamble in the commentary channel is the content only if no final channel follows it.
        content_prefix_pattern=r"(?s)(?:<\|start\|>assistant)?"
        r"(?:(?=<\|channel\|>)(?:.*?<\|channel\|>final|<\|channel\|>commentary)"
        r" ?(?:<\|constrain\|>\w*)?<\|message\|>)?",
        requires_opening=True,
    ),
    "muse": ReasoningSyntax(
        " to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        closing_pattern=r"<\|eom\|>",
        content_prefix_pattern=r"(?:<\|start\|>assistant)?(?:(?: ?to=user)?<\|message\|>)?",
        requires_opening=True,
    ),
    "inkling": ReasoningSyntax(
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        closing_pattern=r"<\|end_message\|>",
        content_prefix_pattern=r"(?:<\|message_model\|>)?(?:<\|content_text\|>)?",
        requires_opening=True,
    ),
    "gemma": ReasoningSyntax("<|channel>thought\n", "\n<channel|>", opening_pattern=r"<\|channel>(?:thought)?"),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    "think": THINK_TAGS,
}
_TEXT_SYNTAXES = [
    *REASONING_SYNTAXES.values(),
    *(ReasoningSyntax(f"<{tag}>", f"</{tag}>", requires_opening=True) for tag in ("thinking", "reasoning")),
]
"""The syntaxes of the templates, and the tags that only prompts ask for."""


def split_any_reasoning(text: str) -> ReasoningSplit | None:
    """Split text from an unknown tokenizer, by the first built-in syntax that it contains."""
    return next(filter(None, (syntax.split(text) for syntax in _TEXT_SYNTAXES)), None)


def strip_reasoning(text: str) -> str:
    """Return the text after the reasoning, or "" if the reasoning is not closed."""
    return split.content if (split := split_any_reasoning(text)) else text


def get_reasoning(message: Message) -> str:
    """Return the first non-empty value of `REASONING_KEYS` in `message`, or ""."""
    return next((value for key in REASONING_KEYS if isinstance(value := message.get(key), str) and value), "")


def get_completion(message: Message) -> str:
    """Return a sampled message's whole text: its reasoning with the delimiters, and its content."""
    if DELIMITERS_KEY not in message:
        return message["content"]
    opening, closing = message[DELIMITERS_KEY]
    return f"{opening}{get_reasoning(message)}{closing}{message['content']}"


def get_reasoning_split(message: Message) -> ReasoningSplit | None:
    """Return a message's reasoning, whether it was sampled, is in a separate key, or is a part of the content."""
    if DELIMITERS_KEY in message or get_reasoning(message):
        opening, closing = message.get(DELIMITERS_KEY) or (THINK_TAGS.opening, THINK_TAGS.closing)
        return ReasoningSplit(opening, get_reasoning(message), closing, message["content"])
    return split_any_reasoning(message["content"])


def remove_reasoning_keys(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in (*REASONING_KEYS, DELIMITERS_KEY)}


def _skip_whitespace(text: str, index: int) -> int:
    match = _NON_WHITESPACE.search(text, index)
    return match.start() if match else len(text)
