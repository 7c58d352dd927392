"""Assistant masks: the tokens of a rendered chat that the assistant generates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rlmods.chat.format import get_chat_format
from rlmods.chat.messages import Message
from rlmods.chat.probing import get_added_tokens
from rlmods.chat.reasoning import get_reasoning
from rlmods.chat.turn_rendering import TurnRenderer, separate_reasoning
from rlmods.utils.errors import InputError
from rlmods.utils.prefixes import get_common_prefix_length

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase


@dataclass
class MaskedText:
    """A rendered chat, and the character ranges of its completions."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    messages: Sequence[Message] = ()


def render_training_texts(
    turn_renderer: TurnRenderer, messages: Sequence[Message], indices: Sequence[int], prompt_length: int = 0
) -> list[MaskedText]:
    """Return texts in which each message of `indices` follows exactly the prompt that it would be sampled from.

    Turns share a text as long as each prompt contains the previous turn. If the first `prompt_length` messages end with
    a prefill, the next message continues it.
    """
    messages = list(messages)
    prefill_prompt = ""
    if prompt_length > 1 and _is_prefill(*messages[prompt_length - 1 : prompt_length + 1]):
        prefill = messages.pop(prompt_length - 1)
        prefill_prompt = turn_renderer.render_prefill(messages[: prompt_length - 1], prefill)
        continuation = messages[prompt_length - 1]
        full_content = turn_renderer.get_prefill_text(prefill) + continuation["content"]
        messages[prompt_length - 1] = continuation | {"content": full_content}
        indices = [index - 1 for index in indices]
    messages = [separate_reasoning(message, turn_renderer.renderer.reasoning) for message in messages]
    texts: list[MaskedText] = []
    for index in indices:
        prompt, completion, _ = turn_renderer.render_turn(messages[:index], messages[index])
        _check_nothing_omitted(completion, messages[index])
        previous_end = _find_previous_turn_end(texts[-1], prompt, turn_renderer) if texts else None
        if previous_end:
            masked_text = texts[-1]
            previous_start, _ = masked_text.spans[-1]
            masked_text.spans[-1] = previous_start, previous_end
        else:
            masked_text = MaskedText()
            texts.append(masked_text)
        masked_text.text = prompt + completion
        target_start = max(len(prompt), get_common_prefix_length(prefill_prompt, masked_text.text))
        masked_text.spans.append((target_start, len(masked_text.text)))
        masked_text.messages = messages[: index + 1]
    return texts


def _is_prefill(message: Message, next_message: Message) -> bool:
    return message["role"] == next_message["role"] == "assistant" and not message.get("tool_calls")


def _find_previous_turn_end(masked: MaskedText, prompt: str, turn_renderer: TurnRenderer) -> int | None:
    """Return where the last turn of `masked` ends in the next `prompt`, or None if the template has rewritten it."""
    if prompt.startswith(masked.text):
        return len(masked.text)
    start, _ = masked.spans[-1]
    if not prompt.startswith(masked.text[:start]):
        return None
    # The turn may differ only in formatting, such as an empty reasoning block or another stop token.
    chat_format = get_chat_format(turn_renderer.renderer.tokenizer)
    suffix = chat_format.reasoning.find_prompt_suffix(prompt[:start])
    stop_texts = turn_renderer.stop_tokens.texts
    stop = chat_format.find_message_end(suffix + prompt[start:], masked.messages[-1], turn_renderer.tools, stop_texts)
    return start - len(suffix) + stop.end() if stop else None


def render_masked_chat(turn_renderer: TurnRenderer, messages: Sequence[Message], indices: Sequence[int]) -> MaskedText:
    """Render all `messages` as one text, with the spans of the assistant messages at `indices`."""
    text = turn_renderer.render(messages)
    stop_tokens = turn_renderer.stop_tokens
    spans = []
    for index in indices:
        message = messages[index]
        start = turn_renderer.find_turn_start(messages, index, text)
        prompt = turn_renderer.render(messages[:index], add_generation_prompt=True) if index else ""
        suffix = turn_renderer.renderer.reasoning.find_prompt_suffix(prompt)
        if text.startswith(suffix, start):
            start += len(suffix)
        turn_text = text[start : turn_renderer.find_next_content(messages, index, text)]
        content = message["content"].strip()
        if stop := turn_renderer.find_last_stop_token(turn_text):
            stop_index, stop_text = stop
            spans.append((start, start + stop_index + len(stop_text)))
        elif index + 1 == len(messages):  # In GLM's templates, the header of the next message ends a turn.
            text += stop_tokens.after_call if message.get("tool_calls") else stop_tokens.after_content
            spans.append((start, len(text)))
        elif content in turn_text:
            content_end = turn_text.index(content) + len(content)
            added_tokens = get_added_tokens(turn_renderer.renderer.tokenizer)
            end_token = next((token for token in added_tokens if turn_text.startswith(token, content_end)), "")
            spans.append((start, start + content_end + len(end_token)))
    return MaskedText(text, spans, messages)


def tokenize_masked_text(masked: MaskedText, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[bool]]:
    """Return the token ids of `masked.text`, and a mask of the tokens that overlap one of its spans."""
    encoding = tokenize_text(masked.text, tokenizer, return_offsets_mapping=True)
    token_ids = encoding["input_ids"]
    token_starts, token_ends = np.array(encoding["offset_mapping"]).reshape(-1, 2).T
    mask = np.zeros(len(token_ids), dtype=bool)
    for start, end in masked.spans:
        mask |= (token_ends > start) & (token_starts < end)
    is_target = mask.tolist()
    # Split a whitespace token that spans a prompt's end, so that the prompt has the same ids as in sampling.
    for start, _ in reversed(masked.spans):
        for index in np.flatnonzero((token_starts < start) & (token_ends > start))[:1]:
            prompt_text = masked.text[token_starts[index] : start]
            completion_text = masked.text[start : token_ends[index]]
            prompt_ids = tokenizer.encode(prompt_text, add_special_tokens=False)
            completion_ids = tokenizer.encode(completion_text, add_special_tokens=False)
            token_text = prompt_text + completion_text
            if token_text.isspace() and tokenizer.decode(prompt_ids + completion_ids) == token_text:
                token_ids[index : index + 1] = prompt_ids + completion_ids
                is_target[index : index + 1] = [False] * len(prompt_ids) + [True] * len(completion_ids)
    return token_ids, is_target


def tokenize_text(text: str, tokenizer: PreTrainedTokenizerBase, **options: bool) -> BatchEncoding:
    """Tokenize rendered `text`. Special tokens are added only without a chat template, which writes them itself."""
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False, **options)


def _check_nothing_omitted(completion: str, message: Message) -> None:
    """Raise `InputError` unless the rendered `completion` has the content, reasoning and calls of `message`."""
    rendered_text = "".join(completion.split())  # Templates trim and add whitespace.
    call_counts = Counter(str(call.get("function", call).get("name")) for call in message.get("tool_calls") or ())
    if any(completion.count(name) < count for name, count in call_counts.items()):
        omitted = "tool calls"
    elif any("".join(text.split()) not in rendered_text for text in (message["content"], get_reasoning(message))):
        omitted = "a part of an assistant message"
    else:
        return
    raise InputError(
        f"The model's chat template omits {omitted}, which would not be trained on. "
        "Select a template that renders everything with chat_template=<file or model>."
    )
