"""Renders messages through a tokenizer's chat template, after converting them to the format that it accepts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from rlmods.chat.escaping import escape_special_tokens
from rlmods.chat.images import ImageTokenizer, get_image_tokenizer
from rlmods.chat.messages import Message, ToolSchema
from rlmods.chat.reasoning import THINK_TAGS, ReasoningSyntax, get_reasoning, remove_reasoning_keys
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TAGGED_CALL_EXAMPLE = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class Renderer:
    """A chat template, and the conversions that its messages need. `rlmods.chat.probing` finds them."""

    tokenizer: PreTrainedTokenizerBase
    reasoning: ReasoningSyntax = THINK_TAGS
    reasoning_key: str | None = None
    """The message key that the template reads reasoning from. With None, reasoning is a part of the content."""
    needs_content_parts: bool = False
    """Whether `content` must be a list of typed parts, and not a string."""
    writes_tool_calls: bool = False
    """Whether the template renders tool calls and results. If not, they are added to the content in tags."""
    writes_tool_schemas: bool = False
    """Whether the template renders the tools' schemas. If not, they are added to the first message."""
    needs_json_arguments: bool = False
    """Whether the arguments of a tool call must be JSON text, and not a dict."""
    moves_call_content: bool = False
    """Whether the content of a message with calls joins its reasoning, since the template has no position for it."""
    call_example: str | None = None
    """A call in the template's syntax, added to the prompt with schemas that the template does not write."""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] | None = None,
        add_generation_prompt: bool = False,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> str:
        """Return the text of `messages`, in which each image is expanded to its placeholder tokens."""
        tokenizer = self.tokenizer
        image_tokenizer = get_image_tokenizer(tokenizer)
        converted, template_tools = self.convert_messages(messages, tools)
        images = [image for message in converted for image in message.get("images", ())]
        if images and not (image_tokenizer and tokenizer.chat_template):
            raise InputError(
                "The chat has an image, which this model cannot read. Use a vision-language model, or remove the image."
            )
        if not tokenizer.chat_template:
            return _join_plain_text(converted, tokenizer.eos_token or "")
        if image_tokenizer or self.needs_content_parts:
            converted = [message | {"content": _build_content_parts(message, image_tokenizer)} for message in converted]
        options = {"tools": template_tools, "add_generation_prompt": add_generation_prompt}
        try:
            text = str(tokenizer.apply_chat_template(converted, tokenize=False, **options, **template_kwargs or {}))
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template rejects these messages: {error}") from error
        if not (image_tokenizer and images):
            return text
        first_segment, *later_segments = text.split(image_tokenizer.token)
        if len(later_segments) != len(images):
            raise InputError(
                f"The model's chat template renders {len(later_segments)} of the chat's {len(images)} images."
            )
        placeholders = map(image_tokenizer.get_placeholder_text, images)
        pairs = zip(placeholders, later_segments, strict=True)
        return first_segment + "".join(placeholder + segment for placeholder, segment in pairs)

    def convert_messages(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] | None
    ) -> tuple[list[Message], Sequence[ToolSchema] | None]:
        """Return the messages and the tool schemas to pass to the template."""
        converted = [self._convert_message(message) for message in messages]
        if not self.writes_tool_calls or (tools and not (self.writes_tool_schemas or self.call_example)):
            return _add_tool_schemas(write_tool_tags(converted), tools, _TAGGED_CALL_EXAMPLE), None
        if self.needs_json_arguments:
            converted = [_encode_arguments(message) for message in converted]
        if self.writes_tool_schemas:
            return converted, tools
        return _add_tool_schemas(converted, tools, self.call_example or ""), None

    def _convert_message(self, message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"content": escape_special_tokens(message["content"], self.tokenizer, is_tool_output=True)}
        if message["role"] != "assistant" or len(message) == 2:  # It has only `role` and `content`.
            return message
        # Templates test for the presence of `tool_calls`, and Arrow tables fill missing keys with None.
        converted = {key: value for key, value in remove_reasoning_keys(message).items() if value not in (None, [])}
        if self.reasoning_key is None:
            return converted | {"content": self.reasoning.join(message)}
        reasoning = get_reasoning(message)
        if self.moves_call_content and message.get("tool_calls"):
            reasoning = "\n\n".join(filter(None, [reasoning, message["content"]]))
            converted["content"] = ""
        return converted | {self.reasoning_key: reasoning} if reasoning else converted


