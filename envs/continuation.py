"""The tokens between one completion and the next, so that sampled tokens are never encoded again."""

from typing import TYPE_CHECKING

from rlmods.chat.format import get_chat_format
from rlmods.chat.history import History
from rlmods.chat.messages import Message
from rlmods.chat.reasoning import DELIMITERS_KEY, get_completion

if TYPE_CHECKING:
    from rlmods.core.sampler import Sampler


def compute_continuation(
    history: History, previous_history: History, last_token: int, sampler: Sampler
) -> list[int] | None:
    """Return the tokens from the end of the last message of `previous_history` to the next completion.

    Return None if the template or a transform has changed the earlier text, which invalidates the existing tokens.
    """
    tokenizer = sampler.tokenizer
    index = len(previous_history) - 1
    if history.messages[:index] != previous_history.messages[:index] or len(history) <= len(previous_history):
        return None
    if history[index] != previous_history[index] and not history[index].get("tool_calls"):
        return None
    prompt = previous_history.get_turn_renderer(tokenizer).render(
        previous_history.messages[:index], add_generation_prompt=True
    )
    text = history.render(tokenizer, add_generation_prompt=True)
    if not text.startswith(prompt):
        return None
    stop_texts = [str(tokenizer.decode([token])) for token in sampler.end_tokens]
    suffix_text = _find_text_after_message(prompt, text[len(prompt) :], history[index], history, stop_texts, sampler)
    if suffix_text is None:
        return None
    sampled_stop = str(tokenizer.decode([last_token])) if last_token in tokenizer.added_tokens_decoder else None
    if sampled_stop and suffix_text.lstrip().startswith(sampled_stop):
        suffix_text = suffix_text.lstrip().removeprefix(sampled_stop)
    elif last_token in sampler.end_tokens:
        return None  # The model has ended its turn with another token than the template's.
    return tokenizer.encode(suffix_text, add_special_tokens=False)


def _find_text_after_message(
    prompt: str, text: str, message: Message, history: History, stop_texts: list[str], sampler: Sampler
) -> str | None:
    """Return what follows `message` at the start of `text`, or None if the template has changed its meaning."""
    chat_format = get_chat_format(sampler.tokenizer)
    suffix = chat_format.reasoning.find_prompt_suffix(prompt)
    opening = suffix if chat_format.reasoning.opens_reasoning(suffix) and sampler.tokenizer.chat_template else ""
    text = opening + text
    if not (message.get("tool_calls") or chat_format.stop_tokens.content_suffix):
        completion = get_completion(message)
        for candidate in (completion, completion.strip()):  # Many templates trim a message.
            if text.startswith(candidate) and (candidate or not chat_format.reasoning.split(text)):
                return text[len(candidate) :]
    if stop := chat_format.find_message_end(text, message, history.tools, stop_texts):
        has_reasoning = DELIMITERS_KEY in chat_format.parse_reasoning(text[: stop.start()])
        return text[stop.start() :] if has_reasoning == (DELIMITERS_KEY in message) else None
    return None
