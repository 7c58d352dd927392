"""The messages of a chat, and their text and token ids under a tokenizer's chat template."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rlmods.chat.format import get_chat_format
from rlmods.chat.images import Image
from rlmods.chat.masks import render_masked_chat, tokenize_masked_text, tokenize_text
from rlmods.chat.messages import Message, RawMessage, ToolSchema, normalize_message
from rlmods.chat.reasoning import get_completion, get_reasoning_split, remove_reasoning_keys
from rlmods.chat.turn_rendering import TurnRenderer
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class History:
    r"""The messages of one chat. Iteration and indexing give them as dicts with `role` and `content`.

    Args:
        messages: The messages, which are validated and copied. A string is one user message. Another `History` also
            supplies the defaults of `tools` and `chat_template_kwargs`.
        tools: The JSON schemas of the tools that the assistant may call.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.

    Example:
        >>> from rlmods import History
        >>> from rlmods.testing import tiny_tokenizer
        >>> history = History("What is 2 + 2?")
        >>> history.append("assistant", "<think>Add them.</think>4")
        >>> history.prompt, history.reasoning_trace, history.final_response
        ('What is 2 + 2?', 'Add them.', '4')
        >>> tokenizer = tiny_tokenizer()
        >>> token_ids, assistant_mask = history.tokenize(tokenizer)
        >>> tokenizer.decode([token_id for token_id, is_target in zip(token_ids, assistant_mask) if is_target])
        '<think>Add them.</think>4</s>'
    """

    def __init__(
        self,
        messages: str | History | Iterable[RawMessage] = (),
        tools: Sequence[ToolSchema] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        self.chat_template_kwargs: dict[str, object] = dict(chat_template_kwargs or {})
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        elif isinstance(messages, History):
            tools = tools or messages.tools
            self.chat_template_kwargs = messages.chat_template_kwargs | self.chat_template_kwargs
        self.messages = [normalize_message(message) for message in messages]
        self.tools: list[ToolSchema] | None = list(tools) if tools else None

    def with_messages(self, messages: list[Message]) -> History:
        """Return a chat with the same tools and template arguments. `messages` are neither validated nor copied."""
        history = History((), self.tools, self.chat_template_kwargs)
        history.messages = messages
        return history

    def with_default_template_kwargs(self, defaults: Mapping[str, object] | None) -> History:
        """Return this chat with `defaults` for the `chat_template_kwargs` that it does not set."""
        if not defaults:
            return self
        history = self.with_messages(self.messages)
        history.chat_template_kwargs = {**defaults, **self.chat_template_kwargs}
        return history

    def with_system_prompt(self, text: str | None) -> History:
        """Return this chat with the system message `text` prepended, unless it already starts with one."""
        if text and (not self.messages or self[0]["role"] != "system"):
            return History([{"role": "system", "content": text}, *self], self.tools, self.chat_template_kwargs)
        return self

    def without_reasoning(self) -> History:
        """Return this chat with only the final response of each assistant message."""
        return self.with_messages([_remove_reasoning(message) for message in self])

    def append(self, role: str, content: str, **fields: object) -> None:
        """Validate and append a message. `fields` are its other keys, such as `images` or `tool_calls`."""
        message = normalize_message({"role": role, "content": content, **fields})
        self.messages.append(message)
        if "images" in message:  # Read the files now, since an environment may overwrite them with its next frame.
            message["images"] = [Image(image.read()) for image in message["images"]]

    def __len__(self) -> int:
        return len(self.messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    def __getitem__(self, index: int) -> Message:
        return self.messages[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and vars(self) == vars(other)

    def __repr__(self) -> str:
        arguments = [repr(self.messages)]
        if self.tools:
            arguments.append(f"tools={self.tools!r}")
        if self.chat_template_kwargs:
            arguments.append(f"chat_template_kwargs={self.chat_template_kwargs!r}")
        return f"History({', '.join(arguments)})"

    def __setstate__(self, state: Mapping[str, object]) -> None:
        self.chat_template_kwargs = {}  # Checkpoints of format 1 do not store this attribute.
        vars(self).update(state)

    @property
    def has_prefill(self) -> bool:
        """Whether the last message is an assistant message, which the model continues if this chat is a prompt."""
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"

    @property
    def last_completion_message(self) -> Message:
        """The last assistant message, or an empty one if there is none."""
        index = self.last_assistant_index
        return self.messages[index] if index < len(self) else {"role": "assistant", "content": ""}

    @property
    def last_assistant_index(self) -> int:
        """The index of the last assistant message, or `len(self)` if there is none."""
        return next((index for index in reversed(range(len(self))) if self[index]["role"] == "assistant"), len(self))

    @property
    def images(self) -> tuple[Image, ...]:
        """The images of all messages, in order."""
        return tuple(image for message in self for image in message.get("images", ()))

    @property
    def prompt(self) -> str:
        """The contents of the messages before the last assistant message, joined by newlines."""
        return "\n".join(message["content"] for message in self.messages[: self.last_assistant_index])

    @property
    def completion(self) -> str:
        """The text of the last assistant message, including its reasoning and the reasoning delimiters."""
        return get_completion(self.last_completion_message)

    @property
    def final_response(self) -> str:
        """The text of the last assistant message after its reasoning. It is empty if the reasoning is not closed."""
        return _remove_reasoning(self.last_completion_message)["content"]

    @property
    def reasoning_trace(self) -> str:
        """The reasoning of the last assistant message, without its delimiters."""
        split = get_reasoning_split(self.last_completion_message)
        return split.reasoning if split else ""

    @property
    def transcript(self) -> str:
        """The content and the tool calls of every message, joined by blank lines. It needs no tokenizer."""
        paragraphs = []
        for message in self:
            paragraphs.append(message["content"])
            for call in message.get("tool_calls") or ():
                paragraphs.append(json.dumps(call, ensure_ascii=False, default=str))
        return "\n\n".join(filter(None, paragraphs))

    def render(self, tokenizer: PreTrainedTokenizerBase, add_generation_prompt: bool = False) -> str:
        """Apply the chat template. Without one, each assistant message directly continues the text before it.

        With `add_generation_prompt`, the text ends where the model starts to generate: after the header of a new
        assistant message, or inside the last message if that is a prefill.
        """
        turn_renderer = self.get_turn_renderer(tokenizer)
        if add_generation_prompt and self.has_prefill:
            return turn_renderer.render_prefill(self.messages[:-1], self.messages[-1])
        return turn_renderer.render(self.messages, add_generation_prompt)

    def get_turn_renderer(self, tokenizer: PreTrainedTokenizerBase) -> TurnRenderer:
        chat_format = get_chat_format(tokenizer)
        return TurnRenderer(chat_format.renderer, chat_format.stop_tokens, self.tools, self.chat_template_kwargs)

    def prompt_tokens(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """Return the token ids of the generation prompt, from which the next completion is sampled."""
        text = self.render(tokenizer, add_generation_prompt=True)
        return tokenize_text(text, tokenizer)["input_ids"] or [get_start_token_id(tokenizer)]

    def truncate(self, tokenizer: PreTrainedTokenizerBase, limit: int) -> list[int]:
        """Shorten the messages in place until the prompt has at most `limit` tokens, and return its token ids.

        Text is removed from the start of the longest message, which preserves the role headers and the question.
        """
        token_ids = self.prompt_tokens(tokenizer)
        while len(token_ids) > limit:
            longest_message = max(self, key=lambda message: len(message["content"]))
            if not longest_message["content"]:
                raise InputError(f"The chat template alone takes {len(token_ids)} tokens, over the limit of {limit}.")
            _remove_leading_tokens(longest_message, len(token_ids) - limit, tokenizer)
            token_ids = self.prompt_tokens(tokenizer)
        return token_ids

    def get_assistant_indices(self, start_index: int = 0) -> list[int]:
        """Return the indices of the assistant messages from `start_index` on, except those whose `weight` is 0."""
        return [
            index
            for index, message in enumerate(self.messages[start_index:], start_index)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]

    def tokenize(self, tokenizer: PreTrainedTokenizerBase, start_index: int = 0) -> tuple[list[int], list[bool]]:
        """Return the token ids of the chat, and an assistant mask of the same length.

        The mask selects the messages of `get_assistant_indices(start_index)`, including their stop tokens.
        """
        assistant_indices = self.get_assistant_indices(start_index)
        masked_text = render_masked_chat(self.get_turn_renderer(tokenizer), self.messages, assistant_indices)
        return tokenize_masked_text(masked_text, tokenizer)


def get_start_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the BOS id, or else the EOS id. It replaces an empty prompt, since a model needs one input token."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def _remove_leading_tokens(message: Message, token_count: int, tokenizer: PreTrainedTokenizerBase) -> None:
    """Remove `token_count` tokens, and at least one character, from the start of the content of `message`."""
    text = message["content"]
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    kept_spans = encoding["offset_mapping"][token_count:]
    removed_length = max(1, kept_spans[0][0]) if kept_spans else len(text)
    message["content"] = text[removed_length:]
    if image_offsets := message.get("image_places"):
        message["image_places"] = [max(0, offset - removed_length) for offset in image_offsets]


def _remove_reasoning(message: Message) -> Message:
    split = get_reasoning_split(message) if message["role"] == "assistant" else None
    if split is None:
        return message
    return remove_reasoning_keys(message) | {"content": split.content}