def write_tool_tags(messages: Sequence[Message]) -> list[Message]:
    """Write calls and results as plain text, for a template that has no syntax for them."""
    converted: list[Message] = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            functions = (call.get("function", call) for call in calls)
            tags = (_to_json({"name": call.get("name"), "arguments": call.get("arguments", {})}) for call in functions)
            text = message["content"] + "".join(f"<tool_call>{tag}</tool_call>" for tag in tags)
            converted.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
        elif message["role"] != "tool":
            converted.append(message)
        else:
            follows_result = index and messages[index - 1]["role"] == "tool"
            previous = converted.pop() if follows_result else {"content": ""}
            text = f"{previous['content']}\n<tool_response>{message['content']}</tool_response>".lstrip("\n")
            images = [*previous.get("images", ()), *message.get("images", ())]
            converted.append({"role": "user", "content": text} | ({"images": images} if images else {}))
    return converted


def _add_tool_schemas(messages: list[Message], tools: Sequence[ToolSchema] | None, call_example: str) -> list[Message]:
    """Add the schemas of `tools`, and `call_example`, to the text of the first message."""
    if not (tools and messages):
        return messages
    schemas = "\n".join(_to_json(tool.get("function", tool)) for tool in tools)
    instructions = f"You can call these tools:\n{schemas}\nTo call one, write {call_example}"
    first_message = messages[0]
    if first_message["role"] == "system":  # Not every template accepts a system message, so none is added.
        return [first_message | {"content": f"{first_message['content']}\n\n{instructions}"}, *messages[1:]]
    prefix = f"{instructions}\n\n"
    first_message = first_message | {"content": prefix + first_message["content"]}
    if "image_places" in first_message:
        first_message["image_places"] = [offset + len(prefix) for offset in first_message["image_places"]]
    return [first_message, *messages[1:]]


def _encode_arguments(message: Message) -> Message:
    """Return `message` with the arguments of each tool call as JSON text."""
    if not message.get("tool_calls"):
        return message
    functions = [call.get("function", call) for call in message["tool_calls"]]
    calls = [
        {"type": "function", **call, "function": function | {"arguments": _to_json(function.get("arguments", {}))}}
        for call, function in zip(message["tool_calls"], functions, strict=True)
    ]
    return message | {"tool_calls": calls}


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _build_content_parts(message: Message, image_tokenizer: ImageTokenizer | None) -> list[dict[str, str]]:
    """Return the content as a list of text and image parts, as the templates of vision-language models require."""
    parts: list[dict[str, str]] = []
    image_offsets = message.get("image_places") or [0] * len(message.get("images", ()))
    start = 0
    for end in [*image_offsets, None]:
        text = message["content"][start:end]
        if image_tokenizer:  # Escape a literal image token.
            text = text.replace(image_tokenizer.token, f"{image_tokenizer.token[0]} {image_tokenizer.token[1:]}")
        if text or (end is None and not parts):
            # The template writes the space with which a sampled completion starts.
            parts.append({"type": "text", "text": text.lstrip(" ") if message["role"] == "assistant" else text})
        if end is not None:
            parts.append({"type": "image"})
            start = end
    return parts


def _join_plain_text(messages: list[Message], end_token: str) -> str:
    """Render `messages` for a tokenizer that has no chat template. `end_token` follows each assistant message."""
    segments = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            segments += [message["content"], end_token]
        else:
            segments += ["\n\n" if index and messages[index - 1]["role"] != "assistant" else "", message["content"]]
    return "".join(segments)
